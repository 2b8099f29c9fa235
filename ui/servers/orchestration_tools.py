"""The orchestration API as MCP tools. The caller is a model, so it has no user-only rights."""

from collections.abc import Callable
from typing import Annotated, Any

import msgspec
import trio
from msgspec import Meta
from msgspec.structs import replace

from travis.actors.tools.base import MAX_BYTES
from travis.error_codes import ErrorCode
from travis.errors import require
from travis.gitignore_walk import find_checkout_root
from travis.mailbox.records import JsonObject, Run, Task
from travis.settings import load_project
from travis.workers.api import (
    MAX_WORKERS_FOR_MODEL,
    HandoffRequest,
    LandOptions,
    Orchestrator,
    RunOptions,
    TaskView,
    get_orchestration_settings,
    list_agent_names,
)

_TargetId = Annotated[str, Meta(description="A run's id, or a task's id or name.")]
_BaseRevision = Annotated[
    str, Meta(description="The commit to start from. Uncommitted work is left out.")
]
_WorkerCount = Annotated[
    int,
    Meta(
        ge=1,
        le=MAX_WORKERS_FOR_MODEL,
        description="Concurrent workers. Default: the user's setting.",
    ),
]


class ToolArguments(msgspec.Struct, forbid_unknown_fields=True):
    """The arguments of a tool. A subclass's docstring is the description that the model sees."""


class Handoff(ToolArguments):
    """Give one task to a worker, and return at once. A check that fails goes back to the worker
    without you. Nothing reaches the user's branch until `land`."""

    task: Annotated[str, Meta(description="All that the worker will know: goal, files, limits.")]
    checks: Annotated[
        list[str] | None,
        Meta(
            description="Shell commands that prove the work, run from the project's root. "
            "Default: the project's own tests."
        ),
    ] = None
    hidden_checks: Annotated[
        list[str] | None, Meta(description="Checks that the worker never sees.")
    ] = None
    review: Annotated[
        str | None, Meta(description="A model or an agent that reviews and tests the change.")
    ] = None
    require_proof: Annotated[bool, Meta(description="Do not accept `unproven`.")] = False
    owns: Annotated[
        list[str] | None,
        Meta(description="The files and directories that it may change. Default: all. [] is none."),
    ] = None
    name: str | None = None
    agent: str | None = None
    model: Annotated[str | None, Meta(description="As that agent names it.")] = None
    base: _BaseRevision = "HEAD"
    max_workers: _WorkerCount | None = None


class RunPlan(ToolArguments):
    """Start a graph of tasks, and return at once. A plan is TOML: [[task]] tables with `name` and
    `prompt`, and optionally `checks`, `owns`, `agent` and `model` as for `handoff`, `after` (the
    tasks whose accepted work it starts from) and `attempts` (how many workers race). Tasks that
    could run together must not own the same path. Give `plan` or `path`."""

    plan: Annotated[str | None, Meta(description="The plan's text.")] = None
    path: Annotated[str | None, Meta(description="A plan file, from the project's root.")] = None
    base: _BaseRevision = "HEAD"
    max_workers: _WorkerCount | None = None


class Status(ToolArguments):
    """Show one task in full, a run, or with no id this project's recent runs."""

    id: _TargetId | None = None


class Wait(ToolArguments):
    """Wait until a run or task (default: the last run) has ended or has a question, and show it.
    If `timedOut`, the work continues: call again. Answer a `question` with `reply`."""

    id: _TargetId | None = None
    # Many clients time out after a minute.
    seconds: Annotated[float, Meta(ge=0, le=600)] = 50


class Reply(ToolArguments):
    """Answer a task's question, steer it while it works, or send its finished work back with a
    correction. Then `wait`. It cannot answer a request for approval."""

    id: _TargetId
    text: str


class Cancel(ToolArguments):
    """Stop a task, or all of a run. Branches and worktrees are kept."""

    id: _TargetId


class Diff(ToolArguments):
    """Show a task's changes as a patch, also while it works, or a run's combined changes. For a
    long one, call again with `offset` set to `nextOffset`."""

    id: _TargetId
    stat: Annotated[bool, Meta(description="Only the files and their sizes.")] = False
    since_review: Annotated[bool, Meta(description="Only since it was last sent back.")] = False
    offset: Annotated[int, Meta(ge=0)] = 0


class Land(ToolArguments):
    """Merge a task's or a run's accepted work into the user's current branch, if the result passes
    every check. Otherwise nothing changes, and `reason` says why. It never pushes. Call it only if
    the user wants the work on their branch."""

    id: _TargetId
    squash: Annotated[bool, Meta(description="One commit for each task.")] = False
    message: Annotated[str, Meta(description="Land as one commit or merge with this text.")] = ""


class OrchestrationTools:
    """The tools' handlers, restricted to one project. Each blocks, so call it in a thread."""

    def __init__(self, run_options: RunOptions) -> None:
        working_directory = run_options.working_directory
        self._root = find_checkout_root(working_directory) or working_directory
        self._run_options = replace(
            run_options, working_directory=self._root, is_model_initiated=True
        )
        self._orchestrator = Orchestrator()

    def list_agents(self) -> list[str]:
        project = load_project(self._root, self._run_options.approve)
        return list_agent_names(get_orchestration_settings(project))

    def hand_off(self, args: Handoff) -> JsonObject:
        agents = self.list_agents()
        require(
            args.agent is None or args.agent in agents,
            ErrorCode.UNKNOWN_AGENT,
            f"`agent` must be one of {', '.join(agents)}; got {args.agent!r}.",
        )
        return self._start_run(msgspec.convert(args, HandoffRequest, from_attributes=True))

    def run_plan(self, args: RunPlan) -> JsonObject:
        require(
            bool(args.plan) != bool(args.path),
            ErrorCode.INVALID_REQUEST,
            "Give `plan` or `path`, but not both.",
        )
        if args.path:
            path = self._root / args.path
            require(path.is_file(), ErrorCode.NOT_FOUND, f"`path` is not a file: {path}.")
        return self._start_run(
            HandoffRequest(
                plan_text=args.plan,
                plan_path=args.path,
                base=args.base,
                max_workers=args.max_workers,
            )
        )

    def _start_run(self, request: HandoffRequest) -> JsonObject:
        warnings: list[str] = []
        run = self._orchestrator.hand_off(request, self._run_options, warnings.append)
        return self._serialize_target(run) | ({"warnings": warnings} if warnings else {})

    def get_status(self, args: Status) -> JsonObject:
        if args.id:
            self._orchestrator.refresh_landed_state([target := self._find_target(args.id)])
            return self._serialize_target(target)
        runs = self._orchestrator.list_recent_runs(self._orchestrator.find_repository(self._root))
        self._orchestrator.refresh_landed_state(runs)
        return {
            "runs": [self._serialize_target(self._find_target(run.id), brief=True) for run in runs]
        }

    def wait_for_update(self, args: Wait) -> JsonObject:
        orchestrator, target = self._orchestrator, self._find_target(args.id)

        def is_finished_or_asking() -> bool:
            trio.from_thread.check_cancelled()
            return bool(
                orchestrator.is_finished(target) or orchestrator.list_open_questions(target)
            )

        run_id = orchestrator.get_run(target).id
        has_update = orchestrator.wait_until(run_id, args.seconds, is_finished_or_asking)
        return self._serialize_target(target) | {"timedOut": not has_update}

    def send_reply(self, args: Reply) -> JsonObject:
        orchestrator, target = self._orchestrator, self._find_target(args.id)
        task = orchestrator.get_single_task(target, orchestrator.list_open_questions)
        effect = orchestrator.reply_to_task(task.id, args.text, is_from_user=False)
        return {"taskId": task.id, "effect": effect}

    def cancel_tasks(self, args: Cancel) -> JsonObject:
        tasks = self._orchestrator.list_tasks(self._find_target(args.id))
        cancelled_tasks = self._orchestrator.cancel_tasks(task.id for task in tasks)
        return {"cancelled": [task.id for task in cancelled_tasks]}

    def get_diff(self, args: Diff) -> JsonObject:
        target, warnings = self._find_target(args.id), list[str]()
        patch_bytes = self._orchestrator.get_diff(
            target, args.stat, args.since_review, warnings.append
        )
        patch, tasks = patch_bytes.decode(errors="replace"), self._orchestrator.list_tasks(target)
        identity = {"taskId": tasks[0].id} if len(tasks) == 1 else {"runId": target.id}
        end_offset = args.offset + MAX_BYTES // 2
        pagination = (
            {"nextOffset": end_offset, "length": len(patch)} if end_offset < len(patch) else {}
        )
        result: JsonObject = {**identity, "diff": patch[args.offset : end_offset], **pagination}
        return result | ({"warnings": warnings} if warnings else {})

    def land_tasks(self, args: Land) -> JsonObject:
        options = LandOptions(squash=args.squash, message=args.message or None)
        land_result: JsonObject = msgspec.to_builtins(
            self._orchestrator.land_tasks(self._find_target(args.id), options=options)
        )
        del land_result["hiddenChecks"]  # the caller could pass them on to a worker
        return land_result | {"checks": _serialize_checks(land_result["checks"])}

    def _find_target(self, target_id: str | None) -> Run | Task:
        orchestrator = self._orchestrator
        target = orchestrator.resolve_target(target_id, self._root)
        run = orchestrator.get_run(target)
        require(
            run.repository == orchestrator.find_repository(self._root),
            ErrorCode.NOT_FOUND,
            f"{target_id} belongs to another project than {self._root}.",
        )
        orchestrator.reconcile_run(run.id)
        return target

    def _serialize_target(self, target: Run | Task, brief: bool = False) -> JsonObject:
        run = self._orchestrator.get_run_view(target)
        if isinstance(target, Task):
            return _serialize_task(self._orchestrator, run.get_task(target.id), brief=False)
        is_brief = brief or len(run.tasks) > 1
        tasks = [_serialize_task(self._orchestrator, task, is_brief) for task in run.tasks]
        return {"runId": run.run_id, "active": run.active, "usage": run.usage, "tasks": tasks}


_BRIEF_FIELDS = (
    *("taskId", "name", "state", "verdict", "reason", "question", "branch", "landed"),
    *("pullRequest", "wait"),
)
_FULL_FIELDS = (
    *(*_BRIEF_FIELDS, "runId", "accepted", "summary", "evidence", "agent", "model", "worktree"),
    *("commit", "diffstat", "files", "promptCount", "promptLimit", "usage", "checks"),
    *("proof", "baseFailures", "decisiveHunks", "brokenTests", "flakyChecks", "mutation"),
    *("reviewNotes", "claims", "contributions", "issue"),
)


def _serialize_task(orchestrator: Orchestrator, view: TaskView, brief: bool) -> JsonObject:
    """Return only the non-empty fields that a model can act on, to save tokens."""
    all_fields: JsonObject = msgspec.to_builtins(view)
    all_fields["checks"] = _serialize_checks(all_fields["checks"])
    selected_fields = {
        key: all_fields[key]
        for key in (_BRIEF_FIELDS if brief else _FULL_FIELDS)
        if all_fields[key]
    }
    if view.question:
        questions = orchestrator.list_open_questions(orchestrator.get_task(view.task_id))
        if any(question.kind == "approval" for question in questions):
            selected_fields["needsUser"] = (
                f"Ask the user to run: travis234 reply {view.task_id} CHOICE"
            )
    if view.attempts and not brief:
        selected_fields["attempts"] = [
            _serialize_task(orchestrator, attempt, brief=True) for attempt in view.attempts
        ]
    return selected_fields


def _serialize_checks(results: list[JsonObject]) -> list[JsonObject]:
    truncated_checks = [
        check | {"output": None if check["passed"] else check["output"][-1500:]}
        for check in results
    ]
    return [
        {key: value for key, value in check.items() if value is not None}
        for check in truncated_checks
    ]


TOOLS: dict[str, tuple[type[ToolArguments], Callable[[OrchestrationTools, Any], JsonObject]]] = {
    "handoff": (Handoff, OrchestrationTools.hand_off),
    "run_plan": (RunPlan, OrchestrationTools.run_plan),
    "status": (Status, OrchestrationTools.get_status),
    "wait": (Wait, OrchestrationTools.wait_for_update),
    "reply": (Reply, OrchestrationTools.send_reply),
    "cancel": (Cancel, OrchestrationTools.cancel_tasks),
    "diff": (Diff, OrchestrationTools.get_diff),
    "land": (Land, OrchestrationTools.land_tasks),
}
