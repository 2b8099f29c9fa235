import json
import shutil
import signal
import subprocess

import psutil
import pytest

from support import (
    BIN_DIRECTORY,
    REPOSITORY_ROOT,
    commit_files,
    is_running,
    make_repo,
    run_cli,
    wait_until,
)
from support.evals import (
    EPISODE_OPTIONS,
    make_classic_scaffold,
    make_strict_scaffold,
    pack_scaffold,
    set_json_value,
)
from travis.ui import trvs
from travis.ui.cli import subcommands

SANDBOX_FLAGS = [] if EPISODE_OPTIONS.sandbox else ["--no-sandbox"]
FIX_SCRIPT = "echo 'def clamp(v, low, high): return min(max(v, low), high)' > src/mod.py"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Run a command line in this process, for its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    return lambda *argv: (trvs.run_command_line(list(map(str, argv))), *capsys.readouterr())


def test_template_is_packed_evaluated_and_replayed(tmp_path):
    def run_trvs_json(name, *args):
        process = run_cli("trvs", name, "--json", *args, cwd=tmp_path)
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout)

    assert (
        run_trvs_json("init", "--template", "residency-repair", "my env")["identity"]
        == "unresolved"
    )
    bundle = run_trvs_json("pack", "my env", "package")["bundle_id"]
    run_trvs_json("archive-bundle", "package", "package.tar.zst")
    assert run_trvs_json("verify-bundle", "package.tar.zst")["bundle_id"] == bundle
    receipt = run_trvs_json(
        "eval-one",
        "package.tar.zst",
        *SANDBOX_FLAGS,
        "--output",
        "out",
        "--",
        "sh",
        "-c",
        FIX_SCRIPT,
    )
    assert receipt["reward"] == 1
    assert run_trvs_json("verify-episode", f"out/{receipt['episode_id']}", *SANDBOX_FLAGS)["ok"]


def test_init_creates_environment_from_repository(run, tmp_path):
    commit_files(make_repo(tmp_path / "repo", {"a": "1"}), {"a": "2", "check.sh": "grep -q 2 a"})
    task = ("--fix", "HEAD", "--test", "sh check.sh", "--objective", "Two.")
    status, out, _ = run("init", "--from-repo", "repo", *task, *SANDBOX_FLAGS, "env")
    assert (status, "hidden       check.sh" in out) == (0, True)
    assert run("init", "--from-repo", "repo", "other")[0] == 2
    assert "REPOSITORY_MISSING" in run("init", "--from-repo", ".", *task, "other")[2]


def test_error_prints_code_message_and_details(run, tmp_path):
    (make_strict_scaffold(tmp_path / "env", {"a": ""}) / "subject/new\x1b[2J").touch()
    status, out, err = run("pack", "env", "out", "--json")
    assert (status, out) == (2, "")
    assert err.startswith("trvs: [SUBJECT_DRIFT] ")
    assert err.endswith("\n  present_only: new\\x1b[2J\n")


def test_exit_status_distinguishes_outcomes(run, tmp_path):
    package = pack_scaffold(
        make_classic_scaffold(tmp_path / "env", {"a": ""}, policy={"writable_paths": []})
    )
    agents = {"true": 0, "touch x": 1, "false": 2, "no-such-agent": 2}
    assert {a: run("eval-one", package, "--agent", *a.split())[0] for a in agents} == agents
    assert "AGENT_MISSING" in run("eval-one", package)[2]
    (package / "agent.json").write_text('{"command": ["true"]}')
    assert run("eval-one", package)[0] == 0
    assert [run("verify-bundle", path)[0] for path in (package, package / "task.json")] == [1, 2]
    assert run("verify-episode", package)[0] == 2


def test_failure_prints_reason_and_output_tail(run, tmp_path, monkeypatch):
    package = pack_scaffold(make_strict_scaffold(tmp_path / "env", {"a": ""}, "cat a; false"))
    assert "not set" in run("eval-one", package, "--env", "KEY", "--", "true")[2]
    monkeypatch.setenv("KEY", "passed on")
    home = tmp_path / "agent-home"
    home.mkdir()
    (home / "config").write_text("from home")
    options = (*SANDBOX_FLAGS, "--env", "KEY", "--home", home)
    status, out, err = run(
        "eval-one", package, *options, "--", "sh", "-c", "echo $KEY $(cat ~/config) > a"
    )
    assert (status, "fail: unexpected exit code" in out, "passed on from home" in err) == (
        0,
        True,
        True,
    )


def test_task_option_selects_task_by_name(run, tmp_path):
    env = make_strict_scaffold(tmp_path / "env", {"a": ""})
    set_json_value(
        shutil.copy(env / "task.json", env / "b.json"), ["instructions", "objective"], "B."
    )
    set_json_value(env / "env.json", ["tasks"], ["task.json", "b.json"])
    package = pack_scaffold(env)
    assert "KERNEL_TASK_UNKNOWN" in run("eval-one", package, "--", "true")[2]
    _, _, err = run(
        "eval-one", package, *SANDBOX_FLAGS, "--task", "b.json", "--", "sh", "-c", "head -1; false"
    )
    assert "\n  B.\n" in err


def test_worlds_are_identified_and_inspected(run, tmp_path):
    run("init", "--template", "golden-spinner", "env")
    assert run("id", "env/world.wrl")[1].startswith("sem-8ae91fe9")
    out = run("inspect", "env/world.wrl", "--graph")[1]
    assert ("sp --SocketControl--> ob" in out, "rotor" in out) == (True, False)
    (tmp_path / "bad.wrl").write_text("[orb:a]\n[pulser:p](every x)\n")
    status, _, err = run("id", "bad.wrl")
    assert (status, "line 2" in err) == (2, True)
    assert json.loads(run("doctor", "--json")[1])["engine"] == "built-in"


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_agent_exits_when_trvs_is_killed(tmp_path, signal_number):
    package = pack_scaffold(make_strict_scaffold(tmp_path / "env", {"a": ""}))
    argv = [BIN_DIRECTORY / "trvs", "eval-one", package, *SANDBOX_FLAGS, "--", "sleep", "600"]
    with subprocess.Popen(argv) as process:

        def find_agent_pids():
            try:
                descendants = psutil.Process(process.pid).children(recursive=True)
                return [p.pid for p in descendants if p.cmdline()[1:] == ["600"]]
            except psutil.Error:
                return []

        try:
            (agent,) = wait_until(find_agent_pids)
        finally:
            process.send_signal(signal_number)
    wait_until(lambda: not is_running(agent))


def test_every_command_and_option_is_documented():
    docs = "".join(page.read_text() for page in (REPOSITORY_ROOT / "docs").glob("evals*.md"))
    for name in subcommands.find_subcommands(trvs):
        parser, _ = subcommands.load_subcommand("trvs", trvs, name)
        options = {token.strip("[]|()") for token in parser.format_usage().split() if "--" in token}
        assert [token for token in (f"trvs {name}", *options) if token not in docs] == []
