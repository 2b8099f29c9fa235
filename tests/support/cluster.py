"""A Dask cluster on loopback, whose machines each have their own HOME."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import psutil

from support import wait_until, write_files

_LOOPBACK_GUARD_SOURCE = """
import os
import sys

def _reject_remote_address(event, args):
    if event in ("socket.connect", "socket.bind", "socket.sendto") and type(args[1]) is tuple:
        if args[1][0] not in ("127.0.0.1", "::1"):
            print("NOT LOOPBACK", event, args[1], file=sys.stderr, flush=True)
            raise PermissionError(args[1])

sys.addaudithook(_reject_remote_address)
if version := os.environ.get("FAKE_TRAVIS_VERSION"):
    import travis

    travis.__version__ = version
"""


_LOOPBACK_ARGS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
# Dask's own monitoring would use more CPU time than the tests.
QUIET_DASK_ENV = {
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "60s",
    "DASK_DISTRIBUTED__WORKER__MEMORY__MONITOR_INTERVAL": "60s",
    "DASK_DISTRIBUTED__SCHEDULER__WORK_STEALING_INTERVAL": "1s",
}


class DaskCluster:
    def __init__(self, directory, exit_stack):
        self.directory = directory
        self._exit_stack = exit_stack
        write_files(directory, {"guard/sitecustomize.py": _LOOPBACK_GUARD_SOURCE})
        scheduler_file = directory / "scheduler.json"
        self._start_process(
            "scheduler", "scheduler", ["--port", 0, "--scheduler-file", scheduler_file], {}
        )
        wait_until(
            lambda: scheduler_file.exists() and scheduler_file.read_text().rstrip().endswith("}"),
            120,
        )
        self.address = json.loads(scheduler_file.read_text())["address"]

    def add_machines(self, thread_count=1, **environments):
        """Start a Dask worker for each name in `environments`, and return their processes."""
        args = [self.address, "--no-nanny", "--nthreads", thread_count]
        machines = {
            name: self._start_process(name, "worker", [*args, "--name", name], env)
            for name, env in environments.items()
        }
        logs = [self.directory / f"{name}.log" for name in machines]
        wait_until(lambda: all("Registered to" in log.read_text() for log in logs), 120)
        return machines

    def list_processes(self, name):
        """Return the processes that run on the machine `name`."""
        processes = psutil.process_iter(["environ"])
        home = str(self.directory / name)
        return [p for p in processes if (p.info["environ"] or {}).get("HOME") == home]

    def _start_process(self, name, role, args, env):
        (home := self.directory / name).mkdir()
        isolated_env = {
            "HOME": str(home),
            "TMPDIR": str(home),
            "PYTHONPATH": str(self.directory / "guard"),
        }
        child = subprocess.Popen(
            [
                sys.executable,
                "-m",
                f"distributed.cli.dask_{role}",
                *_LOOPBACK_ARGS,
                *map(str, args),
            ],
            cwd=home,
            env={**os.environ, **QUIET_DASK_ENV, **isolated_env, **env},
            stdout=self._exit_stack.enter_context((self.directory / f"{name}.log").open("wb")),
            stderr=subprocess.STDOUT,
        )
        self._exit_stack.callback(child.wait)
        self._exit_stack.callback(child.kill)
        return child


@contextmanager
def start_dask_cluster(directory):
    """Yield a cluster with no machine yet. An audit hook restricts its processes to loopback."""
    with ExitStack() as stack:
        yield DaskCluster(directory, stack)
    assert not [log for log in directory.glob("*.log") if "NOT LOOPBACK" in log.read_text()]
