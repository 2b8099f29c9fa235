"""Read a worker's dispatches and messages from the store, and run its turns.

The loop keeps no state that the store and the agent's session lack, so it resumes from those two
after a crash.
"""

from contextlib import suppress

import msgspec
import trio

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.git import GitError
from travis.mailbox import transitions
from travis.mailbox.actor_mailbox import ActorDownError
from travis.mailbox.async_store import AsyncStore
from travis.mailbox.records import Dispatch, Message, Prompt, Run, Worker
from travis.mailbox.states import LIVE_WORKER_STATES, OPEN_DISPATCH_STATES, WORKING_DISPATCH_STATES
from travis.supervisor.tree import ChildContext
from travis.workers.git.history import list_recent_subjects
from travis.workers.git.workspace import IsolatedWorktree
from travis.workers.git.worktrees import WorkspaceRemovedError
from travis.workers.lifecycle import conductor_launcher, liveness
from travis.workers.process import edit_conflicts
from travis.workers.process.takeover import build_takeover_inputs
from travis.workers.process.worktree_setup import read_setup_notice, set_up_worktree
from travis.workers.runners.base import InputMessage, Runner, Suspension, TurnResult
from travis.workers.runners.context import WorkerContext
from travis.workers.tasks import baseline_failures, commit_messages, prompts
from travis.workers.tasks.views import get_disk_warning
lazy from travis.workers.operations.switch_agent import switch_to_fallback

_POLL_SECONDS = 1
_CONFLICT_POLL_SECONDS = 2


def _to_input_message(message: Message) -> InputMessage:
    if message.kind == "steer":
        return InputMessage(message.id, message.payload["text"])
    return InputMessage(message.id, prompts.format_prompt(msgspec.convert(message.payload, Prompt)))


class DispatchLoop:
    """The synchronous methods query the store, and run in a thread."""

    def __init__(self, context: WorkerContext, runner: Runner, exit_event: trio.Event) -> None:
        self._context = context
        self._store = context.store
        self._runner = runner
        self._exit_event = exit_event
        self._is_in_turn = False
        self._delivered_message_ids: set[str] = set()

    async def run(self, child_context: ChildContext) -> None:
        self._is_in_turn = False  # a restart interrupts the turn
        self._delivered_message_ids.clear()
        with self._store.subscribe(self._context.worker.id) as subscription:
            async with trio.open_nursery() as nursery:
                child_context.mark_ready()
                while True:
                    try:
                        await self._run_iteration(nursery)
                    except TravisError as error:  # may be transient, such as a full disk
                        self._context.log_activity("error", str(error))
                    await subscription.wait_async(_POLL_SECONDS)

    async def _run_iteration(self, nursery: trio.Nursery) -> None:
        was_in_turn = self._is_in_turn
        worker, dispatch = await trio.to_thread.run_sync(self._poll_state, not was_in_turn)
        if (
            worker.status not in LIVE_WORKER_STATES
            or worker.generation != self._context.worker.generation
        ):
            self._exit_event.set()
        elif was_in_turn:
            for message in await trio.to_thread.run_sync(self._read_new_inputs):
                if self._is_in_turn and message.id not in self._delivered_message_ids:
                    self._delivered_message_ids.add(message.id)
                    self._context.log_activity("prompt", message.text)
                    await self._runner.steer(message)
            # The notice must not precede the task's prompt.
            has_task_prompt = self._context.inbox.is_consumed(self._context.reporter.task.id)
            if self._is_in_turn and has_task_prompt and self._runner.accepts_notices:
                for notice in await trio.to_thread.run_sync(self._read_baseline_notice):
                    await self._runner.add_notice(notice)
                    self._context.log_activity("prompt", notice.text)
        elif dispatch and dispatch.status in WORKING_DISPATCH_STATES:
            self._is_in_turn = True
            nursery.start_soon(self._run_turn)

    def _poll_state(self, is_idle: bool) -> tuple[Worker, Dispatch | None]:
        """Return the worker and its open dispatch. If `is_idle`, accept a new dispatch first."""
        store, context = self._store, self._context
        conductor_launcher.ensure_conductor(store, store.get(Run, context.worker.run_id))
        worker = store.get(Worker, context.worker.id)
        dispatch = store.find_last(Dispatch, worker_id=worker.id, status=OPEN_DISPATCH_STATES)
        if not is_idle:
            return worker, dispatch
        is_live = worker.status in LIVE_WORKER_STATES
        if is_live and dispatch and dispatch.id != context.active_dispatch_id:
            try:
                context.accept_dispatch(dispatch)
            except (GitError, WorkspaceRemovedError) as error:
                problem = f"The workspace is unusable: {error}"
                liveness.report_problem(store, dispatch.task_id, problem)
                transitions.close_dispatch(store, dispatch.id, "fail")
            dispatch = store.get(Dispatch, dispatch.id)
        elif worker.in_turn and not (dispatch and dispatch.status in WORKING_DISPATCH_STATES):
            transitions.end_turn(store, worker.id)
        return worker, dispatch

    def _read_new_inputs(self) -> list[InputMessage]:
        """Acknowledge the consumed messages, and return the unread ones."""
        inbox = self._context.inbox
        inbox.acknowledge_consumed()
        return list(map(_to_input_message, inbox.list_unread(self._context.reporter.dispatch.id)))

    def _read_baseline_notice(self) -> list[InputMessage]:
        """Return the notice of what fails on the base, unless the agent has already received it."""
        context = self._context
        task_id = context.reporter.task.id
        notice_id = f"{task_id}-baseline"
        if notice_id in self._delivered_message_ids or context.inbox.is_consumed(notice_id):
            return []
        failures = baseline_failures.load_failures(self._store, context.worker.id, task_id)
        if not failures:
            return []
        return [InputMessage(notice_id, prompts.format_baseline_notice(failures))]

    def _needs_commit_message(self) -> bool:
        task = self._context.reporter.task
        is_agent = self._runner.reporting_instructions
        return bool(is_agent and task.launch and task.base and not task.definition.merges)

    def _format_reporting_instructions(self) -> str:
        runner, context = self._runner, self._context
        if not self._needs_commit_message():
            return runner.reporting_instructions
        subjects = list_recent_subjects(
            context.worker.launch.repository, str(context.reporter.task.base)
        )
        request = commit_messages.format_description_instructions(subjects, runner.has_report_tool)
        return f"{request}\n\n{runner.reporting_instructions}"

    def _build_turn_inputs(self) -> list[InputMessage]:
        context, runner = self._context, self._runner
        task, dispatch = context.reporter.task, context.reporter.dispatch
        withheld_names = [name for name in context.withheld_names if name not in runner.key_names]
        baseline_path = baseline_failures.get_failures_path(self._store, context.worker.id, task.id)
        task_prompt = prompts.format_task_prompt(
            task,
            context.worker,
            self._format_reporting_instructions(),
            withheld_names,
            setup_notice=read_setup_notice(context),
            sandbox_level=runner.sandbox,
            has_report_tool=runner.has_report_tool,
            baseline_path=None if runner.accepts_notices else baseline_path,
        )
        dispatch_prompt = prompts.format_dispatch_prompt(task, dispatch)
        if dispatch_prompt and dispatch.round > 1 and self._needs_commit_message():
            reminder = commit_messages.format_follow_up_instructions(runner.has_report_tool)
            dispatch_prompt += f"\n\n{reminder}"
        initial_inputs = [
            InputMessage(task.id, task_prompt),
            *build_takeover_inputs(context),
            InputMessage(dispatch.id, dispatch_prompt),
        ]
        inputs = [
            message
            for message in initial_inputs
            if message.text
            and not (runner.retains_history and context.inbox.is_consumed(message.id))
        ]
        inputs += self._read_new_inputs()
        inputs = inputs or [InputMessage("", prompts.RESUME_PROMPT)]
        return inputs + self._read_baseline_notice()

    async def _run_turn(self) -> None:
        turn_result = await self._context.budget_tracker.run_turn(self._run_watched_turn)
        self._delivered_message_ids.clear()
        has_failed = turn_result.error and not self._context.budget_tracker.is_turn_cancelled
        if turn_result.suspension:
            await trio.to_thread.run_sync(self._suspend_worker, turn_result.suspension)
        elif has_failed and (disk_warning := get_disk_warning(self._store)):
            await self._wait_for_disk_space(disk_warning)  # the turn is then repeated
        else:
            while not await trio.to_thread.run_sync(self._end_turn, turn_result):
                await trio.sleep(_POLL_SECONDS)
        self._is_in_turn = False
        self._store.notify_subscribers(self._context.worker.id)

    async def _run_watched_turn(self) -> TurnResult:
        turn_result = TurnResult()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._watch_workspace, nursery.cancel_scope)
            turn_result = await self._invoke_runner()
            nursery.cancel_scope.cancel()
        return turn_result

    async def _wait_for_disk_space(self, disk_warning: str) -> None:
        task_id = self._context.reporter.task.id
        with suppress(TravisError):
            await AsyncStore(self._store).run(liveness.report_problem, task_id, disk_warning)
        while get_disk_warning(self._store):
            await trio.sleep(_POLL_SECONDS)

    async def _invoke_runner(self) -> TurnResult:
        try:
            if workspace := self._context.git_workspace:
                await trio.to_thread.run_sync(workspace.begin_turn)
            await set_up_worktree(self._context)
            inputs = await trio.to_thread.run_sync(self._build_turn_inputs)
            self._delivered_message_ids.update(message.id for message in inputs)
            for message in inputs:
                self._context.log_activity("prompt", message.text)
            turn_result = await self._runner.run_turn(inputs)
        except ActorDownError:
            raise
        except (TravisError, OSError) as error:
            return TurnResult(error=str(error))
        if not turn_result.error:
            self._context.inbox.mark_consumed(message.id for message in inputs)
        return turn_result

    async def _watch_workspace(self, turn_scope: trio.CancelScope) -> None:
        """Record the changed paths periodically, and end the turn if the workspace is removed."""
        while workspace := self._context.git_workspace:
            await trio.sleep(_CONFLICT_POLL_SECONDS)
            try:
                workspace.require_intact()
            except WorkspaceRemovedError:
                turn_scope.cancel()  # the inferred report names the cause
            with suppress(TravisError):
                await trio.to_thread.run_sync(self._record_changed_paths)

    def _record_changed_paths(self) -> None:
        context = self._context
        if isinstance(workspace := context.git_workspace, IsolatedWorktree):
            task = context.reporter.task
            edit_conflicts.record_changed_paths(
                self._store, context.worker, task, workspace.repository
            )

    def _release_workspace(self) -> None:
        if workspace := self._context.git_workspace:
            with suppress(TravisError, OSError):  # the report names what is wrong with it
                workspace.end_turn()

    def _suspend_worker(self, suspension: Suspension) -> None:
        """Stop the worker, and leave its dispatch open. If that fails, the turn is repeated."""
        context = self._context
        try:
            context.budget_tracker.flush()
            self._release_workspace()
            context.inbox.acknowledge_consumed()
            if suspension.action == "fall_back":
                switch_to_fallback(self._store, context.task_id, suspension.reason)
            else:
                transitions.stop_worker(self._store, context.worker.id)
        except TravisError as error:
            context.log_activity("error", str(error))

    def _end_turn(self, turn_result: TurnResult) -> bool:
        """Report for an agent that did not. Return False if the store is unavailable."""
        context = self._context
        try:
            context.budget_tracker.flush()
            self._release_workspace()
            dispatch = self._store.get(Dispatch, context.reporter.dispatch.id)
            # Steering or an answer that arrived too late for this turn causes another turn.
            needs_another_turn = self._read_new_inputs() and not turn_result.error
            if dispatch.status in WORKING_DISPATCH_STATES and not needs_another_turn:
                context.reporter.report_inferred_result(turn_result)
            self._record_changed_paths()
            transitions.end_turn(self._store, context.worker.id)
        except TravisError as error:
            context.log_activity("error", str(error))
            return error.code != ErrorCode.STORE_UNAVAILABLE
        return True
