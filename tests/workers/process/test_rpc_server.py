import json
import shutil
import sqlite3
import time
from contextlib import closing
from types import SimpleNamespace

import pytest
import trio.testing

from support import (
    wait_until,
)
from support.handoffs import (
    FIX_CALL,
    REPORT_CALL,
    make_blocking_call,
    make_calc_project,
    start_test_run,
    wait_for_task_views,
    wait_until_blocked,
)
from travis.callbacks import ignore
from travis.mailbox.records import Task, Worker
from travis.ui.demo.mock_model_server import reply_in_order
from travis.workers.lifecycle import hosts
from travis.workers.lifecycle.rpc_client import MAX_REQUEST_BYTES, ShowTree, call_worker
from travis.workers.paths import get_worker_socket_path, open_store
from travis.workers.process.rpc_server import RpcServer


@pytest.mark.parametrize(
    ("frame", "code"),
    [
        (
            b'{"type":"Request","command":"task-show","arguments":[],"body":{},"capability":""}',
            "invalid_arguments",
        ),
        (b'{"type":"Request","body":' + b'{"a":' * 90_000, "invalid_relay_request"),
        (b'{"type":"Request","command":"\xff"}', "invalid_relay_request"),
        (b" " * (MAX_REQUEST_BYTES + 1), "relay_frame_error"),
        (b"", "invalid_relay_request"),
        (
            b'{"type":"Request","command":"guide","arguments":[],"body":{},"capability":""}',
            "nested_worker",
        ),
    ],
    ids=["no id", "deep", "not UTF-8", "too long", "empty", "not a worker command"],
)
async def test_invalid_frame_gets_an_error_response(frame, code):
    client_stream, server_stream = trio.testing.memory_stream_pair()
    await client_stream.send_all(frame + b"\n")
    await RpcServer(SimpleNamespace(store=open_store()), list, ignore).handle_connection(
        server_stream
    )
    assert json.loads(await client_stream.receive_some())["error"][0] == code


@pytest.fixture
def blocked_run(model, tmp_path):
    """A run whose worker is in a tool call until the file `release` exists."""
    model.script = reply_in_order([FIX_CALL, make_blocking_call(tmp_path / "release")], REPORT_CALL)
    store, run = start_test_run(make_calc_project(tmp_path))
    wait_until_blocked(tmp_path / "release")
    return store, run


def test_worker_answers_while_another_connection_holds_the_write_lock(blocked_run, tmp_path):
    store, run = blocked_run
    worker_id, response_times = store.find_last(Worker).id, []
    with closing(sqlite3.connect(store.directory / "travis.sqlite3")) as connection:
        connection.execute("BEGIN IMMEDIATE")
        seconds_before = store.find_last(Task).spend.seconds
        deadline = time.monotonic() + 3
        (tmp_path / "release").touch()  # the worker now has usage and a report to write
        while (start_time := time.monotonic()) < deadline:
            tree = call_worker(store, worker_id, ShowTree(), timeout_seconds=5)
            response_times.append(time.monotonic() - start_time)
            time.sleep(0.05)
    assert max(response_times) < 1
    assert {"rpc_server", "dispatch_loop"} <= {node["id"] for node in tree}
    (task,) = wait_for_task_views(store, run)
    assert task.verdict == "verified"
    assert task.usage.seconds > seconds_before


def test_listeners_are_recreated_after_the_socket_directory_is_removed(blocked_run, tmp_path):
    store, run = blocked_run
    worker, socket_directory = store.find_last(Worker), store.socket_directory
    socket_paths = [get_worker_socket_path(store, worker.id), hosts.get_tmux_socket_path(store)]

    def list_subscriptions():
        return sorted(path.stem for path in socket_directory.glob("bell-*"))

    subscriptions = list_subscriptions()
    assert len(subscriptions) == 2  # the worker's and the conductor's
    shutil.rmtree(socket_directory.rename(f"{socket_directory}.removed"))

    wait_until(lambda: all(path.exists() for path in socket_paths), timeout_seconds=20)
    wait_until(lambda: list_subscriptions() == subscriptions, timeout_seconds=20)
    assert call_worker(store, worker.id, ShowTree())
    assert hosts.has_pane(store, worker.id)
    (tmp_path / "release").touch()
    assert wait_for_task_views(store, run)[0].verdict == "verified"
    assert store.get(Worker, worker.id).generation == 1
