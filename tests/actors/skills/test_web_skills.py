import importlib.util
import re
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from support import REPOSITORY_ROOT, write_files
from support.agents import PNG_BYTES, get_message_texts, open_test_agent, submit_lines

SKILLS_DIRECTORY = REPOSITORY_ROOT / "actors/skills"


@pytest.mark.parametrize("name", ["web-search", "browser"])
async def test_skill_command_loads_skill(model, tmp_path, name):
    async with open_test_agent(tmp_path) as agent:
        await submit_lines(agent, f"/skill:{name} look it up")
        assert get_message_texts(agent)[0].startswith(f'<skill name="{name}">')


def test_page_text_extracts_text_and_links():
    page = "<style>a{}</style><h1>A &amp;\n B</h1><p><a href='/x'>é</a><pre>if x:\n  y</pre>"
    script = [sys.executable, "-IS", SKILLS_DIRECTORY / "web-search/page_text.py"]
    text = subprocess.check_output(script, input=page, text=True)
    assert text == "A & B\né </x>\nif x:\n  y\n"


@pytest.mark.skipif(
    not (importlib.util.find_spec("playwright") and shutil.which("chromium")),
    reason="it needs the browser extra and Chromium",
)
def test_browser_skill_script_renders_javascript(tmp_path, monkeypatch):
    page = "<body><script>document.write('<button>' + 6 * 7); console.log('built')</script>"
    handler = partial(
        SimpleHTTPRequestHandler, directory=write_files(tmp_path, {"index.html": page})
    )
    monkeypatch.setenv("TRAVIS234_ORCHESTRATION_PYTHON", sys.executable)
    script = re.search(r"(?s)```sh\n(.*?)```", (SKILLS_DIRECTORY / "browser/SKILL.md").read_text())[
        1
    ]
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        script = script.replace("8000", str(server.server_port))
        output = subprocess.check_output(["bash", "-c", script], text=True)
        server.shutdown()
    assert 'button "42"' in output and "console: built" in output
    screenshot_path = Path(output.split()[-1])
    assert screenshot_path.read_bytes()[:8] == PNG_BYTES[:8]
    shutil.rmtree(screenshot_path.parent)
