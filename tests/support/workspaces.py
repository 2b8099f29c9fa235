"""A worker's real worktree, sandbox and reporter, in the test's process and without a model."""

import subprocess
from functools import partial
from pathlib import Path

import msgspec
import trio

from support import run_git
from support.record_builders import add_run
from travis.callbacks import ignore
from travis.mailbox import transitions
from travis.mailbox.records import LaunchConfig, Packet, Prompt, Task, TaskDefinition, generate_id
from travis.workers import api
from travis.workers.git.private_repository import prepare_workspace
from travis.workers.lifecycle.launcher import build_worker_record
from travis.workers.runners.context import WorkerContext


class LocalWorker:
    """Starts in its first turn, on the HEAD of `repo`."""

    def __init__(self, repo):
        self.store, self.repo, task_id = api.open_store(), repo, generate_id("task")
        self.base, self.branch = run_git(repo, "rev-parse", "HEAD"), f"travis234/{task_id}/work"
        launch = LaunchConfig(
            repository=str(repo), base=self.base, branch=self.branch, worktree_name=task_id
        )
        self.task = self.store.add(
            Task(
                id=task_id,
                run_id=add_run(self.store, repository=str(repo)).id,
                name="work",
                definition=TaskDefinition(objective="Work", ownership={"ownedPaths": ["."]}),
                launch=launch,
                base=self.base,
            )
        )
        worker = build_worker_record(self.store, self.task, launch)
        self.worker = self.store.add(msgspec.structs.replace(worker, status="ready"))
        self.directory = Path(worker.workspace)
        prepare_workspace(self.store, self.worker)
        self.context = WorkerContext(self.store, self.worker, ignore)
        self.begin_dispatch()

    def begin_dispatch(self):
        prompt = Prompt(prompt="Go.")
        self.context.accept_dispatch(
            transitions.queue_dispatch(self.store, self.task.id, self.worker.id, prompt)
        )
        self.context.git_workspace.begin_turn()

    def run(self, command):
        """Run the shell `command` as the agent does, and return its stdout and stderr."""
        return subprocess.run(
            self.context.wrap_in_sandbox(["bash", "-c", command]),
            cwd=self.directory,
            env=self.context.tool_env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ).stdout

    def report(self, **options):
        """Report success and end the turn. Return the packet, or raise what the agent would see."""
        packet = Packet(outcome="succeeded", summary="Done.")
        report = partial(self.context.reporter.commit_and_report, packet, **options)
        message = trio.run(trio.to_thread.run_sync, report)
        self.context.git_workspace.end_turn()
        transitions.end_turn(self.store, self.worker.id)
        return msgspec.convert(message.payload, Packet)
