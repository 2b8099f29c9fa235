"""`travis.orchestration`: its import cost, its reference page and its example."""

import ast
import re
import subprocess
import sys

import pytest

from support import REPOSITORY_ROOT
from support.handoffs import FIX_CALL, FIXED_SOURCE, REPORT_CALL, make_calc_project
from support.record_builders import TaskBuilder, add_run
from travis import orchestration
from travis.mailbox.records import Task
from travis.workers.operations import control

REFERENCE_PATH = REPOSITORY_ROOT / "docs/orchestration-api.md"
QUERY_PROGRAM = """
import sys
from travis.workers.api import HandoffRequest, Orchestrator, RunOptions, TaskView
assert Orchestrator().list_recent_runs() == []
print(*{"trio", "httpx", "git", "libtmux"} & sys.modules.keys())
"""


def test_queries_import_no_slow_library():
    orchestration.open_store().close()  # only creating the database needs sqlite-utils
    assert subprocess.check_output([sys.executable, "-c", QUERY_PROGRAM], text=True) == "\n"


def test_every_public_name_is_importable_and_documented():
    documented_names = set(re.findall(r"`(\w+)[`(]", REFERENCE_PATH.read_text()))
    members = [name for name in vars(orchestration.Orchestrator) if not name.startswith("_")]
    fields = orchestration.HandoffRequest.__struct_fields__
    fields += orchestration.RunOptions.__struct_fields__
    assert {*orchestration.__all__, *members, *fields} - documented_names == set()
    assert all(getattr(orchestration, name) is not None for name in orchestration.__all__)


def test_ui_never_opens_the_store_itself():
    paths = (REPOSITORY_ROOT / "ui").rglob("*.py")
    assert [path for path in paths if "open_store" in ast.dump(ast.parse(path.read_text()))] == []


def test_reference_example_lands_a_verified_task(model, tmp_path):
    model.script, repo = [FIX_CALL, REPORT_CALL], make_calc_project(tmp_path)
    example = re.search(r"(?s)```python\n(.*?)```", REFERENCE_PATH.read_text())[1]
    output = subprocess.check_output([sys.executable, "-c", example], cwd=repo, text=True)
    assert output == "verified\nTrue\n"
    assert (repo / "calc.py").read_text() == FIXED_SOURCE


@pytest.mark.parametrize(
    ("target_name", "expected"),
    [("run", ["failed"]), ("needs_review", ["needs_review"]), ("verified", [])],
)
def test_resume_retries_a_task_under_review_only_by_name(monkeypatch, target_name, expected):
    store, retried_names = orchestration.open_store(), []
    targets = {"run": add_run(store)}
    for verdict in ("failed", "needs_review", "verified"):
        targets[verdict] = TaskBuilder(store, verdict, targets["run"], verdict=verdict).task
    monkeypatch.setattr(
        control,
        "retry_task",
        lambda _, task_id: retried_names.append(store.get(Task, task_id).name),
    )
    orchestration.Orchestrator(store).resume_and_retry(targets[target_name])
    assert retried_names == expected
