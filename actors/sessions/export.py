"""Export a session as JSONL, or as an HTML page without scripts or external resources."""

import os
from html import escape
from pathlib import Path

import msgspec
from markdown_it import MarkdownIt

from travis.actors.sessions.entries import (
    Entry,
    collect_labels,
    get_session_name,
    parse_entry_message,
)
from travis.actors.sessions.log import SessionTree, encode_jsonl
from travis.actors.types import messages
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import write_atomically
from travis.redact import redact_all_secrets
from travis.text import escape_unprintable, truncate_to_line

_HTML_PROLOGUE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="generator" content="travis234">"""
_HTML_HEAD = """<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<style>
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }
body { max-width: 54rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
article { margin: .75rem 0; padding: .25rem 1rem; border-left: 3px solid #8884 }
article > header, small, summary { color: #888; font-size: .85rem }
.user, .custom { border-color: #39f; background: #39f1 }
.compactionSummary, .branchSummary { border-color: #c93; background: #c931 }
.failed { border-color: #e44 }
pre, .plain { white-space: pre-wrap }
pre { background: #8881; padding: .6rem; font-size: .85rem }
summary { cursor: pointer } img { max-width: 100% }
table { border-collapse: collapse } td, th { border: 1px solid #8884; padding: .2rem .6rem }
</style>"""
_ROLE_TITLES = {
    "user": "You",
    "assistant": "Travis",
    "toolResult": "Result",
    "custom": "Message",
    "bashExecution": "Shell",
    "compactionSummary": "Summary of all that came before",
    "branchSummary": "Summary of another branch",
}
_markdown = MarkdownIt("js-default").disable("image")


def export_session(log: SessionTree, cwd: Path, name: str | None = None) -> Path:
    """Write the HTML page, or the active branch if `name` ends in .jsonl. Return the path."""
    name = name or f"travis-session-{log.path.stem if log.path else 'unsaved'}.html"
    path = cwd / os.path.expanduser(name)
    if "\0" in name or not path.parent.is_dir():
        raise TravisError(
            ErrorCode.NOT_FOUND, f"Cannot write {path}: its directory does not exist."
        )
    if path.exists() and not _is_replaceable(path):
        raise TravisError(
            ErrorCode.EXISTS, f"{path} exists and is not an exported page. Choose another name."
        )
    if path.suffix == ".jsonl":
        write_atomically(path, encode_jsonl([log.header, *log.copy_branch(log.leaf_id)]))
    else:
        write_atomically(path, render_session_html(log).encode())
    return path


def _is_replaceable(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_HTML_PROLOGUE)) in (b"", _HTML_PROLOGUE.encode())


def render_session_html(log: SessionTree, include_all: bool = True) -> str:
    """Return the page. Without `include_all`, omit other branches and `!!` commands."""
    branch, labels = log.get_active_branch(), collect_labels(log.entries.values())
    title = _escape_text(get_session_name(branch) or f"Session {log.id[:8]}")
    subtitle = _escape_text(f"{log.header['cwd']} · {log.header.get('timestamp')} · {log.id}")
    parts = [
        _HTML_PROLOGUE,
        _HTML_HEAD,
        f"<title>{title}</title><h1>{title}</h1><small>{subtitle}</small>",
    ]
    visible_entries = (
        e
        for e in branch
        if include_all
        or not ((m := parse_entry_message(e)) and messages.is_excluded_from_context(m))
    )
    parts += [_render_entry(entry, labels) for entry in visible_entries]
    active_ids = {entry["id"] for entry in branch}
    other_entries = [e for id, e in log.entries.items() if include_all and id not in active_ids]
    if other_branches_html := "".join(_render_entry(entry, labels) for entry in other_entries):
        parts.append(f"<details><summary>Other branches</summary>{other_branches_html}</details>")
    return "\n".join(filter(None, parts)) + "\n</html>\n"


def _escape_text(text: str) -> str:
    return escape(escape_unprintable(redact_all_secrets(text)))


def _render_collapsible(title: str, body: str) -> str:
    heading = _escape_text(truncate_to_line(redact_all_secrets(title), 120))
    return f"<details><summary>{heading}</summary><pre>{_escape_text(body)}</pre></details>"


def _render_entry(entry: Entry, labels: dict[str, str]) -> str:
    message = parse_entry_message(entry)
    if message is None or (isinstance(message, messages.CustomMessage) and not message.display):
        return ""
    role, failed = message.role, False
    body = "".join(_render_block(block, message) for block in messages.get_content_blocks(message))
    if isinstance(message, messages.AssistantMessage) and message.failed:
        body, failed = (
            f"{body}<p>{_escape_text(message.error_message or message.stop_reason)}</p>",
            True,
        )
    elif isinstance(message, messages.ToolResultMessage):
        failed = message.is_error
    heading = _escape_text(
        " · ".join(filter(None, [_ROLE_TITLES[role], entry["id"], labels.get(entry["id"])]))
    )
    css_class = f"{role} failed" if failed else role
    return f'<article class="{css_class}"><header>{heading}</header>{body}</article>'


def _render_block(
    block: messages.Text | messages.Image | messages.Thinking | messages.ToolCall,
    message: messages.Message,
) -> str:
    match block, message:
        case messages.Image() as image, _:
            source = escape(f"data:{image.mime_type};base64,{image.data}")
            return f'<img alt="image" src="{source}">'
        case messages.Thinking() as thinking_block, _:
            return _render_collapsible("Thinking", thinking_block.thinking)
        case messages.ToolCall() as call, _:
            arguments = msgspec.json.encode(call.arguments).decode()
            return _render_collapsible(f"{call.name} {arguments}", msgspec.json.format(arguments))
        case messages.Text() as text, messages.ToolResultMessage() as result:
            return _render_collapsible(f"{result.tool_name}: {text.text}", text.text)
        case _, messages.BashExecution() as execution:
            return (
                f"<pre>$ {_escape_text(execution.command)}\n{_escape_text(execution.output)}</pre>"
            )
        case _, messages.CompactionSummary(summary=summary) | messages.BranchSummary(
            summary=summary
        ):
            return str(_markdown.render(escape_unprintable(redact_all_secrets(summary))))
        case messages.Text() as text, messages.AssistantMessage():
            return str(_markdown.render(escape_unprintable(redact_all_secrets(text.text))))
    return f'<p class="plain">{_escape_text(messages.extract_text([block]))}</p>'
