"""Deliver the questions and verdicts of a session's handoffs into its conversation.

A message is acknowledged in the store only after the session log has saved it, so a crash causes
a second delivery and never a loss.
"""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import TypeGuard

import trio

from travis.actors.agent import Agent
from travis.actors.core import session_requests
from travis.actors.types import events
from travis.actors.types.messages import CustomMessage
from travis.errors import TravisError
from travis.mailbox import delivery
from travis.mailbox.async_store import AsyncStore
from travis.mailbox.records import Message, Run, Task
from travis.mailbox.store import NOT_NULL, Store
from travis.workers.coordinator.formatting import (
    format_notification,
    format_task_list,
)
from travis.workers.operations import recovery
from travis.workers.operations.orchestrator import Orchestrator
from travis.workers.paths import open_store
from travis.workers.tasks import views
from travis.workers.tasks.views import ACTIVE_VIEW_STATES

_NOTIFICATION_TYPE = "travis234.news"
_POLL_SECONDS = 1
_NOTIFYING_KINDS = ("question", "approval", "verdict", "status")


def _is_notification(message: object) -> TypeGuard[CustomMessage]:
    return isinstance(message, CustomMessage) and message.custom_type == _NOTIFICATION_TYPE


class CoordinatorInbox:
    def __init__(self, agent: Agent) -> None:
        self._agent, self._store = agent, open_store()
        self._async_store = AsyncStore(self._store)
        self.orchestrator = Orchestrator(self._store)
        self._keep_alive_stack = ExitStack()
        self._saved_message_ids: list[str] = []  # in the session log, but not yet acknowledged
        self._task_list: str | None = None  # as of the last poll
        self._is_task_list_due = False
        self._delivered_message_ids: set[str] = set()
        self._changed_event = trio.Event()
        self._is_expecting_messages = False

    def keep_agent_alive(self) -> None:
        """Prevent a headless agent from exiting until a poll finds that no message is expected."""
        self._keep_alive_stack.close()
        self._keep_alive_stack.enter_context(self._agent.hold_activity())
        self._is_expecting_messages = True

    async def serve(self) -> None:
        unsubscribe = self._agent.subscribe(self._handle_event)
        try:
            with self._store.subscribe() as subscription:
                while True:
                    with suppress(TravisError):  # the session or the store is busy; retry
                        await self._deliver_messages()
                    await subscription.wait_async(_POLL_SECONDS)
        finally:
            unsubscribe()
            self._keep_alive_stack.close()
            with trio.CancelScope(shield=True):
                await self._acknowledge_saved_messages()

    def _handle_event(self, event: events.Event) -> None:
        if isinstance(event, events.CompactionEnd) and event.result:
            # From the last poll, so that the next request has it without waiting for the store.
            self._is_task_list_due = True
            self._queue_task_list_if_due()
        elif isinstance(event, events.SessionSwitched):
            self._delivered_message_ids.clear()
            self._task_list = None
        elif isinstance(event, events.MessageEnd) and _is_notification(event.message):
            self._saved_message_ids += event.message.details
            self._store.notify_subscribers()

    def _queue_task_list_if_due(self) -> None:
        if self._is_task_list_due and self._task_list is not None:
            self._is_task_list_due = False
            if self._task_list:
                message = CustomMessage(_NOTIFICATION_TYPE, self._task_list, False, [])
                self._agent.post(session_requests.AppendMessage(message))

    async def load_task_list(self) -> str:
        """Return the session's tasks as text, and cache it for use after a compaction."""
        task_views = await trio.to_thread.run_sync(
            self.orchestrator.list_session_task_views, self._agent.session_state.log.id
        )
        self._task_list = format_task_list(task_views)
        self._queue_task_list_if_due()
        return self._task_list

    async def _acknowledge_saved_messages(self) -> None:
        if message_ids := self._saved_message_ids.copy():
            await self._async_store.run(_acknowledge_messages, message_ids)
            del self._saved_message_ids[: len(message_ids)]

    async def _deliver_messages(self) -> None:
        self._is_expecting_messages, initial_event = True, self._changed_event
        await self._acknowledge_saved_messages()
        unread_messages, is_expecting_messages = await self._async_store.run(
            _poll_messages, self._agent.session_state.log.id
        )
        await self.load_task_list()
        messages = [
            message for message in unread_messages if message.id not in self._delivered_message_ids
        ]
        if any(message.kind in _NOTIFYING_KINDS for message in messages):
            logged_ids = self._find_logged_message_ids()
            self._saved_message_ids += [
                message.id for message in messages if message.id in logged_ids
            ]
            await self._acknowledge_saved_messages()
            await self._send_notification(
                [message for message in messages if message.id not in logged_ids]
            )
        if initial_event is self._changed_event:  # otherwise a tool acted during this poll
            self._is_expecting_messages = is_expecting_messages
            if not is_expecting_messages:
                self._keep_alive_stack.close()
        self._wake_waiters()

    def _find_logged_message_ids(self) -> set[str]:
        entries = self._agent.session_state.log.get_active_branch()
        return {
            *entry["details"] for entry in entries if entry.get("customType") == _NOTIFICATION_TYPE
        }

    async def _send_notification(self, messages: Sequence[Message]) -> None:
        notifying_messages = [message for message in messages if message.kind in _NOTIFYING_KINDS]
        if not notifying_messages:
            return
        # A worker's report is unverified, so it is delivered only with its task's verdict.
        finished_task_ids = {message.task_id for message in messages if message.kind == "verdict"}
        message_ids = [
            message.id
            for message in messages
            if message.kind in _NOTIFYING_KINDS or message.task_id in finished_task_ids
        ]
        texts = [
            await self._async_store.run(format_notification, message)
            for message in notifying_messages
        ]
        notification = CustomMessage(_NOTIFICATION_TYPE, "\n\n".join(texts), details=message_ids)
        await self._agent.send([notification], "steer")
        self._delivered_message_ids.update(message_ids)

    def _wake_waiters(self) -> None:
        self._changed_event.set()
        self._changed_event = trio.Event()

    def request_poll(self) -> None:
        """Poll the store now, because a tool may have changed which messages to expect."""
        self.keep_agent_alive()
        self._wake_waiters()
        self._store.notify_subscribers()

    async def wait_for_message(self) -> bool:
        """Return True when a message is queued for the running turn, or False if none will be."""
        while not self._agent.session_state.steering:
            if not self._is_expecting_messages:
                return False
            with trio.move_on_after(_POLL_SECONDS):  # steering by the user sets no event
                await self._changed_event.wait()
        return True


def _acknowledge_messages(store: Store, message_ids: Sequence[str]) -> None:
    with suppress(TravisError), store.write_transaction():
        for message_id in message_ids:
            delivery.acknowledge_message(store, message_id)


def _poll_messages(store: Store, session_id: str) -> tuple[list[Message], bool]:
    """Return (the unread messages of the session's supervised runs, whether more are expected)."""
    unread_messages, is_expecting_messages = list[Message](), False
    for run in store.find(Run, coordinator_session_id=session_id):
        task = store.find_last(Task, run_id=run.id)
        if not (run.jobs and task and task.definition.mode == "supervised"):
            continue
        if run.conducting:
            recovery.reconcile_run(store, run.id)
        with store.read_transaction():
            unread_messages += delivery.list_unread_messages(store, run.id, held_by=None)
            held_messages = delivery.list_unread_messages(store, run.id, limit=1, held_by=NOT_NULL)
            task_views = views.build_run_view(store, run).tasks if run.conducting else []
        states = {view.state for view in task_views}
        is_about_to_start = "queued" in states and "question" not in states
        if held_messages or is_about_to_start or states & {"waiting", *ACTIVE_VIEW_STATES}:
            is_expecting_messages = True
    return unread_messages, is_expecting_messages
