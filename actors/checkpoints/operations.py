"""Undo, redo and compare the turns of an agent's session, and describe the results."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import trio

from travis.actors.agent import Agent
from travis.actors.checkpoints import history
from travis.actors.checkpoints.history import RestoreStep
from travis.actors.checkpoints.records import Checkpoint, FileChange, format_path, merge_changes
from travis.actors.checkpoints.restore import RestoreResult
from travis.actors.checkpoints.settings import load_checkpoint_settings
from travis.actors.checkpoints.store import CheckpointStore, open_checkpoint_store
from travis.actors.sessions.entries import RESTORE_MESSAGE_TYPE, Entry
from travis.actors.types.messages import CustomMessage
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.redact import redact_all_secrets
from travis.text import format_count, replace_surrogates

MAX_PATCH_BYTES = 256 * 1024
_MAX_LISTED_PATHS = 50


class Report(msgspec.Struct, frozen=True):
    text: str
    data: dict[str, Any]


class SessionCheckpoints:
    """The checkpoints that one agent's session refers to."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._store: CheckpointStore | None = None

    async def restore_turns(self, is_undo: bool, turn_count: int, force: bool) -> list[Report]:
        """Undo or redo up to `turn_count` turns of the active branch. Return a report for each.

        Raise `not_found` if there is no such turn.
        """

        async def restore_next_turn() -> Report | None:
            checkpoints = await self._load(self._agent.session_state.log.get_active_branch())
            checkpoint = (
                history.select_undo_checkpoint(checkpoints, force and not reports)
                if is_undo
                else history.select_redo_checkpoint(checkpoints)
            )
            if checkpoint is None:
                return None
            return await self._restore(RestoreStep(checkpoint, is_undo), force)

        reports: list[Report] = []
        # One operation per turn, so that each message to the model is saved before the next turn.
        while len(reports) < turn_count and (
            report := await self._agent.run_operation(restore_next_turn)
        ):
            reports.append(report)
        if not reports:
            message = (
                self._explain_missing_checkpoint("undo")
                if is_undo
                else "There is nothing to redo: no turn has been undone since the last change."
            )
            raise TravisError(ErrorCode.NOT_FOUND, message)
        return reports

    async def plan_branch_restore(self, leaf_id: str | None) -> list[RestoreStep]:
        """Return the steps that give the workspace the files that it had at the entry `leaf_id`."""
        log = self._agent.session_state.log
        checkpoints = await self._load(list(log.entries.values()))
        steps = history.plan_branch_restore(checkpoints, log.get_branch_to(leaf_id))
        return [step for step in steps if step.checkpoint.changes]

    async def restore_branch(self) -> list[Report]:
        """Give the workspace the files that it had at the end of the active branch."""

        async def restore_steps() -> list[Report]:
            steps = await self.plan_branch_restore(self._agent.session_state.log.leaf_id)
            return [await self._restore(step, is_branch_restore=True) for step in steps]

        return await self._agent.run_operation(restore_steps)

    async def build_diff(self, include_all: bool) -> Report:
        """Return the patch of the last applied turn, or with `include_all` of all applied turns."""
        checkpoints = await self._load(self._agent.session_state.log.get_active_branch())
        checkpoints = [checkpoint for checkpoint in checkpoints if not checkpoint.is_undone]
        if not checkpoints:
            return Report(self._explain_missing_checkpoint("compare"), {"files": [], "patch": ""})
        checkpoints = checkpoints if include_all else checkpoints[-1:]
        changes = merge_changes(checkpoints)
        patch_bytes = await self._call_store(lambda store: store.build_patch(changes))
        # Cut at a line boundary, so that no secret is split before it is redacted.
        is_truncated = len(patch_bytes) > MAX_PATCH_BYTES
        end = patch_bytes.rfind(b"\n", 0, MAX_PATCH_BYTES) + 1
        patch = redact_all_secrets(patch_bytes[:end].decode(errors="replace"))
        skipped_paths = sorted({path for c in checkpoints for path in c.skipped_paths})
        scope = format_count(len(checkpoints), "turn") if include_all else "the last turn"
        lines = [
            f"{format_count(len(changes), 'file')} changed in {scope}:",
            *_format_changes(changes),
            *_format_skipped_paths(skipped_paths),
            "",
            patch,
        ]
        text = "\n".join(lines).removesuffix("\n")
        if is_truncated:
            text += f"\n[The patch has {len(patch_bytes):,} bytes; the first {end:,} are shown.]"
        data = {"files": _serialize_changes(changes), "patch": patch, "truncated": is_truncated}
        return Report(text, data)

    async def _restore(
        self, step: RestoreStep, force: bool = False, is_branch_restore: bool = False
    ) -> Report:
        checkpoint, is_undo = step.checkpoint, step.is_undo
        with trio.CancelScope(shield=True):  # an abort must not separate files from their record
            result = await self._call_store(lambda store: store.restore(checkpoint, is_undo, force))
            prompt = history.find_turn_prompt(self._agent.session_state.log, checkpoint.id)
            report = _build_restore_report(step, prompt, result)
            # After /tree the files match the history that the model sees, unless some were left.
            if not is_branch_restore or result.conflicts:
                await self._agent.append_message(_build_model_message(step, report))
            await self._call_store(
                lambda store: store.complete_restore(checkpoint, is_undo, bool(result.conflicts))
            )
        if not is_branch_restore and any(conflict.can_force for conflict in result.conflicts):
            hint = "/undo force also reverts the files that are possibly not this turn's work."
            return Report(f"{report.text}\n{hint}", report.data)
        return report

    async def _load(self, entries: Sequence[Entry]) -> list[Checkpoint]:
        if not (checkpoint_ids := history.collect_checkpoint_states(entries)):
            return []
        return await self._call_store(lambda store: store.load_checkpoints(checkpoint_ids))

    async def _call_store[T](self, operation: Callable[[CheckpointStore], T]) -> T:
        config = self._agent.config

        def call_store() -> T:
            if self._store is None:
                settings = load_checkpoint_settings(config.project)
                self._store = open_checkpoint_store(config.cwd, settings)
            return operation(self._store)

        try:
            return await trio.to_thread.run_sync(call_store)
        except OSError as error:
            raise TravisError(
                ErrorCode.STORE_UNAVAILABLE, f"The checkpoint store is unavailable: {error}."
            ) from None

    def _explain_missing_checkpoint(self, verb: str) -> str:
        if not load_checkpoint_settings(self._agent.config.project).enabled:
            return f"There is nothing to {verb}: checkpoints.enabled is false in settings.json."
        return f"There is nothing to {verb}: this session has no checkpoint with applied changes."


def _build_restore_report(step: RestoreStep, prompt: str, result: RestoreResult) -> Report:
    turn_name = f'the turn "{prompt}"' if prompt else "a turn"
    heading = (
        f"{'Undid' if step.is_undo else 'Redid'} {turn_name}: "
        f"{format_count(len(result.changes), 'file')} restored"
    )
    if result.conflicts:
        heading += f", {format_count(len(result.conflicts), 'conflict')} not overwritten"
    conflict_lines = [f"  conflict  {format_path(c.path)} ({c.reason})" for c in result.conflicts]
    lines = [
        f"{heading}.",
        *_format_changes(result.changes),
        *_truncate_lines(conflict_lines),
        *_format_skipped_paths(step.checkpoint.skipped_paths),
    ]
    data = {
        "prompt": prompt,
        "files": _serialize_changes(result.changes),
        "conflicts": [{"path": _decode_path(c.path), "reason": c.reason} for c in result.conflicts],
        "skipped": list(map(_decode_path, step.checkpoint.skipped_paths)),
    }
    return Report("\n".join(lines), data)


def _build_model_message(step: RestoreStep, report: Report) -> CustomMessage:
    action = "undo" if step.is_undo else "redo"
    text = (
        f"[The user ran /{action}, which changed the workspace as follows. Paths are relative to "
        f"the workspace root. Read a file again before you edit it.]\n{report.text}"
    )
    details = {"action": action, "checkpointId": step.checkpoint.id}
    return CustomMessage(RESTORE_MESSAGE_TYPE, text, display=False, details=details)


def _format_changes(changes: Sequence[FileChange]) -> list[str]:
    return _truncate_lines([f"  {c.status:<9} {format_path(c.path)}" for c in changes])


def _format_skipped_paths(paths: Sequence[bytes]) -> list[str]:
    return _truncate_lines([f"  skipped   {format_path(p)} (not in the checkpoint)" for p in paths])


def _truncate_lines(lines: list[str]) -> list[str]:
    if len(lines) <= _MAX_LISTED_PATHS:
        return lines
    return [*lines[:_MAX_LISTED_PATHS], f"  and {len(lines) - _MAX_LISTED_PATHS:,} more"]


def _serialize_changes(changes: Sequence[FileChange]) -> list[dict[str, str]]:
    return [{"path": _decode_path(change.path), "status": change.status} for change in changes]


def _decode_path(path: bytes) -> str:
    return replace_surrogates(os.fsdecode(path))
