"""Dispatches session events to extensions: switches, compaction, navigation and model changes."""

from collections.abc import Awaitable, Callable
from typing import Any

import trio
from msgspec.structs import replace

from travis.actors.compaction import preserved_context
from travis.actors.core import session_requests
from travis.actors.extensions.handler_runner import ExtensionEvent, HandlerRunner
from travis.actors.extensions.types import to_frozen, to_mapping
from travis.actors.hooks import SessionChange
from travis.actors.sessions.entries import get_session_name, parse_entry_message
from travis.actors.types import events
from travis.actors.types.messages import CompactionSummary, UserMessage
from travis.error_codes import ErrorCode
from travis.errors import TravisError


class SessionEventDispatcher:
    def __init__(
        self, host: HandlerRunner, restart: Callable[[ExtensionEvent], Awaitable[None]]
    ) -> None:
        self._restart_extensions = restart
        self._host, self._session_state = host, host.agent.session_state
        self._route, self._session_name = (
            self._session_state.route,
            get_session_name(self._session_state.log.get_active_branch()),
        )
        self._shutdown_reason: str | None = None  # set once `session_shutdown` is dispatched
        self._previous_session_file: str | None = None  # set during a session switch
        self._next_start_event: ExtensionEvent = {"reason": "reload"}  # of `session_start`
        self._compaction_reason, self._has_extension_summary, self._old_leaf_id = (
            "manual",
            False,
            self._session_state.log.leaf_id,
        )
        self._pending_label: tuple[str, str] | None = None
        hooks = host.agent.hooks
        hooks.session_change.append(self._on_session_change)
        hooks.reload.append(lambda _: self.shut_down({"reason": "reload"}))
        hooks.settle.append(self._on_settle)

    async def shut_down(self, details: ExtensionEvent) -> None:
        """Dispatch `session_shutdown` while handlers can still write to the session."""
        await self._host.flush_events()
        if not self._shutdown_reason:
            self._shutdown_reason = details["reason"]
            await self._host.emit_event("session_shutdown", **details)
            await self._host.flush_events()

    async def _on_settle(self, _payload: None) -> None:
        """Restart extensions that were shut down, even if the session switch then failed."""
        if self._shutdown_reason not in (None, "quit"):
            details, self._next_start_event, self._shutdown_reason = (
                self._next_start_event,
                {"reason": "reload"},
                None,
            )
            self._host.reset_abort_signal()
            self._host.next_turn_messages.clear()
            await self._restart_extensions(details)
        if self._route.model != self._session_state.route.model:
            self._emit_model_select("restore")
        self._route = self._session_state.route
        try:
            await self._host.flush_events()
        except trio.Cancelled:
            self._host.abort()  # or a blocked handler would also block all later input
            raise
        if not self._host.agent.is_turn_running:
            self._host.reset_abort_signal()

    def handle_event(self, event: events.Event) -> None:
        enqueue_event, log = self._host.enqueue_event, self._session_state.log
        match event:
            case events.SessionSwitched("tree"):
                leaf = log.entries.get(log.leaf_id or "", {})
                summary = leaf if leaf.get("type") == "branch_summary" else None
                leaf_ids = {"newLeafId": log.leaf_id, "oldLeafId": self._old_leaf_id}
                enqueue_event(
                    "session_tree",
                    **leaf_ids,
                    summaryEntry=summary,
                    fromExtension=self._has_extension_summary,
                )
                if self._pending_label:
                    target_id, label = self._pending_label
                    fields = {"targetId": target_id, "label": label}
                    self._host.agent.post(session_requests.AppendEntry("label", fields))
            case events.SessionSwitched(reason):
                self._next_start_event = {
                    "reason": reason,
                    "previousSessionFile": self._previous_session_file,
                }
                self._session_name = get_session_name(log.get_active_branch())
            case events.SessionNamed(name):
                enqueue_event(
                    "session_info_changed", name=name, previousName=self._session_name, source="api"
                )
                self._session_name = name
            case events.ModelChanged(cycled=cycled):
                self._emit_model_select("cycle" if cycled else "set")
            case events.ThinkingChanged(level):
                previous_level = self._route.thinking
                levels = {
                    "thinkingLevel": level,
                    "previousThinkingLevel": previous_level,
                    "source": "set",
                }
                enqueue_event(
                    "thinking_level_select", level=level, previousLevel=previous_level, **levels
                )
                self._route = replace(self._route, thinking=level)
            case events.CompactionStart():
                self._compaction_reason = event.reason
            case events.CompactionEnd(compaction_reason, dict(entry), will_retry=will_retry):
                compaction_fields = {
                    "fromExtension": self._has_extension_summary,
                    "reason": compaction_reason,
                    "willRetry": will_retry,
                }
                enqueue_event("session_compact", compactionEntry=entry, **compaction_fields)

    def _emit_model_select(self, source: str) -> None:
        model = self._session_state.route.model
        self._host.enqueue_event(
            "model_select", model=model, previousModel=self._route.model, source=source
        )
        self._route = replace(self._route, model=model)

    async def _on_session_change(self, change: SessionChange) -> SessionChange:
        await self._host.flush_events()
        if change.kind == "compact":
            return await self._on_before_compact(change)
        if change.kind == "tree":
            return await self._on_before_tree(change)
        target = {"targetSessionFile": None if change.kind == "fork" else change.target}
        if change.kind == "fork":
            await self._dispatch_before_event(
                "fork", {"entryId": change.target, "position": change.position}
            )
        else:
            await self._dispatch_before_event("switch", {"reason": change.kind, **target})
        self._previous_session_file = str(path) if (path := self._session_state.log.path) else None
        await self.shut_down({"reason": change.kind, **target})
        return change

    async def _dispatch_before_event(self, action: str, fields: ExtensionEvent) -> dict[str, Any]:
        """Dispatch `session_before_{action}` and return the overrides. Raise if one cancels."""
        overrides: dict[str, Any] = {}

        def handle_result(event: ExtensionEvent, result: Any) -> None:
            if (result_fields := dict(to_mapping(result))).get("cancel"):
                raise TravisError(ErrorCode.CANCELLED, "An extension cancelled the operation.")
            summary = result_fields.get("compaction") or result_fields.get("summary")
            result_fields["summary"] = to_mapping(summary).get("summary", summary)
            texts = {
                key: result_fields.get(key) for key in ("summary", "customInstructions", "label")
            }
            overrides.update(to_frozen({k: v for k, v in texts.items() if v}, dict[str, str]))

        await self._host.dispatch_event(f"session_before_{action}", fields, handle_result)
        self._has_extension_summary = "summary" in overrides
        return overrides

    async def _on_before_compact(self, change: SessionChange) -> SessionChange:
        history, branch = self._session_state, self._session_state.log.get_active_branch()
        cut_index = (
            history.entry_ids.index(change.target) if change.target else len(history.entry_ids)
        )
        older_messages = history.messages[:cut_index]
        previous_summaries = [
            m.summary for m in older_messages[:1] if isinstance(m, CompactionSummary)
        ]
        preparation = {
            "messagesToSummarize": older_messages[len(previous_summaries) :],
            "turnPrefixMessages": [],
            "previousSummary": "".join(previous_summaries) or None,
            "fileOps": preserved_context.collect_accessed_files(branch, older_messages),
            "tokensBefore": self._host.agent.compactor.estimate_context_tokens(),
            "firstKeptEntryId": change.target,
            "settings": self._host.agent.config.project.get("compaction", dict[str, Any], {}),
        }
        fields = {"preparation": preparation, "branchEntries": branch, "signal": self._host.signal}
        fields |= {"customInstructions": change.focus, "reason": self._compaction_reason}
        overrides = await self._dispatch_before_event(
            "compact", fields | {"willRetry": self._compaction_reason == "overflow"}
        )
        return replace(change, summary=overrides.get("summary", change.summary))

    async def _on_before_tree(self, change: SessionChange) -> SessionChange:
        log = self._session_state.log
        target = log.entries[change.target or ""]
        is_prompt = isinstance(parse_entry_message(target), UserMessage)
        retained_ids = {
            e["id"] for e in log.get_branch_to(target.get("parentId" if is_prompt else "id"))
        }
        branch, self._old_leaf_id = log.get_active_branch(), log.leaf_id
        preparation = {
            "targetId": target["id"],
            "oldLeafId": log.leaf_id,
            "commonAncestorId": next(
                (e["id"] for e in reversed(branch) if e["id"] in retained_ids), None
            ),
            "entriesToSummarize": [entry for entry in branch if entry["id"] not in retained_ids],
            "userWantsSummary": change.summarise,
            "customInstructions": change.focus,
            "replaceInstructions": False,
            "label": None,
        }
        overrides = await self._dispatch_before_event(
            "tree", {"preparation": preparation, "signal": self._host.signal}
        )
        self._pending_label = (target["id"], overrides["label"]) if "label" in overrides else None
        focus = overrides.get("customInstructions", change.focus)
        return replace(change, summary=overrides.get("summary", change.summary), focus=focus)
