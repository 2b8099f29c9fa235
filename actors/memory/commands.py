"""The `/memory status` command, which shows limits and counts but no fact."""

import msgspec
import trio

from travis.actors.agent import Agent
from travis.actors.commands.command import Command, CommandResult
from travis.actors.memory.settings import load_memory_settings
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.settings import Project
lazy from travis.actors.memory.store import FactStore


async def get_memory_status(project: Project) -> CommandResult:
    memory_settings = load_memory_settings(project)
    data = msgspec.to_builtins(memory_settings)
    if not memory_settings.enabled:
        hint = 'To turn it on, put "memory": {"enabled": true} in your own settings.json.'
        return CommandResult(f"Memory is off. {hint}", data)
    limit_lines = [f"{name}: {value:,}" for name, value in data.items() if type(value) is int]
    try:
        counts = await trio.to_thread.run_sync(FactStore(project, memory_settings).count_by_scope)
    except TravisError as error:
        return CommandResult("\n".join([str(error), *limit_lines]), data | {"available": False})
    lines = [f"Facts in the {scope} scope: {fact_count:,}" for scope, fact_count in counts.items()]
    data |= {"available": True, "facts": counts}
    return CommandResult("\n".join(["Memory is on.", *lines, *limit_lines]), data)


async def _handle_memory(agent: Agent, arguments: str) -> CommandResult:
    if arguments not in ("", "status"):
        raise TravisError(ErrorCode.USAGE, "Use /memory status.")
    return await get_memory_status(agent.config.project)


MEMORY_COMMAND = Command(
    "memory", "status", "Show memory's limits and counts", _handle_memory, lambda *_: ["status"]
)
