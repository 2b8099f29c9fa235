"""Try a task interactively: edit a copy of its subject, score it, and inspect the evidence.

    trvs repl my-env
    printf 'apply my-env/fix.patch\\nscore\\n' | trvs repl my-env

An environment is packed again before each score, so changes to it apply immediately.
Type `help` for the commands. When stdin is a pipe, the first command that fails ends the run.
"""

import argparse
import os
import select
import signal
import sys
import threading
from itertools import takewhile
from pathlib import Path
lazy import readline

from travis.errors import TravisError, unwrap_exception_group
from travis.traaviis.authoring.repl_session import ReplSession
from travis.traaviis.bundles import open_package_directory
from travis.traaviis.storage.temp_directories import create_temporary_directory
from travis.ui.cli.output import print_stderr, print_stdout
from travis.ui.trvs.shared.agent_options import add_sandbox_options, parse_sandbox_options
from travis.ui.trvs.shared.output import report_error
from travis.ui.trvs.shared.repl_commands import ReplInterpreter

_EXIT_COMMANDS = ("quit", "exit")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="ENV", help="an environment, or a package")
    parser.add_argument("--task", help="a file name or id, where there are several tasks")
    add_sandbox_options(parser)


def run_command(args: argparse.Namespace) -> int:
    temp_context = create_temporary_directory("repl")
    with open_package_directory(args.source) as source, temp_context as work_directory:
        interpreter = ReplInterpreter(
            ReplSession(source, args.task, work_directory, parse_sandbox_options(args))
        )
        if sys.stdin.isatty():
            try:
                _run_interactive_loop(interpreter)
            finally:
                interpreter.save_edits()
        else:
            for line in takewhile(
                lambda line: line not in _EXIT_COMMANDS, map(str.strip, sys.stdin)
            ):
                interpreter.execute_line(line)
    return 0


def _watch_for_hangup(stop_event: threading.Event) -> None:
    """Interrupt the prompt on a hangup. libedit would spin, and never run signal handlers."""
    poller = select.poll()
    poller.register(0, select.POLLHUP)
    if poller.poll()[0][1] & select.POLLHUP:
        os.dup2(os.pipe()[0], 0)  # a read of this pipe blocks, and a signal interrupts it
        while not stop_event.wait(0.1):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGHUP)


def _run_interactive_loop(interpreter: ReplInterpreter) -> None:
    def complete_token(text: str, index: int) -> str | None:
        is_first_token = not readline.get_line_buffer()[: readline.get_begidx()].strip()
        candidates = (
            interpreter.commands if is_first_token else interpreter.session.task.subject.digests
        )
        return next(
            iter([candidate for candidate in candidates if candidate.startswith(text)][index:]),
            None,
        )

    def handle_stop_signal(*_: object) -> None:
        if not stop_event.is_set():  # a second signal must not interrupt `save_edits`
            stop_event.set()
            raise KeyboardInterrupt

    readline.set_completer(complete_token)
    readline.set_completer_delims(" ")
    readline.parse_and_bind(
        "bind ^I rl_complete" if readline.backend == "editline" else "tab: complete"
    )
    stop_event = threading.Event()
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, handle_stop_signal)
    threading.Thread(target=_watch_for_hangup, args=(stop_event,), daemon=True).start()
    interpreter.execute_line("task")
    print_stdout("Type help for the commands.")
    while not stop_event.is_set():
        try:
            if (line := input("trvs> ").strip()) in _EXIT_COMMANDS:
                return
            interpreter.execute_line(line)
        except BaseException as exception:
            match unwrap_exception_group(exception):
                case EOFError():
                    return
                case KeyboardInterrupt():
                    print_stdout()
                case TravisError() as error:
                    report_error(error)
                case OSError() as error:
                    print_stderr(f"trvs: {error}")
                case _:
                    raise
