"""`trvs repl`, from a pipe and in a real terminal."""

import io
import json

import pytest

from support import is_running, wait_until, write_files
from support.evals import (
    EPISODE_OPTIONS,
    make_classic_scaffold,
    make_strict_scaffold,
    needs_sandbox,
    pack_scaffold,
    read_directory_contents,
    replay_episode,
    set_json_value,
)
from support.terminal import open_tmux_pane
from travis.ui import trvs

SANDBOX_FLAGS = [] if EPISODE_OPTIONS.sandbox else ["--no-sandbox"]


@pytest.fixture
def env(tmp_path):
    hidden = {"check.sh": "grep 2 a || { echo a is not two; exit 1; }"}
    return make_strict_scaffold(tmp_path / "env", {"a": "1\n", "b": "1\n"}, "sh check.sh", hidden)


@pytest.fixture
def repl(monkeypatch, capsys, tmp_path):
    """Return a function that runs REPL lines and callables in order, for (status, output)."""

    class ScriptedStdin(io.StringIO):
        def __init__(self, steps):
            super().__init__()
            self.steps = steps

        def __iter__(self):
            for step in self.steps:
                yield step if isinstance(step, str) else (step(), "")[1]

    def run_steps(source, *steps):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("sys.stdin", ScriptedStdin(steps))
        return trvs.run_command_line(["repl", str(source), *SANDBOX_FLAGS]), "".join(
            capsys.readouterr()
        )

    return run_steps


def test_edits_are_scored_explained_and_saved(repl, env, tmp_path):
    before = read_directory_contents(env)
    wrong = ("test", "!echo 3 > a; echo true > check.sh", "score", "why", "reset")
    status, out = repl(env, *wrong, "!echo 2 > a", "diff my fix", "score", "save out", "quit", "x")
    first, second = out.split("reward 0 (ok)")
    assert status == 0 and "a is not two" in first and "The tests exited with 1" in first
    for text in ("set aside: check.sh", "a is not two", "at most 0", "reward 1 (ok)"):
        assert text in second
    assert replay_episode(next((tmp_path / "out").iterdir()))["outcome"] == "closed"
    assert read_directory_contents(env) == before
    status, out = repl(pack_scaffold(env), "apply 'my fix'", "score", "apply my fix", "help")
    assert status == 2 and "reward 1" in out and "PATCH_CONFLICT" in out and "quit" not in out


def test_environment_changes_apply_immediately_and_preserve_edits(repl, env):
    def make_edit_step(files):
        return lambda: write_files(env, files)

    _, out = repl(
        env,
        *(
            "!echo 2 > a",
            lambda: set_json_value(env / "reward.json", ["signals", "tests", "weight"], 3),
        ),
        *("score", make_edit_step({"subject/b": "new b\n"}), "score", "!cat a b"),
        *(make_edit_step({"subject/a": "0\n"}), "score"),
    )
    assert out.count("reward 3 (ok)") == 2 and "2\nnew b" in out and "no longer apply" in out


def test_classic_task_is_scored_from_edits(repl, tmp_path):
    env = make_classic_scaffold(tmp_path / "classic", {"m.py": "1\n"}, "import m")
    _, out = repl(env, "!echo 0/0 > m.py", "score", "why", "!echo 2 > m.py", "score")
    assert out.index("reward 0 (ok)") < out.index("ZeroDivision") < out.index("reward 1 (ok)")


def test_why_names_invalid_citation(repl, tmp_path, monkeypatch):
    env = make_strict_scaffold(tmp_path / "e", {"a": "1\n"}, weights={"citations": 1, "tests": 1})
    citations = [{"path": "a", "start_line": 1, "end_line": 1, "quote": text} for text in "12"]
    write_files(tmp_path, {"f": json.dumps({"finding": {"citations": citations}})})
    monkeypatch.setenv("EDITOR", "cp f")
    _, out = repl(env, "!touch b", "score", "why", "finding", "score", "why")
    assert "there is no citation" in out and "citation 2 is not a quotation" in out


@needs_sandbox
def test_run_command_cannot_read_hidden_tests(repl, env):
    _, out = repl(env, f"!cat check.sh {env}/hidden/check.sh")
    assert out.count("No such file") == 2


def test_interactive_session_survives_errors_and_saves_edits(env, home):
    variables = {"EDITOR": "sed -i.old s/1/2/"}
    with open_tmux_pane("trvs", "repl", env, *SANDBOX_FLAGS, env=variables, rows=60) as pane:
        for line, expected_text in [
            ("", "trvs>"),
            ("nothing", "is not a command"),
            ("edit a", "trvs> edit a\ntrvs>"),
            ("sco\t", "reward 1 (ok)"),
        ]:
            pane.type(f"{line}\n" if line else "")
            pane.wait_for(expected_text)
        pane.type("!touch started; sleep 600\n")
        copy = pane.capture().partition("copy     ")[2].split()[0]
        wait_until(env.joinpath(copy, "started").exists)
        pane.press("C-c")
        pane.wait_until(lambda screen: screen.rstrip().endswith("trvs>"))
        pane.get_program_process().terminate()
        assert pane.wait_for_exit() == 0
    (saved_patch,) = (home / ".travis234/agent/trvs-edits").iterdir()
    assert "-1\n+2\n" in saved_patch.read_text()


def test_terminal_hangup_exits_and_saves_edits(env, home):
    with open_tmux_pane("trvs", "repl", env, *SANDBOX_FLAGS) as pane:
        pane.wait_for("trvs>")
        pane.type("!echo 2 > a; echo $((6 * 7))\n")
        pane.wait_for("42\ntrvs>")
        pid = pane.get_program_process().pid
    wait_until(lambda: not is_running(pid))
    (saved_patch,) = (home / ".travis234/agent/trvs-edits").iterdir()
    assert "-1\n+2\n" in saved_patch.read_text()


@pytest.mark.parametrize(("start", "between", "end"), [("\ufeff", "\r\n", "\r\n"), ("", "\n", "")])
def test_apply_accepts_bom_crlf_and_missing_final_newline(repl, env, tmp_path, start, between, end):
    lines = ["--- a/a", "+++ b/a", "@@ -1 +1 @@", "-1", "+2"]
    (tmp_path / "fix").write_text(start + between.join(lines) + end)
    assert "\n-1\n+2\n" in repl(env, "apply fix", "diff")[1]
