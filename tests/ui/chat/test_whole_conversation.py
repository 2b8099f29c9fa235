"""One conversation that uses extensions, skills, subagents, processes and compaction."""

import json
import re

import psutil

from support import is_running, wait_until, write_files
from support.agents import get_request_tool_names
from travis.ui.demo.mock_model_server import MockToolCall

EXTENSION = """
def extension(travis):
    travis.register_command("hello", {"handler": lambda args, ctx: ctx.ui.notify(f"Hi, {args}!")})
    travis.on("tool_call", lambda event, ctx: print("heard", event["toolName"]))
"""
SKILL = "---\ndescription: Use when cutting a release\n---\nName each release after a heron.\n"
ECHO = 'echo $$ > echo.pid; while read line; do echo "got $line"; done'
SIGNAL_IGNORING_COMMAND = "trap '' INT TERM; echo $$ > stubborn.pid; sleep 600"
DAEMON = "setsid sh -c 'echo $$ > daemon.pid; exec sleep 600' >/dev/null 2>&1 &"


def find_last_match(pattern, exchange):
    """Return the last match of `pattern` in the request's messages."""
    return ["nothing", *re.findall(pattern, json.dumps(exchange.body["messages"]))][-1]


def reply_with_match(text, pattern):
    return lambda exchange: f"{text} {find_last_match(pattern, exchange)}."


def call_process_tool(action, **arguments):
    return lambda e: MockToolCall(
        "process", action=action, session_id=find_last_match(r"proc_\w+", e), **arguments
    )


def read_notes(exchange):
    """Keep reading until the history has been compacted a second time."""
    if find_last_match(r"Summary (\d)", exchange) != "1":
        return "Read enough."
    return MockToolCall("read", path="notes.txt")


TURNS = {
    "Write an extension": [
        MockToolCall("write", path=".travis234/extensions/hello.py", content=EXTENSION),
        "Written.",
    ],
    "Name the release": [
        lambda e: MockToolCall("read", path=find_last_match(r"- release \((\S+)\)", e)),
        reply_with_match("It is named after a", r"after a (\w+)\."),
    ],
    "Have a subagent review": [
        MockToolCall("spawn_subagent", role="reviewer", goal="Look for faults in the pager"),
        reply_with_match("The reviewer found that it", r"rounds \w+"),
    ],
    "Look for faults": [MockToolCall("read", path="src/pager.py"), "It rounds down."],
    "Start the echo": [
        MockToolCall("bash", command=ECHO, stdin="open", yield_time_ms=100),
        call_process_tool("write", input="ticket 4711"),
        call_process_tool("poll", cursor=0, yield_time_ms=60_000),
        reply_with_match("The echo", r"got ticket \d+"),
    ],
    "End the echo": [call_process_tool("terminate"), "Ended."],
    "Run the stubborn": [
        MockToolCall("bash", command=SIGNAL_IGNORING_COMMAND, yield_time_ms=600_000)
    ],
    "Leave a daemon": [MockToolCall("bash", command=DAEMON), "Left."],
    "Read the notes": [read_notes],
    "Which ticket": [reply_with_match("It was", r"ticket \d+")],
}


def select_reply(exchange):
    messages = exchange.body["messages"]
    if "You summarise" in str(messages[0]["content"]):
        number = int(find_last_match(r"Summary (\d)", exchange).replace("nothing", "0")) + 1
        ticket = find_last_match(r"ticket \d+", exchange)
        return f"Summary {number}: the echo was given {ticket}."
    reply_count = 0
    for message in reversed(messages):
        reply_count += message["role"] == "assistant"
        # A summary quotes earlier prompts.
        prompt = str(message["content"]) if message["role"] == "user" else ""
        for text, steps in TURNS.items():
            if text in prompt and not re.search(r"Summary \d", prompt):
                return steps[min(reply_count, len(steps) - 1)]
    return read_notes


def find_pids_in(directory):
    """Return the pids whose working directory is `directory`, except the tmux server."""
    processes = psutil.process_iter(["cwd", "name"])
    return {
        candidate.pid
        for candidate in processes
        if candidate.info["cwd"] == str(directory) and "tmux" not in candidate.info["name"]
    }


def test_full_conversation_leaves_no_running_process(start_chat, model, repo, home):
    def read_pid(name):
        return int(wait_until(lambda: (repo / name).exists() and (repo / name).read_text()))

    def run_turn(line, *output):
        pane.submit_line(line, *output)
        return pane.wait_until_idle()

    write_files(home, {".travis234/agent/skills/release/SKILL.md": SKILL})
    write_files(repo, {"notes.txt": "A line of notes about nothing much.\n" * 250})
    model.script = select_reply
    pane = start_chat(env={"TRAVIS234_WORKER_LLM_CONTEXT_WINDOW": "16000"}, columns=100)

    run_turn("Write an extension that greets", "Written.")
    pane.submit_line("/trust yes", "Run /reload")
    pane.submit_line("/reload", "Loaded 1 extension")
    pane.submit_line("/hello Ada", "Hi, Ada!")

    assert "heron" not in json.dumps(model.requests)
    run_turn("Name the release", "It is named after a heron.")

    assert not {"spawn_subagent", "process"} & get_request_tool_names(model.requests[-1])
    output = run_turn("Have a subagent review it", "The reviewer found that it rounds down.")
    assert output.count("heard read") == 2  # the parent's and the subagent's
    pane.submit_line("/agents", "Enter choose")
    pane.press("Escape")
    pane.wait_until_idle()

    run_turn("Start the echo", "The echo got ticket 4711.")
    assert is_running(read_pid("echo.pid"))
    run_turn("End the echo", "Ended.")
    assert not is_running(read_pid("echo.pid"))

    run_turn("Leave a daemon running", "Left.")
    daemon = read_pid("daemon.pid")
    pane.submit_line("Run the stubborn command")
    command_pid = read_pid("stubborn.pid")
    pane.press("C-c")
    pane.wait_until_idle()
    wait_until(lambda: not is_running(command_pid))
    assert is_running(daemon)
    pane.press("C-c", "C-c")
    assert (pane.wait_for_exit(), pane.is_restored()) == (130, True)
    wait_until(lambda: not is_running(daemon))

    pane.run("travis234", "--continue")
    pane.wait_until_idle()
    run_turn("/compact", "Summarised")
    run_turn("Read the notes", "The older history was summarised", "Read enough.")
    run_turn("Which ticket did the echo get?", "It was ticket 4711.")
    assert "got ticket" not in json.dumps(model.requests[-1])  # so the summaries carried it
    pane.submit_line("/session", "compacts at", "price unknown")

    shell = int(pane.get_tmux_variable("pane_pid"))
    pane.exit_chat()
    wait_until(lambda: find_pids_in(repo) <= {shell})
