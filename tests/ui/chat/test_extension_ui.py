"""The extension UI API, with the installed command in tmux."""

from support import write_files

EXTENSION = r"""
import sys


class Counter:
    def __init__(self, done):
        self.done, self.count = done, 0

    def render(self, width):
        return [f"\x1b[1mcount {self.count}\x1b[0m in {width}\x1b[2J"]

    def handle_input(self, data):
        self.count += data == "\x1b[A"
        if data == "\r":
            self.done(self.count)


def extension(travis):
    def customize_ui(event, ctx):
        ui = ctx.ui
        ui.set_header(["my header"])
        ui.set_widget("w", ["my widget"])
        ui.set_status("s", "CPU 42%", {"state": "working"})
        ui.set_title("my title")
        ui.set_theme("night")
        ui.add_autocomplete_provider(lambda before: ["#bug-7"] if before.endswith("#") else [])
        sys.stderr.write("stray words\n")

    def survey(arguments, ctx):
        ui = ctx.ui
        answers = [
            ui.select("Which fruit?", ["apple", "pear"]),
            ui.confirm("Sure?", "There is no way back."),
            ui.input("Your name?", "a name"),
            ui.editor("Amend this", "draft"),
            ui.custom(lambda tui, theme, keys, done: Counter(done)),
        ]
        ui.set_status("s", None)
        ui.set_widget("w", None)
        ctx.send_message({"customType": "survey", "content": repr(answers), "display": True})
        ui.set_editor_text("left for you")

    travis.on("session_start", customize_ui)
    travis.register_command("survey", {"handler": survey})
    travis.register_message_renderer("survey", lambda message, *_: f"Got {message.content}")
    travis.register_shortcut("ctrl+t", {"handler": lambda ctx: ctx.ui.paste_to_editor(" pasted")})
    travis.register_shortcut("ctrl+a", {"handler": print})
"""


def test_extension_ui_api_controls_widgets_and_dialogs(model, start_chat, repo):
    write_files(repo, {"survey.py": EXTENSION})
    write_files(repo, {"night.json": '{"colors": {"accent": "#010203"}}'})
    pane = start_chat(
        "--extension", "survey.py", "--theme", "night.json", env={"COLORTERM": "truecolor"}
    )
    pane.wait_for("my header", "my widget\n──", "CPU 42%", "Working", "stray words", "uses ctrl+a")
    assert pane.get_tmux_variable("pane_title") == "my title"
    assert "38;2;1;2;3" in pane.capture(colors=True)
    pane.submit_line("/survey", "Which fruit?")
    pane.submit_line("pe", "There is no way back.")
    pane.submit_line("", "Your name?")
    pane.paste("Ada\n")
    pane.submit_line("", "Amend this")
    pane.submit_line("\nmore", r"count 0 in 80\x1b[2J")
    pane.press("Up", "Up", "Enter")
    output = pane.wait_for(r"Got ['pear', True, 'Ada', 'draft\nmore', 2]", "left for you")
    assert "my widget" not in output and "CPU" not in output
    pane.press("C-t")
    pane.wait_for("left for you pasted")
    pane.type(" #")
    pane.wait_for("→ #bug-7")
    pane.press("Tab")
    pane.wait_for("left for you pasted #bug-7")
