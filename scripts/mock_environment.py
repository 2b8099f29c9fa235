"""A temporary home with a scripted model in it, for the scripts that drive the dashboard."""

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from travis.files import remove_tree
from travis.mailbox.records import Worker
from travis.mailbox.states import LIVE_WORKER_STATES
from travis.mailbox.store import Store
from travis.ui.demo import mock_model_server
from travis.workers import api
from travis.workers.tasks import queries

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
MODEL_CHOICE = {"model": "local/scripted"}


@contextmanager
def create_temporary_home(
    script: mock_model_server.ScriptStep, max_workers: int
) -> Iterator[tuple[Store, Path]]:
    """Yield (store, home directory). Stop every worker on exit."""
    home = Path(tempfile.mkdtemp(prefix="home-", dir="/tmp")).resolve()
    retained_env = {name: os.environ[name] for name in ("PATH", "LANG") if name in os.environ}
    os.environ.clear()
    os.environ.update(retained_env, HOME=str(home), GIT_CONFIG_NOSYSTEM="1")
    store = api.open_store()
    with mock_model_server.serve_mock_model(script) as model:
        model_config = {"id": "scripted", "cost": {"input": 3, "output": 15}}
        files = {
            "models.json": {
                "providers": {"local": {"baseUrl": model.url, "models": [model_config]}}
            },
            "settings.json": {"orchestration": {"maxWorkers": max_workers}},
        }
        for name, document in files.items():
            (store.directory.parent / name).write_text(json.dumps(document))
        try:
            yield store, home
        finally:
            for run in queries.list_unfinished_runs(store):
                api.cancel_tasks(store, [task.id for task in queries.list_tasks(store, run)])
                api.wait_for_run(store, run.id, 60)
            for worker in store.find(Worker, status=LIVE_WORKER_STATES):
                api.release_worker(store, worker.id)
            remove_tree(home)
