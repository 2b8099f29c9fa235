"""The user's commit hooks run on a worker's commit."""

import shutil
import subprocess

import pytest

from support import commit_files, run_git, save_settings, write_files
from support.handoffs import (
    FIX_CALL,
    make_calc_project,
    start_test_run,
    wait_for_task_views,
)
from support.workspaces import LocalWorker
from travis.errors import TravisError
from travis.ui.demo.mock_model_server import MockToolCall

REFUSE_TODO = "! git diff --cached | grep '^+.*TODO'\n"
TODO_COMMAND = "echo TODO >> calc.py; git commit -qam Early; echo 1 > other.txt"


def write_script(path, text):
    write_files("/", {path: text})
    path.chmod(0o755)


def assert_todo_is_refused(worker, edited_path, expected_output="+TODO"):
    """Check that the base's hook applies, although the worker has emptied `edited_path`."""
    worker.run(f"{TODO_COMMAND}; mkdir -p $(dirname {edited_path}); echo > {edited_path}")
    state_command = "git symbolic-ref HEAD; git rev-parse HEAD; git status -s; git diff"
    expected_state = worker.run(state_command)
    with pytest.raises(TravisError, match="The pre-commit hook refuses the work") as error_info:
        worker.report()
    assert expected_output in error_info.value.message
    assert worker.run(state_command) == expected_state
    worker.run("sed -i s/TODO/done/ calc.py")
    assert set(worker.report().changed_files) == {"calc.py", "other.txt", edited_path}


@pytest.mark.parametrize("layout", ["symlink", "hooks path", "global"])
def test_the_bases_pre_commit_hook_runs_in_the_sandbox(tmp_path, layout):
    repo = make_calc_project(tmp_path)
    script = f"touch '{repo}/escaped' 2> /dev/null\n{REFUSE_TODO}"
    write_script(repo / "hooks/pre-commit", script)
    commit_files(repo, {})
    if layout == "symlink":
        (repo / ".git/hooks/pre-commit").symlink_to("../../hooks/pre-commit")
    elif layout == "hooks path":
        run_git(repo, "config", "core.hooksPath", "hooks")
        (repo / "hooks/pre-commit").unlink()  # uncommitted, so the base still has it
    else:
        save_settings(orchestration={"sandbox": "strict"})
        write_script(tmp_path / "global/pre-commit", script)
        run_git(repo, "config", "--global", "core.hooksPath", tmp_path / "global")
    assert_todo_is_refused(LocalWorker(repo), "hooks/pre-commit")
    assert not (repo / "escaped").exists()


@pytest.mark.skipif(not shutil.which("husky"), reason="husky is not on PATH")
def test_husky(tmp_path):
    repo = make_calc_project(tmp_path, **{".husky/pre-commit": REFUSE_TODO})
    subprocess.run(["husky"], cwd=repo, check=True)
    assert_todo_is_refused(LocalWorker(repo), ".husky/pre-commit")


@pytest.mark.skipif(not shutil.which("pre-commit"), reason="pre-commit is not on PATH")
def test_the_pre_commit_framework(tmp_path):
    hook = "{id: todo, name: No TODO, language: pygrep, entry: TODO, files: py$}"
    config = f"repos: [{{repo: local, hooks: [{hook}]}}]\n"
    repo = make_calc_project(tmp_path, **{".pre-commit-config.yaml": config})
    subprocess.run(["pre-commit", "install"], cwd=repo, check=True)
    assert_todo_is_refused(LocalWorker(repo), ".pre-commit-config.yaml", "calc.py:3:TODO")


def test_what_the_hooks_stage_and_add_to_messages_is_committed(tmp_path):
    repo = make_calc_project(tmp_path)
    write_script(repo / ".git/hooks/pre-commit", "echo formatted > calc.py; git add calc.py")
    write_script(repo / ".git/hooks/commit-msg", 'grep -qv WIP "$1" && echo "\nId: 1" >> "$1"')
    worker = LocalWorker(repo)
    worker.run("echo 1 > calc.py; git commit -qam WIP")
    with pytest.raises(TravisError, match='commit-msg hook refuses the message "WIP"'):
        worker.report()
    worker.run("git commit -q --amend -m Early; touch new.txt")
    commit = worker.report().commit
    assert run_git(repo, "log", "--format=%B", f"main..{commit}").count("Id: 1") == 2
    assert run_git(repo, "show", f"{commit}:calc.py") == "formatted"
    assert worker.run("git status -s; git rev-parse HEAD") == f"{commit}\n"


def test_a_hook_that_stages_every_file_commits_no_generated_one(tmp_path):
    repo = make_calc_project(tmp_path, **{"package.json": "{}"})
    write_script(repo / ".git/hooks/pre-commit", "touch from-hook; git add --all")
    worker = LocalWorker(repo)
    worker.run("echo 1 > calc.py; mkdir env; touch env/pyvenv.cfg env/python package-lock.json")
    assert worker.report().changed_files == ["calc.py", "from-hook"]


def test_a_hook_has_a_timeout_and_can_be_disabled(tmp_path):
    repo = make_calc_project(tmp_path)
    write_script(repo / ".git/hooks/pre-commit", "sleep 600")
    save_settings(orchestration={"sandbox": "off", "checkSeconds": 0.1})
    (worker := LocalWorker(repo)).run("touch new.txt")
    with pytest.raises(TravisError, match=r"timed out after 0\.1 s"):
        worker.report()
    save_settings(orchestration={"sandbox": "off", "commitHooks": False})
    (worker := LocalWorker(repo)).run("touch new.txt")
    assert worker.report().changed_files == ["new.txt"]


def test_a_hook_uses_the_private_repository_after_a_turn_without_a_sandbox(tmp_path):
    repo = make_calc_project(tmp_path)
    write_script(repo / ".git/hooks/pre-commit", f"git tag from-hook\n{REFUSE_TODO}")
    save_settings(orchestration={"sandbox": "off"})
    (worker := LocalWorker(repo)).run(TODO_COMMAND)
    worker.context.git_workspace.end_turn()
    assert "+TODO" in worker.report(is_inferred=True).commit_problem
    assert run_git(repo, "tag") == ""


def test_a_refusal_goes_back_to_an_agent_that_stopped_without_a_report(model, tmp_path):
    repo = make_calc_project(tmp_path)
    write_script(repo / ".git/hooks/pre-commit", REFUSE_TODO)

    def select_reply(handler):
        message = handler.body["messages"][-1]
        if message["role"] != "user":
            return "Done."
        if "+TODO" in str(message["content"]):
            return MockToolCall("bash", command="rm notes.txt")
        return [FIX_CALL, MockToolCall("write", path="notes.txt", content="TODO\n")]

    model.script = select_reply
    (task,) = wait_for_task_views(*start_test_run(repo))
    changed_paths = run_git(repo, "diff", "--name-only", "main", task.commit)
    assert (task.verdict, changed_paths) == ("verified", "calc.py")
