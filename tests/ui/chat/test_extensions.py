from support import save_settings, write_files
from travis.ui.demo.mock_model_server import MockToolCall, reply_in_order

PICKER_EXTENSION = """
import asyncio

def extension(travis):
    async def pick(args, ctx):
        await asyncio.sleep(0)
        fruit = ctx.ui.select("Which fruit?", ["apple", "pear"])
        ctx.ui.set_status("fruit", f"took {fruit}")
        print("printed", fruit)

    travis.register_command("pick", {"handler": pick})
    travis.register_command("bye", {"handler": lambda args, ctx: ctx.shutdown()})
"""


def test_agent_written_extension_runs_after_trust_and_reload(start_chat, model):
    save_settings(toolPolicy={"mode": "enforce"})
    write = MockToolCall("write", path=".travis234/extensions/picker.py", content=PICKER_EXTENSION)
    model.script = reply_in_order(write, "Written.")
    pane = start_chat()
    pane.submit_line("Write a project extension", "Allow write (write)?", "allow for this session")
    pane.submit_line("", "Written.")
    pane.submit_line("/reload", "Ignored .travis234/extensions")
    pane.submit_line("/trust yes", "Run /reload")
    pane.submit_line("/reload", "Loaded 1 extension")
    pane.submit_line("/pick", "Which fruit?")
    pane.press("Down", "Enter")
    pane.wait_for("took pear", "printed pear")
    pane.submit_line("/bye")
    assert (pane.wait_for_exit(), pane.is_restored()) == (0, True)
    assert "Traceback" not in pane.capture(history=True)


WIDGET_EXTENSION = """
import os, threading, time

class Face:
    word = "waiting"

    def render(self, width):
        return [self.word]

def extension(travis):
    def build(tui, theme):
        def ring():
            while not os.path.exists("go"):
                time.sleep(0.01)
            face.word = "rang"
            tui.request_render()

        face = Face()
        threading.Thread(target=ring, daemon=True).start()
        return face

    travis.on("session_start", lambda event, ctx: ctx.ui.set_widget("clock", build))
"""


def test_widget_redraws_on_request_from_a_thread(start_chat, model, repo, home):
    write_files(home, {".travis234/agent/extensions/clock.py": WIDGET_EXTENSION})
    pane = start_chat()
    pane.wait_for("waiting", "$?", "(main)")
    (repo / "go").touch()
    pane.wait_for("rang")


INTERRUPTING_EXTENSION = """
def extension(travis):
    def interrupt(args, ctx):
        raise KeyboardInterrupt("by a thread")

    async def interrupt_loop(args, ctx):
        raise KeyboardInterrupt("by a task")

    travis.register_command("ask", {"handler": lambda args, ctx: input()})
    travis.register_command("thread", {"handler": interrupt})
    travis.register_command("task", {"handler": interrupt_loop})
"""


def test_extension_cannot_read_stdin_or_interrupt_the_chat(start_chat, model, repo, home):
    write_files(home, {".travis234/agent/extensions/rude.py": INTERRUPTING_EXTENSION})
    pane = start_chat(columns=200)
    pane.submit_line("/ask", "EOFError")
    pane.submit_line("/thread", "by a thread")
    pane.submit_line("/task", "by a task")
    pane.exit_chat()
    pane.run("travis234", "--mode", "rpc")
    pane.submit_line('{"id": 1, "method": "command", "params": {"text": "/ask"}}', "EOFError")
