"""Prepare the first turn after a task has changed its model or agent."""

import os
from pathlib import Path

from travis.error_codes import ErrorCode
from travis.errors import require
from travis.mailbox.records import Task
from travis.text import format_name_list, replace_surrogates
from travis.workers.config import BUILTIN_AGENTS
from travis.workers.git.snapshots import list_paths_changed_since
from travis.workers.git.workspace import IsolatedWorktree
from travis.workers.runners.base import InputMessage
from travis.workers.runners.context import WorkerContext
from travis.workers.tasks import contributions
from travis.workers.tasks.agent_types import resolve_preset


def build_takeover_inputs(context: WorkerContext) -> list[InputMessage]:
    """Record the previous agent's files. Return an account of any other agent's work."""
    if not context.reporter.task.contributions:
        return []
    task = _record_files(context, context.store.get(Task, context.task_id))
    other_agent_indices = [
        index
        for index, contribution in enumerate(task.contributions)
        if contribution.agent != context.worker.launch.agent
    ]
    if not other_agent_indices:
        return []
    message_id = f"{task.id}-takeover-{other_agent_indices[-1]}"
    if context.inbox.is_consumed(message_id):
        return []
    _reject_agent_settings(context)
    account = contributions.format_work_account(context.store, task, context.reporter.dispatch)
    return [InputMessage(message_id, account)]


def _reject_agent_settings(context: WorkerContext) -> None:
    """Raise if the previous agent may have left settings that the new one would obey."""
    agent, workspace = context.worker.launch.agent, Path(context.worker.workspace)
    if agent in BUILTIN_AGENTS or context.project.trusted:
        return
    project_files = resolve_preset(agent, context.settings).project_files
    paths = [path for path in project_files if os.path.lexists(workspace / path)]
    require(
        not paths,
        ErrorCode.UNTRUSTED_PROJECT,
        f"{agent} would obey {format_name_list(paths, 3)} in {workspace}, which can run code or "
        "send your key elsewhere. Remove that or run `travis234 trust`, then resume the task.",
    )


def _record_files(context: WorkerContext, task: Task) -> Task:
    workspace = context.git_workspace
    is_recorded = task.contributions[-1].files is not None
    if is_recorded or not (task.base and isinstance(workspace, IsolatedWorktree)):
        return task
    paths = map(replace_surrogates, list_paths_changed_since(workspace.repository, task.base))
    assigned = contributions.assign_files(
        task.contributions, Path(context.worker.workspace), sorted(paths)
    )
    return context.store.update(task, contributions=assigned)
