"""Render prompts, notices, tool calls, diffs and command output as rows."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from travis.actors.types.messages import (
    AssistantMessage,
    BashExecution,
    Image,
    ToolResultMessage,
    UserMessage,
    extract_text,
)
from travis.redact import redact_registered_secrets
from travis.text import format_count, truncate_to_line
from travis.ui.terminal.styled_text import (
    BLANK_ROW,
    PROMPT_PREFIX,
    Row,
    fit_row,
    measure_row,
    wrap_spans,
    wrap_text,
    wrap_with_gutter,
)

GUTTER: Row = (("border", "  │ "),)
NOTICE_STYLES = {"info": ("", "muted"), "success": ("✓ ", "success")}
NOTICE_STYLES |= {"warning": ("! ", "warning"), "error": ("✗ ", "error")}
_CALL_STATE_ICONS = {"waiting": ("dim", "○ "), "running": ("accent", "● ")}
_CALL_STATE_ICONS |= {"done": ("success", "✓ "), "failed": ("error", "✗ ")}
_MAX_OUTPUT_LINES, _MAX_DIFF_LINES, _MAX_USER_LINES = 5, 40, 60
_DEFINITION_PATTERN = re.compile(r"(\S+(?: \S+)*)  +(\S+(?: \S+)*)")
_HUNK_PATTERN = re.compile(r"@@ -(\d+)\S* \+(\d+)")
_DIFF_STYLES = {"+": ("toolDiffAdded", " toolSuccessBg"), "-": ("toolDiffRemoved", " toolErrorBg")}
_FILE_BLOCK_PATTERN = re.compile(r'<file name="([^"\n]*)">\n.*?\n</file>', re.DOTALL)
_SKILL_BLOCK_PATTERN = re.compile(r'\A<skill name="([^"\n]*)">\n.*\n</skill>\s*', re.DOTALL)


class RenderStyle(NamedTuple):
    width: int
    expanded: bool = False  # disables truncation


def render_notice(text: str, level: str, width: int) -> list[Row]:
    icon, style = NOTICE_STYLES.get(level, NOTICE_STYLES["info"])
    return wrap_text(text, style, width, ((style, icon),))


def format_failure(reply: AssistantMessage) -> str:
    return (reply.error_message or "The request failed.").replace("`travis234 login`", "/login")


def render_command_output(text: str, width: int) -> list[Row]:
    """Render a command's output. A two-column list is laid out again for `width`."""
    lines = text.split("\n")
    pairs = [match.groups() for line in lines if (match := _DEFINITION_PATTERN.fullmatch(line))]
    if len(pairs) < max(2, len(lines)):
        return [row for line in lines for row in _wrap_preserving_paths(line, width)]
    name_width = max((len(name) for name, _ in pairs if len(name) < width * 0.3), default=0) + 2
    rows: list[Row] = []
    for name, description in pairs:
        fits_column = len(name) + 2 <= name_width
        rows += [] if fits_column else wrap_text(name, "accent", width)
        rows += _wrap_preserving_paths(
            description, width, (("accent", (name if fits_column else "").ljust(name_width)),)
        )
    return rows


def _wrap_preserving_paths(line: str, width: int, prefix: Row = BLANK_ROW) -> list[Row]:
    """Wrap `line`, unless that would split a path or URL; then the terminal wraps it."""
    paths_fit = all(
        len(token) <= width - measure_row(prefix) for token in line.split() if "/" in token
    )
    return wrap_text(line, "text", width, prefix) if paths_fit else [(*prefix, ("text", line))]


def reconstruct_prompt_text(message: UserMessage, cwd: Path) -> str:
    """Return the prompt as typed, with `@file` and `/skill:` in place of their expansions."""
    text = _SKILL_BLOCK_PATTERN.sub(
        lambda match: f"/skill:{match[1]} ", extract_text(message.content)
    )
    text = _FILE_BLOCK_PATTERN.sub(
        lambda match: "@" + match[1].removeprefix(os.path.join(cwd, "")), text
    )
    image_count = sum(isinstance(block, Image) for block in message.content)
    image_label = f" [{format_count(image_count, 'image')}]" if image_count else ""
    return text.strip("\n") + image_label


def render_prompt(text: str, render_style: RenderStyle) -> list[Row]:
    lines = text.split("\n")
    max_lines = len(lines) if render_style.expanded else _MAX_USER_LINES // 2
    body = wrap_text(
        "\n".join(lines[:max_lines]), "userMessageText userMessageBg", render_style.width - 3
    )
    body, hidden_count = (
        (body, 0)
        if render_style.expanded
        else (body[:max_lines], len(body[max_lines:]) + len(lines[max_lines:]))
    )
    block_width, background = max(map(measure_row, body)) + 1, "text userMessageBg"
    prefixes = [("accent bold userMessageBg", PROMPT_PREFIX), *[(background, "  ")] * len(body)]
    padded_rows = (fit_row(row[-1:], block_width, False, (background, " ")) for row in body)
    return [
        (prefix, *row) for prefix, row in zip(prefixes, padded_rows, strict=False)
    ] + render_truncation_hint(hidden_count, render_style.width)


def render_truncation_hint(line_count: int, width: int, qualifier: str = "more") -> list[Row]:
    hint = f"  … {format_count(line_count, f'{qualifier} line')} (Ctrl-O)"
    return [fit_row((("dim", hint),), min(width, len(hint)))] if line_count > 0 else []


def _truncate_text(text: str, max_length: int) -> str:
    return f"{text[:max_length]}…" if len(text) > max_length else text


def render_excerpt(
    text: str, render_style: RenderStyle, max_lines: int, from_end: bool = False
) -> list[Row]:
    """Render the first `max_lines` lines of `text`, or the last if `from_end`."""
    # A carriage return redraws a line, as a progress bar does.
    lines = text.replace("\r\n", "\n").rstrip().split("\n") if text.strip() else []
    hidden_count = (
        0 if render_style.expanded or len(lines) <= max_lines + 1 else len(lines) - max_lines
    )
    rows: list[Row] = []
    for line in lines[hidden_count:] if from_end else lines[: len(lines) - hidden_count]:
        if not render_style.expanded:
            line = line.rstrip("\r").rpartition("\r")[2]
            line = _truncate_text(line, 3 * render_style.width)
        rows += wrap_with_gutter(GUTTER, line, "toolOutput", render_style.width)
    return (
        render_truncation_hint(hidden_count, render_style.width, "earlier") + rows
        if from_end
        else rows + render_truncation_hint(hidden_count, render_style.width)
    )


def render_output_tail(output: str, width: int) -> list[Row]:
    """Render the last rows of `output` from a running command."""
    lines = output.rstrip().split("\n")[-_MAX_OUTPUT_LINES:]
    return render_excerpt("\n".join(lines), RenderStyle(width), _MAX_OUTPUT_LINES)[
        -_MAX_OUTPUT_LINES:
    ]


def render_call_title(
    name: str,
    args: dict[str, Any],
    state: str,
    render_style: RenderStyle,
    annotation: Row = BLANK_ROW,
) -> list[Row]:
    """Render the tool name, its primary argument, and the other arguments as key=value."""
    primary_key = next(
        (key for key in ("command", "pattern", "action", "task", "path") if key in args), None
    )

    def format_value(value: object) -> str:
        text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
        return redact_registered_secrets(text if render_style.expanded else text[:10_000])

    other_keys = [
        key
        for key in args
        if key != primary_key and (name not in ("edit", "write") or primary_key is None)
    ]
    primary_text = format_value(args[primary_key]) if primary_key else ""
    other_arguments = " ".join(f"{key}={format_value(args[key])}" for key in other_keys)
    if not render_style.expanded:
        primary_text = truncate_to_line(
            primary_text.strip().replace("\n", " ⏎ "), 2 * render_style.width
        )
        other_arguments = truncate_to_line(other_arguments, render_style.width)
    prefix = (_CALL_STATE_ICONS[state],)
    first_line, *lines = primary_text.split("\n")
    spans = [("toolTitle bold", name), ("text", f" {first_line}" if first_line else "")]
    spans += [("dim", f" {other_arguments}" if other_arguments else ""), *annotation]
    continuation_rows = (
        wrap_text("\n".join(lines), "text", render_style.width, (("text", "  "),)) if lines else []
    )
    return wrap_spans(spans, render_style.width, prefix) + continuation_rows


def render_tool_result(
    args: dict[str, Any], result: ToolResultMessage, render_style: RenderStyle
) -> list[Row]:
    name, text = result.tool_name, extract_text(result.content)
    patch = result.details.get("diff") if isinstance(result.details, dict) else None
    annotation: Row = BLANK_ROW
    if result.is_error:
        body = render_excerpt(
            text.replace("\n\n[", "\n["),
            render_style,
            2 * _MAX_OUTPUT_LINES,
            from_end=name == "bash",
        )
    elif isinstance(patch, str):
        lines = patch.removesuffix("\n").split("\n")[2:]
        added_count, removed_count = (sum(line.startswith(sign) for line in lines) for sign in "+-")
        annotation = (
            ("toolDiffAdded", f" +{added_count}"),
            ("toolDiffRemoved", f" -{removed_count}"),
        )
        body = render_diff(lines, render_style)
    elif name == "write" and isinstance(content := args.get("content"), str):
        annotation = (("dim", f" {format_count(len(content.splitlines()), 'line')}"),)
        body = render_excerpt(redact_registered_secrets(content), render_style, _MAX_OUTPUT_LINES)
    elif name == "read" and not render_style.expanded:
        has_image = any(isinstance(block, Image) for block in result.content)
        size_text = "image" if has_image else format_count(len(text.splitlines()), "line")
        annotation, body = (("dim", f" {size_text}"),), []
    else:
        body = render_excerpt(text, render_style, _MAX_OUTPUT_LINES, from_end=name == "bash")
    return (
        render_call_title(
            name, args, "failed" if result.is_error else "done", render_style, annotation
        )
        + body
    )


def render_diff(lines: Sequence[str], render_style: RenderStyle) -> list[Row]:
    """Render unified diff `lines` with line numbers."""
    numbered_lines = list(
        _number_diff_lines(lines if render_style.expanded else lines[:_MAX_DIFF_LINES])
    )
    number_width, rows = max((len(line_number) for line_number, _ in numbered_lines), default=0), []
    for line_number, line in numbered_lines:
        role, background = _DIFF_STYLES.get(line[:1], ("toolDiffContext", ""))
        prefix = (
            ("dim", f"  {line_number:>{number_width}} "),
            (role + background, f"{line[:1]:2}"),
        )
        text = (
            line[1:]
            if render_style.expanded
            else _truncate_text(line[1:], 5 * render_style.width - 1)
        )
        rows += wrap_text(
            text, role + background, render_style.width, prefix, break_at_spaces=False
        )
    return rows + render_truncation_hint(
        0 if render_style.expanded else len(lines) - _MAX_DIFF_LINES, render_style.width
    )


def _number_diff_lines(lines: Sequence[str]) -> Iterator[tuple[str, str]]:
    old_line_number = new_line_number = 1
    for index, line in enumerate(lines):
        if hunk := _HUNK_PATTERN.match(line):
            old_line_number, new_line_number = int(hunk[1]), int(hunk[2])
            if index:
                yield "⋮", ""
        else:
            yield str(old_line_number if line.startswith("-") else new_line_number), line
            if not line.startswith("+"):
                old_line_number += 1
            if not line.startswith("-"):
                new_line_number += 1


def render_shell_execution(execution: BashExecution, render_style: RenderStyle) -> list[Row]:
    shell_prefix = "!! " if execution.exclude_from_context else "! "
    title = wrap_text(
        execution.command, "text bold", render_style.width, (("bashMode bold", shell_prefix),)
    )
    if execution.cancelled:
        status_text = "Stopped."
    else:
        status_text = f"Exit code {execution.exit_code}." if execution.exit_code else ""
    status_rows = (
        wrap_text(status_text, "error", render_style.width, (("text", "  "),))
        if status_text
        else []
    )
    return (
        title
        + render_excerpt(execution.output, render_style, _MAX_USER_LINES, from_end=True)
        + status_rows
    )


def render_titled_block(
    title: str, text: str, render_style: RenderStyle, max_lines: int = _MAX_USER_LINES
) -> list[Row]:
    label = wrap_text(
        title, "customMessageLabel bold", render_style.width, (("customMessageLabel", "◆ "),)
    )
    return label + render_excerpt(text, render_style, max_lines)
