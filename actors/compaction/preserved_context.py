"""The requests and file lists that are appended verbatim to each summary."""

from collections.abc import Sequence

from travis.actors.sessions.entries import Entry, find_last_entry, parse_entry_message
from travis.actors.types.messages import AssistantMessage, Message, ToolResultMessage, extract_text
from travis.actors.types.token_estimates import estimate_text_tokens, truncate_middle

_SECTIONS = ("requests", "read-files", "modified-files")
_MAX_LISTED_FILES = 40
_MAX_USER_REQUEST_TOKENS = 1000


def strip_preserved_sections(summary: str) -> str:
    """Return `summary` without its preserved sections, which each compaction rebuilds."""
    for section in _SECTIONS:
        summary = summary.partition(f"\n\n<{section}>\n")[0]
    return summary


def append_preserved_sections(
    summary: str, requests: Sequence[str], files: dict[str, list[str]]
) -> str:
    bodies = ("\n---\n".join(requests), *map("\n".join, files.values()))
    pairs = zip(_SECTIONS, bodies, strict=True)
    return summary + "".join(f"\n\n<{name}>\n{body}\n</{name}>" for name, body in pairs if body)


def collect_accessed_files(
    branch: Sequence[Entry], messages: Sequence[Message]
) -> dict[str, list[str]]:
    """Return the files that `messages` and the last summary read or modified most recently."""
    read_paths: list[str] = []
    modified_paths: list[str] = []
    match find_last_entry("compaction", branch).get("details"):
        case {"readFiles": list(previously_read), "modifiedFiles": list(previously_modified)}:
            read_paths, modified_paths = (
                [*map(str, previously_read)],
                [*map(str, previously_modified)],
            )
    paths_by_tool = {"read": read_paths, "write": modified_paths, "edit": modified_paths}
    paths_by_call_id: dict[str, object] = {}
    for message in messages:
        if isinstance(message, AssistantMessage):
            paths_by_call_id = {call.id: call.arguments.get("path") for call in message.calls}
        elif isinstance(message, ToolResultMessage) and not message.is_error:
            path = paths_by_call_id.get(message.tool_call_id)
            if path and message.tool_name in paths_by_tool:
                paths_by_tool[message.tool_name].append(str(path))
    read_paths, modified_paths = (
        list(dict.fromkeys(reversed(names)))[:_MAX_LISTED_FILES]
        for names in (read_paths, modified_paths)
    )
    return {
        "readFiles": sorted(set(read_paths) - set(modified_paths)),
        "modifiedFiles": sorted(modified_paths),
    }


def select_pinned_requests(entries: Sequence[Entry], remaining_tokens: int) -> list[str]:
    """Return the first and last requests and the last custom messages, such as an assignment."""
    custom_entries = [entry for entry in entries if entry["type"] == "custom_message"]
    request_entries = [
        e for e in entries if e["type"] == "custom_message" or _get_entry_role(e) == "user"
    ]
    selected_entries = {
        entry["id"]: entry
        for entry in (*request_entries[:1], *custom_entries[-3:], *request_entries[-1:])
    }
    texts: list[str] = []
    for negative_index, entry in enumerate(selected_entries.values(), -len(selected_entries)):
        message = parse_entry_message(entry)
        # The first request is the task itself, so it may use most of the budget.
        token_limit = (
            remaining_tokens // -negative_index
            if texts or negative_index == -1
            else remaining_tokens * 3 // 4
        )
        token_limit = (
            token_limit
            if entry["type"] == "custom_message"
            else min(token_limit, _MAX_USER_REQUEST_TOKENS)
        )
        texts.append(truncate_middle(extract_text(message.content) if message else "", token_limit))
        remaining_tokens = max(remaining_tokens - estimate_text_tokens(texts[-1]), 0)
    return texts


def _get_entry_role(entry: Entry) -> object:
    return entry["message"].get("role") if isinstance(entry.get("message"), dict) else None
