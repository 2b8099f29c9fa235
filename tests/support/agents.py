"""An agent in the test's own process, on the `model` fixture."""

import base64
import json
import os

import trio

from support import wait_until
from travis.actors.agent import AgentConfig, open_agent
from travis.actors.commands.input_parser import interpret_input
from travis.actors.core.tool_pool import ToolRequest
from travis.actors.providers.catalog.selection import ModelChoice, select_route
from travis.actors.types.messages import (
    ToolCall,
    ToolResultMessage,
    extract_text,
    make_user_message,
)
from travis.settings import load_project
from travis.ui.demo.mock_model_server import MockToolCall, reply_in_order

PNG_BYTES = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="
)
# Creates the file `started`, and blocks until the file `go` exists.
BLOCKING_BASH_CALL = MockToolCall(
    "bash", command="echo $$ > started; until [ -e go ]; do sleep 0.01; done", yield_time_ms=600_000
)


def open_test_agent(directory, approve=None, features=(), **options):
    """`features` are modules with a `register_feature` function."""
    project = load_project(directory, approve)
    route = select_route(options.get("choice", ModelChoice()), project)
    config = AgentConfig(cwd=directory, project=project, route=route, **options)
    for feature in features:
        config = feature.register_feature(config)
    return open_agent(config)


def get_tool_results(agent):
    return [m for m in agent.session_state.messages if isinstance(m, ToolResultMessage)]


def get_message_texts(agent):
    return [extract_text(message.content) for message in agent.session_state.messages]


def record_events(agent, event_type):
    """Return a list to which each of the agent's events of `event_type` is appended."""
    recorded_events = []
    agent.subscribe(lambda event: isinstance(event, event_type) and recorded_events.append(event))
    return recorded_events


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


async def wait_for_file_text(path):
    await trio.to_thread.run_sync(wait_until, lambda: path.exists() and path.read_text())
    return path.read_text()


async def submit_lines(agent, *lines):
    """Submit `lines` as user input, and return the outcome of the last one."""
    for line in lines:
        outcome = await interpret_input(agent, line)
        if outcome.prompt:
            await agent.prompt(outcome.prompt)
    return outcome


async def run_tool_calls(model, directory, *calls, **options):
    """Script one model reply with `calls`, and return (text, is_error) for each result."""
    model.script = reply_in_order(list(calls), "Done.")
    async with open_test_agent(directory, **options) as agent:
        await agent.prompt(make_user_message("go"))
        return [
            (extract_text(result.content), result.is_error) for result in get_tool_results(agent)
        ]


async def invoke_tool(agent, tool, /, **arguments):
    """Run `tool` with `arguments`, without a model request, and return its `ToolResult`."""
    request = ToolRequest(
        agent.tools.registered[tool], ToolCall(os.urandom(4).hex(), tool, arguments)
    )
    return await agent.tool_mailbox.ask(request, 200)


async def invoke_tool_for_text(agent, tool, /, **arguments):
    return extract_text((await invoke_tool(agent, tool, **arguments)).content)


async def wait_until_async(condition):
    await trio.to_thread.run_sync(wait_until, condition)


def get_request_tool_names(request):
    """Return the names of the tools in the model request `request`."""
    return {tool["function"]["name"] for tool in request.get("tools", ())}
