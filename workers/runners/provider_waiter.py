"""Repeat a worker's request after a rate limit or an outage, on the schedule in the store."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NoReturn

import trio
from msgspec.structs import replace

from travis.actors.core.model_actor import RetrySettings
from travis.actors.providers.limits import describe_excessive_wait
from travis.callbacks import ignore
from travis.error_codes import ErrorCode
from travis.errors import TravisError, unwrap_exception_group
from travis.mailbox.async_store import AsyncStore
from travis.mailbox.records import LaunchConfig, Run, Task, TaskWait
from travis.workers.paths import hash_text
from travis.workers.runners.base import Suspension
from travis.workers.runners.context import WorkerContext
from travis.workers.tasks import wait_policy, waits
from travis.workers.tasks.wait_text import describe_limit, describe_wait
from travis.workers.tasks.waits import LimitFailure, Requester

# Sends the request, and returns None unless a limit failed it. It calls its argument as soon as it
# knows that the provider serves it.
type Attempt = Callable[[Callable[[], None]], Awaitable[LimitFailure | None]]

_POLL_SECONDS = 1
# An external agent retries by itself, for minutes. A probe that takes longer is working time, and
# ends the wait of an agent that prints no events. Ending it sooner would restart `--max-wait`.
_MAX_UNCOUNTED_PROBE_SECONDS = 600


def get_account_digest(*identifiers: str) -> str:
    """Return the id under which tasks share a wait. It does not reveal a key in `identifiers`."""
    return hash_text("\0".join(("provider account", *identifiers)))[:24]


class ProviderWaiter:
    """Unless `is_observable`, an attempt cannot report that the provider serves it."""

    def __init__(self, context: WorkerContext, is_observable: bool = True) -> None:
        self._context = context
        self._store = AsyncStore(context.store)
        self._is_observable = is_observable
        self._reached_accounts: set[str] = set()
        self._lock = trio.Lock()  # a task has one wait at a time
        retry_settings = context.project.get("retry", RetrySettings, RetrySettings())
        launch = context.worker.launch
        self.policy = wait_policy.WaitPolicy(
            base_delay_seconds=retry_settings.base_delay_ms / 1000,
            max_wait_seconds=retry_settings.get_max_wait_seconds(launch.max_wait_seconds),
            release_after_seconds=context.settings.release_after_seconds,
            fallback_after_seconds=context.settings.fallback_after_seconds,
        )

    @property
    def is_enabled(self) -> bool:
        """Whether there is time to wait or a fallback. Otherwise `call` makes one attempt."""
        return bool(self.policy.max_wait_seconds or self._context.worker.launch.fallbacks)

    async def call(self, account: str, model: str, attempt: Attempt) -> None:
        """Call `attempt` until no limit fails it, or until waiting cannot help.

        Raise `wait_limit_reached` if the wait would be too long. To release the worker or to switch
        to a fallback, this suspends the turn and does not return.
        """
        requester = Requester(self._context.task_id, account, model)
        async with self._lock:
            if not self.is_enabled:
                await attempt(ignore)
                return
            while await self._run_attempt(requester, attempt):
                pass

    async def _run_attempt(self, requester: Requester, attempt: Attempt) -> bool:
        """Wait for permission, and call `attempt`. Return whether it must be repeated."""
        is_probe = await self._wait_for_permission(requester)
        if is_probe:
            failure, is_probe = await self._run_probe(requester, attempt)
        else:
            failure = await attempt(ignore)
        if failure and failure.limit.kind == "unreachable":
            if not (is_probe or await self._was_reached(requester)):
                return False
            failure = replace(failure, limit=replace(failure.limit, kind="outage"))
        if failure is None or failure.limit.kind == "no_credit":
            await self._record_response(requester, is_probe)
            if failure:
                await self._fall_back_if_possible(failure)
            return False
        await self._store.run(
            waits.record_failure,
            requester,
            failure,
            time.time(),
            is_probe=is_probe,
            base_delay_seconds=self.policy.base_delay_seconds,
        )
        return True

    async def _run_probe(
        self, requester: Requester, attempt: Attempt
    ) -> tuple[LimitFailure | None, bool]:
        """Return (the result of `attempt`, whether the wait is still in effect)."""
        progress_event, is_waiting = trio.Event(), True

        async def end_wait_on_progress() -> None:
            nonlocal is_waiting
            with (
                self._context.budget_tracker.pause_clock(),
                trio.move_on_after(_MAX_UNCOUNTED_PROBE_SECONDS),
            ):
                await progress_event.wait()
            if self._is_observable:
                await progress_event.wait()
            await self._record_response(requester, is_probe=True)
            is_waiting = False

        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(end_wait_on_progress)
                failure = await attempt(progress_event.set)
                nursery.cancel_scope.cancel()
        except ExceptionGroup as group:  # callers handle the errors of `attempt` by their type
            raise unwrap_exception_group(group) from None
        return failure, is_waiting

    async def _record_response(self, requester: Requester, is_probe: bool) -> None:
        if is_probe or requester.account not in self._reached_accounts:
            self._reached_accounts.add(requester.account)
            with suppress(TravisError):  # the reply must not be lost; the next request probes again
                await self._store.run(
                    waits.record_response, requester, time.time(), is_probe=is_probe
                )
        if is_probe:
            self._context.log_activity("status", f"The wait for {requester.model} is over.")

    async def _was_reached(self, requester: Requester) -> bool:
        run = await self._store.get(Run, self._context.worker.run_id)
        return await self._store.run(waits.was_reached_since, requester.account, run.created_at)

    async def _wait_for_permission(self, requester: Requester) -> bool:
        """Return once `requester` may send a request. Return whether that request is a probe."""
        context, last_retry_time = self._context, None
        permission = await self._request_permission(requester)
        if isinstance(permission, TaskWait):
            with (
                context.store.subscribe(requester.task_id) as subscription,
                context.budget_tracker.pause_clock(),
            ):
                while isinstance(permission, TaskWait):
                    await self._act_on_wait(permission, permission.retry_at != last_retry_time)
                    last_retry_time = permission.retry_at
                    remaining_seconds = max(0, permission.wake_at - time.time())
                    await subscription.wait_async(min(remaining_seconds, _POLL_SECONDS))
                    permission = await self._request_permission(requester)
        return permission == "probe"

    async def _request_permission(self, requester: Requester) -> str | TaskWait:
        return await self._store.run(
            waits.request_permission, requester, time.time(), self._is_observable
        )

    async def _act_on_wait(self, wait: TaskWait, is_new: bool) -> None:
        context, launch, policy = self._context, await self._load_restart_launch(), self.policy
        if launch and launch.max_wait_seconds is not None:
            policy = replace(policy, max_wait_seconds=launch.max_wait_seconds)
        action = wait_policy.select_wait_action(
            wait,
            policy,
            time.time(),
            has_fallback=bool(launch and launch.fallbacks),
            # A replica's wait ends with its worker, which would restart the limit on waiting.
            can_release=launch is not None and not context.worker.slot,
        )
        if action == "fail":
            excess_text = describe_excessive_wait(wait.retry_at, policy.max_wait_seconds)
            raise TravisError(ErrorCode.WAIT_LIMIT_REACHED, f"{wait.message} {excess_text}")
        if action == "fall_back":
            context.log_activity("error", wait.message)
            await self._suspend_turn(Suspension("fall_back", describe_limit(wait.kind)))
        if is_new:
            context.log_activity("error", f"{wait.message} {describe_wait(wait)}")
            if wait_policy.is_long_wait(wait, policy):
                await self._store.run(
                    waits.notify_once, context.task_id, describe_wait(wait), time.time()
                )
        if action == "release":
            await self._suspend_turn(Suspension("release", describe_limit(wait.kind)))

    async def _fall_back_if_possible(self, failure: LimitFailure) -> None:
        if (launch := await self._load_restart_launch()) and launch.fallbacks:
            self._context.log_activity("error", failure.message)
            await self._suspend_turn(Suspension("fall_back", describe_limit(failure.limit.kind)))

    async def _load_restart_launch(self) -> LaunchConfig | None:
        """Return the launch with which the conductor would restart this worker, if it would.

        `resume` may have changed it since the worker started.
        """
        context = self._context
        return (await self._store.get(Task, context.task_id)).launch if context.can_report else None

    async def _suspend_turn(self, suspension: Suspension) -> NoReturn:
        self._context.budget_tracker.suspend_turn(suspension)
        await trio.sleep_forever()
