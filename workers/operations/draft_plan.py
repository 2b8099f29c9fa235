"""Have a model draft a plan. It has only read tools, and the plan is not run."""

from collections.abc import Sequence

import msgspec
import trio

from travis.actors.agent import AgentConfig, open_agent
from travis.actors.providers.catalog.selection import ModelChoice
from travis.actors.providers.types import Route
from travis.actors.tools.base import ToolArguments, Workspace, define_tool, text_result
from travis.actors.tools.read import READ_TOOL
from travis.actors.tools.search import FIND_TOOL, GREP_TOOL, LS_TOOL
from travis.actors.types.events import Event, Listener, MessageEnd
from travis.actors.types.messages import AssistantMessage, extract_text, make_user_message
from travis.actors.types.tool_result import ToolResult
from travis.error_codes import ErrorCode
from travis.errors import TravisError, require
from travis.settings import Project
from travis.text import escape_unprintable, truncate_to_line
from travis.workers.config import get_orchestration_settings
from travis.workers.dependencies.preflight import build_project_plan
from travis.workers.gate.preflight import prepare_check_command
from travis.workers.git import worktrees
from travis.workers.tasks.agent_types import get_worker_type
from travis.workers.tasks.spec import TaskSpec, parse_plan

MAX_DRAFTS = 5
MAX_REPLIES = 100
_INSTRUCTIONS = '''Your only job now is to plan the user's request, for workers to carry out. You \
cannot change or run anything. Read enough of the project to know its layout and how it is tested, \
then call `submit_plan`. A plan is TOML, with nothing outside its [[task]] tables:

[[task]]
name = "parser"
prompt = """Add parse_date to dates/parse.py, with tests in tests/test_parse.py. It takes ..."""
owns = ["dates/parse.py", "tests/test_parse.py"]
checks = ["pytest -q tests/test_parse.py"]

[[task]]
name = "cli"
after = ["parser"]
prompt = """..."""

- A worker sees only its own `prompt`: give the goal, the files, and any interface that it shares.
- It starts from the last commit, merged with the accepted work of the tasks that it is `after`.
- `owns` lists the files and directories that it may change, from the project's root. Tasks that \
could run together must not own the same path.
- `checks` are shell commands, run from the root of a clean checkout. Give each task one that \
fails until it is done, using the project's own tools. A person must review changes to old tests.
- Use few tasks. Split where parts can run in parallel or be checked separately; one may be enough.
- Set `agent`, `model` or `attempts` only if the user asks for them.'''
_REMINDER = "Nobody can answer you. Call `submit_plan`, and note any assumption in a TOML comment."


class SubmitPlanArguments(ToolArguments, frozen=True):
    """Submit the whole plan, as TOML. If it is rejected, fix it and submit it again."""

    plan: str


class PlanDraft(msgspec.Struct, frozen=True):
    text: str
    task_specs: Sequence[TaskSpec]


def _validate_plan(text: str, project: Project, base: str) -> PlanDraft:
    """Return the draft of `text`. Raise the errors that `travis234 run` would raise for it."""
    text = text.replace("\r\n", "\n").strip() + "\n"
    # The user reviews the printed plan, so it must contain no invisible character.
    require(
        escape_unprintable(text) == text,
        ErrorCode.INVALID_PLAN,
        "The plan contains a control character.",
    )
    task_specs, settings = parse_plan(text, "The plan"), get_orchestration_settings(project)
    root = project.directory
    bin_directories = build_project_plan(root, base, settings, True).list_bin_directories(root)
    for task_spec in task_specs:
        for agent in task_spec.agent:
            get_worker_type(agent, settings)
        for check in task_spec.checks or ():
            prepare_check_command(check, root, root, base, settings, None, bin_directories)
    return PlanDraft(text, task_specs)


async def draft_plan(
    request: str, project: Project, route: Route, choice: ModelChoice, listener: Listener
) -> PlanDraft:
    """Return a valid plan for `request`, or raise `no_plan`. `project` is a repository root."""
    root = project.directory
    base, checks = (
        worktrees.resolve_commit(root, "HEAD"),
        get_orchestration_settings(project).checks,
    )
    drafts: list[PlanDraft] = []
    validation_errors: list[str] = []
    reply_count = 0

    async def submit_plan(args: SubmitPlanArguments, workspace: Workspace) -> ToolResult:
        try:
            drafts.append(await trio.to_thread.run_sync(_validate_plan, args.plan, project, base))
        except TravisError as error:
            validation_errors.append(str(error))
            return text_result(f"Rejected. {error}", is_error=True)
        return text_result("Accepted.", terminate=True)

    def enforce_limits(event: Event) -> None:
        nonlocal reply_count
        if isinstance(event, MessageEnd) and isinstance(event.message, AssistantMessage):
            reply_count += 1
        if drafts or reply_count > MAX_REPLIES or len(validation_errors) >= MAX_DRAFTS:
            cancel_scope.cancel()

    default_checks_note = f"\n- With no `checks`, a task gets {checks}." if checks else ""
    config = AgentConfig(
        cwd=root,
        project=project,
        route=route,
        choice=choice,
        tools=[
            READ_TOOL,
            GREP_TOOL,
            FIND_TOOL,
            LS_TOOL,
            define_tool("submit_plan", SubmitPlanArguments, submit_plan, ("read",), True),
        ],
        instructions=_INSTRUCTIONS + default_checks_note,
    )
    problem = f"It was still reading after {MAX_REPLIES} replies."
    async with open_agent(config) as agent:
        with trio.CancelScope() as cancel_scope:
            agent.subscribe(listener)
            agent.subscribe(enforce_limits)
            for text in (request, _REMINDER):
                reply = await agent.prompt(make_user_message(text))
                problem = f"Its reply: {truncate_to_line(extract_text(reply.content), 1000)}"
                if reply.failed:
                    problem = str(reply.error_message)
                    break
        await agent.abort_and_wait()
    if drafts:
        return drafts[0]
    last_error = (
        f"Its last draft was rejected: {validation_errors[-1]}" if validation_errors else ""
    )
    reason = (
        last_error if len(validation_errors) >= MAX_DRAFTS else f"{problem} {last_error}".strip()
    )
    raise TravisError(ErrorCode.NO_PLAN, f"The model produced no plan. {reason}")
