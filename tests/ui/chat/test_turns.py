"""Input, steering, aborting and exiting, with the installed command in tmux."""

import json
import re
import signal
import threading

import psutil

from support import is_running, save_settings, wait_until, write_files
from support.agents import BLOCKING_BASH_CALL
from travis.ui.demo.mock_model_server import MockToolCall, reply_by_topic, reply_in_order


def get_user_prompts(model):
    return [m["content"] for m in model.requests[-1]["messages"] if m["role"] == "user"]


def test_input_during_a_turn_steers_or_queues_a_follow_up(model, start_chat, repo):
    model.script = reply_in_order(BLOCKING_BASH_CALL, "Steered.", "Followed.")
    pane = start_chat()
    pane.submit_line("start", "● bash")
    pane.type("oops\r")
    pane.wait_for("steering ↳ oops")
    pane.press("M-Up")
    pane.wait_until_absent("steering")
    pane.press("C-u")
    pane.type("afterwards\tleft a bit\r")
    pane.wait_for("steering ↳ left a bit", "follow-up ↳ afterwards")
    pane.submit_line("!echo beside $((40 + 2))", "│ beside 42")
    pane.submit_line("!!echo private $((40 + 3))", "│ private 43")
    pane.submit_line("/model custom/other", "✗ A turn is running")
    (repo / "go").touch()
    pane.wait_for("Followed.")
    history = pane.wait_until_idle()
    matches = re.findall(r"left a bit|Steered|afterwards|Followed", history)
    assert matches == ["left a bit", "Steered", "afterwards", "Followed"]
    assert history.count("beside 42") == 1
    sent = json.dumps(get_user_prompts(model))
    assert "beside 42" in sent and "private" not in sent and "oops" not in sent


def test_repeated_ctrl_c_escalates_from_abort_to_exit(model, start_chat, repo):
    model.script = BLOCKING_BASH_CALL
    pane = start_chat()
    pane.submit_line("!echo $$ > own; sleep 600")
    pane.submit_line("start", "● bash")
    tool_pid, shell_pid = (
        wait_until(lambda p=repo / n: p.exists() and p.read_text()) for n in ("started", "own")
    )
    pane.submit_line("unsent words", "steering")
    pane.press("C-c")
    assert "unsent words\n──" in pane.wait_for("Stopped.")
    wait_until(lambda: not is_running(tool_pid))
    assert is_running(shell_pid)
    pane.press("C-c")
    pane.wait_for("Stopped running !echo")
    assert not is_running(shell_pid)
    pane.press("C-c")
    assert "unsent words" not in pane.wait_for("Ctrl-C again")
    pane.press("C-c", "C-c")
    assert pane.wait_for_exit() == 130
    assert pane.is_restored()
    assert len(model.requests) == 1


def test_signal_during_reply_restores_terminal_and_saves_partial_text(
    model, start_chat, repo, stream_reply
):
    hostile = "half \x1b[2J\x1b]2;taken\x07 a reply"
    model.script = stream_reply({"reasoning_content": "pondering"}, hostile, threading.Event())
    pane = start_chat()
    pane.submit_line("!echo $$ > own; sleep 600")
    pane.submit_line("start", "Thought for", r"half \x1b[2J\x1b]2;taken\x07 a reply")
    shell_pid = wait_until(lambda: (repo / "own").exists() and (repo / "own").read_text())
    assert pane.get_tmux_variable("pane_title") != "taken"
    pane.get_program_process().send_signal(signal.SIGTERM)
    assert pane.wait_for_exit() == 143
    assert pane.is_restored() and not is_running(shell_pid)
    assert pane.capture().count("a reply") == 1
    pane.run("travis234", "-r")
    pane.wait_for("Resume which session?")
    pane.press("Enter")
    pane.wait_for("a reply", "Ask")
    pane.press("Up")
    pane.wait_for("start\n──")
    program = pane.get_program_process()
    pane.run_tmux("respawn-pane", "-k")
    wait_until(lambda: not is_running(program.pid))


LATE_SIGNAL_EXTENSION = """
import signal, sys

def extension(travis):
    ended = []

    def watch(frame, event, argument):
        if frame.f_code.co_qualname == "Runner.task_exited" and event == "call":
            ended.extend([True] * (frame.f_locals["task"] is frame.f_locals["self"].main_task))
        elif ended and frame.f_code.co_qualname == "WakeupSocketpair.drain":
            sys.setprofile(None)
            signal.raise_signal(signal.SIGHUP)

    sys.setprofile(watch)
"""


def test_sighup_during_shutdown_exits(model, start_chat, repo):
    """Closing a terminal sends SIGHUP twice: from the kernel, then from the shell."""
    write_files(repo, {"late.py": LATE_SIGNAL_EXTENSION})
    pane = start_chat("--extension", "late.py")
    pane.get_program_process().send_signal(signal.SIGTERM)
    assert pane.wait_for_exit() == 129 and pane.is_restored()


def test_editor_completion_paste_external_editor_and_suspend(model, start_chat, repo):
    write_files(repo, {"edit.sh": 'echo "from outside" >> "$1"'})
    model.script = reply_in_order("One.", "Two.", "Three.")
    pane = start_chat(env={"EDITOR": "sh edit.sh"})
    pane.type("/moti")
    pane.wait_for("→ /motion")
    pane.submit_line("", "Motion is on.")
    pane.submit_line("/hlep", "Did you mean /help?")
    pane.type("Read @pgr")
    pane.wait_for("→ src/pager.py")
    pane.submit_line("\tnow", "One.", "Read @src/pager.py now")
    assert "n // 20" in get_user_prompts(model)[-1] and "n // 20" not in pane.wait_until_idle()
    log = "".join(f"line {n}\n" for n in range(500))
    pane.paste(log)
    pane.wait_for("[paste 1: 500 lines]")
    assert len(model.requests) == 1
    pane.submit_line("why?", "Two.", "more lines (Ctrl-O)")
    assert get_user_prompts(model)[-1] == log + "why?"
    pane.press("C-o")
    pane.wait_for("line 499")
    pane.type("typed ")
    pane.press("C-g")
    pane.wait_for("typed from outside")
    program = pane.get_program_process()
    pane.press("C-z")
    wait_until(lambda: program.status() == psutil.STATUS_STOPPED)
    assert pane.is_restored()
    pane.type("fg\r")
    wait_until(lambda: not pane.is_restored())
    pane.wait_for("typed from outside")
    pane.submit_line("", "Three.")


def test_tool_call_runs_only_after_approval(model, start_chat, repo):
    save_settings(toolPolicy={"mode": "enforce"})
    long_command = "".join(f"true {n}\n" for n in range(60)) + "touch refused"
    edit = MockToolCall("edit", path="src/pager.py", edits=[{"oldText": "20", "newText": "25"}])
    model.script = reply_in_order(MockToolCall("bash", command=long_command), edit, "Finished.")
    pane = start_chat(columns=40)
    pane.submit_line("start", "Allow bash", "true 0", "touch refused", "→ ")
    pane.press("Escape")
    pane.wait_for("Allow edit", "\n  -20\n  +25\n")
    pane.submit_line("n", "Nothing matches")
    pane.press("BSpace")
    pane.submit_line("", "Finished.", "✓ edit src/pager.py +1 -1", "2 +     return n // 25")
    assert not (repo / "refused").exists()


def test_pickers_switch_models_branches_and_sessions(model, start_chat, home):
    providers = {"lab": {"baseUrl": model.url, "models": [{"id": "big"}, {"id": "small"}]}}
    write_files(home, {".travis234/agent/models.json": json.dumps({"providers": providers})})
    model.script = lambda exchange: f"Heard {exchange.body['messages'][-1]['content']}."
    pane = start_chat()
    pane.submit_line("apples", "Heard apples.")
    pane.wait_until_idle()
    pane.submit_line("/model", "Which model?", "→ * custom/scripted")
    pane.submit_line("sma", "The model is now lab/small")
    pane.submit_line("pears", "Heard pears.")
    assert model.requests[-1]["model"] == "small"
    pane.wait_until_idle()
    pane.submit_line("/tree", "Go to which point?")
    pane.submit_line("you pears", "Moved to just before", "pears\n──")
    pane.submit_line(" and plums", "Heard pears and plums.")
    assert get_user_prompts(model) == ["apples", "pears and plums"]
    pane.wait_until_idle()
    pane.submit_line("/fork", "Fork from before")
    pane.submit_line("apples", "Forked into", "apples\n──")
    pane.press("C-u")
    pane.submit_line("/resume", "Resume which session?")
    assert (
        "Heard pears and plums."
        in pane.submit_line("apples", "Resumed session").rpartition("── session")[2]
    )


def test_handoff_appears_in_footer_and_notifications(model, start_chat):
    handoff = MockToolCall("handoff", task="Add the export", checks=["test -e export.py"])
    worker_script = reply_in_order(
        MockToolCall("ask", question="Commas or tabs?", choices=["commas", "tabs"]),
        [
            MockToolCall("write", path="export.py", content="x = 1\n"),
            MockToolCall("report", summary="Added it."),
        ],
    )
    model.script = reply_by_topic(
        {"Hand it off": reply_in_order(handoff, "Noted."), "": worker_script}
    )
    pane = start_chat(rows=50)
    output = pane.submit_line(
        "Hand it off", "add-the-export asks", "Commas or tabs?", "? 1 question"
    )
    task = re.search(r"!travis234 reply (\w+)", output)[1]
    output = pane.submit_line(f"!travis234 reply {task} commas", "export verified", "✓ 1 verified")
    assert "pass  test -e export.py" in output and f"!travis234 land {task}" in output
    assert "Proof: fails without the change: test -e export.py" in output
    assert "not from the user" not in output


def test_shell_command_output_is_streamed(model, start_chat, repo, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-0123456789abcdefghij")
    write_files(
        repo, {"slow": "printf '\\033]0;owned\\a1%%\\r2%%\\n'; echo $OPENAI_API_KEY ready\n"}
    )
    pane = start_chat()
    pane.submit_line("!sh slow; until [ -e go ]; do sleep 0.01; done", "│ 2%", "│ [redacted] ready")
    (repo / "go").touch()
    assert (
        pane.wait_until_idle().count("ready") == 1
        and pane.get_tmux_variable("pane_title") != "owned"
    )
