"""Resolving an id, an id prefix or a name."""

from pathlib import Path

import pytest

from support.record_builders import TaskBuilder, add_run
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.mailbox.store import Store
from travis.workers.tasks.queries import resolve_session_task, resolve_target


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path)


def add_task(store, name, session_id):
    return TaskBuilder(store, name, add_run(store, coordinator_session_id=session_id)).task


def test_commands_and_tools_accept_the_same_identifiers(store):
    add_task(store, "fix", "session")
    task = add_task(store, "fix", "session")
    for identifier in ("fix", task.id, task.id[:13], task.id[5:13]):
        assert resolve_target(store, identifier, Path("/repo")).id == task.id
        assert resolve_session_task(store, "session", identifier).id == task.id


def test_session_cannot_select_the_task_of_another_session(store):
    task, other_task = add_task(store, "fix", "session"), add_task(store, "other", "other-session")
    assert resolve_session_task(store, "session", None).id == task.id
    for identifier in (other_task.id, other_task.name):
        with pytest.raises(TravisError) as error_info:
            resolve_session_task(store, "session", identifier)
        assert error_info.value.code == ErrorCode.NOT_FOUND


def test_ambiguous_prefix_is_rejected(store):
    tasks = [add_task(store, name, None) for name in ("a", "b")]
    with pytest.raises(TravisError) as error_info:
        resolve_target(store, "task_", Path("/repo"))
    assert error_info.value.code == ErrorCode.INVALID_ID
    assert all(task.id in error_info.value.message for task in tasks)
