import gc
import os
import shutil
import signal
from contextlib import suppress

import hypothesis
import psutil
import pytest

from support import BIN_DIRECTORY, processes
from support.commands import GUARD_DIRECTORY
from support.sqlite_guard import sqlite_guard
from travis.redact import Redactor, process_redactor
from travis.ui.demo import mock_model_server

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
sqlite_guard.install_guard()

_INHERITED_VARIABLE_PREFIXES = ("PATH", "LANG", "TMPDIR", "SSL_CERT", "PIP_", "PYTEST_")


def pytest_configure():
    """Undo `nohup pytest &`, under which the commands that tests signal would ignore the signal."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def pytest_collection_finish():
    gc.freeze()  # every collection would otherwise visit all the imported modules


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """Give the test its own HOME, and so its own state and tmux socket, with no credentials."""
    home_directory = tmp_path_factory.mktemp("home")
    for name in os.environ:
        if not name.startswith(_INHERITED_VARIABLE_PREFIXES):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(home_directory))
    monkeypatch.setenv("PATH", f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    yield home_directory
    if (home_directory / ".travis234").exists():
        _kill_processes_with_home(home_directory)
    # A long socket directory is under /tmp, not under HOME.
    shutil.rmtree(processes.get_socket_directory(home_directory), ignore_errors=True)


@pytest.fixture(autouse=True)
def reset_process_redactor(monkeypatch):
    """Start each test with no known secret."""
    monkeypatch.setattr(process_redactor, "__dict__", vars(Redactor()))


@pytest.fixture(autouse=True)
def sqlite_violations_path(home, monkeypatch):
    """Fail the test if the product, in any process, calls SQLite in a trio task."""
    monkeypatch.setenv("PYTHONPATH", GUARD_DIRECTORY)
    path = home / sqlite_guard.VIOLATIONS_FILE_NAME
    yield path
    if path.exists():
        pytest.fail(path.read_text()[:4000], pytrace=False)


@pytest.fixture(scope="session")
def fork_server_address():
    with processes.run_shared_fork_server() as address:
        yield address


@pytest.fixture
def shared_fork_server(home, fork_server_address):
    processes.use_fork_server(home, fork_server_address)


@pytest.fixture
def model(home, monkeypatch, shared_fork_server):
    """A scripted model that every command in the test uses. Set its `script`."""
    with mock_model_server.serve_mock_model() as server:
        monkeypatch.setenv("TRAVIS234_WORKER_LLM_BASE_URL", server.url)
        monkeypatch.setenv("TRAVIS234_WORKER_LLM_MODEL", "scripted")
        yield server


def _kill_processes_with_home(home):
    # Two passes, because a worker restarts its conductor and a conductor restarts its workers.
    for _ in range(2):
        for process in processes.list_test_processes(home):
            with suppress(psutil.Error):
                process.kill()
