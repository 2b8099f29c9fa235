"""Run `travis234` and `trvs` in processes that are forked after the imports, to save time.

`command_client.py` stands in for the executable. It sends its arguments, environment, working
directory and standard streams here, and exits with the status of the forked process.
"""

import gc
import importlib
import importlib.metadata
import marshal
import os
import pkgutil
import select
import signal
import socket
import sys
import threading
import time
from contextlib import suppress

from sqlite_guard import install_guard

from travis.ui.cli.startup_tuning import optimize_startup
from travis.workers.daemon_entry import PRELOADED_MODULES

PRELOADED_PACKAGES = (
    "travis.ui.commands",
    "travis.ui.agent",
    "travis.ui.trvs",
    "travis.workers.operations",
    "travis.workers.protocol.handlers",
    "travis.traaviis",
)


def preload_modules():
    names = ["sqlite_utils", "git", "jsonschema", *[*group for group in PRELOADED_MODULES.values()]]
    for package_name in PRELOADED_PACKAGES:
        modules = pkgutil.iter_modules(importlib.import_module(package_name).__path__)
        names += [f"{package_name}.{module.name}" for module in modules]
    for name in names:
        if not name.endswith("__main__"):
            importlib.import_module(name)


def serve_commands(listener):
    """Return the argv of a command in the process that must run it. Exit when stdin closes."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        with connection:
            if os.fork() == 0:
                listener.close()
                return start_command(connection)
    sys.exit()


def kill_on_disconnect(connection, pid):
    """Kill the command if its client is killed, as on a timeout."""
    connection.recv(1)
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def start_command(connection):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, descriptors, _, _ = socket.recv_fds(connection, 1, 3)
    with connection.makefile("rb") as request_file:
        argv, cwd, env, umask = marshal.load(request_file)
    if pid := os.fork():
        for descriptor in descriptors:
            os.close(descriptor)
        threading.Thread(target=kill_on_disconnect, args=(connection, pid)).start()
        with suppress(BrokenPipeError):
            connection.sendall(marshal.dumps(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
        os._exit(0)
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        stream.close()  # this leaves its descriptor open
    for target, descriptor in enumerate(descriptors):
        os.dup2(descriptor, target)
        os.close(descriptor)
    sys.stdin = sys.__stdin__ = os.fdopen(0, errors="surrogateescape", newline="\n")
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", errors="surrogateescape")
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", 1, errors="backslashreplace")
    os.chdir(cwd)
    os.umask(umask)
    os.environb.clear()
    os.environb.update(env)
    time.tzset()
    return argv


if __name__ == "__main__":
    install_guard()
    optimize_startup()
    preload_modules()
    scripts = importlib.metadata.distribution("travis-orchestrator").entry_points
    gc.freeze()
    sys.argv = serve_commands(socket.socket(fileno=int(sys.argv[1])))
    sys.exit(scripts[os.path.basename(sys.argv[0])].load()())
