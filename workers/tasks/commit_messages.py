"""Ask a worker for the title and body of its change, and build commit messages from them."""

import re
from collections.abc import Sequence
from itertools import filterfalse
from typing import NamedTuple
lazy import textwrap

from travis.text import escape_unprintable, truncate_to_line

_LINE_WIDTH = 72
_MAX_TITLE_LENGTH = 120  # of a title that the worker wrote
_MARKER_PATTERN = re.compile(
    r"[-*` \t]*(COMMIT TITLE|COMMIT BODY|FOLLOW-UP TITLE"
    r"|CHANGED TEST|CONTRADICTING TEST|OUT OF SCOPE|NO TEST)\**:\**(.*)"
)
_LIST_MARK_PATTERN = re.compile(r"(?:[-*]|\d+\.) ")
_TRAILER_PATTERN = re.compile(r"(?:[A-Za-z]+(?:-[A-Za-z]+)+|BREAKING CHANGE): ")
_CREDIT_TRAILER_PATTERN = re.compile(r"(?im)^[a-z-]+-by: .+")
# These state that a person has checked the change, which a worker cannot know.
_ATTESTATION_PATTERN = re.compile(r"(?i)(?:reviewed|acked|approved|tested)-by[ \t]*:")
_SENTENCE_END_PATTERN = re.compile(r"(?<!\be\.g)(?<!\bi\.e)(?<!\bvs)[.!:](?:\s+(?=[A-Z])|$)")


class ChangeDescription(NamedTuple):
    """`title` and `body` cover the task's whole change. An empty string is an unset value."""

    title: str = ""
    body: str = ""
    follow_up_title: str = ""  # covers only what changed since the previous report


def format_description_instructions(recent_subjects: Sequence[str], has_report_tool: bool) -> str:
    instructions = (
        "In `report`, give the `title` and `body` of a commit message."
        if has_report_tool
        else "End your last message with `COMMIT TITLE: <title>` and `COMMIT BODY: <body>`, "
        "each starting a line."
    )
    lines = [
        f"{instructions} The title has at most {_LINE_WIDTH} characters, and the body says why "
        "the change is needed."
    ]
    if recent_subjects:
        lines[0] += " Follow the style of the project's latest commit titles:"
        lines += [f"> {truncate_to_line(subject, 100)}" for subject in recent_subjects]
    return "\n".join(lines)


def format_follow_up_instructions(has_report_tool: bool) -> str:
    field = "`follow_up_title`" if has_report_tool else "a line `FOLLOW-UP TITLE: <title>`"
    return (
        "When you finish, the summary, title and body must cover the task's whole change, earlier "
        f"rounds included. Put a commit title for this round's edits alone in {field}."
    )


def parse_description(text: str) -> tuple[ChangeDescription, str]:
    """Return (the description in the marked lines of `text`, the text with no marked lines).

    The body continues to the next marked line. Of repeated markers, the last one counts.
    """
    values: dict[str, list[str]] = {}
    unmarked_lines: list[str] = []
    current_lines = unmarked_lines
    for line in text.splitlines():
        if not (match := _MARKER_PATTERN.fullmatch(line)):
            current_lines.append(line)
            continue
        value, current_lines = match[2].strip(), unmarked_lines
        if line.lstrip("-* \t").startswith("`"):  # the line is a Markdown code span
            value = value.removesuffix("`")
        if not value.startswith(("<title>", "<body>")):  # placeholders of an echoed prompt
            values[match[1]] = [value]
            if match[1] == "COMMIT BODY":
                current_lines = values[match[1]]
    title, body, follow_up_title = (
        _join_lines(values.get(marker, []))
        for marker in ("COMMIT TITLE", "COMMIT BODY", "FOLLOW-UP TITLE")
    )
    return ChangeDescription(title, body, follow_up_title), _join_lines(unmarked_lines)


def _join_lines(lines: list[str]) -> str:
    """Join `lines`, without a code fence that was split from its counterpart."""
    fence_indexes = [index for index, line in enumerate(lines) if line.startswith("```")]
    unpaired_index = fence_indexes[-1] if len(fence_indexes) % 2 else None
    return "\n".join(line for index, line in enumerate(lines) if index != unpaired_index).strip()


def derive_title(objective: str) -> str:
    """Return the first sentence of the request `objective`, shortened at a word boundary."""
    first_paragraph = re.split(r"\n(?![a-z])", objective.strip(), maxsplit=1)[0]
    line = truncate_to_line(first_paragraph, 400).lstrip("#*-> ")
    line = re.sub(r"(?i)^(?:(?:please|(?:can|could|would) you),? )+", "", line)
    sentence = _SENTENCE_END_PATTERN.split(line, maxsplit=1)[0].rstrip("?* ")
    # Before a colon, one word is a prefix such as `fix:`, not a sentence.
    title = sentence if " " in sentence else line.rstrip(".")
    return _shorten_title(title, _LINE_WIDTH) or "Apply the requested change"


def _shorten_title(text: str, max_length: int) -> str:
    title = truncate_to_line(text, max_length + 2)
    if len(title) <= max_length:
        return title
    for separators in (r"[,;:(] ?| - ", " "):
        matches = re.finditer(separators, title[:max_length])
        if (index := max((match.start() for match in matches), default=0)) >= max_length // 2:
            return title[:index].rstrip() + ("…" if separators == " " else "")
    return truncate_to_line(title, max_length)


def complete_description(
    reported: ChangeDescription, previous: ChangeDescription, objective: str, summary: str
) -> ChangeDescription:
    """Fill in what `reported` lacks: from the `previous` report, or `objective` and `summary`."""
    title = _shorten_title(reported.title, _MAX_TITLE_LENGTH)
    body = reported.body.strip() or ("" if title else previous.body) or summary.strip()
    title = title or previous.title or derive_title(objective)
    follow_up_title = _shorten_title(reported.follow_up_title, _MAX_TITLE_LENGTH)
    return ChangeDescription(title, "" if body.rstrip(".") == title else body, follow_up_title)


def format_commit_message(title: str, body: str = "") -> str:
    """Return a commit message from a worker's text, with its control characters escaped.

    Prose in `body` is wrapped; code, tables and trailers are not. Attestations are removed.
    """
    lines, is_in_fence = [], False
    for line in filterfalse(_ATTESTATION_PATTERN.match, body.strip().splitlines()):
        is_in_fence ^= line.startswith("```")
        if is_in_fence or line.startswith((" ", "\t", "|")) or _TRAILER_PATTERN.match(line):
            lines.append(line.rstrip())
            continue
        list_mark = _LIST_MARK_PATTERN.match(line)
        lines.append(
            textwrap.fill(
                line,
                _LINE_WIDTH,
                subsequent_indent=" " * len(list_mark[0]) if list_mark else "",
                break_long_words=False,
                break_on_hyphens=False,
            )
        )
    return escape_unprintable("\n".join([title, "", *lines]).strip()) + "\n"


def format_squash_message(title: str, body: str, commit_messages: Sequence[str]) -> str:
    """Return the message of one commit that replaces those with `commit_messages`."""
    if len(commit_messages) == 1 and title in commit_messages[0].partition("\n")[0]:
        return commit_messages[0]  # with whatever the user's hooks added
    message = format_commit_message(title, body)
    credits = dict.fromkeys(_CREDIT_TRAILER_PATTERN.findall("\n".join(commit_messages)))
    trailers = "".join(f"{credit}\n" for credit in credits if credit not in message)
    return f"{message}\n{trailers}" if trailers else message
