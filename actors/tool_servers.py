"""Supervise the servers that tools use, such as language and MCP servers."""

import importlib
import itertools
import subprocess
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec
import trio

from travis.actors.agent import Agent, AgentConfig
from travis.actors.commands.command import Command
from travis.actors.processes.manager import ProcessManager
from travis.actors.tools.base import Tool, ToolError
from travis.actors.types.events import Event, Notice, SessionSwitched
from travis.errors import unwrap_exception_group
from travis.mailbox.actor_mailbox import Future
from travis.redact import redact_all_secrets
from travis.settings import Project
from travis.supervisor import process
from travis.supervisor.restart_policy import RestartPolicy
from travis.supervisor.tree import ChildContext, ChildSpec, Supervisor

_STDERR_TAIL_BYTES = 1000
_EXIT_TIMEOUT_SECONDS = 0.5


class ToolServer[T]:
    """One run of a server. An exception is recorded in `failure` and does not propagate."""

    def __init__(self) -> None:
        self.is_alive = True
        self.failure = ""
        self._connection: Future[T] = Future()
        self._cancel_scope = trio.CancelScope()
        self._stopped = trio.Event()
        self._caller_scopes: set[trio.CancelScope] = set()

    async def call_when_ready[R](self, operation: Callable[[T], Awaitable[R]]) -> R:
        """Return `operation(connection)` once connected. Raise `ToolError` if the server stops."""
        if self.is_alive:
            with trio.CancelScope() as scope:
                self._caller_scopes.add(scope)
                try:
                    return await operation(await self._connection.wait())
                finally:
                    self._caller_scopes.discard(scope)
        raise ToolError(self.failure or "The server was stopped.")

    def stop(self, failure: str = "") -> None:
        if self.is_alive:
            self.is_alive, self.failure = False, redact_all_secrets(failure)
        for scope in (self._cancel_scope, *self._caller_scopes):
            scope.cancel()

    async def close(self) -> None:
        self.stop()
        await self.wait_until_stopped()

    async def wait_until_stopped(self) -> None:
        await self._stopped.wait()

    async def run(
        self, connection_context: AbstractAsyncContextManager[T], child_context: ChildContext
    ) -> None:
        child_context.mark_ready()
        try:
            with self._cancel_scope:
                async with connection_context as connection:
                    self._connection.set_result(connection)
                    await trio.sleep_forever()
        except Exception as group:
            error = unwrap_exception_group(group)
            self.stop(str(error) or type(error).__name__)
        finally:
            self.stop()
            self._stopped.set()


class ToolServerManager(ABC):
    """The servers of one tool. A subclass extends `reset_session` to clear its own state."""

    def __init__(self, name: str, project: Project) -> None:
        self.problems = self.load_definitions(project)
        self._supervisor = Supervisor(name, policy=RestartPolicy("simple_one_for_one"))
        self._id_counter = itertools.count(1)
        self._started_servers: list[ToolServer[Any]] = []

    @abstractmethod
    def load_definitions(self, project: Project) -> Sequence[str]:
        """Load the server definitions of `project`. Return an error for each invalid one."""

    @abstractmethod
    def get_tools(self) -> list[Tool]: ...

    @abstractmethod
    def get_commands(self) -> list[Command]: ...

    def register_feature(self, config: AgentConfig) -> AgentConfig:
        return config.extend_lists(
            tools=self.get_tools(), attachments=[self._attach], commands=[self.get_commands]
        )

    def _attach(self, agent: Agent) -> ChildSpec:
        def on_event(event: Event) -> None:
            if isinstance(event, SessionSwitched) and event.reason != "tree":
                self.reset_session()

        def report_problems() -> None:
            for problem in self.problems:
                agent.emit(Notice(problem))

        async def reload(_value: None) -> None:
            self.reset_session()  # first: the project may have lost its trust
            self.problems, registered_tools = (
                self.load_definitions(agent.config.project),
                agent.tools.registered,
            )
            registered_tools.update(
                {t.spec.name: t for t in self.get_tools() if t.spec.name in registered_tools}
            )
            report_problems()

        async def run(child_context: ChildContext) -> None:
            report_problems()
            await self._supervisor.run(child_context)

        agent.hooks.reload.append(reload)
        agent.subscribe(on_event, include_deltas=False)
        return msgspec.structs.replace(self._supervisor.as_child(), run=run)

    def reset_session(self) -> None:
        while self._started_servers:
            self._started_servers.pop().stop()

    async def start_server[T](
        self, name: str, connection_context: AbstractAsyncContextManager[T]
    ) -> ToolServer[T]:
        server: ToolServer[T] = ToolServer()
        self._started_servers = [
            *(other for other in self._started_servers if other.is_alive),
            server,
        ]
        child_id = f"{name}-{next(self._id_counter)}"
        with trio.CancelScope(shield=True):  # the caller must get the server to stop it
            await self._supervisor.add(
                ChildSpec(
                    child_id,
                    lambda child_context: server.run(connection_context, child_context),
                    "temporary",
                )
            )
        return server


async def import_in_thread(module_name: str) -> ModuleType:
    """Import the slow module `module_name` without blocking the event loop."""
    return await trio.to_thread.run_sync(importlib.import_module, module_name)


@asynccontextmanager
async def spawn_stdio_server(
    argv: Sequence[str], cwd: Path, processes: ProcessManager, env: Mapping[str, str]
) -> AsyncIterator[trio.StapledStream[trio.abc.SendStream, trio.abc.ReceiveStream]]:
    """Yield the stdio of a server that runs in the tools' sandbox, without provider keys.

    If the server exits, raise `ToolError` with the tail of its stderr.
    """
    processes.start_watchdog()

    async def raise_on_exit(child: trio.Process) -> None:
        stderr_tail = process.TailBuffer(_STDERR_TAIL_BYTES)
        async with trio.open_nursery() as nursery:
            assert isinstance(child.stderr, trio.lowlevel.FdStream)
            nursery.start_soon(process.copy_pipe_to_sink, child.stderr.fileno(), stderr_tail)
            exit_code = await child.wait()
            nursery.cancel_scope.deadline = trio.current_time() + 0.1
        raise ToolError(
            f"{argv[0]} exited with code {exit_code}. {stderr_tail.get_redacted_text()}".strip()
        )

    async with process.spawn_owned(
        processes.wrap_command(argv, cwd),
        cwd=cwd,
        env={**processes.env, **env},
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as child:
        assert child.stdin and child.stdout
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(raise_on_exit, child)
                yield trio.StapledStream(child.stdin, child.stdout)
                nursery.cancel_scope.cancel()
        finally:
            with trio.move_on_after(_EXIT_TIMEOUT_SECONDS, shield=True):
                await child.stdin.aclose()
                await child.wait()
