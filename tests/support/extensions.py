"""An agent with extensions that a test writes, and a screen with scripted answers."""

import sys
from contextlib import asynccontextmanager
from pathlib import Path
from textwrap import dedent, indent

import trio

from support import write_files
from support.agents import record_events
from travis.actors.agent import AgentConfig, open_agent
from travis.actors.extensions.feature import register_feature
from travis.actors.extensions.startup import preload_extensions
from travis.actors.providers.catalog.selection import ModelChoice, select_route
from travis.actors.types.events import Notice
from travis.actors.types.ui_interface import Screen
from travis.settings import load_project

observations = []  # what the test's extensions have noted
_EXTENSION_PREAMBLE = """\
import asyncio, dataclasses, time
from support.extensions import observations
from travis.agent.types import AgentToolResult
from travis.ai.types import *
from travis.coding_agent.tools.types import ToolDefinition

def extension(travis):
    def on(name):
        return lambda handler: travis.on(name, handler)
    def command(handler):
        travis.register_command(handler.__name__, {"handler": handler})
    def tool(execute, **fields):
        fields = {"parameters": {}, **fields}
        travis.register_tool(ToolDefinition(execute.__name__, "", "", execute=execute, **fields))
"""


def save_extension(body, name="one", directory=None):
    """Write a factory's body, which may use `on`, `command`, `tool` and `observations`."""
    directory = directory or Path.home() / ".travis234/agent"
    write_files(
        directory, {f"extensions/{name}.py": _EXTENSION_PREAMBLE + indent(dedent(body), "    ")}
    )


@asynccontextmanager
async def open_agent_with_extensions(directory, *bodies, approve=None, features=(), **options):
    """Yield an agent whose `notices` list collects the text of each notice."""
    observations.clear()
    for number, body in enumerate(bodies):
        save_extension(body, f"e{number}")
    project, path = load_project(directory, approve), list(sys.path)
    loaded = preload_extensions(project)
    route = select_route(options.get("choice", ModelChoice()), project)
    config = AgentConfig(cwd=directory, project=project, route=route, extensions=loaded, **options)
    for feature in (register_feature, *features):
        config = feature(config)
    async with open_agent(config) as agent:
        agent.notices = record_events(agent, Notice)
        await agent.hooks.settle(None)
        yield agent
    sys.path[:] = path


def get_notice_text(agent):
    return "\n".join(notice.text for notice in agent.notices)


class ScriptedScreen(Screen):
    has_ui = True

    def __init__(self, *answers):
        self.answers, self.prompt_titles = list(answers), []
        self.statuses, self.widgets, self.shortcuts, self.renderers = {}, {}, {}, {}

    async def select(self, title, options):
        self.prompt_titles.append(title)
        await trio.lowlevel.checkpoint()
        return self.answers.pop(0) if self.answers else await trio.sleep_forever()

    async def confirm(self, title, message=""):
        return await self.select(title, [])

    def set_status(self, key, text, working=False):
        self.statuses[key] = text

    def set_widget(self, key, content, below=False):
        self.widgets[key] = content

    def register_shortcut(self, key, handler, description=""):
        self.shortcuts[key] = handler
        return lambda: self.shortcuts.pop(key)

    def register_message_renderer(self, custom_type, renderer):
        self.renderers[custom_type] = renderer
        return lambda: self.renderers.pop(custom_type)
