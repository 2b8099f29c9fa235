"""The session actor. It runs one task at a time: a turn or an operation.

The task is a child of the actor, not a message handler, so the actor keeps handling messages
such as `Abort` and `Steer` while the task runs.
"""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import trio

from travis.actors.core import session_requests as requests
from travis.actors.core.agent_loop import Turn
from travis.actors.core.session_state import HistoryCompactor, SessionState
from travis.actors.types.events import AgentSettled, SessionNamed
from travis.actors.types.messages import AssistantMessage, Message
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.mailbox.actor_mailbox import ActorDownError, Future, Mailbox
from travis.supervisor.tree import ChildContext, ChildSpec
lazy from travis.actors.core.session_operations import apply_model_change, run_operation


class ActivityTracker:
    """Counts the work in progress, so that a caller can wait until the agent is idle."""

    def __init__(self) -> None:
        self.last_reply: Future[AssistantMessage] | None = None
        self.is_busy = False  # a turn or an operation is running
        self.is_turn_running = False
        self._hold_count = 0
        self._released = trio.Event()

    @contextmanager
    def hold(self) -> Iterator[None]:
        self._hold_count += 1
        try:
            yield
        finally:
            self._hold_count -= 1
            self._released.set()

    async def wait_for_release(self) -> None:
        """Wait until any `hold` block exits."""
        if self._released.is_set():
            self._released = trio.Event()
        await self._released.wait()

    async def wait_until_idle(self) -> None:
        while self._hold_count:
            await self.wait_for_release()


def create_session_actor(
    mailbox: Mailbox[requests.SessionRequest],
    state: SessionState,
    compactor: HistoryCompactor,
    activity: ActivityTracker,
) -> ChildSpec:
    is_restart = False

    async def run(child_context: ChildContext) -> None:
        nonlocal is_restart
        if is_restart:
            state.reload_history()
            state.defer_queued_messages()
            await state.save_pending_messages()
        is_restart = True
        async with trio.open_nursery() as nursery:
            child_context.mark_ready()
            await mailbox.serve(_SessionActor(state, compactor, activity, nursery).handle)

    return ChildSpec("session", run, mailbox=mailbox)


class _SessionActor:
    def __init__(
        self,
        state: SessionState,
        compactor: HistoryCompactor,
        activity: ActivityTracker,
        nursery: trio.Nursery,
    ) -> None:
        self._state, self._compactor, self._activity = state, compactor, activity
        self._nursery = nursery
        self._turn: Turn | None = None
        self._operation_scope = trio.CancelScope()
        # The reply to prompts that the running task will not answer.
        self._next_reply: Future[AssistantMessage] | None = None

    async def handle(self, request: requests.SessionRequest) -> object:
        with _translate_save_errors():
            match request:
                case requests.Prompt():
                    return self._handle_prompt(request)
                case requests.Steer():
                    return self._handle_steer(request)
                case requests.Withdraw(messages):
                    return self._withdraw_messages(messages)
                case requests.Abort():
                    return self._abort_task()
                case requests.AppendMessage(message):
                    await self._append_message(message)
                case requests.AppendEntry(entry_type, fields, sync):
                    entry = self._state.log.append(entry_type, **fields)
                    if sync:
                        await self._state.log.sync_in_thread()
                    return entry
                case requests.Rename(name):
                    self._state.log.append("session_info", name=name)
                    self._state.emit(SessionNamed(name or None))
                case requests.RecordSideRequest(event):
                    self._state.record_side_request(event)
                case requests.RefreshCredentials():
                    self._state.model_selection.refresh_credentials()
                case requests.SetModel() | requests.SetThinking() | requests.SetParams():
                    apply_model_change(request, self._state)
                case _:
                    return self._start_operation(request)
        return None

    def _make_busy_error(self) -> TravisError:
        task_name = "A turn" if self._turn else "A command"
        return TravisError(
            ErrorCode.BUSY_SESSION, f"{task_name} is running. Wait for it, or abort it."
        )

    def _handle_prompt(self, prompt: requests.Prompt) -> Future[AssistantMessage] | None:
        state, turn = self._state, self._turn
        if not self._activity.is_busy:
            return self._start_turn(prompt.messages, Future())
        is_turn_ending = turn is not None and (turn.aborted or turn.finished)
        if prompt.if_busy == "refuse" and not is_turn_ending:
            raise self._make_busy_error()
        queue = state.steering if prompt.if_busy == "steer" else state.follow_ups
        queue.extend(prompt.messages)
        state.emit_queue_update()
        if turn and not is_turn_ending:
            return self._activity.last_reply
        self._next_reply = self._next_reply or Future()
        return self._next_reply

    def _handle_steer(self, request: requests.Steer) -> bool:
        if not self._activity.is_busy:
            return False
        queue = self._state.follow_ups if request.is_follow_up else self._state.steering
        queue.append(request.message)
        return True

    async def _append_message(self, message: Message) -> None:
        self._state.pending_messages.append(message)
        if not self._activity.is_busy:
            await self._state.save_pending_messages()

    def _withdraw_messages(self, messages: Sequence[Message]) -> list[Message]:
        # By identity, because two prompts with the same text are equal.
        requested_ids = set(map(id, messages))
        withdrawn_messages: list[Message] = []
        for queue in (self._state.steering, self._state.follow_ups):
            withdrawn_messages += [message for message in queue if id(message) in requested_ids]
            queue[:] = [message for message in queue if id(message) not in requested_ids]
        if withdrawn_messages:
            self._state.emit_queue_update()
        return withdrawn_messages

    def _abort_task(self) -> bool:
        if self._turn:
            self._turn.abort()
        else:
            self._operation_scope.cancel()
        for abort_callback in self._state.hooks.abort:
            abort_callback()
        return self._activity.is_busy

    def _start_turn(self, messages: Sequence[Message], reply: Future[Any]) -> Future[Any]:
        turn = self._turn = Turn(self._state, self._compactor)
        self._activity.last_reply, self._activity.is_turn_running = reply, True
        return self._start_task(lambda: turn.run(messages), reply)

    def _start_operation(self, request: requests.OperationRequest) -> Future[Any]:
        if self._activity.is_busy:
            raise self._make_busy_error()
        self._operation_scope = trio.CancelScope()
        return self._start_task(lambda: self._run_operation(request), Future())

    def _start_task(self, task: Callable[[], Awaitable[Any]], result: Future[Any]) -> Future[Any]:
        self._activity.is_busy = True
        exit_stack = ExitStack()
        exit_stack.enter_context(self._activity.hold())
        self._nursery.start_soon(self._run_task, task, result, exit_stack)
        return result

    async def _run_operation(self, request: requests.OperationRequest) -> object:
        try:
            with self._operation_scope:
                return await run_operation(request, self._state, self._compactor)
        finally:
            await self._state.hooks.settle(None)
        raise TravisError(ErrorCode.ABORTED, "Aborted.")

    async def _run_task(
        self, task: Callable[[], Awaitable[Any]], result: Future[Any], exit_stack: ExitStack
    ) -> None:
        with exit_stack:
            try:
                with _translate_save_errors():
                    try:
                        value = await task()
                    finally:
                        await self._save_unanswered_messages()
                result.set_result(value)
            except TravisError as error:
                result.set_exception(error)
            except BaseException as error:
                for future in filter(None, (result, self._next_reply)):
                    future.set_exception(ActorDownError.from_exception("session", error))
                raise
            finally:
                self._activity.is_busy = self._activity.is_turn_running = False
            finished_turn, self._turn = self._turn, None
            next_reply, self._next_reply = self._next_reply, None
            if finished_turn:
                self._state.emit(AgentSettled())
            if next_reply:
                self._start_turn(self._state.drain_queues(), next_reply)

    async def _save_unanswered_messages(self) -> None:
        """Save what the finished task left behind, including messages that arrive meanwhile."""
        if self._turn:
            self._turn.finished = True
        while True:
            if not self._next_reply:
                self._state.defer_queued_messages()
            if not self._state.pending_messages:
                return
            await self._state.save_pending_messages()


@contextmanager
def _translate_save_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TravisError(ErrorCode.CANNOT_SAVE, f"Cannot save the session: {error}.") from None
