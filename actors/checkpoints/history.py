"""Select the checkpoints to restore from a session's entries. This module does no I/O.

A session holds a `custom` entry with the id of each checkpoint, and a `custom_message` entry for
each `/undo` and `/redo`. Whether the workspace currently has a turn's changes is recorded in the
store, because forks and branches of a session share one workspace.
"""

from collections.abc import Iterable, Sequence

import msgspec

from travis.actors.checkpoints.records import Checkpoint
from travis.actors.sessions.entries import RESTORE_MESSAGE_TYPE, Entry, parse_entry_message
from travis.actors.sessions.log import SessionTree
from travis.actors.types.messages import UserMessage, extract_text
from travis.text import truncate_to_line

CHECKPOINT_ENTRY_TYPE = "checkpoint"


class RestoreStep(msgspec.Struct, frozen=True):
    checkpoint: Checkpoint
    is_undo: bool


def collect_checkpoint_states(entries: Iterable[Entry]) -> dict[str, bool]:
    """Map each checkpoint id, oldest first, to whether it is applied at the end of `entries`."""
    states: dict[str, bool] = {}
    for entry in entries:
        match entry:
            case {"customType": entry_type, "data": {"id": str(checkpoint_id)}} if (
                entry_type == CHECKPOINT_ENTRY_TYPE
            ):
                states[checkpoint_id] = True
            case {
                "customType": entry_type,
                "details": {"checkpointId": str(checkpoint_id), "action": action},
            } if entry_type == RESTORE_MESSAGE_TYPE and checkpoint_id in states:
                states[checkpoint_id] = action == "redo"
    return states


def find_turn_prompt(log: SessionTree, checkpoint_id: str) -> str:
    """Return the start of the last user message before the checkpoint, or "" if there is none."""
    entry_id = next(
        (id for id, entry in log.entries.items() if entry.get("data") == {"id": checkpoint_id}),
        None,
    )
    for entry in reversed(log.get_branch_to(entry_id)):
        if isinstance(message := parse_entry_message(entry), UserMessage):
            return truncate_to_line(extract_text(message.content), 60)
    return ""


def select_undo_checkpoint(checkpoints: Sequence[Checkpoint], force: bool) -> Checkpoint | None:
    """Return the newest of `checkpoints` that is applied or whose restore was interrupted.

    With `force`, return the last undone checkpoint instead if its undo left conflicts.
    """
    last_undone = select_redo_checkpoint(checkpoints)
    if force and last_undone and last_undone.has_conflicts:
        return last_undone
    return next((c for c in reversed(checkpoints) if c.is_restoring or not c.is_undone), None)


def select_redo_checkpoint(checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    """Return the most recently undone of `checkpoints` that no applied one follows."""
    candidates = []
    for checkpoint in reversed(checkpoints):
        if checkpoint.is_restoring:
            return checkpoint
        if not checkpoint.is_undone:
            break
        candidates.append(checkpoint)
    return max(candidates, key=lambda checkpoint: checkpoint.undo_time_ns or 0, default=None)


def plan_branch_restore(
    checkpoints: Sequence[Checkpoint], branch: Sequence[Entry]
) -> list[RestoreStep]:
    """Return the steps that give the workspace the files that it had at the end of `branch`.

    `checkpoints` are those of the whole session, oldest first.
    """
    states = collect_checkpoint_states(branch)
    undo_steps = [
        RestoreStep(checkpoint, is_undo=True)
        for checkpoint in reversed(checkpoints)
        if not states.get(checkpoint.id) and (checkpoint.is_restoring or not checkpoint.is_undone)
    ]
    redo_steps = [
        RestoreStep(checkpoint, is_undo=False)
        for checkpoint in checkpoints
        if states.get(checkpoint.id) and (checkpoint.is_restoring or checkpoint.is_undone)
    ]
    return undo_steps + redo_steps
