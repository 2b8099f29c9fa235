"""The public subagent API. `msgspec.to_builtins` converts the returned records to JSON data."""

from collections.abc import Sequence

from travis.actors.agent import Agent
from travis.actors.subagents.records import Backend, SubagentRecord, SubagentRequest
lazy from travis.actors.subagents.manager import SubagentManager


async def spawn(
    agent: Agent,
    role: str,
    goal: str,
    *,
    backend: Backend = "internal",
    wait: bool = True,
    timeout_seconds: float | None = None,
    context_pack: str = "",
) -> SubagentRecord:
    """Start a subagent. With `wait`, return when it finishes; cancelling the wait cancels it."""
    record = await agent.get_component(SubagentManager).start(
        SubagentRequest(role, goal, backend, timeout_seconds, context_pack)
    )
    if wait:
        await agent.get_component(SubagentManager).wait_or_cancel(record.task_id)
    return record


def list(agent: Agent) -> Sequence[SubagentRecord]:
    """Return this session's subagents, oldest first."""
    return [*agent.get_component(SubagentManager).records.values()]


def result(agent: Agent, task_id: str) -> SubagentRecord:
    """Return the current record of `task_id`, which may be a unique prefix."""
    return agent.get_component(SubagentManager).find(task_id)


async def cancel(agent: Agent, task_id: str, reason: str = "") -> SubagentRecord:
    return await agent.get_component(SubagentManager).cancel(task_id, reason)
