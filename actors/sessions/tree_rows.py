"""A session's entry tree, flattened into rows for display."""

from collections import defaultdict

import msgspec

from travis.actors.sessions.entries import Entry, collect_labels, parse_entry_message
from travis.actors.sessions.log import SessionTree
from travis.actors.types.messages import AssistantMessage, extract_text
from travis.text import truncate_to_line


class SessionTreeRow(msgspec.Struct, frozen=True, rename="camel"):
    """One entry of the tree. `depth` grows only where the tree branches."""

    id: str
    parent_id: str | None
    type: str
    role: str | None
    summary: str
    label: str | None
    depth: int
    in_active_branch: bool
    active: bool


def build_tree_rows(log: SessionTree) -> list[SessionTreeRow]:
    children: dict[str | None, list[Entry]] = defaultdict(list)
    for entry in log.entries.values():
        parent = entry.get("parentId")
        children[parent if parent in log.entries else None].append(entry)
    labels, active_ids = (
        collect_labels(log.entries.values()),
        {entry["id"] for entry in log.get_active_branch()},
    )
    rows, pending = [], [(entry, 0) for entry in reversed(children[None])]
    while pending:
        entry, depth = pending.pop()
        id, message = entry["id"], parse_entry_message(entry)
        role = message.role if message else None
        tool_names = (
            [call.name for call in message.calls] if isinstance(message, AssistantMessage) else []
        )
        summary = (
            truncate_to_line(extract_text(message.content) or ", ".join(tool_names), 80)
            if message
            else ""
        )
        position_fields = (depth, id in active_ids, id == log.leaf_id)
        rows.append(
            SessionTreeRow(
                id,
                entry.get("parentId"),
                entry["type"],
                role,
                summary,
                labels.get(id),
                *position_fields,
            )
        )
        pending += [(child, depth + (len(children[id]) > 1)) for child in reversed(children[id])]
    return rows
