"""Serve the orchestration tools over the Model Context Protocol."""

from functools import partial
from typing import Any

import msgspec
import trio
from mcp.server import Server

from travis.error_codes import ErrorCode
from travis.errors import require
from travis.redact import redact_registered_secrets
from travis.text import replace_surrogates
from travis.ui.servers.mcp_base import READ_ONLY_ANNOTATIONS, define_tool, make_server
from travis.ui.servers.orchestration_tools import (
    TOOLS,
    Diff,
    OrchestrationTools,
    Status,
    ToolArguments,
    Wait,
)
from travis.workers.api import RunOptions

_INSTRUCTIONS = """Travis runs coding agents as workers, each on its own branch and git worktree, \
and checks their work itself. Start with `handoff` or `run_plan`, then call `wait` until the run \
is no longer active. A worker's `summary` is only its claim: trust the `verdict`. `verified` means \
that every check passed on a clean checkout, and that a test or check fails without the change. \
`unproven` means that the checks pass, but that none shows that the work was done: say so to the \
user. `unchecked` means that there were no checks. Work continues when you disconnect. Only the \
user can answer an approval (`travis234 reply ID`) or accept work that is `needs_review` \
(`travis234 accept ID`): tell them, with the task's id, and do not run those commands yourself."""


def create_orchestration_server(run_options: RunOptions) -> Server[Any]:
    orchestration_tools = OrchestrationTools(run_options)
    agents = orchestration_tools.list_agents()

    async def run_handler(name: str, arguments: ToolArguments) -> object:
        values = msgspec.structs.astuple(arguments)
        require(
            not any(isinstance(value, str) and "\0" in value for value in values),
            ErrorCode.INVALID_REQUEST,
            "An argument contains a NUL character.",
        )
        _, handler = TOOLS[name]
        return await trio.to_thread.run_sync(handler, orchestration_tools, arguments)

    tools = []
    for name, (arguments_type, _) in TOOLS.items():
        annotations = READ_ONLY_ANNOTATIONS if arguments_type in (Status, Wait, Diff) else None
        tool = define_tool(name, arguments_type, partial(run_handler, name), annotations)
        if "agent" in (properties := tool.definition.input_schema["properties"]):
            properties["agent"] |= {"enum": agents, "description": "Default: travis."}
        tools.append(tool)
    return make_server(
        tools,
        name="travis",
        instructions=_INSTRUCTIONS,
        encode_result=lambda result: redact_registered_secrets(
            msgspec.json.encode(result).decode()
        ),
        format_error=lambda error: redact_registered_secrets(replace_surrogates(str(error))),
    )
