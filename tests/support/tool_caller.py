"""An agent with its features, whose tools a test calls one at a time."""

from contextlib import asynccontextmanager

from support.agents import get_tool_results
from travis.actors.agent import AgentConfig, open_agent
from travis.actors.features import register_features
from travis.actors.providers.catalog.selection import ModelChoice, select_route
from travis.actors.types.messages import extract_text, make_user_message
from travis.settings import load_project
from travis.ui.demo.mock_model_server import MockToolCall


class ToolCaller:
    def __init__(self, agent, model, tool):
        self.agent, self._model, self._tool = agent, model, tool

    async def __call__(self, **arguments):
        """Return the result's text, prefixed with `ERROR` if the call failed."""
        steps = iter([MockToolCall(self._tool, **arguments), "Done."])
        self._model.script = lambda exchange: next(steps)
        await self.agent.prompt(make_user_message("go"))
        self.last = get_tool_results(self.agent)[-1]
        text = extract_text(self.last.content)
        return f"ERROR {text}" if self.last.is_error else text


@asynccontextmanager
async def open_tool_caller(tool, model, directory, approve=None, **options):
    project = load_project(directory, approve)
    config = AgentConfig(
        cwd=directory, project=project, route=select_route(ModelChoice(), project), **options
    )
    async with open_agent(register_features(config)) as agent:
        yield ToolCaller(agent, model, tool)


def get_last_request_tool_names(model):
    return [tool["function"]["name"] for tool in model.requests[-1].get("tools", ())]


def get_last_request_tool_results(model):
    return [m["content"] for m in model.requests[-1]["messages"] if m["role"] == "tool"]
