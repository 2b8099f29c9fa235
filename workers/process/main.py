"""The entry point of a worker's process, which runs until the store says that it is stopped.

worker
├─ (the runner's children, such as the agent's tree)
├─ rpc_server      serves the private socket
└─ dispatch_loop   reads dispatches and messages, runs turns
"""

import os
import signal
import socket
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
import trio

from travis.error_codes import ErrorCode
from travis.errors import TravisError, require
from travis.files import LockBusyError, acquire_file_lock
from travis.json_lines import encode_json_line
from travis.mailbox import transitions
from travis.mailbox.records import Worker
from travis.mailbox.store import Store
from travis.supervisor.restart_policy import RestartPolicy
from travis.supervisor.tree import ChildSpec, CrashReport, Supervisor, run_supervisor
from travis.workers.lifecycle import hosts
from travis.workers.lifecycle.fork_server import ForkedProcess
from travis.workers.lifecycle.launcher import Handshake
from travis.workers.paths import (
    ensure_parent_directory,
    get_worker_file_path,
    redirect_stderr_to_file,
)
from travis.workers.process.dispatch_loop import DispatchLoop
from travis.workers.process.rpc_server import RpcServer
from travis.workers.runners.base import Runner
from travis.workers.runners.context import WorkerContext
from travis.workers.runners.registry import load_runner_opener
from travis.workers.tasks.activity_log import ActivityEntry
lazy from travis.workers.runners.cluster_hooks import wait_for_slot_loss


def run_worker(process: ForkedProcess, format_activity: Callable[[ActivityEntry], str]) -> None:
    worker_id, pane = process.request.record_id, None

    def show_activity(entry: ActivityEntry) -> None:
        if pane:
            with suppress(BlockingIOError):
                os.write(pane.descriptor, f"{format_activity(entry)}\n".encode(errors="replace"))

    with process.connection as launcher_socket, ExitStack() as stack:
        try:
            launcher_socket.sendall(encode_json_line(os.getpid()))
            handshake = process.reader.read(Handshake)
            database_path = Path(handshake.database_path)
            store = Store(database_path.parent, database_path.name)
            redirect_stderr_to_file(get_worker_file_path(store, worker_id, "log"))
            worker = msgspec.structs.replace(
                store.get(Worker, worker_id), generation=handshake.generation
            )
            if handshake.use_tmux:
                pane = stack.enter_context(hosts.open_pane(store, worker))
            open_runner = load_runner_opener(handshake.worker_type)
            process.reader.read(None)  # the workspace exists
            stack.enter_context(
                acquire_file_lock(
                    ensure_parent_directory(get_worker_file_path(store, worker_id, "lock")),
                    timeout_seconds=5,
                )
            )
            context = WorkerContext(store, worker, show_activity)
            runner = stack.enter_context(open_runner(context))
            _mark_worker_ready(context, runner, handshake)
        except EOFError:
            return  # the launcher died; the next launcher starts a new process
        except (TravisError, OSError, LockBusyError) as error:
            _send_handshake_response(launcher_socket, str(error))
            return
        trio.run(
            _run_supervisor,
            context,
            runner,
            pane,
            lambda: _send_handshake_response(launcher_socket, None),
        )


def _send_handshake_response(launcher_socket: socket.socket, error_message: str | None) -> None:
    with suppress(OSError), launcher_socket:
        launcher_socket.sendall(encode_json_line(error_message))


def _mark_worker_ready(context: WorkerContext, runner: Runner, handshake: Handshake) -> None:
    with context.store.write_transaction():
        worker = context.store.get(Worker, context.worker.id)
        require(
            (worker.status, worker.generation) == ("starting", handshake.generation),
            ErrorCode.WORKER_CONFLICT,
            f"Worker {worker.id} is {worker.status} in generation {worker.generation}: "
            "another command stopped or started it.",
        )
        attribute_names = ("resumable", "session_id", "session_path", "model", "sandbox")
        attributes = {name: getattr(runner, name) for name in attribute_names}
        host = "tmux" if handshake.use_tmux else "process"
        transitions.apply_event(
            context.store, worker, "ready", pid=os.getpid(), host=host, **attributes
        )


async def _run_supervisor(
    context: WorkerContext, runner: Runner, pane: hosts.Pane | None, on_ready: Callable[[], None]
) -> None:
    def report_crash(crash: CrashReport) -> None:
        traceback.print_exception(crash.error)
        context.log_activity(
            "error", f"The {crash.child_id} actor crashed and is being restarted: {crash.error!r}"
        )

    async def exit_on_signal() -> None:
        await anext(signals)
        exit_event.set()

    def restore_tmux_socket() -> None:
        if pane:
            hosts.restore_tmux_socket(context.store, pane)

    exit_event = trio.Event()
    rpc_server = RpcServer(context, lambda: supervisor.snapshot(), restore_tmux_socket)
    children = [
        *runner.children,
        ChildSpec("rpc_server", rpc_server.run),
        ChildSpec("dispatch_loop", DispatchLoop(context, runner, exit_event).run),
    ]
    # The dispatch loop owns a turn that runs in the runner's children, so they restart together.
    policy = RestartPolicy("one_for_all", intensity=3, period=30)
    supervisor: Supervisor = Supervisor("worker", children, policy, report_crash)
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGHUP, signal.SIGINT) as signals:
        async with run_supervisor(supervisor), trio.open_nursery() as nursery:
            on_ready()
            nursery.start_soon(exit_on_signal)
            if context.worker.slot:
                nursery.start_soon(wait_for_slot_loss, context, exit_event)
            await exit_event.wait()
            nursery.cancel_scope.cancel()
