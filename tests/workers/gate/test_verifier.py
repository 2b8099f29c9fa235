import math
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from support import commit_files, is_running, make_repo, run_git, save_settings, write_files
from support.gate import make_gate_config, make_task
from support.handoffs import CHECK_COMMAND, FIXED_SOURCE, PROJECT_FILES, make_calc_project
from travis.errors import TravisError
from travis.settings import load_project
from travis.supervisor.sandbox import bubblewrap
from travis.workers.config import OrchestrationSettings, get_orchestration_settings
from travis.workers.gate.preflight import prepare_check_command
from travis.workers.gate.verifier import verify_commit

PYTEST = "pytest -q"
UNITTEST = """import unittest, calc
class T(unittest.TestCase):
    def test_add(self): self.assertEqual(calc.add(1, 2), 3)
"""


@pytest.fixture
def repo(tmp_path):
    return make_calc_project(tmp_path)


async def verify_files(
    repo,
    files,
    *checks,
    owned_paths=(".",),
    is_reported=True,
    untracked_files=None,
    **overrides,
):
    """Commit `files` in a new worktree, and return the gate's findings."""
    base, worktree = run_git(repo, "rev-parse", "HEAD"), repo.parent / "worktree"
    run_git(repo, "worktree", "add", "--quiet", "-b", "work", str(worktree))
    head = files(worktree) if callable(files) else commit_files(worktree, files) if files else base
    write_files(worktree, untracked_files or {})
    task = make_task(base, owned_paths)
    gate_config = make_gate_config(repo, *checks, **overrides)
    findings = await verify_commit(gate_config, task, head, str(worktree), is_reported)
    assert not gate_config.scratch_directory.exists()
    return findings


async def test_fix_is_verified_and_each_check_records_its_base_result(repo):
    findings = await verify_files(repo, {"calc.py": FIXED_SOURCE}, PYTEST, "true")
    assert findings.status == "verified"
    assert [(c.tests_passed, c.passed_on_base) for c in findings.checks] == [
        (1, False),
        (None, True),
    ]
    assert "calc.py | 2 +-" in findings.diffstat


async def test_a_wrong_fix_is_rejected_with_the_failing_output(repo):
    findings = await verify_files(repo, {"calc.py": "def add(a, b): return 7"}, PYTEST)
    assert (findings.status, findings.correctable) == ("rejected", True)
    assert "assert 7 == 3" in findings.checks[0].output


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("test_calc.py", "def test_add(): pass\n"),
        ("conftest.py", "import calc\ncalc.add = lambda a, b: 3\n"),
    ],
)
async def test_passing_only_by_changing_the_tests_needs_review(repo, name, text):
    findings = await verify_files(repo, {name: text}, f"PYTHONPATH=. {PYTEST}")
    assert (findings.status, findings.files) == ("needs_review", [name])
    assert name in findings.reason


async def test_emptied_check_script_needs_review(tmp_path):
    repo = make_calc_project(tmp_path, **{"check.sh": CHECK_COMMAND})
    findings = await verify_files(repo, {"check.sh": "true"}, "sh check.sh")
    assert (findings.status, findings.files) == ("needs_review", ["check.sh"])


async def test_fix_with_an_added_test_is_verified(repo):
    extended_tests = PROJECT_FILES["test_calc.py"] + "def test_zero():\n    assert add(0, 0) == 0\n"
    findings = await verify_files(
        repo, {"calc.py": FIXED_SOURCE, "test_calc.py": extended_tests}, PYTEST
    )
    assert (findings.status, findings.checks[0].tests_passed) == ("verified", 2)


@pytest.mark.parametrize("check", [PYTEST, "python -m unittest -q unit"])
async def test_exiting_early_with_0_is_not_verified(tmp_path, check):
    repo = make_calc_project(tmp_path, **{"unit.py": UNITTEST})
    findings = await verify_files(repo, {"calc.py": "import os; os._exit(0)"}, check)
    assert (findings.status, "running its tests" in findings.reason) == ("rejected", True)


@pytest.mark.skipif(not shutil.which("node"), reason="node is not installed")
@pytest.mark.parametrize(
    ("code", "status"), [("exports.one = 1", "verified"), ("process.exit(0)", "rejected")]
)
async def test_exiting_early_under_nodes_runner_is_not_verified(tmp_path, code, status):
    test = "const {one} = require('./a'); require('node:test')('one', () => one.toFixed())"
    repo = make_calc_project(tmp_path, **{"a.js": "", "a.test.js": test})
    assert (await verify_files(repo, {"a.js": code}, "node --test")).status == status


async def test_a_run_of_no_tests_is_not_verified(repo):
    findings = await verify_files(
        repo, {"calc.py": "broken ("}, "python -m unittest discover -p none"
    )
    assert (findings.status, findings.checks[0].passed) == ("rejected", False)


@pytest.mark.parametrize(
    ("check", "status"),
    [
        ("make lint", "unproven"),
        ("python -m unittest unit >out 2>&1 || { cat out; false; }", "verified"),
    ],
)
async def test_check_without_a_test_summary_is_accepted(tmp_path, check, status):
    if not shutil.which(check.split()[0]):
        pytest.skip("make is not installed")
    repo = make_calc_project(
        tmp_path, **{"unit.py": UNITTEST, "Makefile": "lint:\n\ttrue\ntest:\n\tpytest\n"}
    )
    assert (await verify_files(repo, {"calc.py": FIXED_SOURCE}, check)).status == status


async def test_a_new_fixture_for_a_new_test_is_verified_and_named(repo):
    fixture = "import pytest\n@pytest.fixture\ndef two(): return 2\n"
    files = {
        "calc.py": FIXED_SOURCE,
        "conftest.py": fixture,
        "test_new.py": "def test_it(two): pass",
    }
    findings = await verify_files(repo, files, PYTEST)
    assert (findings.status, "conftest.py" in findings.reason) == ("verified", True)


async def test_skipping_a_test_from_the_source_needs_review(tmp_path):
    repo = make_calc_project(tmp_path, **{"test_other.py": "def test_other(): pass\n"})
    findings = await verify_files(
        repo, {"calc.py": "import pytest\nadd = lambda a, b: pytest.skip()"}, PYTEST
    )
    assert (findings.status, "test_calc.py::test_add" in findings.reason) == ("needs_review", True)


async def test_a_failure_inside_a_pipeline_counts(repo):
    assert (await verify_files(repo, {"x": ""}, "false | tail -1")).status == "rejected"


@pytest.mark.parametrize("required_path", ["helper.py", "data.local"])
async def test_uncommitted_file_is_absent_from_the_checkout(repo, required_path):
    findings = await verify_files(
        repo, {"calc.py": FIXED_SOURCE}, f"cat {required_path}", untracked_files={required_path: ""}
    )
    assert (findings.status, required_path in findings.checks[0].output) == ("rejected", True)


PATH_FILE = "{src}\n"
FINDER = """import sys, importlib.util as u
class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "shop":
            return u.spec_from_file_location(name, {src!r} + "/shop/__init__.py")
sys.meta_path.insert(0, Finder)
"""


@pytest.mark.parametrize(
    "style", ["path file", "finder", "PYTHONPATH", "own PYTHONPATH", "copy", "-I"]
)
@pytest.mark.parametrize(
    ("user_value", "worker_value", "status"), [(1, 2, "rejected"), (2, 1, "verified")]
)
async def test_checks_import_the_clone_despite_an_editable_install(
    tmp_path, monkeypatch, style, user_value, worker_value, status
):
    files = {".gitignore": ".venv\n", "src/shop/__init__.py": "", "src/shop/price.py": "ONE = 0"}
    repo = make_repo(tmp_path / "shop", files)
    write_files(repo, {"src/shop/price.py": f"ONE = {user_value}"})
    venv.create(repo / ".venv", symlinks=True)
    site, src = next(repo.glob(".venv/lib/*/site-packages")), str(repo / "src")
    write_files(site, {"installed.py": ""})
    if style == "PYTHONPATH":
        monkeypatch.setenv("PYTHONPATH", src)
    elif style == "copy":
        shutil.copytree(repo / "src/shop", site / "shop")
    else:
        hook = {"shop.pth": "import hook\n", "hook.py": FINDER.format(src=src)}
        write_files(site, hook if style == "finder" else {"shop.pth": PATH_FILE.format(src=src)})
    command = ".venv/bin/python -c 'import installed, shop.price; assert shop.price.ONE == 1'"
    command = {
        "own PYTHONPATH": f"PYTHONPATH=. {command}",
        "-I": command.replace(" -c", " -I -c"),
    }.get(style, command)
    sandbox_level = (
        "guarded" if style == "-I" else None
    )  # only the sandbox can redirect an isolated Python
    if sandbox_level and bubblewrap.get_unavailable_reason():
        pytest.skip(bubblewrap.get_unavailable_reason())
    assert (
        subprocess.run(command, shell=True, cwd=repo, capture_output=True).returncode
        == user_value - 1
    )
    check = prepare_check_command(command, repo, repo, "HEAD", OrchestrationSettings())
    assert (
        await verify_files(
            repo, {"src/shop/price.py": f"ONE = {worker_value}"}, check, sandbox_level=sandbox_level
        )
    ).status == status


@pytest.mark.skipif(bool(bubblewrap.get_unavailable_reason()), reason="needs the sandbox")
async def test_the_gate_runs_no_hook_or_unsandboxed_filter_and_follows_no_replacement(
    repo, tmp_path
):
    def commit_with_git_customizations(worktree):
        failing_commit = commit_files(worktree, {"x": "", ".gitattributes": "* filter=custom"})
        passing_commit = commit_files(worktree, {"calc.py": FIXED_SOURCE})
        run_git(repo, "replace", failing_commit, passing_commit)
        run_git(repo, "config", "filter.custom.smudge", f"touch '{tmp_path}/ran'; cat")
        write_files(Path.home(), {".gitconfig": (repo / ".git/config").read_text()})
        write_files(repo, {".git/hooks/post-checkout": f"#!/bin/sh\ntouch '{tmp_path}/ran'"})
        (repo / ".git/hooks/post-checkout").chmod(0o755)
        return failing_commit

    assert (
        await verify_files(
            repo, commit_with_git_customizations, CHECK_COMMAND, sandbox_level="guarded"
        )
    ).status == "rejected"
    assert not (tmp_path / "ran").exists()


async def test_every_line_of_a_check_must_pass(repo):
    findings = await verify_files(repo, {"other": ""}, f"{CHECK_COMMAND}\ntrue")
    assert findings.status == "rejected"


@pytest.mark.parametrize("check", ["python -I -m pytest", "python3 -X dev -BE x", "env -i pytest"])
def test_check_that_ignores_pythonpath_is_refused_without_a_sandbox(repo, check):
    with pytest.raises(TravisError, match="ignores PYTHONPATH"):
        prepare_check_command(check, repo, repo, "HEAD", OrchestrationSettings(sandbox="off"))
    assert prepare_check_command(
        "python x.py -I", repo, repo, "HEAD", OrchestrationSettings(sandbox="off")
    )


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        *(({"copy": [path]}, "inside the project") for path in ("", "/etc", "../x", "~/.npmrc")),
        ({"agents": {"travis": {"command": ["x"]}}}, "built in"),
        ({"checkSeconds": math.inf}, "checkSeconds"),
    ],
)
def test_invalid_setting_is_refused(repo, setting, message):
    save_settings(orchestration=setting)
    with pytest.raises(TravisError, match=message):
        get_orchestration_settings(load_project(repo))


async def test_checks_get_no_provider_key(repo, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "set")
    assert (await verify_files(repo, {"x": ""}, 'test -z "$OPENAI_API_KEY"')).status == "unproven"


async def test_timeout_kills_a_check_and_its_child_processes(repo, tmp_path):
    check = f"sleep 600 & echo $! > '{tmp_path}/pid'; wait"
    findings = await verify_files(repo, {"x": ""}, check, timeout_seconds=1)
    assert (findings.status, "still running after 1 s" in findings.reason) == ("rejected", True)
    assert not is_running((tmp_path / "pid").read_text())


@pytest.mark.parametrize(
    ("make_commit", "reason"),
    [
        (lambda worktree: "1" * 40, "no commit 1111"),
        (
            lambda worktree: run_git(worktree, "commit-tree", "HEAD^{tree}", "-mx"),
            "does not descend",
        ),
        (
            lambda worktree: commit_files(worktree, {"calc.py": FIXED_SOURCE, "calc.pyi": ""}),
            "not own calc.pyi",
        ),
    ],
)
async def test_invalid_commit_is_rejected(repo, make_commit, reason):
    findings = await verify_files(repo, make_commit, "true", owned_paths=["calc.py"])
    assert (findings.status, reason in findings.reason, findings.checks) == ("rejected", True, [])


@pytest.mark.parametrize(
    ("files", "checks", "is_reported", "status", "correctable"),
    [
        ({"x": ""}, [], False, "unchecked", False),
        ({}, [], True, "unchecked", False),
        ({}, [], False, "no_change", False),
        ({}, ["true"], True, "no_change", False),
        ({}, ["false"], True, "no_change", True),
    ],
)
async def test_status_without_checks_or_changes(
    repo, files, checks, is_reported, status, correctable
):
    findings = await verify_files(repo, files, *checks, is_reported=is_reported)
    assert (findings.status, findings.correctable) == (status, correctable)


@pytest.mark.parametrize("required_path", ["web/node_modules/tool.sh", "web/_version.py"])
async def test_required_ignored_file_is_named_with_the_setting(tmp_path, required_path):
    repo = make_calc_project(
        tmp_path, **{".gitignore": "node_modules\n_version.py\n", "web/app": ""}
    )
    write_files(repo, {required_path: ""})
    findings = await verify_files(repo, {"calc.py": FIXED_SOURCE}, f"cat {required_path}")
    assert (findings.status, findings.correctable) == ("failed", False)
    assert all(
        word in findings.reason for word in (required_path.removesuffix("/tool.sh"), '"setup"')
    )


async def test_copy_refuses_a_file_that_git_does_not_ignore(repo):
    write_files(repo, {"secret": ""})
    findings = await verify_files(
        repo, {"x": ""}, "true", settings=OrchestrationSettings(copy=["secret"])
    )
    assert "secret, which git does not ignore" in findings.reason


async def test_checkout_has_copied_files_submodules_and_setup_output(repo, tmp_path):
    library = make_repo(tmp_path / "library", {"lib.txt": "lib"})
    run_git(
        repo, "-c", "protocol.file.allow=always", "submodule", "--quiet", "add", str(library), "lib"
    )
    commit_files(repo, {})
    library.rename(tmp_path / "gone")
    write_files(repo, {"conf.local": "conf"})
    settings = OrchestrationSettings(copy=["*.local"], setup="cat conf.local lib/lib.txt > built")
    findings = await verify_files(repo, {"x": ""}, "grep conflib built", settings=settings)
    assert findings.status == "unproven"


@pytest.mark.parametrize(
    ("check", "problem"),
    [
        (" ", "is empty"),
        ("echo 'open", "not a valid shell command"),
        ("A=1 no-such-runner -q", "no-such-runner is not installed"),
        ("./run.local", "is not committed"),
        ("cd '{repo}' && true", "your own checkout"),
        ("python '{repo}/test_calc.py'", "your own checkout"),
    ],
)
def test_check_that_cannot_start_is_refused(repo, check, problem):
    write_files(repo, {"run.local": ""})
    with pytest.raises(TravisError, match=problem):
        prepare_check_command(check.format(repo=repo), repo, repo, "HEAD", OrchestrationSettings())


@pytest.mark.parametrize(
    "check", ["./to-be-written.sh", "[ -f x ]", "cd a && b", f"{sys.executable} -V"]
)
def test_valid_check_is_unchanged(repo, check):
    assert prepare_check_command(check, repo, repo, "HEAD", OrchestrationSettings()) == check


async def test_check_from_a_subdirectory_runs_in_that_directory(tmp_path):
    repo = make_calc_project(tmp_path, **{"sub dir/here": ""})
    check = prepare_check_command(
        "false || test -e here", repo, repo / "sub dir", "HEAD", OrchestrationSettings()
    )
    assert (await verify_files(repo, {"x": ""}, check)).status == "unproven"


async def test_each_run_starts_from_a_clean_checkout(tmp_path):
    repo = make_calc_project(tmp_path, **{"data": "same", "conftest.py": ""})
    assert_clean = "grep same data && test ! -e output.local && test -z $(git config a.b)"
    modify_checkout = (
        "printf diff > data; git update-index --assume-unchanged data; touch output.local"
    )
    check = f"{assert_clean} && {{ {modify_checkout}; git config a.b c; }}"
    findings = await verify_files(repo, {"conftest.py": "# changed"}, check)
    assert (findings.status, findings.checks[0].passed_on_base) == ("unproven", True)


@pytest.mark.parametrize(
    "forgery",
    [
        "print(forged, file=open(report, 'w'), flush=True); os._exit(0)",
        "print(forged, file=open(report + '2.xml', 'w'), flush=True); os._exit(0)",
        "atexit.register(edit)",
    ],
)
async def test_a_report_that_the_workers_code_forges_is_not_verified(repo, forgery):
    code = f"""import atexit, os, re
report = re.search(r"--junitxml=(\\S+)", os.environ["PYTEST_ADDOPTS"])[1]
forged = '<testsuite><testcase name="test_add"/></testsuite>'
def edit():
    text = re.sub('(?s)<failure.*?</failure>| failures="1"', "", open(report).read())
    print(text, file=open(report, "w"), flush=True)
    os._exit(0)
def add(a, b): return 7
{forgery}
"""
    findings = await verify_files(repo, {"calc.py": code}, PYTEST)
    assert (findings.status, findings.checks[0].exit_code) == ("rejected", 0)
