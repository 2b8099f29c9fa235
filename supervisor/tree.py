"""Supervisor trees on trio.

A child is an async function that calls `ChildContext.mark_ready()` once it can serve. A stop
request cancels it. Clean-up that must await runs in `ChildContext.get_cleanup_scope()`, which is
cancelled after the child's `shutdown_timeout`.
"""

import math
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import Any

import msgspec
import trio

from travis.callbacks import ignore
from travis.error_codes import ErrorCode
from travis.errors import TravisError, unwrap_exception_group
from travis.mailbox.actor_mailbox import Mailbox, Request
from travis.supervisor.restart_policy import ExitReason, RestartPolicy, RestartType, plan_restart

BRUTAL_KILL = 0.0


class Shutdown(Exception):
    """An intentional exit, such as that of a supervisor that exceeds its restart intensity."""


class ChildContext:
    """One run of one child."""

    def __init__(self) -> None:
        self.error: BaseException | None = None
        self._is_ready = False
        self._ready_or_exited = trio.Event()
        self._exited = trio.Event()
        # Shielded, so that children stop in the supervisor's order and not all at once.
        self._stop_scope = trio.CancelScope(shield=True)
        self._kill_scope = trio.CancelScope(shield=True)

    def mark_ready(self) -> None:
        self._is_ready = True
        self._ready_or_exited.set()

    def get_cleanup_scope(self) -> trio.CancelScope:
        return self._kill_scope

    def _request_stop(self, timeout_seconds: float) -> None:
        self._kill_scope.deadline = min(
            self._kill_scope.deadline, trio.current_time() + timeout_seconds
        )
        self._stop_scope.cancel()

    def _get_exit_reason(self) -> ExitReason:
        if isinstance(self.error, Shutdown) and self._is_ready:
            return "shutdown"
        return "abnormal" if self.error else "normal"


class ChildSpec(msgspec.Struct, frozen=True):
    id: str
    run: Callable[[ChildContext], Awaitable[object]]
    restart: RestartType = "permanent"
    shutdown_timeout: float = 5
    mailbox: Mailbox[Any] | None = None
    subtree: Supervisor | None = None


def make_actor_spec(
    name: str, mailbox: Mailbox[Any], handler: Callable[[Any], Awaitable[object]]
) -> ChildSpec:
    """Return the spec of a child that passes each message in `mailbox` to `handler`."""

    async def run(child_context: ChildContext) -> None:
        child_context.mark_ready()
        await mailbox.serve(handler)

    return ChildSpec(name, run, mailbox=mailbox)


class CrashReport(msgspec.Struct, frozen=True):
    child_id: str
    error: BaseException
    last_message: object


class SupervisorNode(msgspec.Struct, frozen=True, rename="camel"):
    id: str
    running: bool
    restarts: int = 0
    last_error: str | None = None
    mailbox_depth: int | None = None
    mailbox_capacity: int | None = None
    children: list[SupervisorNode] = []


class _ChildState(msgspec.Struct):
    spec: ChildSpec
    child_context: ChildContext | None = None
    restart_count: int = 0
    last_error: str | None = None


class _ChildExited(msgspec.Struct, frozen=True):
    child: _ChildState
    child_context: ChildContext


class _AddChild(Request[None], frozen=True):
    spec: ChildSpec


class Supervisor:
    def __init__(
        self,
        name: str,
        children: Sequence[ChildSpec] = (),
        policy: RestartPolicy | None = None,
        on_crash: Callable[[CrashReport], object] = ignore,
    ) -> None:
        if duplicate_ids := [
            child_id for child_id, count in Counter(c.id for c in children).items() if count > 1
        ]:
            raise ValueError(f"Supervisor {name} has two children with id {duplicate_ids[0]}")
        self.name = name
        self._static_specs = children
        self._policy = policy or RestartPolicy()
        self._on_crash = on_crash
        self._inbox: Mailbox[_ChildExited | _AddChild] = Mailbox(name)
        self._children: dict[str, _ChildState] = {}
        self._restart_times: list[float] = []

    def as_child(self, restart: RestartType = "permanent") -> ChildSpec:
        return ChildSpec(self.name, self.run, restart, math.inf, self._inbox, subtree=self)

    def __contains__(self, child_id: str) -> bool:
        return child_id in self._children

    async def add(self, spec: ChildSpec) -> None:
        """Start the child `spec`. It is not started again if this supervisor restarts."""
        await self._inbox.ask(_AddChild(spec), math.inf)

    def snapshot(self) -> list[SupervisorNode]:
        return [
            SupervisorNode(
                spec.id,
                running=child.child_context is not None
                and not child.child_context._exited.is_set(),
                restarts=child.restart_count,
                last_error=child.last_error,
                mailbox_depth=spec.mailbox.depth if spec.mailbox else None,
                mailbox_capacity=spec.mailbox.capacity if spec.mailbox else None,
                children=spec.subtree.snapshot() if spec.subtree else [],
            )
            for child in self._children.values()
            for spec in [child.spec]
        ]

    async def run(self, child_context: ChildContext) -> None:
        self._children = {spec.id: _ChildState(spec) for spec in self._static_specs}
        self._restart_times = []
        async with trio.open_nursery() as self._nursery:
            try:
                for child in self._children.values():
                    if error := await self._start_child(child):
                        raise error
                child_context.mark_ready()
                await self._inbox.serve(self._handle_message)
            finally:
                await self._shut_down(child_context)
                self._nursery.cancel_scope.cancel()

    async def _handle_message(self, message: _ChildExited | _AddChild) -> None:
        if isinstance(message, _AddChild):
            await self._add_child(message.spec)
        # Ignore the exit of a run that has since been stopped or replaced.
        elif message.child.child_context is message.child_context:
            await self._handle_child_exit(message.child.spec.id, message.child_context)

    async def _add_child(self, spec: ChildSpec) -> None:
        if spec.id in self._children:
            raise TravisError(ErrorCode.DUPLICATE_CHILD, f"{self.name} already has {spec.id}.")
        child = self._children[spec.id] = _ChildState(spec)
        if error := await self._start_child(child):
            child.child_context = None
            self._remove_child(child)
            raise TravisError(ErrorCode.CANNOT_START, str(error)) from error

    async def _handle_child_exit(self, exited_child_id: str, child_context: ChildContext) -> None:
        restart_types = {child_id: child.spec.restart for child_id, child in self._children.items()}
        self._restart_times, steps = plan_restart(
            self._policy,
            restart_types,
            self._restart_times,
            exited_child_id,
            child_context._get_exit_reason(),
            trio.current_time(),
        )
        should_start = True
        for step in steps:
            child = self._children[step.child_id]
            match step.action:
                case "stop":
                    await self._stop_children([child])
                case "start" if should_start:
                    child.restart_count += 1
                    # A failed start is one more exit, handled after the requests now waiting.
                    should_start = await self._start_child(child) is None
                case "close":
                    self._close_mailbox(child)
                case "remove":
                    self._remove_child(child)
                case "shut_down":
                    raise Shutdown(
                        f"{exited_child_id} keeps failing: {child_context.error!r}"
                    ) from child_context.error

    async def _start_child(self, child: _ChildState) -> BaseException | None:
        """Start `child` and wait until it is ready. Return its error if it exits before that."""
        child_context = child.child_context = ChildContext()
        if child.spec.mailbox:
            child.spec.mailbox.open()
        self._nursery.start_soon(self._run_child, child, child_context, name=child.spec.id)
        await child_context._ready_or_exited.wait()
        return None if child_context._is_ready else child_context.error

    async def _run_child(self, child: _ChildState, child_context: ChildContext) -> None:
        spec = child.spec
        try:
            with child_context._stop_scope:
                await spec.run(child_context)
        except Exception as error:
            child_context.error = unwrap_exception_group(error)
            child.last_error = repr(child_context.error)
            if child_context._is_ready and child_context._get_exit_reason() == "abnormal":
                self._on_crash(
                    CrashReport(
                        spec.id, child_context.error, spec.mailbox and spec.mailbox.last_message
                    )
                )
        finally:
            child_context._exited.set()
            child_context._ready_or_exited.set()
        if child.child_context is child_context:
            await self._inbox.tell(_ChildExited(child, child_context))

    async def _stop_children(
        self, children: Iterable[_ChildState], timeout_seconds: float = math.inf
    ) -> None:
        running_children = [
            (child, child.child_context) for child in children if child.child_context
        ]
        for child, child_context in running_children:
            child_context._request_stop(min(timeout_seconds, child.spec.shutdown_timeout))
        for child, child_context in running_children:
            await child_context._exited.wait()
            child.child_context = None

    async def _shut_down(self, child_context: ChildContext) -> None:
        children = list(reversed(self._children.values()))
        stop_concurrently = self._policy.strategy == "simple_one_for_one"
        with child_context.get_cleanup_scope():
            for group in [children] if stop_concurrently else [[child] for child in children]:
                await self._stop_children(group)
        with trio.CancelScope(shield=True):
            await self._stop_children(children, timeout_seconds=BRUTAL_KILL)
        for child in children:
            self._remove_child(child)

    def _remove_child(self, child: _ChildState) -> None:
        self._close_mailbox(child)
        del self._children[child.spec.id]

    def _close_mailbox(self, child: _ChildState) -> None:
        if child.spec.mailbox:
            child.spec.mailbox.close()


@asynccontextmanager
async def run_supervisor(root: Supervisor) -> AsyncIterator[Supervisor]:
    """Run `root` during the block. Raise `crashed` if it exceeds its restart intensity."""
    child_context = ChildContext()

    async def run_root() -> None:
        with child_context._stop_scope:
            await root.run(child_context)

    root._inbox.open()
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run_root)
            try:
                await child_context._ready_or_exited.wait()
                yield root
            finally:
                child_context._request_stop(math.inf)
    except BaseExceptionGroup as group:
        error = unwrap_exception_group(group)
        if isinstance(error, Shutdown):
            raise TravisError(ErrorCode.CRASHED, f"Stopped because {error}") from error
        raise error from error.__cause__
    finally:
        root._inbox.close()
