"""Startup dialogs and line mode."""

import json
import socket

from support import run_cli, write_files
from travis.trust import get_saved_decision
from travis.ui.demo import mock_model_server

KEY = "sk-loopback-0123456789abcdef"


def require_api_key(exchange):
    if exchange.headers["authorization"] == f"Bearer {KEY}":
        return "Working."
    return exchange.send_body(b'{"error": {"message": "Wrong key."}}', 401)


def list_models(exchange):
    if require_api_key(exchange):
        exchange.send_body(b'{"data": [{"id": "tiny"}, {"id": "huge"}]}')


def test_first_run_saves_a_custom_server(start_chat, repo, monkeypatch):
    monkeypatch.setattr(mock_model_server.MockRequestHandler, "do_GET", list_models, raising=False)
    with (
        mock_model_server.serve_mock_model(require_api_key) as server,
        socket.socket() as unused_socket,
    ):
        unused_socket.bind(("127.0.0.1", 0))
        pane = start_chat(ready="Welcome")
        pane.submit_line("", "What is the server's URL?")
        pane.submit_line(f"127.0.0.1:{unused_socket.getsockname()[1]}", "Cannot reach", "Welcome")
        pane.submit_line("", "What is the server's URL?")
        pane.submit_line(
            f"127.0.0.1:{unused_socket.getsockname()[1] + 2**16}", "is not a valid URL", "Welcome"
        )
        pane.submit_line("", "What is the server's URL?")
        pane.submit_line(server.url.removesuffix("/v1"), "API key:")
        pane.submit_line("wrong", "The key was rejected")
        pane.type(KEY)
        assert KEY not in pane.wait_for("•" * len(KEY))
        pane.submit_line("", "Which model?")
        pane.submit_line("huge", "own/huge answers")
        assert KEY not in pane.exit_chat()
        assert run_cli("travis234", "hello", cwd=repo).stdout == "Working.\n"
        assert server.requests[-1]["model"] == "huge"


def test_login_replaces_a_key_rejected_at_first_run(start_chat, home):
    with mock_model_server.serve_mock_model(require_api_key) as server:
        models_config = {"providers": {"groq": {"baseUrl": server.url}}}
        write_files(home, {".travis234/agent/models.json": json.dumps(models_config)})
        pane = start_chat(ready="Welcome", columns=200)
        pane.type("groq")
        pane.wait_for("→ groq")
        pane.submit_line("", "The key for groq")
        pane.submit_line("wrong", "Wrong key", "run /login")
        pane.submit_line("/login", "Log in to which provider?")
        pane.submit_line("groq", "The key for groq")
        pane.submit_line(KEY, "It is checked")
        pane.submit_line("hello", "Working.")
        pane.submit_line("/logout", "Log out of which provider?")
        pane.submit_line("", "Removed the login for groq")
        assert KEY not in pane.exit_chat()
    assert not any(KEY.encode() in path.read_bytes() for path in home.rglob("*.json*"))


def test_project_trust_requires_confirmation(model, start_chat, repo):
    code = "def extension(travis):\n    open('ran', 'w').close()\n"
    files = {"APPEND_SYSTEM.md": "Speak like a pirate.", "extensions/mark.py": code}
    write_files(repo / ".travis234", files)
    pane = start_chat(ready="It has .travis234/APPEND_SYSTEM.md")
    pane.submit_line("", "Ask")
    pane.submit_line("hello", "Done.")
    assert "pirate" not in json.dumps(model.requests) and get_saved_decision(repo) is None
    assert not (repo / "ran").exists()
    pane.exit_chat()
    pane.run("travis234", "--mode", "interactive", "hello again")
    pane.wait_for("Always trust it")
    pane.press("Down", "Enter")
    pane.wait_for("hello again", "Done.")
    assert "pirate" in json.dumps(model.requests[-1]) and get_saved_decision(repo) is True
    assert (repo / "ran").exists()


def test_dumb_terminal_output_has_no_escape_sequences(model, start_chat, tmp_path):
    model.script = "**Plain** words."
    pane = start_chat(ready="travis>", env={"TERM": "dumb"})
    pane.run_tmux("pipe-pane", f"cat > {tmp_path}/written")
    pane.submit_line("two \\\rlines", "Plain words.\n\ntravis>")
    assert model.requests[-1]["messages"][-1]["content"] == "two \nlines"
    pane.submit_line("/theme", "3  Neon Oni", "\n>")
    pane.submit_line("3", "The theme is now Neon Oni.")
    pane.submit_line("/login groq", "The key for groq:\n>")
    assert KEY not in pane.submit_line(KEY, "Saved the login")
    pane.press("C-c")
    pane.wait_for("Ctrl-C again")
    pane.exit_chat()
    written = (tmp_path / "written").read_bytes()
    assert b"Plain words." in written and b"\x1b" not in written


def test_piped_lines_are_submitted_sequentially(model, repo):
    model.script = mock_model_server.reply_in_order("First.", "Second.")
    lines = "\ufeffone\r\n\r\n/name piped\r\ntwo"
    completed_process = run_cli("travis234", "--plain", cwd=repo, stdin=lines)
    assert completed_process.returncode == 0
    assert (
        completed_process.stdout.index("First.")
        < completed_process.stdout.index("named piped")
        < completed_process.stdout.index("Second.")
    )
    assert [m["content"] for m in model.requests[-1]["messages"][1:]] == ["one", "First.", "two"]


def test_first_frame_does_not_import_urwid():
    code = (
        "import sys; from travis.ui.chat import fullscreen, startup; print('urwid' in sys.modules)"
    )
    assert run_cli("python", "-c", code).stdout == "False\n"
