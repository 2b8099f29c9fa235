"""Call the JSON protocol in the test's own process."""

import io
import itertools
import json
import re
import shlex

import msgspec
import pytest

from travis.errors import TravisError
from travis.ui.demo.mock_model_server import MockToolCall
from travis.workers.protocol.router import COMMANDS, execute_command

TASK_BODY = {
    "objective": "Fix add.",
    "ownership": {"ownedPaths": ["calc.py"]},
    "acceptanceCriteria": ["It adds."],
    "mode": "supervised",
    "commitPolicy": "commit",
}
PACKET_BODY = {
    "outcome": "succeeded",
    "summary": "Done.",
    "commit": None,
    "recommendedNextAction": None,
    **{k: [] for k in ("evidence", "changedFiles", "tests", "artifacts")},
    **{k: [] for k in ("failedAttempts", "blockers", "questions")},
}
_idempotency_keys = itertools.count()


def call_protocol(command, body=None, key=None, **flags):
    """`run="run_1"` stands for `--run-id run_1`, and `wait=5` for `--wait-seconds 5`."""
    names = {kind: f"{kind}_id" for kind in ("run", "task", "worker", "dispatch", "message")}
    names["wait"] = "wait_seconds"
    argv = [f"--{names.get(n, n).replace('_', '-')}={value}" for n, value in flags.items()]
    if body is not None:
        argv += ["--request-file", "-"]
    if "idempotency" in COMMANDS[command].usage:
        argv += ["--idempotency-key", key or f"k{next(_idempotency_keys)}"]
    stdin = io.BytesIO(body if isinstance(body, bytes) else json.dumps(body).encode())
    return json.loads(msgspec.json.encode(execute_command(command, argv, stdin)))


def expect_protocol_error(*args, **flags):
    with pytest.raises(TravisError) as error_info:
        call_protocol(*args, **flags)
    return error_info.value


class ProtocolSession:
    """A run with one task and one worker."""

    def __init__(self, repo, task=None, worker=None, name="w"):
        self.run = call_protocol("run-create", {"objective": "x"})["run"]["runId"]
        self.task = self.create_task(**task or {})
        worktree_fields = {
            "workspaceMode": "worktree",
            "worktreeName": name,
            "branch": name,
            "base": "main",
        }
        self.body = {"repository": str(repo), **(worker or worktree_fields)}
        self.started_worker = call_protocol("worker-start", self.body, "start", task=self.task)[
            "worker"
        ]
        self.worker = self.started_worker["workerId"]

    def create_task(self, **fields):
        return call_protocol("task-create", TASK_BODY | fields, run=self.run)["task"]["taskId"]

    def dispatch(self, task=None, key=None, **fields):
        body = {"prompt": "Go.", **fields}
        return call_protocol(
            "dispatch-start", body, key, task=task or self.task, worker=self.worker
        )["dispatchId"]

    def receive_message(self):
        message = call_protocol("message-check", run=self.run, wait=60)["messages"][0]
        call_protocol("message-ack", message=message["messageId"])
        return message

    def get_worker_status(self):
        return call_protocol("worker-show", worker=self.worker)["worker"]["status"]


def make_shell_command_step(command, body, key="k"):
    """Return a script step in which the model runs a protocol command for its latest dispatch."""

    def request_shell_command(exchange):
        dispatch = re.findall(
            r"dispatch_[0-9a-f]{24}",
            json.dumps([m for m in exchange.body["messages"] if m["role"] == "user"]),
        )[-1]
        helper = f'python3 "$TRAVIS234_ORCHESTRATION_HELPER" {command} --dispatch-id {dispatch}'
        substitute_head = 'sed "s/@HEAD/$(git rev-parse HEAD)/"'
        flags = f"--request-file - --idempotency-key {key}"
        return MockToolCall(
            "bash",
            command=f"echo {shlex.quote(json.dumps(body))} | {substitute_head} | {helper} {flags}",
        )

    return request_shell_command
