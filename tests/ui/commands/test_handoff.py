"""`travis234 handoff` and the commands that act on its task, as installed."""

import json
import os
import re
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from support import (
    BIN_DIRECTORY,
    allow_sandbox_writes,
    is_running,
    run_git,
    save_settings,
    wait_until,
    write_files,
)
from support.handoffs import (
    CHECK_COMMAND,
    FIX_CALL,
    FIXED_SOURCE,
    PROJECT_FILES,
    REPORT_CALL,
    get_only_task_view,
    make_blocking_call,
    make_calc_project,
    run_travis,
    run_travis_json,
    start_test_run,
    wait_for_task_views,
    wait_until_blocked,
)
from support.processes import list_test_processes
from support.terminal import open_tmux_pane
from travis.errors import TravisError
from travis.mailbox.records import Run
from travis.ui import commands
from travis.ui.cli.subcommands import run_subcommand
from travis.ui.demo import mock_model_server
from travis.ui.demo.mock_model_server import MockToolCall, reply_in_order
from travis.workers import api
from travis.workers.lifecycle import hosts

WRONG_FIX_CALL = MockToolCall("write", path="calc.py", content="def add(a, b):\n    return 3\n")


@pytest.fixture
def repo(tmp_path):
    return make_calc_project(tmp_path)


def get_user_messages_text(model):
    return "\n".join(
        str(m["content"]) for m in model.requests[-1]["messages"] if m["role"] == "user"
    )


def list_command_lines(home):
    command_lines = []
    for process in list_test_processes(home):
        with suppress(psutil.Error):
            command_lines.append(process.cmdline())
    return command_lines


def test_failed_check_is_sent_back_for_correction(model, repo, home):
    save_settings(orchestration={"host": "process"})  # the next test corrects a worker in tmux
    model.script = reply_in_order(WRONG_FIX_CALL, REPORT_CALL, FIX_CALL, REPORT_CALL)
    head = run_git(repo, "rev-parse", "HEAD")
    process_result = run_travis(
        repo,
        "handoff",
        "Fix add, the @property way",
        "--check",
        f"{CHECK_COMMAND} || ! echo nope",
        "--json",
    )
    result = json.loads(process_result.stdout)
    assert (process_result.returncode, result["verdict"], result["promptCount"]) == (
        0,
        "verified",
        2,
    )
    assert result["usage"]["tokens"] > 0
    assert all(result[key] for key in ("runId", "taskId", "workerId", "worktree", "checks"))
    assert "$ write calc.py" in process_result.stderr
    assert all(text in get_user_messages_text(model) for text in ("@property way", "\nnope"))
    assert run_git(repo, "rev-parse", result["branch"]) == result["commit"]
    assert run_git(repo, "show", f"{result['commit']}:calc.py") == FIXED_SOURCE.strip()
    assert (run_git(repo, "rev-parse", "HEAD"), run_git(repo, "status", "--porcelain")) == (
        head,
        "",
    )
    wait_until(lambda: not list_command_lines(home))


def test_text_output_reports_the_result(model, repo, home):
    model.script = reply_in_order(
        ["Fixing \x1b]0;it\x07.", WRONG_FIX_CALL], REPORT_CALL, FIX_CALL, REPORT_CALL
    )
    process_result = run_travis(repo, "handoff", "Fix add", "--check", CHECK_COMMAND)
    for expected in (
        "verified: fix-add",
        "calc.py | 2 +-",
        "2 of 4 prompts",
        " tokens",
        "travis234 land ",
    ):
        assert expected in process_result.stdout
    assert "Fixing \\x1b]0;it\\x07." in process_result.stderr
    assert "verified" in run_travis(repo, "status").stdout
    assert "> Fix add" in run_travis(repo, "logs", "fix-add").stdout
    subprocess.run(["git", "apply"], cwd=repo, input=run_travis(repo, "diff").stdout, text=True)
    assert (repo / "calc.py").read_text() == FIXED_SOURCE
    wait_until(lambda: not list_command_lines(home))


def test_reply_reopens_a_rejected_task(model, repo):
    model.script = reply_in_order(WRONG_FIX_CALL, REPORT_CALL, REPORT_CALL, FIX_CALL, REPORT_CALL)
    result = run_travis_json(
        repo, "handoff", "Fix add", "--check", CHECK_COMMAND, "--rounds", 2, status=1
    )
    assert (result["verdict"], result["promptCount"]) == ("rejected", 2)
    assert run_travis_json(repo, "reply", "Use a plus sign.")["effect"] == "sent back"
    second_result = run_travis_json(repo, "logs", result["taskId"], "--follow")
    assert (second_result["verdict"], second_result["sessionId"]) == (
        "verified",
        result["sessionId"],
    )


def test_weakened_check_needs_review_until_accepted(model, tmp_path):
    repo = make_calc_project(tmp_path, **{"check.sh": CHECK_COMMAND})
    model.script = reply_in_order(
        MockToolCall("write", path="check.sh", content="true"), REPORT_CALL
    )
    result = run_travis_json(repo, "handoff", "Fix add", "--check", "sh check.sh", status=1)
    assert (result["verdict"], result["files"]) == ("needs_review", ["check.sh"])
    assert run_travis(repo, "land").returncode == 2
    accepted = run_travis_json(repo, "accept", result["taskId"][5:11])
    assert (accepted["verdict"], accepted["accepted"]) == ("needs_review", True)
    assert run_travis_json(repo, "audit")["ok"]


def test_inferred_report_excludes_generated_files(model, repo):
    script = "mkdir __pycache__; touch __pycache__/a.pyc; ln -s /usr node_modules"
    generate_files_call = MockToolCall("bash", command=f"{script}; git checkout -q --detach")
    closing_text = "All good, trust me.\nCOMMIT TITLE: calc: fix add\nCOMMIT BODY: It subtracted."
    model.script = reply_in_order([FIX_CALL, generate_files_call], closing_text)
    (task,) = wait_for_task_views(*start_test_run(repo))
    assert (task.verdict, task.inferred, task.summary) == ("verified", True, closing_text)
    assert (
        run_git(repo, "log", "-1", "--format=%B", task.commit) == "calc: fix add\n\nIt subtracted."
    )
    assert run_git(repo, "diff", "--name-only", "main", task.branch) == "calc.py"
    assert run_git(task.worktree, "branch", "--show-current") == task.branch


def test_worker_cannot_start_workers_and_its_failure_report_fails_the_task(model, repo):
    model.script = reply_in_order(
        MockToolCall("bash", command="travis234 handoff more"),
        MockToolCall("report", summary="No such module.", outcome="failed"),
    )
    (task,) = wait_for_task_views(*start_test_run(repo, {"checks": []}))
    assert "cannot start or control other workers" in model.requests[1]["messages"][-1]["content"]
    assert "handoff" not in [tool["function"]["name"] for tool in model.requests[0]["tools"]]
    assert (task.verdict, task.reason) == ("failed", "The worker gave up: No such module.")


def test_question_uses_a_prompt_and_a_report_with_an_unowned_path_does_not(model, repo):
    model.script = reply_in_order(
        MockToolCall("ask", question="Plus?", choices=["yes"]),
        [FIX_CALL, MockToolCall("bash", command="touch stray")],
        REPORT_CALL,
        MockToolCall("bash", command="rm stray"),
        REPORT_CALL,
    )
    store, run = start_test_run(repo, {"owns": "calc.py"})
    assert wait_for_task_views(store, run)[0].question.text == "Plus?"
    assert "Plus?" in run_travis(repo, "status").stdout
    assert run_travis_json(repo, "reply", "Yes, plus.")["effect"] == "answered"
    (task,) = wait_for_task_views(store, run)
    assert (task.verdict, task.prompt_count) == ("verified", 2)
    assert "Yes, plus." in get_user_messages_text(model)
    assert "does not own stray" in str(model.requests[3]["messages"])


def test_steering_is_delivered_without_using_a_prompt(model, repo, tmp_path):
    model.script = reply_in_order(
        [FIX_CALL, make_blocking_call(tmp_path / "go"), REPORT_CALL], REPORT_CALL
    )
    store, run = start_test_run(repo)
    wait_until_blocked(tmp_path / "go")
    assert "+    return a + b" in run_travis(repo, "diff").stdout
    assert (
        api.reply_to_task(store, get_only_task_view(store, run).task_id, "Keep it short.")
        == "steered"
    )
    (tmp_path / "go").touch()
    (task,) = wait_for_task_views(store, run)
    assert (task.verdict, task.prompt_count) == ("verified", 1)
    assert get_user_messages_text(model).count("Keep it short.") == 1


def test_worker_survives_sigint_until_cancelled(model, repo, tmp_path, home):
    model.script = reply_in_order(FIX_CALL, make_blocking_call(tmp_path / "go"))
    argv = [BIN_DIRECTORY / "travis234", "handoff", "Fix add"]
    with subprocess.Popen(
        argv, cwd=repo, stderr=subprocess.PIPE, text=True, process_group=0
    ) as process:
        (shell,) = wait_until_blocked(tmp_path / "go")
        os.killpg(process.pid, signal.SIGINT)
        stderr = process.stderr.read()
    assert (process.returncode, "--follow" in stderr, "travis234 cancel" in stderr) == (
        130,
        True,
        True,
    )
    assert is_running(shell)
    assert len(run_travis_json(repo, "cancel")["cancelled"]) == 1
    assert not is_running(shell)
    (task,) = run_travis_json(repo, "status")["runs"][0]["tasks"]
    assert (task["verdict"], Path(task["worktree"], "calc.py").read_text()) == (
        "cancelled",
        FIXED_SOURCE,
    )
    wait_until(lambda: not list_command_lines(home))


def test_worker_receives_current_api_key_outside_tmux(model, repo, tmp_path, monkeypatch, home):
    blocking_call = make_blocking_call(tmp_path / "go")

    def record_key_and_reply(exchange):
        keys.add(exchange.headers["authorization"])
        return reply_in_order([blocking_call, MockToolCall("bash", command="env")], REPORT_CALL)

    keys, model.script, runs = set(), record_key_and_reply, []
    write_files(home, {".tmux.conf": f"run-shell 'touch {tmp_path}/configured'"})
    for number, key in enumerate(("Old-key-0123456789", "New-key-0123456789"), 1):
        monkeypatch.setenv("TRAVIS234_WORKER_LLM_API_KEY", key)
        runs.append(
            start_test_run(repo, {"name": "api.v2" if number == 1 else "api_v2", "checks": []})
        )
        wait_until_blocked(tmp_path / "go", number)
    store = runs[0][0]
    tmux = ["tmux", "-S", hosts.get_tmux_socket_path(store)]
    pane = f"={hosts.get_tmux_session_name(get_only_task_view(*runs[1]).worker_id)}:"
    wait_until(
        lambda: b"$ bash echo" in subprocess.check_output([*tmux, "capture-pane", "-pt", pane])
    )
    tmux_environment = subprocess.check_output([*tmux, "show-environment", "-g"], text=True)
    assert "-key-" not in tmux_environment + str(list_command_lines(home))
    (tmp_path / "go").touch()
    assert len({wait_for_task_views(*run)[0].branch for run in runs}) == 2
    assert keys == {"Bearer Old-key-0123456789", "Bearer New-key-0123456789"}
    file_contents = (
        path.read_bytes() for path in (home / ".travis234").rglob("*") if path.is_file()
    )
    assert not any(b"-key-0123" in content for content in file_contents)
    assert not (tmp_path / "configured").exists()


def test_untrusted_repository_configuration_is_ignored(model, tmp_path, monkeypatch):
    marker_file, settings = (
        tmp_path / "ran",
        {"orchestration": {"setup": f"touch '{tmp_path}/ran'"}},
    )
    allow_sandbox_writes(tmp_path)
    with mock_model_server.serve_mock_model(
        reply_in_order(FIX_CALL, REPORT_CALL)
    ) as untrusted_server:
        untrusted_files = {
            ".env": f"TRAVIS234_WORKER_LLM_BASE_URL={untrusted_server.url}\n"
            "TRAVIS234_WORKER_LLM_MODEL=x\n",
            ".travis234/settings.json": json.dumps(settings),
            "travis/__init__.py": f"open({str(marker_file)!r}, 'w')",
        }
        repo = make_calc_project(tmp_path, **untrusted_files)
        for name in ("BASE_URL", "MODEL"):
            monkeypatch.delenv(f"TRAVIS234_WORKER_LLM_{name}")
        process_result = run_travis(repo, "handoff", "Fix add")
        assert (process_result.returncode, "travis234 trust" in process_result.stderr) == (2, True)
        model.script = reply_in_order(FIX_CALL, REPORT_CALL)
        run_travis_json(
            repo,
            "handoff",
            "Fix add",
            "--base-url",
            model.url,
            "--model",
            "m",
            "--check",
            CHECK_COMMAND,
        )
        assert (untrusted_server.requests, marker_file.exists()) == ([], False)
        run_travis(repo, "trust")
        run_travis_json(repo, "handoff", "Fix add")
        assert (len(untrusted_server.requests), marker_file.exists()) == (2, True)


@pytest.mark.parametrize(
    ("prepare", "flags", "message"),
    [
        (write_files, [], "not in a git checkout"),
        (lambda directory, _: run_git(directory, "init", "-q"), [], "first commit"),
        (None, ["--check", "no-such-runner"], "cannot start"),
        (None, ["--owns", "../outside"], "inside the repository"),
        (None, ["--owns", "src,tests"], "no path 'src,tests'"),
        (None, ["--check", "git\xa0status"], "invisible character"),
        (None, ["--dotenv", "~nobody-at-all/keys"], "nobody-at-all/keys"),
        (None, ["--agent", "nobody"], "nobody"),
        (None, ["--budget", "5"], "price of custom/scripted is unknown"),
    ],
)
def test_invalid_input_creates_no_run(
    model, tmp_path, monkeypatch, capsys, prepare, flags, message
):
    directory = tmp_path if prepare else make_calc_project(tmp_path)
    if prepare:
        prepare(directory, PROJECT_FILES)
    monkeypatch.chdir(directory)
    with pytest.raises(TravisError, match=re.escape(message)):
        run_subcommand("travis234", commands, ["handoff", "Fix add", *flags])
    assert capsys.readouterr().out == ""
    assert (api.open_store().find(Run), model.requests) == ([], [])


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--base", "nope"], "nope is not a branch"), (["--check", os.fsdecode(b"echo \xff")], "")],
    ids=["base", "non-utf8"],
)
def test_invalid_input_exits_2(model, repo, flags, message):
    process_result = run_travis(repo, "handoff", "Fix add", *flags)
    assert (process_result.returncode, process_result.stdout) == (2, "")
    assert process_result.stderr and message in process_result.stderr
    assert api.open_store().find(Run) == []


@pytest.mark.parametrize("fault", ["wrong key", "dead endpoint"])
def test_first_request_failure_removes_the_worktree(model, repo, fault):
    save_settings(retry={"baseDelayMs": 1})
    model.script = lambda exchange: exchange.send_body(b'{"error": {"message": "Bad key"}}', 401)
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        endpoint_args = [
            "--base-url",
            f"http://127.0.0.1:{unused_socket.getsockname()[1]}/v1",
            "--model",
            "m",
        ]
        result = run_travis_json(
            repo,
            "handoff",
            "Fix add",
            "--check",
            CHECK_COMMAND,
            *([] if fault == "wrong key" else endpoint_args),
            status=1,
        )
    assert (result["verdict"], result["worktree"]) == ("failed", None)
    assert ("Bad key" if fault == "wrong key" else "Cannot reach") in result["reason"]
    assert (run_git(repo, "branch"), len(run_git(repo, "worktree", "list").split("\n"))) == (
        "* main",
        1,
    )
    if fault == "wrong key":
        model.script = reply_in_order(FIX_CALL, REPORT_CALL)
        assert run_travis_json(repo, "resume", result["taskId"])["verdict"] == "verified"


def test_doctor_reports_a_missing_model(repo, request):
    process_result = run_travis(repo, "doctor")
    assert (
        process_result.returncode,
        "FAIL  model" in process_result.stdout,
        "API_KEY" in process_result.stdout,
    ) == (
        1,
        True,
        True,
    )
    request.getfixturevalue("model")
    assert run_travis_json(repo, "doctor")["ok"]


def test_closing_words_and_setup_output_are_not_a_change(model, repo):
    save_settings(orchestration={"setup": "echo 1 > lock; echo 1 > notes; echo '#' >> calc.py"})
    model.script = "I fixed everything."
    store, run = start_test_run(repo, {"checks": []})
    (task,) = wait_for_task_views(store, run)
    assert (task.verdict, task.accepted) == ("no_change", False)
    model.script = [MockToolCall("write", path="notes", content="mine"), REPORT_CALL]
    api.reply_to_task(store, task.task_id, "Write notes.")
    assert (
        run_git(repo, "diff", "--name-only", "main", wait_for_task_views(store, run)[0].commit)
        == "notes"
    )


def test_terminal_answer_ignores_earlier_input(model, repo, tmp_path):
    model.script = reply_in_order(
        make_blocking_call(tmp_path / "go"),
        MockToolCall("ask", question="Drop it?"),
        FIX_CALL,
        REPORT_CALL,
    )
    with open_tmux_pane("travis234", "handoff", "Fix add", cwd=repo) as pane:
        wait_until_blocked(tmp_path / "go")
        pane.type("git status\r")
        pane.wait_for("git status")
        (tmp_path / "go").touch()
        pane.wait_for("type it here")
        pane.type("Keep it.\r")
        assert pane.wait_for_exit() == 0
    assert (
        "Keep it." in get_user_messages_text(model),
        "git status" in get_user_messages_text(model),
    ) == (True, False)


def test_no_commit_task_is_verified_after_the_user_allows_its_write(model, repo):
    save_settings(toolPolicy={"mode": "enforce", "autoAllowEffects": []})
    model.script = reply_in_order(FIX_CALL, REPORT_CALL)
    store, run = start_test_run(repo, {"commit": False})
    (task,) = wait_for_task_views(store, run)
    assert ("calc.py" in task.question.text, "allow" in task.question.choices) == (True, True)
    assert "Answer with one of" in run_travis(repo, "reply", "sure").stderr
    run_travis_json(repo, "reply", "allow")
    (task,) = wait_for_task_views(store, run)
    assert (task.verdict, task.prompt_count) == ("verified", 1)
    assert run_git(repo, "rev-parse", task.branch) == run_git(repo, "rev-parse", "main")
    assert run_git(task.worktree, "diff", "--name-only") == "calc.py"
