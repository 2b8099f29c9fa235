"""Convert between session entries and messages. This module does no I/O."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from travis.actors.types.messages import (
    AssistantMessage,
    Message,
    ModelMessage,
    ToolResultMessage,
    to_model_messages,
)
from travis.error_codes import ErrorCode
from travis.errors import TravisError

Entry = dict[str, Any]  # plain JSON, as in the file
# The `customType` of the message that reports an `/undo` or `/redo`. It needs no reply.
RESTORE_MESSAGE_TYPE = "files_restored"

# The entry types that contain a message's fields directly, each with the message's role.
_ROLE_BY_ENTRY_TYPE = {
    "custom_message": "custom",
    "branch_summary": "branchSummary",
    "compaction": "compactionSummary",
}
_ROLES = {"user", "assistant", "toolResult", "bashExecution", *_ROLE_BY_ENTRY_TYPE.values()}
_VERBATIM_KEYS = ("arguments", "details", "diagnostics")


class History(msgspec.Struct):
    """The messages in context, each with the id of its entry."""

    messages: list[Message] = []
    entry_ids: list[str] = []
    compacted_count: int = 0  # messages from before the last compaction, whose usage is stale
    _converted_messages: list[ModelMessage] = []
    _converted_count: int = 0  # the number of `messages` that `_converted_messages` covers

    def get_model_messages(self) -> list[ModelMessage]:
        """Return the messages in request form. All steps but the last are converted only once."""
        indexes = reversed(range(self._converted_count, len(self.messages)))
        step_starts = (n for n in indexes if not isinstance(self.messages[n], ToolResultMessage))
        last_step_start = next(step_starts, self._converted_count)
        self._converted_messages += to_model_messages(
            self.messages[self._converted_count : last_step_start]
        )
        self._converted_count = last_step_start
        return self._converted_messages + to_model_messages(self.messages[last_step_start:])


def to_entry_fields(message: Message) -> tuple[str, Entry]:
    """Return the type and the fields of the entry that stores `message`."""
    fields = msgspec.to_builtins(message)
    entry_type = next(
        (entry_type for entry_type, role in _ROLE_BY_ENTRY_TYPE.items() if role == fields["role"]),
        None,
    )
    if entry_type is None:
        return "message", {"message": fields}
    del fields["role"], fields["timestamp"]
    return entry_type, fields


def parse_entry_message(entry: Entry) -> Message | None:
    """Return the message in `entry`, or `None` if it has none or the role is unknown."""
    if role := _ROLE_BY_ENTRY_TYPE.get(entry["type"]):
        fields: Any = entry | {"role": role, "timestamp": 0}
    elif entry["type"] == "message":
        fields = entry.get("message")
    else:
        return None
    if isinstance(fields, dict) and str(fields.get("role")) not in _ROLES:
        return None
    try:
        return _convert_message(fields)
    except msgspec.ValidationError as error:
        error_message = f"The session's entry {entry['id']} is corrupt: {error}."
        raise TravisError(ErrorCode.INVALID_SESSION, error_message) from None


def _convert_message(fields: Any) -> Message:
    try:
        message: Message = msgspec.convert(fields, Message)
        if not isinstance(message, AssistantMessage) or (
            "stopReason" in fields and "cacheRead" in fields.get("usage", ())
        ):
            return message
    except msgspec.ValidationError:
        pass
    normalized_message: Message = msgspec.convert(_normalize_keys(fields), Message, strict=False)
    return normalized_message


def to_camel_case(name: str) -> str:
    return re.sub(r"(?<=[^_])_([a-z0-9])", lambda letter_match: letter_match[1].upper(), name)


def _normalize_keys(value: Any) -> Any:
    """Return `value` with camelCase keys and no nulls. Other writers use snake_case and null."""
    if isinstance(value, list):
        return list(map(_normalize_keys, value))
    if not isinstance(value, dict):
        return value
    pairs = ((key, item) for key, item in value.items() if item is not None)
    return {
        to_camel_case(key): item if key in _VERBATIM_KEYS else _normalize_keys(item)
        for key, item in pairs
    }


def find_last_entry(entry_type: str, branch: Sequence[Entry]) -> Entry:
    """Return the last entry of `entry_type` in `branch`, or an empty dict."""
    return next((entry for entry in reversed(branch) if entry["type"] == entry_type), {})


def get_session_name(branch: Sequence[Entry]) -> str | None:
    return str(find_last_entry("session_info", branch).get("name") or "").strip() or None


def collect_labels(entries: Iterable[Entry]) -> dict[str, str]:
    latest_labels = {
        str(e.get("targetId")): e.get("label") for e in entries if e["type"] == "label"
    }
    return {target: str(label) for target, label in latest_labels.items() if label}


def build_history(branch: Sequence[Entry]) -> History:
    """Return the last summary in `branch`, the entries that it retained and all later ones."""
    summary_index = next((n for n in reversed(range(len(branch))) if _is_summary(branch[n])), -1)
    compacted_entries: list[Entry] = []
    if summary_index >= 0:
        first_kept_id = branch[summary_index].get("firstKeptEntryId")
        start = (
            0
            if first_kept_id is None
            else next(
                (n for n in range(summary_index) if branch[n]["id"] == first_kept_id), summary_index
            )
        )
        compacted_entries = [
            branch[summary_index],
            *(e for e in branch[start:summary_index] if e["type"] != "compaction"),
        ]
    history = History()
    call_ids: set[str] = set()

    def append_entries(entries: Iterable[Entry]) -> None:
        for entry in entries:
            message = parse_entry_message(entry)
            if isinstance(message, AssistantMessage):
                call_ids.update(call.id for call in message.calls)
            is_orphan = (
                isinstance(message, ToolResultMessage) and message.tool_call_id not in call_ids
            )
            if message and not is_orphan:
                history.messages.append(message)
                history.entry_ids.append(entry["id"])

    append_entries(compacted_entries)
    history.compacted_count = len(history.messages)
    append_entries(entry for entry in branch[summary_index + 1 :] if entry["type"] != "compaction")
    return history


def _is_summary(entry: Entry) -> bool:
    return entry["type"] == "compaction" and bool(entry.get("summary"))
