import os
import re
import resource
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from support import REPOSITORY_ROOT, is_running, wait_until
from support.processes import list_test_processes
from support.record_builders import TaskBuilder, add_run
from travis.mailbox import transitions
from travis.mailbox.records import LaunchConfig, Run, Worker
from travis.workers.lifecycle import fork_server, hosts, launcher, liveness
from travis.workers.lifecycle.conductor_launcher import ensure_conductor
from travis.workers.paths import open_store

API_KEY = "sk-only-for-the-worker-5d41402abc4b2a76"
requires_server = pytest.mark.skipif(not fork_server.CAN_FORK, reason="macOS has no fork server")


@pytest.fixture
def start_worker(tmp_path):
    store = open_store()

    def start(name):
        (workspace := tmp_path / name).mkdir()
        launch = LaunchConfig(repository=str(workspace), workspace_mode="folder", agent="pack")
        worker = launcher.build_worker_record(store, TaskBuilder(store, name).task, launch)
        return launcher.launch_process(store, store.add(worker))

    return start


def is_in_memory(pid, text):
    with open(f"/proc/{pid}/mem", "rb") as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            address_range, permissions = line.split()[:2]
            start, end = (int(address, 16) for address in address_range.split("-"))
            is_writable = permissions.startswith("rw")
            if is_writable and text.encode() in os.pread(memory.fileno(), end - start, start):
                return True
    return False


def stop_workers(*workers):
    store = open_store()
    for worker in workers:
        transitions.stop_worker(store, worker.id)
        liveness.wait_for_exit(store, worker.id)


@requires_server
def test_workers_share_a_server_that_has_no_key_and_exits_last(start_worker, home, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    first, second = start_worker("first"), start_worker("second")
    server_pid = psutil.Process(first.pid).ppid()
    assert psutil.Process(second.pid).ppid() == server_pid
    assert API_KEY not in str(psutil.Process(first.pid).environ())
    if os.geteuid() == 0:  # reading the memory of an unrelated process needs root
        assert is_in_memory(first.pid, API_KEY)
        assert not is_in_memory(server_pid, API_KEY)
    stop_workers(first)
    assert is_running(server_pid)
    stop_workers(second)
    wait_until(lambda: not list_test_processes(home))
    assert [path.name for path in open_store().socket_directory.iterdir()] in ([], ["tmux"])


@requires_server
def test_worker_outlives_its_server_and_its_pane(start_worker):
    store, first = open_store(), start_worker("first")
    server = psutil.Process(first.pid).parent()
    server.kill()
    subprocess.run(["tmux", "-S", hosts.get_tmux_socket_path(store), "kill-server"], check=True)
    wait_until(lambda: not is_running(server.pid))
    second = start_worker("second")
    liveness.reconcile_workers(store)
    assert [worker.status for worker in store.find(Worker)] == ["ready", "ready"]
    assert (hosts.has_pane(store, first.id), hosts.has_pane(store, second.id)) == (False, True)
    psutil.Process(second.pid).kill()
    wait_until(lambda: not hosts.has_pane(store, second.id))


@requires_server
def test_server_exits_if_its_first_process_is_not_needed(home):
    store = open_store()
    fork_server.connect_to_new_process(store, "conductor").close()
    wait_until(lambda: not fork_server.get_server_address(store.socket_directory).exists())
    wait_until(lambda: not list_test_processes(home))


@requires_server
def test_server_reloads_changed_module_and_keeps_its_children(home, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    store, log_path = open_store(), tmp_path / "forks.log"
    log_path.touch()

    def start_process(version):
        (tmp_path / "sitecustomize.py").write_text(
            f"import os\nlog = open({str(log_path)!r}, 'a', buffering=1)\n"
            f"def log_fork(): print({version!r}, os.getppid(), file=log)\n"
            "os.register_at_fork(after_in_child=log_fork)"
        )
        fork_count = log_path.read_text().count("\n")
        connection = fork_server.connect_to_new_process(store, "conductor")
        wait_until(lambda: log_path.read_text().count("\n") > fork_count)
        return connection

    with start_process("old"):
        server_pid = log_path.read_text().split()[1]
        start_process("upgraded").close()
        assert log_path.read_text() == f"old {server_pid}\nupgraded {server_pid}\n"
    wait_until(lambda: not list_test_processes(home))


def test_command_with_other_inherited_state_gets_its_own_server(tmp_path, monkeypatch):
    addresses = [fork_server.get_server_address(tmp_path)]
    umask, file_limits = os.umask(0o057), resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        addresses.append(fork_server.get_server_address(tmp_path))
        resource.setrlimit(resource.RLIMIT_NOFILE, (file_limits[0] - 1, file_limits[1]))
        addresses.append(fork_server.get_server_address(tmp_path))
    finally:
        os.umask(umask)
        resource.setrlimit(resource.RLIMIT_NOFILE, file_limits)
    monkeypatch.setenv("UNRELATED", "1")
    assert fork_server.get_server_address(tmp_path) == addresses[0]
    monkeypatch.setenv("PYTHONPATH", "/other/project")
    assert len({*addresses, fork_server.get_server_address(tmp_path)}) == 4


def test_worker_starts_without_server_where_fork_is_unsafe(start_worker, home, monkeypatch):
    monkeypatch.setattr(fork_server, "CAN_FORK", False)
    worker = start_worker("first")
    assert (worker.status, os.getsid(worker.pid)) == ("ready", worker.pid)
    assert not list(open_store().socket_directory.glob("*.fork"))
    stop_workers(worker)
    wait_until(lambda: not list_test_processes(home))


def test_conductor_starts_if_its_idle_process_was_killed(tmp_path, shared_fork_server):
    store = open_store()
    run = add_run(store, repository=str(tmp_path), conducting=True)
    idle_connection, process_connection = socket.socketpair()
    process_connection.close()
    with idle_connection:
        ensure_conductor(store, run, idle_connection)
    wait_until(lambda: not store.get(Run, run.id).conducting)


def test_no_module_constant_would_be_wrong_in_a_fork():
    pattern = re.compile(r"(?m)^\w+(?::[^=]+)? = .*\b(?:urandom|getpid|os\.environ|Path\.home)\b")
    packages = ("actors", "mailbox", "supervisor", "traaviis", "ui", "workers")
    paths = [*(REPOSITORY_ROOT / package).rglob("*.py") for package in packages]
    assert len(paths) > 100
    assert [path.name for path in paths if pattern.search(path.read_text())] == []
