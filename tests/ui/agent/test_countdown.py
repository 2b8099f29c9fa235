"""The chat and print mode wait for a provider, in a real terminal."""

import re

from support.terminal import open_tmux_pane


def limit_first_request(model, retry_after):
    def reply(exchange):
        if len(model.requests) > 1:
            return "It is back."
        return exchange.send_body(b"Slow down", 429, retry_after=retry_after)

    model.requests.clear()
    model.script = reply


def test_print_mode_counts_down_and_continues_or_is_interrupted(model, tmp_path):
    limit_first_request(model, 1)
    with open_tmux_pane("travis234", "hi", cwd=tmp_path, columns=160) as pane:
        assert pane.wait_for_exit() == 0
        assert re.search(r"Waiting 2 s, until [\d: -]+\.\nIt is back\.\n", pane.capture())

        limit_first_request(model, 3000)
        pane.run("travis234", "hi")
        pane.wait_for("Next try in 49 min 5", "Ctrl-C ends the wait.")
        pane.press("C-c")
        assert (pane.wait_for_exit(), len(model.requests)) == (130, 1)


def test_chat_counts_down_and_ctrl_c_ends_the_wait(model, tmp_path):
    limit_first_request(model, 3000)
    with open_tmux_pane("travis234", cwd=tmp_path) as pane:
        pane.wait_for("scripted")
        pane.type("hi")
        pane.press("Enter")
        pane.wait_for("Rate limit: next try in 49 min 5")
        pane.press("C-c")
        pane.wait_until_absent("next try in")
        pane.type("again")
        pane.press("Enter")
        pane.wait_for("It is back.")
