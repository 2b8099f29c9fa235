"""Issues and targets of pull requests, and what is refused before any work starts."""

import subprocess
import sys

import pytest

from support import commit_files, run_git, write_files
from support.github import HOST, REPOSITORY, VIEWER
from support.handoffs import start_test_run
from travis.errors import TravisError
from travis.mailbox.pull_requests import ForgeRemote
from travis.mailbox.records import Run
from travis.workers import api
from travis.workers.forge.issues import expand_issues, parse_issue_reference
from travis.workers.forge.preflight import prepare_target
from travis.workers.forge.remotes import parse_remote_url
from travis.workers.tasks.spec import parse_plan

REMOTE = ForgeRemote(name="origin", host=HOST, repository=REPOSITORY)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://forge.test/a/b", ("forge.test", "a/b")),
        ("https://user:p@ss@Forge.test/a/b.js.git/", ("forge.test", "a/b.js")),
        ("git@forge.test:a/b.git", ("forge.test", "a/b")),
        ("ssh://git@forge.test:2222/a/.b", ("forge.test", "a/.b")),
        ("https://forge.test/a/b/c", None),
        ("https://forge.test/a/..", None),
        ("/srv/a/b.git", None),
        ("../a/b", None),
        ("file:///a/b", None),
    ],
)
def test_remote_urls(url, expected):
    assert parse_remote_url(url) == expected


def test_issue_references():
    url = f"https://{HOST}/other/repo/issues/7"
    assert parse_issue_reference(" #7", REMOTE) == (REPOSITORY, 7)
    assert parse_issue_reference(f"{url}#issuecomment-1", REMOTE) == ("other/repo", 7)
    invalid_urls = [url.replace(HOST, "other.test"), url.replace("issues", "pull")]
    for reference in ["0", "-1", "9" * 12, "seven", *invalid_urls]:
        with pytest.raises(TravisError, match="The issue"):
            parse_issue_reference(reference, REMOTE)


def test_plan_task_takes_prompt_from_issue(github, repo):
    comments = [("maintainer", "First."), ("reader", "Second."), (VIEWER, "Third.")]
    github.add_issue(7, "Title", "Body.", comments, state="CLOSED")
    github.page_size, warnings = 2, []
    plan = '[[task]]\nname = "a"\nissue = 7\n[[task]]\nname = "b"\nissue = "#7"\nprompt = "Docs."'
    first, second = expand_issues(parse_plan(plan, "plan"), repo, "HEAD", False, warnings.append)
    assert (first.name, first.issue) == ("a", f"https://{HOST}/{REPOSITORY}/issues/7")
    assert first.prompt.startswith("Resolve issue #7.") and second.prompt.startswith("Docs.\n")
    assert first.prompt.index("Body.") < first.prompt.index("First.") < first.prompt.index("Third.")
    assert "Second." not in first.prompt
    assert warnings[0] == "Issue #7 is closed." and "Left out 1 comment" in warnings[1]


def test_target_follows_upstream_and_push_remote(github, repo):
    run_git(repo, "push", "--quiet", "origin", "main:release")
    run_git(repo, "switch", "--quiet", "--create", "only-local")
    assert prepare_target(repo, "HEAD", []).base_branch == "main"
    github.permission, fork_url = "READ", f"https://{HOST}/{VIEWER}/calc.git"
    run_git(repo, "remote", "add", "fork", fork_url)
    run_git(repo, "config", "--add", f"url.{github.bare}.insteadOf", fork_url)
    run_git(repo, "config", "remote.pushDefault", "fork")
    target = prepare_target(repo, "origin/release", [])
    assert (target.base_remote, target.base_branch) == (REMOTE, "release")
    assert target.push_remote.repository == f"{VIEWER}/calc"
    assert run_git(github.bare, "branch", "--format=%(refname:short)").split() == [
        "main",
        "release",
    ]


def test_refusals_precede_all_work(github, model, repo, home):
    def get_refusal(task=None, **options):
        with pytest.raises(TravisError) as error_info:
            start_test_run(repo, task or {}, **{"pull_request": True} | options)
        return f"{error_info.value.code}: {error_info.value}"

    assert "needs_person: Only the user" in get_refusal(is_model_initiated=True)
    foreign_issue = {"issue": f"https://{HOST}/other/private/issues/1"}
    assert "needs_person" in get_refusal(foreign_issue, is_model_initiated=True, pull_request=False)
    assert "--no-commit" in get_refusal({"commit": False})
    assert github.requests == []
    assert "Could not resolve to an Issue" in get_refusal({"issue": 9})
    run_git(repo, "config", "remote.origin.receivepack", "echo Permission denied >&2; false")
    assert "`git push origin` failed: Permission denied" in get_refusal()
    commit_files(repo, {"private.txt": "draft"})
    assert "would publish 1 commit of yours that origin/main lacks" in get_refusal()
    github.permission = "READ"
    assert f"forge_refused: Your account cannot push to {REPOSITORY}" in get_refusal()
    write_files(home, {".config/gh/hosts.yml": ""})
    assert "gh auth login" in get_refusal()
    run_git(repo, "remote", "remove", "origin")
    assert get_refusal().startswith("no_forge")
    assert (api.open_store().find(Run), model.requests) == ([], [])


def test_run_without_issue_or_pull_request_loads_no_forge_module(model, repo):
    script = """
import pathlib, sys
from travis.workers import api
from travis.workers.conductor.main import run_conductor
with api.Orchestrator() as orchestrator:
    options = api.RunOptions(working_directory=pathlib.Path.cwd())
    run = orchestrator.hand_off(api.HandoffRequest(task="Do nothing."), options)
    orchestrator.cancel_tasks(task.task_id for task in orchestrator.get_run_view(run).tasks)
print([name for name in sys.modules if "forge" in name or "watch_step" in name], run_conductor)
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=repo, text=True)
    assert output.startswith("[] <function")


def test_push_url_of_another_repository_is_rejected(github, repo):
    fork_url = f"https://{HOST}/{VIEWER}/calc.git"
    run_git(repo, "config", "remote.origin.pushurl", fork_url)
    with pytest.raises(TravisError, match=f"but pushes to {HOST}/{VIEWER}/calc"):
        prepare_target(repo, "HEAD", [])
