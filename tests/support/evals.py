"""Helpers for the tests of environments, packages and episodes."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import trio

from support import REPOSITORY_ROOT, get_fixture_path, write_files
from travis.supervisor.sandbox import bubblewrap
from travis.traaviis.authoring.scaffolds import build_repository_scaffold
from travis.traaviis.kernel import run_episode
from travis.traaviis.pack import pack
from travis.traaviis.refusal import Refusal
from travis.traaviis.replay import verify_episode
from travis.traaviis.sessions import EpisodeOptions
from travis.traaviis.tasks import open_task

needs_sandbox = pytest.mark.skipif(
    bool(bubblewrap.get_unavailable_reason()), reason=str(bubblewrap.get_unavailable_reason())
)
# Without bubblewrap, the tests that do not need it still run.
EPISODE_OPTIONS = EpisodeOptions(sandbox=not bubblewrap.get_unavailable_reason())
PYTEST_COMMAND = "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -m pytest -q"
PYTHON_EXECUTABLE = sys.executable


def load_reference_cases(file, *keys):
    """Return (name, case) parameters from the reference `file`, or one skip if it is missing."""
    path = REPOSITORY_ROOT.parent / "shared/fixtures/traaviis" / file
    if not path.exists():
        return [pytest.param(None, None, marks=pytest.mark.skip(reason=f"{file} is absent"))]
    cases = json.loads(path.read_bytes())
    for key in keys:
        cases = cases[key]
    pairs = cases.items() if isinstance(cases, dict) else enumerate(cases)
    return [pytest.param(name, case, id=str(name)) for name, case in pairs]


def copy_reference_case(relative_path, target, edits=()):
    shutil.copytree(get_fixture_path(f"traaviis/{relative_path}"), target)
    for path in (target, *target.rglob("*")):
        path.chmod(0o755 if path.is_dir() or path.name == "run.sh" else 0o644)
    for edit in edits:
        apply_edit(target / edit["path"], edit)
    return target


def apply_edit(path, edit):
    match edit["op"]:
        case "write" | "append":
            old = path.read_bytes() if edit["op"] == "append" else b""
            write_files(path.parent, {path.name: old + edit["text"].encode()})
            path.chmod(0o644)
        case "delete":
            path.unlink()
        case "chmod":
            path.chmod(int(edit["mode"], 8))
        case "symlink":
            path.symlink_to(edit["to"])
        case _:
            set_json_value(path, edit["at"], edit.get("value", ...))


def set_json_value(path, keys, value):
    """Set a value in a JSON file, or remove it if the value is `...`."""
    parent = document = json.loads(path.read_bytes())
    for key in keys[:-1]:
        parent = parent[key]
    if value is ...:
        del parent[keys[-1]]
    else:
        parent[keys[-1]] = value
    path.write_text(json.dumps(document))


def read_directory_contents(directory):
    files = (path for path in Path(directory).rglob("*") if path.is_file())
    return {
        str(p.relative_to(directory)): (p.read_bytes(), p.stat().st_mode & 0o777) for p in files
    }


def get_refusal_code(function, *args):
    """Return the code of the `Refusal` that `function(*args)` raises, or None."""
    try:
        function(*args)
    except Refusal as error:
        return error.code
    return None


def make_strict_scaffold(directory, subject, command="true", hidden=None, tests=(), **task):
    plan = {"command": command, **({"hidden": "hidden"} if hidden else {}), **dict(tests)}
    task = {"objective": "Fix bug.", "weights": {"tests": 1}, **task}
    write_files(
        directory, build_repository_scaffold("t", "A test.", include=subject, tests=plan, **task)
    )
    write_files(directory / "subject", subject)
    write_files(directory / "hidden", hidden or {})
    return directory


def make_classic_scaffold(directory, subject, check="pass", policy=()):
    """Write a classic environment whose only test is the Python code `check`."""
    make_strict_scaffold(directory, subject, weights={"patch": 0.25, "tests": 0.75})
    set_json_value(directory / "env.json", ["substrate_profile"], "residency.repository.v1")
    set_json_value(directory / "task.json", ["substrate_profile"], "residency.repository.v1")
    set_json_value(
        directory / "task.json", ["agent_run_policy"], {"timeout_seconds": 120, **dict(policy)}
    )
    plan = {
        "test_plan_version": "traaviis.test-plan.v2",
        "toolchain_profile": "residency.python-host.v1",
        "commands": [{"tool": "python3", "args": ["-S", "-c", check]}],
        "run_policy": {"runner_profile": "residency.trusted-local.v1"},
    }
    set_json_value(directory / "task.json", ["test_plan"], plan)
    for path in subject:
        (directory / "subject" / path).chmod(0o644)
    return directory


def pack_scaffold(scaffold):
    package = scaffold.with_name(scaffold.name + "-package")
    pack(scaffold, package)
    return package


def run_script_episode(package, script, options=EPISODE_OPTIONS):
    """Return the episode of an agent that runs the shell `script`."""
    return trio.run(run_episode, open_task(package), ["sh", "-c", script], options)


def replay_episode(directory, options=EPISODE_OPTIONS):
    return trio.run(verify_episode, directory, options)
