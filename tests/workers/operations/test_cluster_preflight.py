"""What `--scheduler` rejects before a run is stored."""

import socket
import subprocess
import sys

import pytest

from support import make_repo, run_git
from support.handoffs import start_test_run
from travis.errors import TravisError
from travis.mailbox.records import Run
from travis.workers import api
from travis.workers.transport import client

pytest.importorskip("distributed")


@pytest.mark.parametrize(
    ("case", "expected_code", "expected_text"),
    [
        ("submodule", "cluster_unsupported", "has a submodule"),
        ("lfs", "cluster_unsupported", "Git LFS"),
        ("hidden file", "cluster_unsupported", "secret.sh"),
        ("unreachable", "cluster_unreachable", "Check the address"),
        ("bad address", "cluster_unreachable", "Check the address"),
        ("too many jobs", "invalid_request", "add --scheduler"),
    ],
)
def test_run_is_rejected(
    case, expected_code, expected_text, tmp_path, monkeypatch, shared_fork_server
):
    monkeypatch.setattr(client, "CONNECT_TIMEOUT_SECONDS", 0.1)
    attributes = f"{'' if case == 'lfs' else '# '}*.bin filter=lfs\n"
    repo = make_repo(tmp_path / "project", {".gitattributes": attributes})
    (repo / "secret.sh").touch()
    if case == "submodule":
        run_git(repo, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},library")
        run_git(repo, "commit", "-qm", "Add a submodule")
    task = {"hidden_checks": [f"sh {repo}/secret.sh"]} if case == "hidden file" else {}
    with socket.socket() as unlistening_socket, pytest.raises(TravisError) as error_info:
        unlistening_socket.bind(("127.0.0.1", 0))
        scheduler = {"bad address": "ftp://127.0.0.1:1", "too many jobs": "none"}.get(
            case, f"tcp://127.0.0.1:{unlistening_socket.getsockname()[1]}"
        )
        start_test_run(repo, task, scheduler=scheduler, jobs=65)
    assert (error_info.value.code, expected_text in error_info.value.message) == (
        expected_code,
        True,
    )
    assert not api.open_store().find(Run)


def test_local_run_imports_no_cluster_code():
    modules = (
        "operations.handoff",
        "operations.land",
        "conductor.main",
        "process.main",
        "runners.builtin_agent",
    )
    imports = "; ".join(f"import travis.workers.{name}" for name in modules)
    script = f"import sys; {imports}; print(*sys.modules)"
    names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not [
        name for name in names if any(w in name for w in ("dask", "cluster", "workers.transport"))
    ]
