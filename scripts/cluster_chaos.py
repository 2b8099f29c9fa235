"""Run a plan on test hosts in network namespaces, disrupt them, and check that the plan lands.

    sudo .venv/bin/python scripts/cluster_chaos.py --tasks 50

The scheduler, the coordinator and four machines each have a namespace and a home directory, and
use TLS. In turn: a machine is killed, one is partitioned and returns, the coordinator is killed,
and the coordinator is suspended and cut off. It needs Linux, root, iproute2 and openssl. No
namespace has a route out, and all are removed at the end.
"""

import argparse
import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from travis.files import remove_tree
from travis.mailbox.records import Task, Worker
from travis.mailbox.store import Store
from travis.paths import ensure_socket_directory
from travis.ui.demo import mock_model_server
from travis.ui.demo.mock_model_server import MockRequestHandler, MockToolCall, ScriptStep
from travis.workers.lifecycle.fork_server import PROCESS_NAMES
from travis.workers.tasks.activity_log import ActivityReader

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support import BIN_DIRECTORY, make_repo, write_files
from support.cluster import QUIET_DASK_ENV
from support.plans import format_plan

MACHINES = ("m1", "m2", "m3", "m4")
ADDRESSES = {
    name: f"10.0.0.{number}" for number, name in enumerate(("scheduler", "laptop", *MACHINES), 1)
}
SCHEDULER_URL = f"tls://{ADDRESSES['scheduler']}:8786"
THREADS_PER_MACHINE = 2
CHAIN_COUNT = 10  # each task depends on the one this many before it, and some on two
REPOSITORY_BYTES = 4 * 2**20
TIMEOUT_SECONDS = 600
ABSENCE_SECONDS = 30
# Shorter than Dask's defaults, so that a partition is noticed in seconds.
DASK_TIMEOUT_ENV = {
    "DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL": "20s",
    "DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP": "20s",
}


def run_ip(command: str) -> None:
    subprocess.run(["ip", *command.split()], check=True)


class TestNetwork:
    """One namespace for each host, joined by a bridge in the scheduler's."""

    def __init__(self, directory: Path, exit_stack: ExitStack) -> None:
        self.directory = directory
        self._exit_stack = exit_stack
        self._env = {"PATH": f"{BIN_DIRECTORY}:{os.environ['PATH']}", "GIT_CONFIG_NOSYSTEM": "1"}
        self._env |= QUIET_DASK_ENV | DASK_TIMEOUT_ENV | self._create_certificate()
        hub = self.get_namespace("scheduler")
        for host, address in ADDRESSES.items():
            namespace = self.get_namespace(host)
            (directory / host).mkdir()
            run_ip(f"netns add {namespace}")
            exit_stack.callback(run_ip, f"netns delete {namespace}")
            exit_stack.callback(self._kill_host, host)
            run_ip(f"-n {namespace} link set lo up")
            if namespace == hub:
                run_ip(f"-n {hub} link add eth0 type bridge")
            else:
                run_ip(f"-n {hub} link add {host} type veth peer name eth0 netns {namespace}")
                run_ip(f"-n {hub} link set {host} master eth0 up")
            run_ip(f"-n {namespace} address add {address}/24 dev eth0")
            run_ip(f"-n {namespace} link set eth0 up")

    def _create_certificate(self) -> dict[str, str]:
        certificate, key = self.directory / "cluster.pem", self.directory / "cluster.key"
        options = "req -x509 -newkey rsa:3072 -nodes -days 1 -subj /CN=travis-cluster"
        argv = ["openssl", *options.split(), "-keyout", str(key), "-out", str(certificate)]
        subprocess.run(argv, check=True, capture_output=True)
        prefix = "DASK_DISTRIBUTED__COMM__"
        env = {f"{prefix}REQUIRE_ENCRYPTION": "True", f"{prefix}TLS__CA_FILE": str(certificate)}
        for role in ("SCHEDULER", "WORKER", "CLIENT"):
            env[f"{prefix}TLS__{role}__CERT"] = str(certificate)
            env[f"{prefix}TLS__{role}__KEY"] = str(key)
        return env

    def get_namespace(self, host: str) -> str:
        return f"travis-{os.getpid()}-{host}"

    def set_connected(self, host: str, is_connected: bool) -> None:
        setting = "master eth0" if is_connected else "nomaster"  # packets vanish, with no error
        run_ip(f"-n {self.get_namespace('scheduler')} link set {host} {setting}")

    def start_process(
        self, host: str, argv: list[str], cwd: Path | None = None, **env: str
    ) -> subprocess.Popen[bytes]:
        home = self.directory / host
        with (self.directory / f"{host}.log").open("ab") as log_file:
            return subprocess.Popen(
                ["ip", "netns", "exec", self.get_namespace(host), *argv],
                cwd=cwd or home,
                env=self._env | {"HOME": str(home), "TMPDIR": str(home)} | env,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
            )

    def start_dask(self, host: str, *args: str, **env: str) -> subprocess.Popen[bytes]:
        address = ADDRESSES[host]
        options = ["--host", address, "--no-dashboard", "--dashboard-address", f"{address}:0"]
        return self.start_process(host, ["dask", *args, "--protocol", "tls", *options], **env)

    def serve_model(self, host: str, script: ScriptStep) -> str:
        """Serve a model on the loopback of `host`, which still reaches it during a partition."""

        def start_server() -> str:
            with open(f"/run/netns/{self.get_namespace(host)}") as namespace_file:
                os.setns(namespace_file, os.CLONE_NEWNET)  # only for this thread
            return self._exit_stack.enter_context(mock_model_server.serve_mock_model(script)).url

        with ThreadPoolExecutor(1) as executor:
            return executor.submit(start_server).result()

    def list_processes(self, host: str) -> list[psutil.Process]:
        output = subprocess.check_output(["ip", "netns", "pids", self.get_namespace(host)])
        processes = []
        for pid in set(map(int, output.split())) - {os.getpid()}:
            with suppress(psutil.Error):
                processes.append(psutil.Process(pid))
        return processes

    def _kill_host(self, host: str) -> None:
        for process in self.list_processes(host):
            with suppress(psutil.Error):
                process.kill()
        for name in ("cluster", "orchestration"):  # a long socket directory is under /tmp
            remove_tree(ensure_socket_directory(self.directory / host / ".travis234/agent" / name))


class ClusterChaosTest:
    def __init__(self, network: TestNetwork, task_count: int) -> None:
        self.network, directory = network, network.directory
        self.task_names = [f"task{number:03}" for number in range(task_count)]
        self.effects_path = write_files(directory, {"effects/log": ""}) / "effects/log"
        files = {"data.bin": random.Random(1).randbytes(REPOSITORY_BYTES)}
        self.repository = make_repo(directory / "laptop/project", files)
        self.store = Store(directory / "laptop/.travis234/agent/orchestration")
        self.start_time = time.monotonic()
        self.model_urls = {host: network.serve_model(host, self.select_step) for host in MACHINES}
        self.machines: dict[str, subprocess.Popen[bytes]] = {}

    def log(self, text: str) -> None:
        print(f"{time.monotonic() - self.start_time:5.0f} s  {text}", flush=True)

    def select_step(self, handler: MockRequestHandler) -> ScriptStep:
        """Each task has two effects outside its worktree, with an edit between them."""
        name = re.findall(r"Make (task\d+)", json.dumps(handler.body["messages"]))[0]
        return mock_model_server.reply_in_order(
            MockToolCall("bash", command=f"echo {name}-a >> {self.effects_path}; sleep 3"),
            MockToolCall("write", path=name, content=f"{name}\n"),
            MockToolCall("bash", command=f"echo {name}-b >> {self.effects_path}"),
            MockToolCall("report", summary="Done.", title=f"Add {name}"),
        )

    def start_machine(self, host: str) -> None:
        self.machines[host] = self.network.start_dask(
            host,
            *("worker", SCHEDULER_URL, "--name", host, "--nthreads", str(THREADS_PER_MACHINE)),
            TRAVIS234_WORKER_LLM_BASE_URL=self.model_urls[host],
            TRAVIS234_WORKER_LLM_MODEL="scripted",
        )

    def start_cluster(self) -> None:
        self.network.start_dask("scheduler", "scheduler")
        settings = json.dumps({"orchestration": {"writable": [str(self.effects_path.parent)]}})
        for host in MACHINES:
            write_files(self.network.directory / host, {".travis234/agent/settings.json": settings})
            self.start_machine(host)
        logs = [self.network.directory / f"{host}.log" for host in MACHINES]
        self.wait_until(lambda: all("Registered to" in log.read_text() for log in logs), "all join")

    def wait_until(self, condition: Callable[[], object], description: str) -> None:
        """Meanwhile, restart a Dask worker that has exited, as a service manager would."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            assert time.monotonic() < deadline, f"Timed out waiting until {description}."
            for host, process in self.machines.items():
                if process.poll() is not None:
                    self.log(f"Dask on {host} has exited. Starting it again.")
                    self.start_machine(host)
            time.sleep(0.25)

    def start_travis(self, *args: str) -> subprocess.Popen[bytes]:
        return self.network.start_process("laptop", ["travis234", *args], self.repository)

    def start_plan(self) -> subprocess.Popen[bytes]:
        tasks = []
        for index, name in enumerate(self.task_names):
            offsets = (CHAIN_COUNT, CHAIN_COUNT + 1) if index % 3 == 0 else (CHAIN_COUNT,)
            after = [self.task_names[index - offset] for offset in offsets if index >= offset]
            check = " && ".join(f"test -f {file_name}" for file_name in (*after, name))
            tasks.append({"name": name, "after": after, "checks": [check]})
        plan_path = self.network.directory / "laptop/plan.toml"
        plan_path.write_text(format_plan(*tasks))
        return self.start_travis("run", str(plan_path), "--scheduler", SCHEDULER_URL)

    def wait_for_progress(self, fraction: float, host: str | None = None) -> None:
        """Wait until `fraction` of the tasks have ended, and a worker is busy on `host`."""
        self.wait_until(
            lambda: (
                sum(bool(task.verdict) for task in self.store.find(Task))
                >= fraction * len(self.task_names)
                and self.list_busy_workers(host)
            ),
            f"{fraction:.0%} of the tasks have ended",
        )

    def list_busy_workers(self, host: str | None) -> list[Worker]:
        workers = self.store.find(Worker, status="busy")
        return [w for w in workers if w.placement and host in (None, w.placement.machine)]

    def count_effects(self) -> Counter[str]:
        return Counter(self.effects_path.read_text().split())

    def find_conductor(self) -> psutil.Process:
        processes = self.network.list_processes("laptop")
        return next(p for p in processes if p.name() == PROCESS_NAMES["conductor"])

    def kill_machine(self, host: str) -> None:
        self.wait_for_progress(0.1, host)
        nanny = self.machines.pop(host)
        self.log(f"Killing Dask on {host}, with {len(self.list_busy_workers(host))} busy.")
        for process in (psutil.Process(nanny.pid), *psutil.Process(nanny.pid).children()):
            process.kill()
        nanny.wait()
        self.wait_until(lambda: not self.network.list_processes(host), f"{host} has no process")
        self.log(f"No process is left on {host}.")

    def partition_machine(self, host: str) -> None:
        self.wait_for_progress(0.25, host)
        self.network.set_connected(host, False)
        workers = self.list_busy_workers(host)
        self.log(f"Partitioned {host}, with {len(workers)} busy.")
        self.wait_until(
            lambda: all(self.store.get(Worker, w.id).slot != w.slot for w in workers),
            f"the workers of {host} have moved",
        )
        self.network.set_connected(host, True)
        self.log(f"Its tasks have moved. Reconnected {host}.")

    def wait_while_absent(self) -> None:
        effect_count = self.count_effects().total()
        time.sleep(ABSENCE_SECONDS)
        self.log(f"Effects while it was away: {self.count_effects().total() - effect_count}.")

    def kill_coordinator(self, command: subprocess.Popen[bytes]) -> None:
        self.wait_for_progress(0.55)
        command.kill()
        self.find_conductor().kill()
        self.log("Killed the command and the conductor.")
        self.wait_while_absent()

    def suspend_coordinator(self) -> None:
        self.wait_for_progress(0.75)
        (conductor := self.find_conductor()).suspend()
        self.network.set_connected("laptop", False)
        self.log("Suspended the conductor, and cut off its host.")
        self.wait_while_absent()
        self.network.set_connected("laptop", True)
        conductor.resume()

    def run(self) -> None:
        self.start_cluster()
        command = self.start_plan()
        self.kill_machine("m1")
        self.partition_machine("m2")
        self.kill_coordinator(command)
        command = self.start_travis("resume")
        self.suspend_coordinator()
        self.wait_until(lambda: command.poll() is not None, "the run ends")
        for args in ((), ("audit",), ("land",)):
            command = self.start_travis(*args) if args else command
            assert command.wait(TIMEOUT_SECONDS) == 0, f"{command.args!r} failed."
        self.check_results()
        self.check_transfers()
        self.check_processes()

    def check_results(self) -> None:
        tasks, effect_counts = self.store.find(Task), self.count_effects()
        assert Counter(task.verdict for task in tasks) == {"verified": len(self.task_names)}
        assert set(self.task_names) <= set(os.listdir(self.repository))
        assert max(effect_counts.values()) == 1, effect_counts.most_common(5)
        restart_count = sum(worker.restarts for worker in self.store.find(Worker))
        self.log(f"{len(tasks)} tasks are verified and landed, and the audit is clean.")
        self.log(f"{restart_count} workers resumed on another machine.")
        self.log(f"{len(effect_counts)} of {2 * len(tasks)} effects happened, and none twice.")

    def check_transfers(self) -> None:
        sizes_by_machine = defaultdict(list)
        for task in self.store.find(Task):
            for entry in ActivityReader(self.store, task.id).read_new_entries():
                if match := re.fullmatch(r"Sending ([\d,]+) bytes .* to (\w+)\.", entry.text):
                    sizes_by_machine[match[2]].append(int(match[1].replace(",", "")))
        later_sizes = [*sorted(sizes)[:-1] for sizes in sizes_by_machine.values()]
        fraction = max(later_sizes) / REPOSITORY_BYTES
        assert fraction < 0.01, sizes_by_machine
        self.log(
            f"Each machine got the repository once. The largest later bundle is {fraction:.2%}."
        )

    def check_processes(self) -> None:
        def list_leftovers() -> list[list[str]]:
            argvs = []
            for process in [*self.network.list_processes(host) for host in ADDRESSES]:
                with suppress(psutil.Error):
                    argvs.append(process.cmdline())
            # Dask's own are its commands, and the children that a nanny starts.
            return [a for a in argvs if not re.search("bin/dask |multiprocessing", " ".join(a))]

        time.sleep(5)
        # A Dask worker that has run checks keeps one idle shell, which cleans up if it is killed.
        leftovers = [argv for argv in list_leftovers() if argv and "watchdog" not in argv]
        assert not leftovers, leftovers
        for process in [*self.network.list_processes(host) for host in ADDRESSES]:
            if re.search("bin/dask |multiprocessing", " ".join(process.cmdline())):
                process.kill()
        self.machines.clear()
        self.wait_until(lambda: not list_leftovers(), "no process outlives Dask")
        self.log("No process is left.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tasks", type=int, default=50)
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the namespaces are removed
    directory = Path(tempfile.mkdtemp(prefix="travis-")).resolve()
    print(f"If this fails, the logs stay in {directory}.", flush=True)
    with ExitStack() as exit_stack:
        ClusterChaosTest(TestNetwork(directory, exit_stack), args.tasks).run()
    remove_tree(directory)


if __name__ == "__main__":
    main()
