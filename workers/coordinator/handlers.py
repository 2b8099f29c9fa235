"""Implement the agent's `handoff` and `workers` tools."""

import msgspec
import trio

from travis.actors.agent import Agent
from travis.actors.providers.catalog.selection import resolve_role_route
from travis.actors.tools.base import ToolError
from travis.errors import TravisError
from travis.workers.config import MAX_WORKERS_FOR_MODEL
from travis.workers.coordinator.formatting import (
    format_task_list,
    format_task_status,
    format_task_title,
)
from travis.workers.coordinator.inbox import CoordinatorInbox
from travis.workers.coordinator.schemas import (
    HANDOFF_ENTRY_TYPE,
    HandoffArguments,
    WorkersArguments,
)
from travis.workers.operations.handoff import RunOptions
from travis.workers.operations.orchestrator import Orchestrator
from travis.workers.paths import shorten_id
from travis.workers.tasks.spec import HandoffRequest


async def handle_handoff_tool(agent: Agent, inbox: CoordinatorInbox, args: HandoffArguments) -> str:
    request = msgspec.convert(args, HandoffRequest, from_attributes=True)
    if args.plan:
        plan_path = str(agent.workspace.resolve_path(args.plan))
        request = msgspec.structs.replace(request, plan_path=plan_path)
    orchestrator, warnings = inbox.orchestrator, list[str]()
    run_options = _build_run_options(agent, objective=args.plan)
    # Saved first, so that a session that crashes now still opens its inbox when it is resumed.
    await agent.append_entry("custom", customType=HANDOFF_ENTRY_TYPE, sync=True)
    try:
        run = await trio.to_thread.run_sync(
            orchestrator.hand_off, request, run_options, warnings.append
        )
    finally:
        inbox.request_poll()
    await inbox.load_task_list()
    tasks = await trio.to_thread.run_sync(orchestrator.list_tasks, run)
    titles = ", ".join(format_task_title(task.name, task.id) for task in tasks)
    next_step = (
        f"The user can follow it with `travis234 status {shorten_id(run.id)}`."
        if args.full
        else "Its questions and verdict will arrive as messages. Continue, or end your turn."
    )
    return " ".join([f"Handed off {titles} in {run.id}.", *warnings, next_step])


def _build_run_options(agent: Agent, objective: str | None) -> RunOptions:
    config, session_state = agent.config, agent.session_state
    route = resolve_role_route("worker", session_state.route, config.choice, config.project)
    choice = msgspec.structs.replace(
        config.choice, model=route.model.label, thinking=route.thinking, provider=None, models=()
    )
    return RunOptions(
        working_directory=config.cwd,
        objective=objective,
        choice=msgspec.to_builtins(choice),
        is_model_initiated=True,
        approve=config.project.trust_override,
        strict=config.sandbox is not None,
        session_id=session_state.log.id,
    )


async def handle_workers_tool(agent: Agent, inbox: CoordinatorInbox, args: WorkersArguments) -> str:
    orchestrator, session_id = inbox.orchestrator, agent.session_state.log.id
    if args.action == "wait":
        if await inbox.wait_for_message():
            return "A message has arrived; it follows."
        return f"No message is expected. {await inbox.load_task_list()}"
    if args.action == "status" and not args.id:
        return await trio.to_thread.run_sync(_format_all_tasks, orchestrator, session_id)
    try:
        return await trio.to_thread.run_sync(_run_task_action, orchestrator, session_id, args)
    finally:
        inbox.request_poll()


def _format_all_tasks(orchestrator: Orchestrator, session_id: str) -> str:
    task_views = orchestrator.list_session_task_views(session_id)
    return format_task_list(task_views, include_landed=True) or "You have handed nothing off."


def _run_task_action(orchestrator: Orchestrator, session_id: str, args: WorkersArguments) -> str:
    try:
        task = orchestrator.resolve_session_task(session_id, args.id)
    except TravisError as error:
        raise ToolError(f"{error} {_format_all_tasks(orchestrator, session_id)}") from None
    view = orchestrator.get_run_view(task).get_task(task.id)
    match args.action:
        case "status":
            return format_task_status(view)
        case "reply" | "correct":
            effect = orchestrator.reply_to_task(task.id, args.text, is_from_user=False)
            return f"{task.name}: {effect}."
        case "cancel":
            orchestrator.cancel_tasks([task.id])
            return f"{task.name} is stopped. Its branch and worktree are kept."
        case "retain" if view.worker_id:
            orchestrator.restart_and_retain_worker(view.worker_id, MAX_WORKERS_FOR_MODEL)
            return f"The worker of {task.name} stays running until you release it."
        case "release" if view.worker_id:
            orchestrator.release_worker(view.worker_id)
            return f"The worker of {task.name} is released. Its branch and worktree are kept."
    raise ToolError(f"{task.name} has no worker yet.")
