"""A commit holds only the work, and anything surprising goes back to the worker."""

import pytest
import trio

from support import commit_files, make_repo, run_git, save_settings
from support.handoffs import make_calc_project
from support.workspaces import LocalWorker
from travis.errors import TravisError
from travis.mailbox.records import Packet
from travis.workers.git.worktrees import describe_unsaved_work

VENV_COMMAND = """python -m venv --without-pip --without-scm-ignore-files venv
    mkdir .nox; cp -a venv .nox/tests"""


@pytest.fixture(autouse=True)
def disable_sandbox():
    save_settings(orchestration={"sandbox": "off"})


def get_refusal(worker):
    with pytest.raises(TravisError) as error_info:
        worker.report()
    return error_info.value.message


def test_generated_files_are_removed_from_the_workers_own_commits(tmp_path):
    worker = LocalWorker(repo := make_calc_project(tmp_path))
    worker.run(
        f"""{VENV_COMMAND}; mkdir -p node_modules/a fixtures/node_modules; echo 1 > calc.py
        touch node_modules/a/a.js fixtures/node_modules/a.js .env; git add -A; git commit -qm First
        git add -f node_modules; git commit -qm Second
        git rm -rq venv; git commit -qm Third"""
    )
    commit = worker.report().commit
    history = run_git(repo, "log", "--format=%s", "--name-only", f"main..{commit}")
    assert history.split() == ["Third", "Second", "First", "calc.py", "fixtures/node_modules/a.js"]
    assert worker.context.reporter.commit_summary == (
        "The commit changes calc.py (modified), fixtures/node_modules/a.js (added). "
        "Left out: node_modules, venv."
    )
    assert (worker.directory / "node_modules/a/a.js").exists()


def test_a_commit_that_the_worker_names_must_be_free_of_generated_files(tmp_path):
    worker = LocalWorker(make_calc_project(tmp_path))
    commit = worker.run(f"{VENV_COMMAND}; touch a; git add .; git commit -qmA; git rev-parse @")

    def validate_commit(commit):
        packet = Packet(outcome="succeeded", summary="Done.", commit=commit.strip())
        return trio.run(trio.to_thread.run_sync, worker.context.reporter.validate_packet, packet)

    with pytest.raises(TravisError, match="Without generated files") as error_info:
        validate_commit(commit)
    worker.run(error_info.value.message.split("`")[1])
    commit = validate_commit(worker.run("git rev-parse @"))
    assert run_git(worker.repo, "diff", "--name-only", "main", commit) == "a"


def test_each_surprise_goes_back_once(tmp_path):
    worker = LocalWorker(make_calc_project(tmp_path, **{"package.json": "{}"}))
    worker.run(
        """mkdir data dist build; touch data/{1..201} dist/a.js build/release.sh package-lock.json
        printf '<<<<<<< a\\n=======\\n>>>>>>> b\\n' > sample.txt"""
    )
    refusal = get_refusal(worker)
    assert "The commit changes data/ (201 files), sample.txt." in refusal
    assert "It adds 202 files" in refusal and "sample.txt has conflict markers" in refusal
    assert "dist is left out" in refusal and "package-lock.json is left out" not in refusal
    worker.run("git add build; head -c 3000000 /dev/zero > model.bin")
    assert get_refusal(worker).split(". ")[3:-2] == ["model.bin is a new file of 2.9 MiB"]
    assert run_git(worker.repo, "rev-parse", worker.branch) == worker.base
    paths = run_git(worker.repo, "diff", "--name-only", "main", worker.report().commit).split()
    assert {path.split("/")[0] for path in paths} == {"build", "data", "model.bin", "sample.txt"}


def test_source_in_a_directory_with_the_name_of_build_output_is_not_lost(tmp_path):
    files = {"package.json": "{}", "fixtures/b/.gitignore": "node_modules\n"}
    worker = LocalWorker(make_calc_project(tmp_path, **files))
    worker.run(
        """mkdir -p build out fixtures/{a,b}/node_modules
        touch build/a.sh out/a.js yarn.lock fixtures/{a,b}/node_modules/a.js"""
    )
    assert "build is left out" in get_refusal(worker)
    worker.run("git add build; touch build/b.sh")
    assert "build/b.sh is left out" in get_refusal(worker)
    worker.run("git add build")
    expected_paths = ["build/a.sh", "build/b.sh", "fixtures/a/node_modules/a.js"]
    assert worker.report().changed_files == expected_paths
    assert describe_unsaved_work(worker.worker) == "it has the untracked out"
    worker.run("rm -r out")
    assert describe_unsaved_work(worker.worker) is None


@pytest.mark.parametrize("completion", ["git add .", "git commit -qam Merge"])
def test_staged_conflict_markers_cannot_be_confirmed(tmp_path, completion):
    worker = LocalWorker(make_calc_project(tmp_path))
    commit_files(worker.repo, {"calc.py": "theirs\n"})
    worker.context.git_workspace.begin_turn()
    worker.run(f"echo ours > calc.py; git commit -qam Ours; git merge main; {completion}")
    for _ in range(2):
        assert get_refusal(worker) == "Git left conflict markers in calc.py. Resolve them."
    worker.run("echo both > calc.py")
    assert worker.report().changed_files == ["calc.py"]


def test_work_in_a_submodule_is_refused_and_can_be_handed_off_there(tmp_path):
    repo, library = make_calc_project(tmp_path), make_repo(tmp_path / "library", {"a": ""})
    run_git(repo, "-c", "protocol.file.allow=always", "submodule", "-q", "add", str(library), "lib")
    commit_files(repo, {})
    worker = LocalWorker(repo)
    worker.run("echo edited > lib/a; echo 1 > calc.py")
    assert "lib is a submodule, so the edits to a in it cannot be committed" in get_refusal(worker)
    worker.run("git -C lib commit -qam Edit")
    assert f"own handoff, started in {repo / 'lib'}" in get_refusal(worker)
    worker.run("git -C lib checkout -q @^; touch lib/new")
    assert "its new new is left out" in get_refusal(worker)
    assert worker.report().changed_files == ["calc.py"]

    save_settings()
    worker = LocalWorker(repo / "lib")
    worker.run("echo edited > a")
    assert run_git(repo / "lib", "show", f"{worker.report().commit}:a") == "edited"
    assert run_git(repo, "status", "--porcelain") == ""
