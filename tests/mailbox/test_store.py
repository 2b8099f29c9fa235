import shlex
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import pytest

from support import make_repo, run_git
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.mailbox import schema
from travis.mailbox import store as store_module
from travis.mailbox.branch_index import record_branch
from travis.mailbox.records import Budget, Record, Run, Task, TaskDefinition
from travis.mailbox.store import Store


def test_eight_processes_can_create_one_store_concurrently(tmp_path):
    script = (
        "import sys, pathlib; from travis.mailbox.store import Store;"
        "from travis.mailbox.records import Run; print(flush=True); sys.stdin.read();"
        "Store(pathlib.Path(sys.argv[1])).add(Run(id=sys.argv[2], objective='x'))"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [
        subprocess.Popen([sys.executable, "-P", "-c", script, tmp_path / "s", str(index)], **pipes)
        for index in range(8)
    ]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    assert [process.wait() for process in processes] == [0] * 8
    assert len(Store(tmp_path / "s").find(Run)) == 8
    assert (tmp_path / "s/travis.sqlite3").stat().st_mode & 0o777 == 0o600


def test_write_waits_for_the_lock_until_the_busy_timeout(tmp_path, monkeypatch):
    long_timeout_store = Store(tmp_path)
    assert long_timeout_store.find(Run) == []
    monkeypatch.setattr(store_module, "BUSY_TIMEOUT_SECONDS", 0.05)
    writer = threading.Thread(target=long_timeout_store.add, args=[Run(id="waited", objective="x")])
    with Store(tmp_path).write_transaction():
        writer.start()
        with pytest.raises(TravisError, match="database is locked") as error_info:
            Store(tmp_path).add(Run(id="timed_out", objective="x"))
    writer.join()
    assert error_info.value.code == ErrorCode.STORE_UNAVAILABLE
    assert [run.id for run in long_timeout_store.find(Run)] == ["waited"]


def test_subscriber_is_notified_only_of_committed_changes_to_its_topic(tmp_path):
    store, run = Store(tmp_path), Run(id="run_1", objective="x", budget=Budget(usd=1.5))
    with store.subscribe("run_1") as subscription:
        with pytest.raises(KeyError), store.write_transaction():
            store.add(run)
            raise KeyError
        assert (store.find(Run), subscription.wait(0)) == ([], False)
        store.add(Run(id="run_2", objective="another topic"))
        assert not subscription.wait(0)
        store.add(run)
        assert (subscription.wait(60), store.get(Run, "run_1")) == (True, run)


def test_subscription_listens_again_after_the_socket_directory_is_removed(tmp_path):
    store = Store(tmp_path)
    socket_directory = store.socket_directory
    with store.subscribe("run_1") as subscription:
        shutil.rmtree(socket_directory)
        assert not subscription.wait(0)
        assert socket_directory.stat().st_mode & 0o777 == 0o700
        store.add(Run(id="run_1", objective="x"))
        assert subscription.wait(60)


def test_migration_keeps_the_data_and_makes_an_older_version_read_only(tmp_path, monkeypatch):
    run = Store(tmp_path).add(Run(id="r", objective="x"))
    with monkeypatch.context() as newer_version:
        newer_version.setitem(
            schema.MIGRATIONS, "next", lambda database: database.table("runs").add_column("colour")
        )
        newer_version.setattr(schema, "VERSION", schema.VERSION + 1)
        assert Store(tmp_path).find(Run, colour=None) == [run]
    older_store = Store(tmp_path)
    assert older_store.find(Run) == [run]
    with pytest.raises(TravisError) as error_info:
        older_store.update(run, objective="y")
    assert error_info.value.code == ErrorCode.INCOMPATIBLE_STATE


def test_each_table_has_exactly_the_fields_of_its_record(tmp_path):
    assert Store(tmp_path).check_integrity() == []
    with closing(sqlite3.connect(tmp_path / "travis.sqlite3")) as database:
        assert database.execute("PRAGMA journal_mode").fetchone() == ("wal",)
        for record_type in Record.__subclasses__():
            rows = database.execute(f"PRAGMA table_info({record_type.table})")
            assert {row[1] for row in rows} - {"revision"} == set(record_type.__struct_fields__)


PAGE_BYTES = 4096
DAMAGE_BY_CAUSE = {
    "file is empty": lambda data: b"",
    "file is not a database": lambda data: b"not a database " * 100,
    "file has no Travis schema": lambda data: data[:60] + bytes(4) + data[64:],  # user_version
    "database disk image is malformed": lambda data: data[:PAGE_BYTES].ljust(len(data), b"\xff"),
}


@pytest.mark.parametrize("cause", DAMAGE_BY_CAUSE)
def test_damaged_store_error_names_the_file_the_branches_and_the_next_step(
    tmp_path, monkeypatch, cause
):
    directory = tmp_path / "the store"
    with closing(Store(directory)) as store:
        store.add(Run(id="r", objective="x"))
    indexed, current = (make_repo(tmp_path / name, {"a": ""}) for name in ("indexed", "current"))
    for repository, branch in [(indexed, "fix"), (indexed, "mine"), (current, "travis234/1/old")]:
        run_git(repository, "branch", branch)
    for repository, branch in [(indexed, "fix"), (indexed, "deleted"), (tmp_path / "moved", "b")]:
        record_branch(directory, str(repository), branch)
    monkeypatch.chdir(current)
    path = directory / "travis.sqlite3"
    path.write_bytes(damaged_data := DAMAGE_BY_CAUSE[cause](path.read_bytes()))

    with pytest.raises(TravisError) as error_info, closing(Store(directory)) as store:
        store.find(Run)

    lines = error_info.value.message.splitlines()
    assert error_info.value.code == ErrorCode.STORE_UNAVAILABLE
    assert f"{path}: {cause}" in lines[0]
    assert lines[2:-3] == [f"  {indexed}: fix", f"  {current}: travis234/1/old"]
    subprocess.run(shlex.split(lines[-1]), check=True)
    assert Store(directory).find(Run) == []
    assert (directory / "travis.sqlite3.damaged").read_bytes() == damaged_data


def test_new_store_ignores_the_write_ahead_log_of_a_renamed_one(tmp_path):
    old_store = Store(tmp_path)
    old_store.add(Run(id="old", objective="x"))  # stays in the log while the store is open
    (tmp_path / "travis.sqlite3").rename(tmp_path / "travis.sqlite3.damaged")
    assert Store(tmp_path).find(Run) == []
    assert (tmp_path / "travis.sqlite3.damaged-wal").stat().st_size > 0


def test_changed_tasks_are_those_written_after_the_revision(tmp_path):
    store = Store(tmp_path)
    run, other_run = (store.add(Run(id=run_id, objective="x")) for run_id in ("run", "other"))
    definition = TaskDefinition(objective="x")
    first, second, _ = (
        store.add(Task(id=task_id, run_id=run_id, name=task_id, definition=definition))
        for task_id, run_id in (("b", run.id), ("a", run.id), ("c", other_run.id))
    )
    tasks, revision = store.find_changed_tasks(run.id, 0)
    assert tasks == [first, second]
    assert store.find_changed_tasks(run.id, revision) == ([], revision)
    for name in ("x", "y"):  # the timestamp stays the same, as within one millisecond
        first = store.update(first, name=name, updated_at=first.updated_at)
        tasks, revision = store.find_changed_tasks(run.id, revision)
        assert tasks == [first]
    assert store.find_changed_tasks(run.id, 0) == ([first, second], revision)
