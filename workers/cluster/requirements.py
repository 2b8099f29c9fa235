"""Check that a machine has the keys, programs and sandbox that a task needs."""

from pathlib import Path

from travis.callbacks import ignore
from travis.mailbox.budget import merge_budgets
from travis.mailbox.records import LaunchConfig, Run, Task
from travis.mailbox.store import Store
from travis.settings import load_project
from travis.workers.config import get_orchestration_settings, get_sandbox_level
from travis.workers.dependencies.preflight import build_project_plan
from travis.workers.gate.preflight import prepare_check_command
from travis.workers.runners.registry import validate_launch
lazy from travis.workers.runners.reviewer import build_reviewer_launch


def require_capabilities(store: Store, task: Task, launch: LaunchConfig, for_gate: bool) -> None:
    """Raise what `handoff` would raise for `task` here. The gate does not need the agent's key."""
    root = Path(launch.repository)
    project = load_project(root, launch.approve)
    settings = get_orchestration_settings(project)
    base, checks = str(task.base), task.definition.checks
    may_run_commands = bool(get_sandbox_level(launch, settings) or project.trusted)
    plan = build_project_plan(root, base, settings, may_run_commands)
    plan.validate_installs(checks, ignore)
    bin_directories = plan.list_bin_directories(root)
    for command in checks:
        prepare_check_command(command, root, root, base, settings, launch, bin_directories)
    budget = merge_budgets(task.budget, store.get(Run, task.run_id).budget)
    if not for_gate:
        validate_launch(launch, project, budget, ignore)
    elif reviewer := task.definition.reviewer:
        validate_launch(build_reviewer_launch(launch, reviewer, settings), project, budget, ignore)
