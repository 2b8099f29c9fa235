"""The `tmux` tool: commands that outlive the agent, on the user's own tmux server."""

import hashlib
import os
import re
import shlex
import shutil
from collections.abc import Callable, Mapping

import msgspec
import trio
from libtmux import Pane, Server
from libtmux.exc import LibTmuxException

from travis.actors.processes.job import SCRATCH_DIRECTORY_NAME
from travis.actors.tools.base import MAX_BYTES, ToolError, Workspace, text_result
from travis.actors.tools.bash import build_shell_argv
from travis.actors.types.tool_result import ToolResult
from travis.files import write_atomically
from travis.paths import ensure_private_directory, get_agent_directory
from travis.supervisor.process_tags import remove_owner_tags
lazy from travis.actors.tools.tmux_arguments import TmuxArguments

_TMUX_TIMEOUT_SECONDS = 20
_MAX_INPUT_BYTES = 8000  # tmux rejects a command of 16 KiB
_SESSION_STATUS_FORMAT = "#{session_name}:#{pane_id}:#{pane_dead}:#{pane_dead_status}"
_NO_SERVER_PATTERN = "no server running|No such file or directory|server exited|no current target"
# tmux closes a pane as its process exits, and would lose output that is still on its way.
_DELAYED_EXIT_SCRIPT = 'set -- $?; sleep 0.2; exit "$1"'
_TMUX_VARIABLES = ("TERM", "TMUX", "TMUX_PANE")
# The server's environment is stale, and may contain the user's credentials.
_CLEAN_ENV_SCRIPT = 'exec env -i TERM="$TERM" TMUX="$TMUX" TMUX_PANE="$TMUX_PANE" /bin/sh "$0"'


class _SessionStatus(msgspec.Struct, frozen=True):
    pane_id: str
    is_running: bool
    exit_code: str  # empty while it runs, and if a signal terminated it

    def __str__(self) -> str:
        if self.is_running:
            return "running"
        return f"ended with exit code {self.exit_code}" if self.exit_code else "ended"


async def run_tmux_tool(args: TmuxArguments, workspace: Workspace) -> ToolResult:
    if workspace.processes.sandbox:
        raise ToolError("The tmux server is outside the sandbox. Use bash with `yield_time_ms`.")
    digest = hashlib.sha256(os.fsencode(workspace.cwd)).hexdigest()
    prefix = f"travis234-{digest[:12]}-"
    sessions = await _call_server(workspace, lambda server: _list_sessions(server, prefix))
    if args.action == "list":
        lines = [
            f"{name.removeprefix(prefix)} ({name}): {status}" for name, status in sessions.items()
        ]
        return text_result("\n".join(lines) or "This workspace has no tmux sessions.")
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,47}", args.name.removeprefix(prefix)):
        raise ToolError(
            f"`name` is {args.name!r}; expected 1 to 48 letters, digits, - or _, "
            "starting with a letter or digit."
        )
    name = prefix + args.name.removeprefix(prefix)
    if args.action == "start":
        if name in sessions:
            raise ToolError(f"{name} exists ({sessions[name]}). Stop it, or use another name.")
        text = await _start_session(args, workspace, name)
    elif name in sessions:
        text = await _call_server(
            workspace, lambda server: _control_session(server, args, name, sessions[name])
        )
    else:
        raise ToolError(f"This workspace has no tmux session {args.name}.")
    return text_result(text, details={"sessionName": name})


def _list_sessions(server: Server, prefix: str) -> dict[str, _SessionStatus]:
    """Return the status of each session whose name starts with `prefix`."""

    def query_sessions() -> dict[str, _SessionStatus]:
        # `Server.sessions` would report every failure as an empty list.
        result = server.cmd("list-sessions", "-F", _SESSION_STATUS_FORMAT)
        if result.returncode and not re.search(_NO_SERVER_PATTERN, " ".join(result.stderr)):
            raise ToolError(f"tmux list-sessions failed: {' '.join(result.stderr)}")
        rows = (line.rsplit(":", 3) for line in result.stdout if line.startswith(prefix))
        return {
            name: _SessionStatus(pane_id, is_dead != "1", exit_code)
            for name, pane_id, is_dead, exit_code in rows
        }

    sessions = query_sessions()
    if all(status.is_running or status.exit_code for status in sessions.values()):
        return sessions
    server.cmd("run-shell", "true")  # tmux 3.3 can miss a child's exit until another child exits
    return query_sessions()


async def _start_session(args: TmuxArguments, workspace: Workspace, name: str) -> str:
    working_directory = workspace.resolve_path(args.cwd)
    if not args.command.strip() or "\0" in args.command:
        raise ToolError("start needs a `command`, with no NUL character.")
    if not working_directory.is_dir():
        raise ToolError(f"{working_directory} is not a directory.")
    argv = workspace.processes.wrap_command(
        build_shell_argv(workspace.project, args.command), working_directory
    )
    exports = [
        f"export {variable}={shlex.quote(value)}"
        for variable, value in remove_owner_tags(workspace.processes.env).items()
        if variable.isascii() and variable.isidentifier() and variable not in _TMUX_VARIABLES
        if variable not in ("SHELLOPTS", "BASHOPTS", "UID", "EUID", "PPID")  # read-only in bash
    ]
    # A script keeps the values out of argv, and the command out of tmux's parser.
    command = f"cd {shlex.quote(str(working_directory))} && {shlex.join(argv)}"
    lines = ['rm -f "$0"', *exports, "trap : INT", command, _DELAYED_EXIT_SCRIPT]
    script = (
        ensure_private_directory(get_agent_directory() / SCRATCH_DIRECTORY_NAME)
        / f"{os.urandom(12).hex()}.sh"
    )
    write_atomically(script, os.fsencode("\n".join(lines) + "\n"))
    try:
        await _run_tmux(
            workspace,
            *("new-session", "-d", "-s", name, "-x", "200", "-y", "50"),
            *("/bin/sh", "-c", _CLEAN_ENV_SCRIPT, str(script), ";"),
            *("set-option", "-w", "-t", f"={name}:", "remain-on-exit", "on", ";"),
            *("set-option", "-t", f"={name}:", "destroy-unattached", "off"),
        )
    except ToolError:
        script.unlink(missing_ok=True)
        raise
    return f"Started. It stays until you stop it. The user can watch: tmux attach -t {name}"


def _control_session(server: Server, args: TmuxArguments, name: str, status: _SessionStatus) -> str:
    """Run the action `stop`, `capture` or `send`, and return the text of its result."""
    pane = Pane(server=server, pane_id=status.pane_id)
    if args.action == "stop":
        server.kill_session(f"={name}")  # without =, tmux also matches a longer name
        return "Stopped."
    if args.action == "capture":
        text = "\n".join(pane.capture_pane(start=-args.lines, join_wrapped=True))
        text = re.sub(r"\n{3,}", "\n\n", re.sub(r"(?m)(?<! ) +$", "", text).strip("\n"))
        tail = "\n".join(text.split("\n")[-args.lines :]).encode()[-MAX_BYTES:]
        return f"{tail.decode(errors='ignore')}\n[{str(status).capitalize()}]".lstrip("\n")
    if not status.is_running:
        raise ToolError(f"{name} has {status}.")
    if len(args.input.encode(errors="replace")) > _MAX_INPUT_BYTES or "\0" in args.input:
        raise ToolError(
            f"Nothing was sent: `input` must have at most {_MAX_INPUT_BYTES:,} bytes and no NUL."
        )
    pane.send_keys(f"{args.input}\r" if args.enter else args.input, enter=False, literal=True)
    return "Sent."


async def _call_server[T](workspace: Workspace, operation: Callable[[Server], T]) -> T:
    """Run `operation` in a thread, on the server that the workspace's environment selects."""
    env = workspace.processes.env
    default_socket_path = f"{env.get('TMUX_TMPDIR') or '/tmp'}/tmux-{os.getuid()}/default"
    socket_path = env.get("TMUX", "").partition(",")[0] or default_socket_path
    try:
        server = Server(
            socket_path=socket_path, tmux_bin=_find_tmux(env), timeout=_TMUX_TIMEOUT_SECONDS
        )
        return await trio.to_thread.run_sync(operation, server, abandon_on_cancel=True)
    except LibTmuxException as error:
        raise ToolError(f"tmux failed: {error}") from None


async def _run_tmux(workspace: Workspace, *tmux_args: str) -> None:
    """Run a tmux command that may start the server.

    libtmux cannot set the environment, so the server would inherit this process's credentials.
    """
    env = remove_owner_tags(workspace.processes.env)
    with trio.move_on_after(_TMUX_TIMEOUT_SECONDS):
        completed_process = await trio.run_process(
            [_find_tmux(env), "-u", *tmux_args],
            env=env,
            cwd="/",
            capture_stdout=True,
            capture_stderr=True,
            check=False,
        )
        if completed_process.returncode:
            stderr = completed_process.stderr.decode(errors="replace").strip()
            raise ToolError(f"tmux {tmux_args[0]} failed: {stderr}")
        return
    raise ToolError(f"tmux {tmux_args[0]} timed out after {_TMUX_TIMEOUT_SECONDS} s.")


def _find_tmux(env: Mapping[str, str]) -> str:
    if (executable := shutil.which("tmux", path=env.get("PATH"))) is None:
        raise ToolError("tmux is not installed.")
    return executable
