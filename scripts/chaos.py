"""Kill Travis's processes at random while it works, and check that nothing is lost or repeated.

    .venv/bin/python scripts/chaos.py --kills 500 --seed 1

Four coordinators work at once, each repeating one job: a handoff, a run through the JSON protocol,
a plan that is then landed, and a handoff from a dirty checkout. The last one has its worktree
removed and its landing interrupted, while the checkout is watched for any change. Meanwhile
workers, conductors, the coordinators' commands and the tmux server get SIGKILL. The seed fixes the
choices and pauses, but not the operating system's scheduling.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from travis.git import run_git
from travis.mailbox.records import Dispatch, Message, Run, Task, Worker
from travis.mailbox.states import TERMINAL_DISPATCH_STATES
from travis.ui.demo import mock_model_server
from travis.ui.demo.mock_model_server import MockRequestHandler, MockToolCall, ScriptStep
from travis.workers import api
from travis.workers.git import commits
from travis.workers.lifecycle.fork_server import PROCESS_NAMES

TRAVIS_EXECUTABLE = str(Path(sys.executable).with_name("travis234"))
TIMEOUT_SECONDS = 200
BULK_FILE_COUNT = 500
PLAN = """task = [
    {name = "a", prompt = "Make a LIE", checks = "test -f a"},
    {name = "b", prompt = "Make b", checks = "test -f b"},
    {name = "c", prompt = "Make c", checks = "test -f c", after = ["a", "b"]},
]"""


class ChaosTest:
    def __init__(self, home: Path, seed: int) -> None:
        self.home, self.should_stop = home, False
        self.rng = random.Random(seed)
        self.disruption_counts: Counter[str] = Counter()
        self.resumed_task_ids: set[str] = set()
        self.kill_counts: Counter[str] = Counter()
        self.confirmed_answers: list[str] = []  # the texts that a command confirmed it had stored
        self.repository_counter = itertools.count()

    def handle_model_request(self, exchange: MockRequestHandler) -> ScriptStep:
        """Choose a step from what the conversation shows as done, whatever was interrupted."""
        messages = exchange.body["messages"]
        user_text = " ".join(str(m["content"]) for m in messages if m["role"] == "user")
        if not any(m["role"] == "tool" and "effect done" in m["content"] for m in messages):
            effect = f"echo {uuid.uuid4()} >> {self.home}/effects"
            return MockToolCall(
                "bash", command=f"sleep 600 & {effect}; sleep 0.3; echo effect done"
            )
        if "ASK" in user_text and "answer-" not in user_text:
            return MockToolCall("ask", question="Go on?")
        report = MockToolCall("report", summary=f"report-{uuid.uuid4()}")
        if "LIE" in user_text and "not accepted" not in user_text:
            return report
        if "BULK" in user_text:
            command = f"mkdir -p bulk && cd bulk && seq {BULK_FILE_COUNT} | split -l 1 -a 3"
            return [MockToolCall("bash", command=command), report]
        return [MockToolCall("write", path=user_text.split()[1], content="made"), report]

    def run_cli(self, repo: Path, *args: str, stdin: str = "") -> Any:
        """Return the command's JSON, or None if it was killed or refused."""
        flags = [] if args[0] == "orchestrate" else ["--json"]
        completed_process = subprocess.run(
            [TRAVIS_EXECUTABLE, *args, *flags],
            cwd=repo,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
        if "Traceback" in completed_process.stderr or "internal_error" in completed_process.stderr:
            raise AssertionError(f"{args}: {completed_process.stderr}")
        return (
            json.loads(completed_process.stdout) if completed_process.returncode in (0, 1) else None
        )

    def call_protocol(
        self, repo: Path, command: str, idempotency_key: str = "", body: object = None
    ) -> Any:
        """Repeat a call, with the same key, until it is answered."""
        args = command.split()
        if idempotency_key:
            args += ["--idempotency-key", idempotency_key]
        if body:
            args += ["--request-file", "-"]
        return wait_until(lambda: self.run_cli(repo, "orchestrate", *args, stdin=json.dumps(body)))[
            "result"
        ]

    def create_repository(self) -> Path:
        repo = self.home / f"repo-{next(self.repository_counter)}"
        repo.mkdir()
        run_git(repo, "init", "--quiet", "--initial-branch=main")
        run_git(
            repo,
            "commit",
            "--quiet",
            "--allow-empty",
            "-mStart",
            env=commits.get_identity_variables(repo),
        )
        return repo

    def run_to_completion(self, repo: Path, *start_args: str) -> None:
        def ensure_run_started() -> Any:
            runs = wait_until(lambda: self.run_cli(repo, "status"))["runs"]
            return runs or self.run_cli(repo, *start_args, "--detach")

        def poll_run() -> bool:
            (run,) = wait_until(lambda: self.run_cli(repo, "status"))["runs"]
            for task in (task for task in run["tasks"] if task["question"]):
                answer = f"answer-{uuid.uuid4()}"
                if self.run_cli(repo, "reply", task["taskId"], answer):
                    self.confirmed_answers.append(answer)
            return not run["active"]

        wait_until(ensure_run_started)
        wait_until(poll_run, poll_interval=0.5)

    def run_handoff_job(self) -> None:
        self.run_to_completion(
            self.create_repository(), "handoff", "Make x ASK LIE", "--check", "test -f x"
        )

    def run_plan_job(self) -> None:
        repo = self.create_repository()
        self.run_to_completion(repo, "run", str(self.home / "plan.toml"))
        wait_until(lambda: (self.run_cli(repo, "land") or {}).get("landed"))
        wait_until(lambda: self.run_cli(repo, "clean") == [])
        assert (run_git(repo, "ls-files").split(), run_git(repo, "status", "--short")) == (
            list("abc"),
            "",
        )
        run_git(repo, "fsck", "--no-dangling")

    def run_dirty_checkout_job(self) -> None:
        repo = self.create_repository()
        make_checkout_dirty(repo)
        with watch_checkout(repo), ThreadPoolExecutor() as pool:
            removal = pool.submit(self.remove_worktree, repo)
            self.run_to_completion(repo, "handoff", "Make BULK", "--check", "test -f bulk/xaaa")
            removal.result()
            wait_until(lambda: self.resume_unless_verified(repo), poll_interval=0.5)
            self.interrupt_landing(repo)
            wait_until(lambda: (self.run_cli(repo, "land") or {}).get("landed"))
            wait_until(lambda: self.run_cli(repo, "clean") == [])
        assert len(run_git(repo, "ls-files", "bulk").split()) == BULK_FILE_COUNT
        assert run_git(repo, "status", "--short") == "MM edited\n?? untracked"
        run_git(repo, "fsck", "--no-dangling")

    def remove_worktree(self, repo: Path) -> None:
        (gitfile,) = wait_until(lambda: list(repo.glob(".worktrees/[!.]*/.git")))
        time.sleep(self.rng.uniform(0, 2))
        commands = [
            ["rm", "-rf", ".worktrees"],
            ["git", "clean", "-qxdff", ".worktrees"],
            ["git", "worktree", "remove", "--force", str(gitfile.parent)],
        ]
        subprocess.run(self.rng.choice(commands), cwd=repo, capture_output=True, check=False)
        self.disruption_counts["worktree removed"] += 1

    def resume_unless_verified(self, repo: Path) -> bool:
        (run,) = wait_until(lambda: self.run_cli(repo, "status"))["runs"]
        (task,) = run["tasks"]
        if task["verdict"] not in (None, "verified"):
            self.resumed_task_ids.add(task["taskId"])
            self.run_cli(repo, "resume", task["taskId"], "--detach")
        return task["verdict"] == "verified" and not run["active"]

    def interrupt_landing(self, repo: Path) -> None:
        """Signal `land` and its git processes while they write the files."""
        signal_number = self.rng.choice([signal.SIGINT, signal.SIGKILL])
        with subprocess.Popen(
            [TRAVIS_EXECUTABLE, "land"],
            cwd=repo,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        ) as landing:
            wait_until(
                lambda: landing.poll() is not None or (repo / "bulk").exists(), poll_interval=0.001
            )
            if landing.returncode is None:
                os.killpg(landing.pid, signal_number)
                self.disruption_counts[f"land got {signal_number.name}"] += 1
        if landing.returncode != -signal.SIGKILL:  # it must have left the old state or the new
            assert run_git(repo, "status", "--short") == "MM edited\n?? untracked"

    def run_protocol_job(self) -> None:
        repo = self.create_repository()
        run_flag = (
            "--run-id "
            + self.call_protocol(repo, "run-create", "k", {"objective": "x"})["run"]["runId"]
        )
        task_request = {
            "objective": "Make y ASK",
            "ownership": {"ownedPaths": ["y"]},
            "mode": "supervised",
        }
        task_request |= {"acceptanceCriteria": ["y"], "commitPolicy": "commit"}
        task_flag = (
            "--task-id "
            + self.call_protocol(repo, f"task-create {run_flag}", "k", task_request)["task"][
                "taskId"
            ]
        )
        worker_request = {"repository": str(repo), "workspaceMode": "worktree", "base": "main"}
        worker_request |= {"worktreeName": "w", "branch": "w"}
        worker_flag = (
            "--worker-id "
            + self.call_protocol(repo, f"worker-start {task_flag}", "k", worker_request)["worker"][
                "workerId"
            ]
        )
        dispatch_args = (
            f"dispatch-start {task_flag} {worker_flag} --idempotency-key k --request-file -".split()
        )

        def try_dispatch() -> Any:
            self.call_protocol(repo, f"worker-resume {worker_flag}", "k")
            return self.run_cli(repo, "orchestrate", *dispatch_args, stdin='{"prompt": "Go."}')

        def poll_messages() -> bool:
            self.call_protocol(repo, f"worker-resume {worker_flag}", "k")
            messages = self.call_protocol(repo, f"message-check {run_flag} --wait-seconds 1")[
                "messages"
            ]
            for message in messages:
                message_flag = f"--message-id {message['messageId']}"
                self.call_protocol(repo, f"message-ack {message_flag}", "k")
                if message["kind"] == "question":
                    answer = f"answer-{uuid.uuid4()}"
                    self.call_protocol(
                        repo, f"message-reply {message_flag}", "k", {"prompt": answer}
                    )
                    self.confirmed_answers.append(answer)
            return any(message["kind"] == "handoff" for message in messages)

        wait_until(try_dispatch)
        wait_until(poll_messages)
        self.call_protocol(repo, f"worker-release {worker_flag}", "k")

    def repeat_job(self, job: Callable[[], None]) -> None:
        while not self.should_stop:
            job()

    def list_processes(self) -> list[psutil.Process]:
        """Return the processes that this script started: no other has its temporary HOME."""
        all_processes = psutil.process_iter(["environ", "cmdline", "name"])
        test_processes = (
            p for p in all_processes if (p.info["environ"] or {}).get("HOME") == str(self.home)
        )
        return [process for process in test_processes if process.pid != os.getpid()]

    def kill_random_process(self, rng: random.Random) -> None:
        role = rng.choices(
            ["worker", "conductor", "command", "tmux", "fork_server"], [8, 4, 7, 1, 1]
        )[0]
        if candidates := [
            p
            for p in self.list_processes()
            if get_process_role(p.info["name"], p.info["cmdline"] or []) == role
        ]:
            with suppress(psutil.Error):
                rng.choice(candidates).kill()
                self.kill_counts[role] += 1

    def find_violations(self) -> list[str]:
        store = api.open_store()
        violations = store.check_integrity()
        violations += [
            problem for run in store.find(Run) for problem in api.audit_run(store, run.id).problems
        ]
        violations += [
            f"{d.id} is {d.status}"
            for d in store.find(Dispatch)
            if d.status not in TERMINAL_DISPATCH_STATES
        ]
        for task in store.find(Task):
            if (task.verdict or task.status) != ("verified" if task.launch else "succeeded"):
                violations.append(f"{task.id}: {api.build_task_view(store, task).reason}")
            verdict_count = len(store.find(Message, task_id=task.id, kind="verdict"))
            if task.id not in self.resumed_task_ids and verdict_count != (1 if task.launch else 0):
                violations.append(f"{task.id} did not get exactly one verdict")
        effects = Counter((self.home / "effects").read_text().split())
        violations += [
            f"the effect {effect} was done {n} times" for effect, n in effects.items() if n > 1
        ]
        sessions = "".join(
            Path(w.session_path).read_text() for w in store.find(Worker) if w.session_path
        )
        violations += [
            f"{text} was read {n} times"
            for text in self.confirmed_answers
            if (n := sessions.count(text)) != 1
        ]
        if sessions.count('"Reported.') > len(store.find(Message, kind="handoff")):
            violations.append("a report that was confirmed is not in the store")
        with suppress(TimeoutError):
            wait_until(lambda: not self.list_processes(), timeout_seconds=20)
        return violations + [f"left running: {p.info['cmdline']}" for p in self.list_processes()]


def make_checkout_dirty(repo: Path) -> None:
    """Give `repo` a stash, a staged and an unstaged edit, and an untracked file."""
    identity_env = commits.get_identity_variables(repo)
    (repo / ".gitignore").write_text(".worktrees/\n")
    for content, git_args in (
        ("committed", ["commit", "--message=Add files"]),
        ("stashed", ["stash"]),
        ("staged", ["add", "edited"]),
    ):
        (repo / "edited").write_text(content)
        run_git(repo, "add", "--all")
        run_git(repo, *git_args, env=identity_env)
    (repo / "edited").write_text("unstaged")
    (repo / "untracked").write_text("untracked")


@contextmanager
def watch_checkout(repo: Path) -> Iterator[None]:
    """Fail if the user's branch name, stash, staged edit or files ever change during the block."""

    def read_state() -> list[str]:
        files = [(repo / name).read_text() for name in ("edited", "untracked", ".git/HEAD")]
        return [*files, run_git(repo, "rev-parse", ":edited", "refs/stash")]

    def compare_until_stopped() -> None:
        while not stop_event.wait(0.05):
            assert (state := read_state()) == expected_state, f"{repo} changed: {state}"

    expected_state, stop_event = read_state(), threading.Event()
    with ThreadPoolExecutor() as pool:
        watcher = pool.submit(compare_until_stopped)
        try:
            yield
        finally:
            stop_event.set()
        watcher.result()
    assert read_state() == expected_state


ROLES_BY_PROCESS_NAME = {name: role for role, name in PROCESS_NAMES.items()}


def get_process_role(name: str, argv: list[str]) -> str | None:
    if argv[:1] == ["tmux"]:
        return "tmux"
    if argv[3:4] == ["travis.ui.daemon"]:
        return ROLES_BY_PROCESS_NAME.get(name, "fork_server")
    return "command" if TRAVIS_EXECUTABLE in argv[:2] else None


def wait_until(
    condition: Callable[[], Any],
    timeout_seconds: float = TIMEOUT_SECONDS,
    poll_interval: float = 0.05,
) -> Any:
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"stuck at {condition}")
        time.sleep(poll_interval)
    return result


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--pause", type=float, default=0.3, help="mean seconds between kills")
    args = parser.parse_args()
    home = Path(tempfile.mkdtemp(prefix="chaos-")).resolve()
    chaos, rng = ChaosTest(home, args.seed), random.Random(args.seed)
    (home / "effects").touch()
    (home / "plan.toml").write_text(PLAN)
    (home / ".travis234/agent").mkdir(parents=True)
    settings = {
        "orchestration": {"maxWorkers": 8, "maxRestarts": 1000, "writable": [str(home / "effects")]}
    }
    (home / ".travis234/agent/settings.json").write_text(json.dumps(settings))
    path = os.environ["PATH"]
    os.environ.clear()
    with (
        mock_model_server.serve_mock_model(chaos.handle_model_request) as model,
        ThreadPoolExecutor() as pool,
    ):
        os.environ.update(
            HOME=str(home),
            PATH=path,
            TRAVIS234_WORKER_LLM_BASE_URL=model.url,
            TRAVIS234_WORKER_LLM_MODEL="scripted",
        )
        try:
            jobs = [
                pool.submit(chaos.repeat_job, job)
                for job in (
                    chaos.run_handoff_job,
                    chaos.run_plan_job,
                    chaos.run_protocol_job,
                    chaos.run_dirty_checkout_job,
                )
            ]
            while chaos.kill_counts.total() < args.kills and not any(job.done() for job in jobs):
                time.sleep(rng.expovariate(1 / args.pause))
                chaos.kill_random_process(rng)
            chaos.should_stop = True
            violations = [
                repr(error) for job in jobs if (error := job.exception())
            ] + chaos.find_violations()
        finally:
            chaos.should_stop = True
            for process in chaos.list_processes():
                with suppress(psutil.Error):
                    process.kill()
    task_count = len(api.open_store().find(Task))
    print(
        json.dumps(
            {
                "kills": chaos.kill_counts,
                "disruptions": chaos.disruption_counts,
                "tasks": task_count,
                "answers": len(chaos.confirmed_answers),
                "faults": violations,
            },
            indent=1,
        )
    )
    if violations:
        print(f"The state is kept in {home}")
    else:
        shutil.rmtree(home)
    return int(bool(violations))


if __name__ == "__main__":
    sys.exit(main())
