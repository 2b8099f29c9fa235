"""Start runs with real workers, on the `model` fixture."""

import json
import os
import signal
from pathlib import Path

from support import allow_sandbox_writes, make_repo, run_cli, wait_until
from travis.mailbox.records import Worker
from travis.ui.demo.mock_model_server import MockToolCall
from travis.workers import api
from travis.workers.tasks import queries

PROJECT_FILES = {
    ".gitignore": "*.local\n",
    "calc.py": "def add(a, b):\n    return a - b\n",
    "test_calc.py": "from calc import add\n\n\ndef test_add():\n    assert add(1, 2) == 3\n",
}
FIXED_SOURCE = "def add(a, b):\n    return a + b\n"
FIX_CALL = MockToolCall("write", path="calc.py", content=FIXED_SOURCE)
REPORT_CALL = MockToolCall("report", summary="Done.")
CHECK_COMMAND = "grep -q 'a + b' calc.py"


def make_calc_project(parent_directory, **extra_files):
    return make_repo(parent_directory / "my project", PROJECT_FILES | extra_files)


def run_travis(repo, *args, **options):
    return run_cli("travis234", *args, cwd=repo, **options)


def run_travis_json(repo, *args, status=0):
    completed_process = run_travis(repo, *args, "--json")
    assert completed_process.returncode == status, (
        completed_process.stdout + completed_process.stderr
    )
    return json.loads(completed_process.stdout)


def start_test_run(repo, *tasks, **run_options):
    """Start a run without waiting. Each of `tasks` is a dict that overrides default fields."""
    default_fields = {"name": "calc", "prompt": "Fix add.", "checks": [CHECK_COMMAND]}
    task_specs = [api.parse_task_spec(default_fields | task) for task in tasks or [{}]]
    store = api.open_store()
    return store, api.start_run(
        store, task_specs, api.RunOptions(working_directory=Path(repo), **run_options)
    )


def wait_for_task_views(store, run):
    """Wait until `run` ends or has a question, and return its task views."""
    return api.wait_for_run(store, run.id, 200).tasks


def get_only_task_view(store, run):
    return api.build_task_view(store, queries.get_single_task(store, run))


def make_blocking_call(release_file):
    """Return a call that writes `release_file`.started and then waits for `release_file`."""
    allow_sandbox_writes(Path(release_file).parent)
    script = (
        f"echo $$ >> '{release_file}.started'; until [ -e '{release_file}' ]; do sleep 0.02; done"
    )
    return MockToolCall("bash", command=script)


def wait_until_blocked(release_file, call_count=1):
    started_file = Path(f"{release_file}.started")
    wait_until(
        lambda: started_file.exists() and len(started_file.read_text().split()) >= call_count
    )
    return started_file.read_text().split()


def kill_worker(store, worker_id=None):
    worker = store.get(Worker, worker_id) if worker_id else store.find_last(Worker)
    os.kill(worker.pid, signal.SIGKILL)
    return worker
