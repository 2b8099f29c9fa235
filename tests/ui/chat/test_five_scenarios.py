"""Travis234's five-scenario protocol, with the installed command in tmux."""

import json
import re

import pytest

from support import wait_until
from support.agents import BLOCKING_BASH_CALL
from travis.ui.demo.mock_model_server import MockToolCall, reply_in_order

CHECKLIST = "\n".join(f"{n}. check {n}" for n in range(1, 81)) + "\n\nNATIVE-HISTORY-END"
DEMO = """# Paging

> Floor division rounds down.

- a bullet with `inline code`

1. a step with [a link](https://example.com/paging)

```diff
-old count
+new count
```

| Name | Meaning |
|---|---|
| items_on_the_last_page | what_is_left_after_division |
| 漢字 | wide |
"""
CHECKLIST_PROMPT = "Return a numbered diagnostic checklist with 80 short lines."
TRUE_COLOUR = {"COLORTERM": "truecolor"}
NEON_ONI, BLOOD_CIRCUIT = "38;2;255;95;210", "38;2;255;125;107"


def find_check_numbers(history):
    return [int(n) for n in re.findall(r"(?m)^\d+\. check (\d+)$", history)]


@pytest.mark.parametrize("columns", [40, 80, 160])
def test_five_scenarios_in_one_session(model, start_chat, repo, home, stream_reply, columns):
    model.script = reply_in_order(
        stream_reply(*re.findall(r"(?s).{1,7}", CHECKLIST)),
        DEMO,
        "They differ.",
        [MockToolCall("read", path="README.md"), BLOCKING_BASH_CALL],
        "It is Shelf.",
        "THEME-RESIZE-OK",
    )
    pane = start_chat(columns=columns, env=TRUE_COLOUR)

    pane.submit_line(CHECKLIST_PROMPT, "NATIVE-HISTORY-END")
    assert find_check_numbers(pane.wait_until_idle()) == list(range(1, 81))
    assert (pane.get_tmux_variable("alternate_on"), pane.get_tmux_variable("mouse_any_flag")) == (
        "0",
        "0",
    )

    pane.submit_line("Show a Markdown demo.", "wide")
    output = pane.wait_until_idle()
    assert not re.search(r"`|\]\(|\|-|# Paging", output)
    assert "│ Floor division" in output and "• a bullet with inline code" in output
    colored_output = pane.capture(colors=True, history=True)
    assert re.search(r"38;2;58;166;98m\+new count", colored_output)
    if columns == 40:
        assert "Name: 漢字\nMeaning: wide" in output
    else:
        assert "items_on_the_last_page │ what_is" in output and f"漢字{' ' * 18} │ wide" in output

    pane.type("Explain the difference between")
    pane.press("M-Enter")
    pane.type("a viewport\x1b[13;2uand terminal scrollback")
    pane.wait_for("\n  and terminal scrollback")
    row, column = int(pane.get_tmux_variable("cursor_y")), int(pane.get_tmux_variable("cursor_x"))
    for key, position in [
        ("Up", (row - 1, 12)),
        ("Up", (row - 2, column)),
        ("Down", (row - 1, 12)),
    ]:
        pane.press(key)
        wait_until(
            lambda expected=position: (
                pane.get_tmux_variable("cursor_y}:#{cursor_x") == "{}:{}".format(*expected)
            )
        )
    pane.submit_line("", "They differ.")
    sent_text = model.requests[-1]["messages"][-1]["content"]
    assert sent_text == "Explain the difference between\na viewport\nand terminal scrollback"

    pane.wait_until_idle()
    pane.submit_line("Read README.md.", "✓ read README.md", "● bash echo", "Running bash")
    assert pane.get_tmux_variable("mouse_any_flag") == "0"
    (repo / "go").touch()
    pane.wait_for("It is Shelf.")
    assert re.findall(r"[✓●] \w+|It is Shelf", pane.wait_until_idle()) == [
        "✓ read",
        "✓ bash",
        "It is Shelf",
    ]

    footer = pane.capture(colors=True).rstrip().split("\n")[-2:]
    settings = home / ".travis234/agent/settings.json"
    pane.submit_line("/theme", "Which theme?")
    pane.press("Down", "Down")
    pane.wait_for("→ Neon Oni")
    assert NEON_ONI in pane.capture(colors=True)
    pane.press("Escape")
    pane.wait_for("The theme is still Signal Glass.", "scripted")
    after = pane.capture(colors=True)
    assert NEON_ONI not in after and not settings.exists()
    assert all(line in after for line in footer)
    pane.submit_line("/theme", "Which theme?")
    pane.press("Down", "Down", "Down", "Enter")
    pane.wait_for("The theme is now Blood Circuit.")
    assert json.loads(settings.read_text()) == {"theme": "Blood Circuit"}
    for width in (120, 40, 80, 120):
        pane.resize(width)
        # The footer ends at the edge once it has been drawn for this width.
        pane.wait_until(
            lambda s, w=width: re.search(rf"(?m)^(?=.{{{w}}}$)custom.*(ctx|context) \d", s)
        )
    pane.submit_line("Reply exactly.", "THEME-RESIZE-OK")
    history = pane.wait_until_idle()
    assert BLOOD_CIRCUIT in pane.capture(colors=True)
    assert history.count("custom/scripted") == history.count("Ask") == 1
    assert re.search(
        r"Blood Circuit\.\n\n. Reply exactly\.\n\nTHEME-RESIZE-OK\n\n─{120}\n", history
    )

    history = pane.exit_chat()
    assert find_check_numbers(history) == list(range(1, 81))
    assert "custom/scripted" not in history
    pane.type("cat -v\r")
    pane.paste("pasted\n")
    assert "200~" not in pane.wait_for("pasted\npasted")


def test_no_color_disables_color_and_motion(model, start_chat):
    model.script = CHECKLIST + "\n\n" + DEMO
    pane = start_chat(env={"NO_COLOR": "1"})
    pane.submit_line(CHECKLIST_PROMPT, "wide")
    pane.submit_line("/motion on", "Motion stays off")
    assert find_check_numbers(pane.wait_until_idle()) == list(range(1, 81))
    assert "\x1b" not in pane.capture(colors=True, history=True)
    pane.exit_chat()
