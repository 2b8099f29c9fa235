"""Handoffs, `doctor` and `trvs` in projects that have dependencies, with the real tools."""

import json
import os
import subprocess
import sys

import pytest

from support import commit_files, make_repo, run_cli, run_git, save_settings, write_files
from support.handoffs import REPORT_CALL, make_calc_project, run_travis, run_travis_json
from support.registries import REGISTRY_TOKEN, build_registry_settings, require_program
from travis.errors import TravisError
from travis.supervisor.sandbox.bubblewrap import get_unavailable_reason
from travis.ui.demo.mock_model_server import MockToolCall, reply_in_order
from travis.workers import api
from travis.workers.operations.handoff import build_run_records

needs_sandbox = pytest.mark.skipif(bool(get_unavailable_reason()), reason="needs bubblewrap")

NODE_FILES = {
    "package.json": json.dumps(
        {
            "private": True,
            "workspaces": ["packages/*"],
            "scripts": {"test": "runner test/sum.test.js"},
            "devDependencies": {"runner": "1.0.0"},
        }
    ),
    "packages/sum/package.json": '{"name": "sum", "version": "1.0.0"}',
    "packages/sum/index.js": "module.exports = (a, b) => a - b\n",
    "test/sum.test.js": "require('assert').equal(require('../packages/sum')(1, 2), 3)\n",
}
NODE_FIX = "sed -i 's/a - b/a + b/' packages/sum/index.js"
UV_FILES = {
    "pyproject.toml": (
        '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.9"\n'
        'dependencies = ["one"]\n'
        '[dependency-groups]\ndev = ["pytest"]\n'
    ),
    "app.py": "import one\n\ndef get_name():\n    return None\n",
    "test_app.py": "import app\n\ndef test_import():\n    assert app.one\n",
    ".gitignore": ".venv\n",
}


@pytest.fixture(autouse=True)
def registry_settings(registry, home, monkeypatch):
    write_files(home, build_registry_settings(registry))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")


def make_locked_repo(home, files, lock_command):
    require_program(lock_command.split()[0])
    subprocess.run(lock_command, shell=True, cwd=write_files(home / "project", files), check=True)
    return make_repo(home / "project", {})


def set_worker_command(model, command):
    model.script = reply_in_order([MockToolCall("bash", command=command), REPORT_CALL], "Done.")


def list_committed_paths(repo, task):
    return run_git(repo, "diff", "--name-only", "HEAD", task["commit"]).split()


def build_task(repo, **fields):
    messages = []
    task_spec = api.parse_task_spec({"name": "task", "prompt": "Fix it.", **fields})
    _, (task,) = build_run_records(
        [task_spec], api.RunOptions(working_directory=repo), messages.append
    )
    return task, "\n".join(messages)


@needs_sandbox
def test_plain_handoff_in_an_npm_workspace_with_a_private_registry(
    model, registry, home, monkeypatch
):
    repo = make_locked_repo(home, NODE_FILES, "npm install --package-lock-only")
    registry.is_private = True
    npmrc = build_registry_settings(registry)[".npmrc"].replace(REGISTRY_TOKEN, "${NPM_TOKEN}")
    write_files(home, {".npmrc": npmrc})
    monkeypatch.setenv("NPM_TOKEN", REGISTRY_TOKEN)
    # If the worker's copy reached the gate, the check would pass on the base too.
    set_worker_command(
        model,
        f'{NODE_FIX} && npm test && test -z "$NPM_TOKEN" || git checkout .; '
        "echo >node_modules/runner/cli.js; "
        "mkdir -p venv/bin .nox/tests; touch venv/pyvenv.cfg venv/bin/python .nox/tests/file",
    )
    registry.requested_paths.clear()
    completed_process = run_travis(repo, "handoff", "--json", "Fix sum.")
    task = json.loads(completed_process.stdout)
    assert task["verdict"] == "verified", completed_process.stderr
    assert "Checking with the project's tests: `npm test`." in completed_process.stderr
    assert list_committed_paths(repo, task) == ["packages/sum/index.js"]
    assert registry.requested_paths.count("/runner/-/runner-1.0.0.tgz") == 1
    assert not (repo / "node_modules").exists()
    brief = json.dumps(model.requests[0])
    assert "already installed, by:\\n- npm ci" in brief and "run in a sandbox" in brief

    doctor = run_travis(repo, "doctor")
    assert "ok    install     npm ci" in doctor.stdout
    assert "note  check       npm test exited 1 on HEAD" in doctor.stdout


@needs_sandbox
def test_pnpm_install_by_the_worker_changes_no_committed_file(model, home):
    files = NODE_FILES | {"pnpm-workspace.yaml": "packages: ['packages/*']\n"}
    repo = make_locked_repo(home, files, "pnpm install --lockfile-only")
    set_worker_command(model, f"pnpm install && test ! -e .pnpm-store && {NODE_FIX}")
    task = run_travis_json(repo, "handoff", "Fix sum.", "--check", "npm test")
    assert (task["verdict"], list_committed_paths(repo, task)) == (
        "verified",
        ["packages/sum/index.js"],
    )


@needs_sandbox
def test_uv_add_leaves_the_active_environment_unchanged(model, home, monkeypatch):
    repo = make_locked_repo(home, UV_FILES, "uv sync")
    monkeypatch.setenv("VIRTUAL_ENV", str(repo / ".venv"))
    monkeypatch.setenv("PATH", f"{repo}/.venv/bin:{os.environ['PATH']}")
    save_settings(orchestration={"mutationSeconds": 0})
    set_worker_command(
        model,
        "uv add two && sed -i 's/None/__import__(\"two\").NAME/' app.py && "
        "echo 'def test_name(): assert app.get_name() == \"two\"' >>test_app.py",
    )
    task = run_travis_json(repo, "handoff", "Return the name.", "--check", "pytest -q")
    assert task["verdict"] == "verified"
    assert "uv.lock" in list_committed_paths(repo, task)
    assert [path.name for path in repo.glob(".venv/lib/*/site-packages/[ot][nw][eo].py")] == [
        "one.py"
    ]


@needs_sandbox
def test_mining_and_capture_install_what_an_offline_uv_run_needs(
    model, home, monkeypatch, registry
):
    repo = make_locked_repo(home, UV_FILES, "uv lock")
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"{registry.url}/simple")
    fix = {
        "app.py": UV_FILES["app.py"].replace("None", "one.NAME"),
        "test_app.py": UV_FILES["test_app.py"] + "def test_name():\n    assert app.get_name()\n",
    }
    write_files(home / "fix", fix)
    set_worker_command(model, f"cp {home}/fix/* .")
    save_settings(orchestration={"mutationSeconds": 0})
    run_travis_json(repo, "handoff", "Return the name.", "--check", "uv run pytest -q")
    options = ("--json", "--show", sys.prefix)  # the registry's pytest refers to this one
    completed_process = run_cli("trvs", "capture", *options, cwd=repo)
    assert json.loads(completed_process.stdout)["failing_tests"] == ["test_app::test_name"]

    commit_files(repo, fix, "Return the name")
    args = ("init", "--from-history", repo, "--test", "uv run pytest -q", home / "mined")
    completed_process = run_cli("trvs", *args, *options)
    assert completed_process.returncode == 0, completed_process.stdout + completed_process.stderr
    (task,) = json.loads(completed_process.stdout)["tasks"]
    assert task["failing_tests"] == ["test_app::test_name"]


@pytest.mark.parametrize(
    ("replacement", "expected"),
    [
        (('"runner": ', '"absent": '), "The dependencies cannot be installed. `npm install"),
        (("runner test", "eslint test"), "eslint is neither a dependency"),
    ],
)
def test_a_check_that_cannot_work_sends_no_model_request(model, home, replacement, expected):
    require_program("npm")
    files = NODE_FILES | {"package.json": NODE_FILES["package.json"].replace(*replacement)}
    task = run_travis_json(
        make_repo(home / "project", files), "handoff", "--approve", "Fix sum.", status=1
    )
    assert task["verdict"] == "failed" and not model.requests
    assert expected in task["reason"]


def test_detected_commands_need_a_sandbox_or_trust(model, home):
    require_program("npm")
    repo = make_repo(home / "project", NODE_FILES)
    save_settings(orchestration={"sandbox": "off"})
    with pytest.raises(TravisError, match=r"`npm test` would run .* `travis234 trust`"):
        build_task(repo)
    task, messages = build_task(repo, checks=[])
    assert task.definition.checks == [] and "No dependencies are installed" in messages
    save_settings(orchestration={"sandbox": "off"}, defaultProjectTrust="always")
    assert build_task(repo)[0].definition.checks == ["npm test"]


def test_a_missing_package_manager_is_rejected_unless_setup_replaces_it(model, home, monkeypatch):
    repo = make_repo(home / "project", NODE_FILES | {"bun.lock": ""})
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    save_settings(defaultProjectTrust="always")
    with pytest.raises(TravisError, match="uses bun, which is not installed"):
        build_task(repo)
    assert "uses bun" in build_task(repo, checks=["true"])[1]  # this check does not need it
    save_settings(defaultProjectTrust="always", orchestration={"setup": "true"})
    assert build_task(repo)[0].definition.checks == ["bun run test"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"checks": ["true"]}, 'key "checks" has no effect. Move it into "orchestration"'),
        ({"Orchestration": {}}, 'key "Orchestration" has no effect. Rename it to "orchestration"'),
    ],
)
def test_a_misplaced_setting_is_named(model, home, settings, expected):
    save_settings(**settings)
    with pytest.raises(TravisError, match=expected):
        build_task(make_calc_project(home))


def test_settings_of_an_untrusted_project_are_reported_as_ignored(model, home):
    settings = {".travis234/settings.json": '{"orchestration": {"setup": "true"}}'}
    _, messages = build_task(make_calc_project(home, **settings))
    assert "settings.json: run `travis234 trust`" in messages


def test_git_does_not_wait_for_the_users_editor(model, home, monkeypatch):
    for name in ("EDITOR", "VISUAL", "GIT_EDITOR", "GIT_PAGER"):
        monkeypatch.setenv(name, "sleep 600 #")
    set_worker_command(
        model,
        "set -e; echo a >file; git add file; git commit -qm a; git checkout -qb other HEAD^; "
        "echo b >file; git add file; git commit -qm b; git rebase - || true; "
        "echo resolved >file; git add file; git rebase --continue; git -p log; touch finished",
    )
    repo = make_calc_project(home)
    task = run_travis_json(repo, "handoff", "--no-check", "Rebase.")
    assert (task["verdict"], list_committed_paths(repo, task)) == (
        "unchecked",
        ["file", "finished"],
    )
