"""A remote worker's reports, from its replica to the user's store."""

import random
from contextlib import suppress
from pathlib import Path

import pytest
from msgspec.structs import replace

from support import commit_files, make_repo, run_git, write_files
from support.replicas import open_remote_worker
from travis.errors import TravisError
from travis.mailbox import delivery, transitions
from travis.mailbox.records import (
    BudgetUsage,
    Dispatch,
    Message,
    Packet,
    Task,
    TaskWait,
    TextPayload,
    Worker,
)
from travis.workers.cluster import checkpoints, report_writer
from travis.workers.cluster.report_builder import ReportBuilder
from travis.workers.operations import audit, control
from travis.workers.paths import get_checkpoint_ref
from travis.workers.tasks import activity_log, views


@pytest.fixture
def repo(tmp_path):
    return make_repo(tmp_path / "project", {"kept": "1\n", "removed": "1\n"})


@pytest.fixture
def remote(repo):
    with open_remote_worker(repo) as state:
        state.builder = ReportBuilder(state.replica, state.command)
        yield state


def store_report(remote, report=None):
    report = report or remote.builder.build_report(is_required=True)
    report_writer.store_report(remote.store, remote.store.get(Worker, remote.worker.id), report)


def post_packet(remote, commit=None):
    packet = Packet(outcome="succeeded", summary="Done.", commit=commit)
    message = transitions.build_packet_message(remote.task, remote.dispatch, packet)
    transitions.sign_and_post(remote.replica, remote.signer, replace(message, commit=commit))
    transitions.end_turn(remote.replica, remote.worker.id)


def read_activity(store, task_id):
    return activity_log.ActivityReader(store, task_id).read_new_entries()


def test_reports_are_stored_once_despite_crashes_and_repeats(remote, repo, tmp_path, monkeypatch):
    rng, task_id, session_path = random.Random(1), remote.task.id, tmp_path / "session.jsonl"
    session_path.touch()
    remote.replica.update(remote.worker, session_path=str(session_path))

    def post_status(text):
        payload = TextPayload(text=text)
        message = delivery.build_message(remote.task, remote.dispatch, "worker", "status", payload)
        transitions.sign_and_post(remote.replica, remote.signer, message)

    def append_to_session(text):
        with session_path.open("a") as file:
            file.write(f"{text}\n{text[:3]}")  # the last line is incomplete

    def crash(*args):
        raise KeyboardInterrupt

    actions = [
        post_status,
        append_to_session,
        lambda text: activity_log.append_entry(remote.replica, task_id, "text", text),
        lambda text: report_writer.charge_usage(remote.replica, task_id, BudgetUsage(tokens=7)),
        lambda text: write_files(remote.workspace, {"edited": text}),
    ]
    for index in range(8):
        for action in rng.sample(actions, 3):
            action(f"step {index}")
        report = remote.builder.build_report(is_required=True)
        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(report_writer, rng.choice(["append_activity", "_apply_records"]), crash)
            store_report(remote, report)
        for _ in range(2):
            store_report(remote, report)

    store, replica = remote.store, remote.replica
    assert store.find(Message) == replica.find(Message) != []
    assert store.get(Task, task_id).spend == replica.get(Task, task_id).spend != BudgetUsage()
    assert read_activity(store, task_id) == read_activity(replica, task_id) != []
    session = Path(store.get(Worker, remote.worker.id).session_path).read_text()
    assert session + "ste" == session_path.read_text()
    edited_text = run_git(repo, "show", f"{get_checkpoint_ref(remote.worker.id)}:edited")
    assert edited_text == (remote.workspace / "edited").read_text()
    assert audit.audit_run(store, remote.task.run_id).problems == []


def test_checkpoint_restores_uncommitted_files_unless_the_user_moved_the_branch(remote, repo):
    (remote.workspace / "removed").unlink()
    write_files(remote.workspace, {"kept": "2\n", "new/file": "3\n"})
    store_report(remote)
    worker = replace(remote.worker, workspace=str(repo.parent / "restored"))
    branch_tip = remote.command.branch_tip
    checkpoints.restore_checkpoint(
        worker, branch_tip, checkpoints.find_checkpoint(worker, branch_tip)
    )
    status = run_git(worker.workspace, "status", "--porcelain")
    assert status.split() == ["M", "kept", "D", "removed", "??", "new/"]

    commit_files(worker.workspace, {"fix-up": "4\n"})
    user_commit = run_git(worker.workspace, "rev-parse", "HEAD")
    commit_files(remote.workspace, {"late": "5\n"})
    store_report(remote)
    assert run_git(repo, "rev-parse", worker.launch.branch) == user_commit
    assert checkpoints.find_checkpoint(worker, user_commit) is None
    assert run_git(repo, "show", f"{get_checkpoint_ref(worker.id)}:late") == "5"


@pytest.mark.parametrize("disruption", ["changed", "superseded", "cancelled"])
def test_packet_is_not_accepted_once_changed_superseded_or_cancelled(remote, disruption):
    store_report(remote)
    store, worker = remote.store, remote.store.get(Worker, remote.worker.id)
    report_writer.charge_usage(remote.replica, remote.task.id, BudgetUsage(tokens=7))
    post_packet(remote)
    report = remote.builder.build_report(is_required=True)
    if disruption == "changed":
        messages = [replace(report.messages[0], inferred=True)]
        with pytest.raises(TravisError, match="changed after it was signed"):
            store_report(remote, replace(report, messages=messages))
    elif disruption == "superseded":
        report_writer.release_slot(store, worker, "The machine was lost.")
        report_writer.store_report(store, worker, report)
    else:
        control.cancel_tasks(store, [remote.task.id])
        store_report(remote, report)
        assert store.get(Task, remote.task.id).spend.tokens == 7
    assert not store.find(Message, sender="worker")
    assert store.get(Dispatch, remote.dispatch.id).status != "succeeded"


def test_wait_for_a_provider_is_shown_by_the_coordinator(remote):
    for wait, expected_state in ((TaskWait(account="a", model="m"), "waiting"), (None, "working")):
        remote.replica.update(remote.task, wait=wait)
        store_report(remote, remote.builder.build_report(is_required=False))
        task = remote.store.get(Task, remote.task.id)
        assert views.build_task_view(remote.store, task).state == expected_state
    assert remote.builder.build_report(is_required=False) is None
