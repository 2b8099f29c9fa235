"""Which machines a task may run on."""

from types import SimpleNamespace

import pytest

from support.record_builders import TaskBuilder
from travis.errors import TravisError
from travis.workers import api
from travis.workers.cluster import machine_pool
from travis.workers.transport.machine import Machine


def test_task_fails_only_once_no_usable_machine_is_left_or_may_return(monkeypatch):
    store = api.open_store()
    task, other_task = TaskBuilder(store, "a").task, TaskBuilder(store, "b", agent="codex").task
    machines = {name: Machine(name, name, name, "0") for name in ("usable", "keyless")}
    thread_counts = {"usable": 2, "keyless": 3, "outdated": 4}
    client = SimpleNamespace(
        machines=machines, thread_counts=thread_counts, version_problems={"outdated": "Too old."}
    )
    pool = machine_pool.MachinePool(store, client, None, None)

    def select_addresses(task):
        return pool.select_addresses(machine_pool.get_requirements_key(task, for_gate=False))

    pool.mark_usable(machines["usable"])
    pool.exclude_machine(machines["keyless"], task, "No key.", for_gate=False)
    assert (select_addresses(task), pool.capacity) == ({"usable"}, 2)
    assert select_addresses(other_task) == {"usable", "keyless"}
    del machines["usable"], thread_counts["usable"]
    assert select_addresses(task) == set()
    monkeypatch.setattr(machine_pool, "_RETURN_TIMEOUT_SECONDS", 0)
    with pytest.raises(TravisError, match=r"keyless: No key\. Too old\."):
        select_addresses(task)
