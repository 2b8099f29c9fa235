"""Choose between the installed executable and `command_server.py` for a command of a test."""

import atexit
import functools
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

SUPPORT_DIRECTORY = Path(__file__).parent
GUARD_DIRECTORY = str(SUPPORT_DIRECTORY / "sqlite_guard")
# Python reads these when it starts, so a fork cannot follow a change to them.
_INTERPRETER_VARIABLE_PREFIXES = ("PYTHON", "LC_", "LANG")
_SERVER_ENV = {"PYTHONPATH": GUARD_DIRECTORY, "PATH": os.environ["PATH"]}


def _get_interpreter_variables(env):
    """Return the variables of `env` that would start Python differently from a UTF-8 locale."""
    return {
        name: value
        for name, value in env.items()
        if name.startswith(_INTERPRETER_VARIABLE_PREFIXES) and not value.endswith("UTF-8")
    }


@functools.cache
def _start_server(script_name):
    """Return the address of a server that runs until this process exits."""
    directory = tempfile.mkdtemp(dir="/tmp")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    address = os.path.join(directory, "commands")
    read_descriptor, _ = os.pipe()
    with socket.socket(socket.AF_UNIX) as listener, open(read_descriptor) as stdin:
        listener.bind(address)
        listener.listen()
        argv = [sys.executable, "-P", SUPPORT_DIRECTORY / script_name, listener.fileno()]
        subprocess.run(
            ["/bin/sh", "-c", 'exec 9<&0; "$@" <&9 9<&- &', "sh", *map(str, argv)],
            env=_SERVER_ENV | {"HOME": directory},
            stdin=stdin,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            check=True,
        )
    return address


def build_command_prefix(executable, env):
    """Return the argv that runs `executable` with the environment `env`."""
    is_forkable = _get_interpreter_variables(env) == _get_interpreter_variables(_SERVER_ENV)
    if sys.platform != "linux" or executable.name not in ("travis234", "trvs") or not is_forkable:
        return [executable]
    return _build_client_argv("command_server.py", executable)


def _build_client_argv(script_name, executable):
    client = SUPPORT_DIRECTORY / "command_client.py"
    return [sys.executable, "-I", "-S", client, _start_server(script_name), executable]


@functools.cache
def get_forked_pytest_directory():
    """Return a directory for PATH, whose `pytest` uses `pytest_server.py`. Not for a sandbox."""
    argv = _build_client_argv("pytest_server.py", "pytest")
    path = Path(_start_server("pytest_server.py")).with_name("pytest")
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, argv))} "$@"\n')
    path.chmod(0o755)
    return path.parent
