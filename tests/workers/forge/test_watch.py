"""Polls of a pull request, with real git. The test plays the worker and the gate."""

import os
import subprocess
import time

import pytest
from msgspec.structs import replace

from support import commit_files, run_git, write_files
from support.github import HOST, REPOSITORY, VIEWER, bypass_gh
from support.record_builders import TaskBuilder, add_run
from travis.errors import TravisError
from travis.mailbox import transitions
from travis.mailbox.pull_requests import ForgeRemote, PullRequest, PullRequestTarget
from travis.mailbox.records import Budget, BudgetUsage, Dispatch, Task
from travis.redact import register_secret
from travis.workers import api
from travis.workers.forge.preflight import build_pull_request
from travis.workers.forge.watch import WatchConfig, get_next_interval, poll_pull_request
from travis.workers.operations import control
from travis.workers.operations.pull_requests import _restart_watch
from travis.workers.tasks import pull_requests, verdicts

POLL_SECONDS = 10


class WatchedTask:
    """A task with a pull request. Its worker's branch is the branch `work` of `repo`."""

    def __init__(self, github, repo):
        self.github, self.repo, self.store = github, repo, api.open_store()
        self.run = add_run(self.store, repository=str(repo), jobs=1)
        run_git(repo, "switch", "--quiet", "--create", "work")
        base = run_git(repo, "rev-parse", "HEAD")
        self._builder = TaskBuilder(self.store, "calc", self.run, base=base).work()
        remote = ForgeRemote(name="origin", host=HOST, repository=REPOSITORY)
        target = PullRequestTarget(base_remote=remote, base_branch="main", push_remote=remote)
        record = self.store.add(build_pull_request(self._builder.task, target, round_limit=2))
        self.id, self.branch = record.task_id, record.branch
        self.store.update(self.task, pull_request_id=record.id)

    @property
    def task(self):
        return self.store.get(Task, self.id)

    @property
    def record(self):
        return self.store.find_last(PullRequest, task_id=self.id)

    @property
    def prompts(self):
        return [dispatch.prompt.prompt for dispatch in self.store.find(Dispatch)[1:]]

    def finish(self, files=None, status="verified", message="Change it"):
        """End the open dispatch with a verdict on `work`, after committing `files` there."""
        commit = (
            commit_files(self.repo, files, message)
            if files
            else run_git(self.repo, "rev-parse", "HEAD")
        )
        if not self.prompts:
            self._builder.report()
        else:
            dispatch = self.store.find_last(Dispatch, task_id=self.id)
            transitions.close_dispatch(self.store, dispatch.id, "fail")
        self._builder.end(status, commit=commit, base=self.task.base)
        return commit

    def poll(self):
        config = WatchConfig(os.environ, POLL_SECONDS, control.send_back_task)
        poll_pull_request(self.store, self.record, config)
        return self.record


@pytest.fixture
def pending(github, repo, monkeypatch):
    bypass_gh(github, monkeypatch)
    return WatchedTask(github, repo)


@pytest.fixture
def opened(pending):
    pending.finish({"a.txt": "1"})
    assert pending.poll().state == "open"
    return pending


def get_tree(repo, commit):
    return run_git(repo, "rev-parse", f"{commit}^{{tree}}")


def test_only_accepted_work_is_pushed(github, pending):
    first_commit = pending.finish({"a.txt": "1"}, status="needs_review")
    assert pending.poll().state == "pending" and github.requests == []
    assert pull_requests.list_watched_pull_requests(pending.store, pending.run.id) == []
    verdicts.approve_task(pending.store, pending.id)
    assert pending.poll().state == "open"
    assert "`needs_review`, then accepted by a person" in github.pull_requests[0]["body"]

    comments = github.add_thread("maintainer", "Rename it.")
    pending.poll()
    second_commit = pending.finish({"a.txt": "2"}, status="rejected")
    assert "is rejected, so it was not pushed" in pending.poll().problem
    assert api.build_task_view(pending.store, pending.task).needs_user_action
    assert (github.list_pushes(pending.branch), len(comments)) == ([first_commit], 1)
    github.pull_requests[0]["body"] = "Edited by a person."
    verdicts.approve_task(pending.store, pending.id)
    assert pending.poll().problem is None
    assert (github.list_pushes(pending.branch), len(comments)) == ([first_commit, second_commit], 2)
    assert github.pull_requests[0]["body"] == "Edited by a person."


def test_only_writers_start_rounds_up_to_limit(github, opened):
    for author in ("stranger", "reader", "review-bot"):
        github.add_thread(author, f"Request from {author}.")
    assert (opened.poll().round_count, opened.record.unresolved_thread_count) == (0, 3)
    comments = github.add_thread(VIEWER, "First request.")
    github.reviews.append(github.make_comment("maintainer", "Redo.", state="CHANGES_REQUESTED"))
    opened.poll()
    (prompt,) = opened.prompts
    assert "First request." in prompt and "Redo." in prompt and "Request from" not in prompt
    opened.finish()
    assert opened.poll().round_count == 1
    assert "changed nothing" in comments[1]["body"] and len(github.conversation) == 1
    comments.append(github.make_comment("maintainer", "Second request."))
    assert opened.poll().round_count == 2 and "Travis sent" not in opened.prompts[1]
    opened.finish()
    comments.append(github.make_comment("maintainer", "Third request."))
    assert "the limit of 2 rounds is reached" in opened.poll().problem
    assert (len(opened.prompts), len(github.conversation)) == (2, 1)


def test_failed_check_is_sent_once_and_within_budget(github, opened):
    head = github.get_tip(opened.branch)
    github.add_check(head, "test", "FAILURE")
    github.add_check(head, "slow", None)
    assert (opened.poll().checks, opened.prompts) == ("failed", [])  # its log may still come
    github.add_check(head, "slow", "SUCCESS")
    opened.store.update(opened.task, budget=Budget(tokens=10), spend=BudgetUsage(tokens=10))
    assert "limit of 10 tokens" in opened.poll().problem and opened.prompts == []
    opened.store.update(opened.task, budget=Budget())
    opened.poll()
    assert "CI / test\nThe job has no log." in opened.prompts[0]
    opened.finish()
    github.add_check(head, "test", "FAILURE")  # a rerun
    assert "changed nothing for 1 failed check" in opened.poll().problem
    assert len(opened.prompts) == 1


def test_other_persons_commits_are_merged_and_never_overwritten(github, opened, repo):
    control.send_back_task(opened.store, opened.task, "Do more.")
    foreign_commit = github.push_files(opened.branch, {"b.txt": "theirs"})
    opened.finish({"a.txt": "2"})
    opened.poll()
    assert f"git merge {foreign_commit}" in opened.prompts[-1]
    opened.finish()
    assert "did not merge" in opened.poll().problem
    assert github.get_tip(opened.branch) == foreign_commit
    control.send_back_task(opened.store, opened.task, "Merge it.")
    run_git(repo, "merge", "--quiet", "--no-edit", foreign_commit)
    merge_commit = opened.finish()
    assert (opened.poll().problem, github.get_tip(opened.branch)) == (None, merge_commit)

    run_git(github.bare, "update-ref", f"refs/heads/{opened.branch}", foreign_commit)  # a reset
    control.send_back_task(opened.store, opened.task, "Do more.")
    opened.finish({"a.txt": "3"})
    assert "lacks the commits that Travis pushed" in opened.poll().problem
    assert github.get_tip(opened.branch) == foreign_commit


def test_foreign_commit_outside_owned_paths_needs_person(github, opened):
    definition = replace(opened.task.definition, ownership={"ownedPaths": ["a.txt"]})
    opened.store.update(opened.task, definition=definition)
    github.push_files(opened.branch, {"b.txt": "theirs"})
    github.add_thread("maintainer", "Rename it.")
    assert "change b.txt, which the task does not own" in opened.poll().problem
    assert opened.prompts == []


def test_pushes_are_signed_fast_forwards_without_closing_keywords(github, pending, repo, home):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", home / "key"], check=True)
    first_commit = pending.finish({"a.txt": "1"}, message="Change it\n\nFixes #7")
    for setting in [("gpg.format", "ssh"), ("user.signingKey", str(home / "key"))]:
        run_git(repo, "config", *setting)
    run_git(repo, "config", "commit.gpgSign", "true")
    pending.poll()
    control.send_back_task(pending.store, pending.task, "Amend it.")
    run_git(repo, "reset", "--quiet", "--hard", "main")
    second_commit = pending.finish({"a.txt": "2"})
    assert pending.poll().problem is None
    pushes = github.list_pushes(pending.branch)
    assert run_git(repo, "rev-list", "--reverse", f"main..{pushes[-1]}").split() == pushes
    for pushed_commit, accepted_commit in zip(pushes, (first_commit, second_commit), strict=True):
        assert get_tree(repo, pushed_commit) == get_tree(repo, accepted_commit)
        content = run_git(repo, "cat-file", "commit", pushed_commit)
        assert "BEGIN SSH SIGNATURE" in content and "Fixes #7" not in content


def test_rate_limit_and_outage_delay_polls_and_lose_nothing(github, pending):
    pending.finish({"a.txt": "1"})
    github.responses.append((429, {"Retry-After": 600}, {"message": "Too many requests"}))
    record = pending.poll()
    assert (record.state, "rate limit" in record.problem) == ("pending", True)
    _, due_time = pull_requests.find_next_poll(pending.store, pending.run.id)
    assert 500 < due_time - time.time() <= 600
    github.responses.append((502, {}, {"message": "Bad gateway"}))
    assert (pending.poll().state, pending.record.poll_interval) == ("pending", 2 * POLL_SECONDS)
    assert (pending.poll().state, pending.record.problem) == ("open", None)
    assert (len(github.list_pushes(pending.branch)), len(github.pull_requests)) == (1, 1)


def test_interval_doubles_up_to_limit_and_resets_on_change():
    intervals = [0]
    for has_changed in [False] * 7 + [True]:
        intervals.append(get_next_interval(intervals[-1], has_changed, 15))
    assert intervals[1:] == [15, 30, 60, 120, 240, 300, 300, 15]


def test_refused_push_stops_watch_with_remotes_reason(github, pending):
    pending.finish({"a.txt": "1"})
    write_files(github.bare, {"hooks/pre-receive": "#!/bin/sh\necho Commits need a ticket; exit 1"})
    (github.bare / "hooks/pre-receive").chmod(0o755)
    record = pending.poll()
    assert record.state == "stopped" and pending.task.is_accepted
    assert "Commits need a ticket" in record.problem and "--pr`" in record.problem
    assert github.pull_requests == []


def test_closed_pull_request_ends_watch_without_landing(github, opened):
    github.add_thread("maintainer", "No, thanks.")
    github.pull_requests[0]["state"] = "CLOSED"
    assert (opened.poll().state, opened.task.landed_at, opened.prompts) == ("closed", None, [])
    assert pull_requests.list_watched_pull_requests(opened.store, opened.run.id) == []


def test_model_cannot_cause_push_and_cancel_ends_watch(github, opened):
    with pytest.raises(TravisError) as error_info:
        api.reply_to_task(opened.store, opened.id, "Add this too.", is_from_user=False)
    assert (error_info.value.code, opened.prompts) == ("needs_person", [])
    github.add_thread("maintainer", "Rename it.")
    github.after_request = lambda name: api.cancel_tasks(opened.store, [opened.id])
    assert (opened.poll().state, opened.prompts, opened.task.verdict) == ("stopped", [], "verified")


def test_private_members_comment_on_pull_request_from_fork_starts_round(github, opened):
    github.permission = "READ"
    github.add_thread("maintainer", "Rename it.", authorAssociation="NONE")
    github.add_thread("maintainer", "From a deleted account.")[0]["author"] = None
    opened.poll()
    (prompt,) = opened.prompts
    assert "Rename it." in prompt and "deleted account" not in prompt


def test_token_that_cannot_read_checks_still_sees_comments_and_merge(github, opened):
    github.can_read_checks = False
    assert "may not read the CI results" in opened.poll().problem
    github.add_thread("maintainer", "Rename it.")
    assert opened.poll().round_count == 1
    opened.finish()
    merge_commit = github.squash_and_merge(github.pull_requests[0])
    assert (opened.poll().state, opened.task.landed_as) == ("merged", merge_commit)


def test_deleted_repository_ends_watch(github, opened):
    error = {"type": "NOT_FOUND", "message": "Could not resolve to a Repository."}
    github.responses.append((200, {}, {"data": {"repository": None}, "errors": [error]}))
    record = opened.poll()
    assert (record.state, error["message"] in record.problem) == ("stopped", True)


def test_unknown_conflict_state_keeps_last_one_and_limits_backoff(github, opened):
    opened.store.update(opened.record, has_conflict=True, poll_interval=20 * POLL_SECONDS)
    github.pull_requests[0]["mergeable"] = "UNKNOWN"
    record = opened.poll()
    assert (record.has_conflict, record.poll_interval) == (True, 4 * POLL_SECONDS)
    assert opened.prompts == []


def test_push_that_arrives_after_merge_does_not_land_task(github, opened):
    merged_head = github.get_tip(opened.branch)
    control.send_back_task(opened.store, opened.task, "Do more.")
    opened.finish({"a.txt": "2"})
    github.after_request = lambda name: github.pull_requests[0].update(
        state="MERGED", headRefOid=merged_head, mergeCommit={"oid": merged_head}
    )
    assert opened.poll().last_push.pushed_commit != merged_head
    record = opened.poll()
    assert (record.state, opened.task.landed_at) == ("merged", None)
    assert "merged without the task's latest work" in record.problem


def test_known_secret_is_pushed_in_neither_file_nor_history(github, pending, repo):
    secret, public_value = "deploy-key-7f3a9c1e5b", "example-key-2d4f6a8c0e"
    register_secret(secret)
    register_secret(public_value)
    github.push_files("main", {".env.example": public_value})
    pending.finish({"config.txt": f"key={secret}\n", "fixture.txt": public_value})
    record = pending.poll()
    assert (record.state, github.get_tip(pending.branch)) == ("stopped", None)
    assert "because config.txt would publish a credential" in record.problem

    control.send_back_task(pending.store, pending.task, "Remove it.")
    accepted_commit = pending.finish({"config.txt": "key=\n"})
    pending.store.update(pending.record, state="pending")
    assert pending.poll().state == "open"
    assert get_tree(github.bare, pending.branch) == get_tree(repo, accepted_commit)
    assert secret not in run_git(github.bare, "log", "--all", "--patch")


def test_restart_during_poll_makes_next_poll_due_at_once(github, opened):
    github.after_request = lambda name: _restart_watch(opened.store, opened.record.id, 2)
    opened.poll()
    assert pull_requests.find_next_poll(opened.store, opened.run.id)[1] == 0
