"""The orchestration API, exported as `travis.orchestration`. See docs/orchestration-api.md.

    with Orchestrator() as orchestrator:
        request = HandoffRequest(task="Fix the pager", checks=["pytest -q"])
        run = orchestrator.hand_off(request, RunOptions(working_directory=Path.cwd()))
        print(orchestrator.wait_for_run(run.id).tasks[0].verdict)

The commands, the dashboard, the chat and the MCP server reach orchestration only through this
module. Each name is imported on first use, so a short command loads only what it calls.
"""

lazy from travis.mailbox.records import Budget
lazy from travis.workers.config import (
    MAX_CLUSTER_WORKERS,
    MAX_RETENTION_DAYS,
    MAX_WORKERS,
    MAX_WORKERS_FOR_MODEL,
    get_orchestration_settings,
    get_sandbox_level,
    reject_misplaced_settings,
)
lazy from travis.workers.coordinator.schemas import HANDOFF_ENTRY_TYPE
lazy from travis.workers.coordinator.tools import add_handoff_tools
lazy from travis.workers.git.worktrees import get_repository_root
lazy from travis.workers.lifecycle.process_inspection import ProcessUsage, ProcessUsageSampler
lazy from travis.workers.operations.audit import AuditedRecord, AuditReport, audit_run
lazy from travis.workers.operations.clean import CleanupResult, clean_worktrees
lazy from travis.workers.operations.control import (
    accept_task,
    cancel_tasks,
    release_worker,
    reply_to_task,
    resume_run,
    retain_worker,
    retry_task,
    set_limits,
)
lazy from travis.workers.operations.draft_plan import draft_plan
lazy from travis.workers.operations.handoff import RunOptions, start_run
lazy from travis.workers.operations.land import LandOptions, LandResult, land_tasks
lazy from travis.workers.operations.orchestrator import Orchestrator
lazy from travis.workers.operations.polling import wait_for_run
lazy from travis.workers.operations.status_cache import (
    RunGroup,
    RunStatusCache,
    StatusSnapshot,
    TaskRow,
)
lazy from travis.workers.operations.switch_agent import ResumeOptions
lazy from travis.workers.paths import open_store, shorten_id
lazy from travis.workers.protocol.router import build_envelope, execute_command
lazy from travis.workers.tasks.activity_log import ActivityEntry, ActivityReader
lazy from travis.workers.tasks.agent_types import list_agent_names
lazy from travis.workers.tasks.changes import get_task_diff
lazy from travis.workers.tasks.evidence_text import (
    describe_evidence,
    describe_forge_links,
    format_mutation_result,
)
lazy from travis.workers.tasks.pull_requests import PullRequestView
lazy from travis.workers.tasks.queries import resolve_target
lazy from travis.workers.tasks.spec import (
    HandoffRequest,
    TaskSpec,
    create_task_spec,
    parse_duration,
    parse_task_spec,
    read_plan,
)
lazy from travis.workers.tasks.views import (
    ACTIVE_VIEW_STATES,
    WAITING_VIEW_STATES,
    RunView,
    TaskView,
    build_run_view,
    build_task_view,
)

__all__ = [
    "ACTIVE_VIEW_STATES",
    "HANDOFF_ENTRY_TYPE",
    "MAX_CLUSTER_WORKERS",
    "MAX_RETENTION_DAYS",
    "MAX_WORKERS",
    "MAX_WORKERS_FOR_MODEL",
    "WAITING_VIEW_STATES",
    "ActivityEntry",
    "ActivityReader",
    "AuditReport",
    "AuditedRecord",
    "Budget",
    "CleanupResult",
    "HandoffRequest",
    "LandOptions",
    "LandResult",
    "Orchestrator",
    "ProcessUsage",
    "ProcessUsageSampler",
    "PullRequestView",
    "ResumeOptions",
    "RunGroup",
    "RunOptions",
    "RunStatusCache",
    "RunView",
    "StatusSnapshot",
    "TaskRow",
    "TaskSpec",
    "TaskView",
    "accept_task",
    "add_handoff_tools",
    "audit_run",
    "build_envelope",
    "build_run_view",
    "build_task_view",
    "cancel_tasks",
    "clean_worktrees",
    "create_task_spec",
    "describe_evidence",
    "describe_forge_links",
    "draft_plan",
    "execute_command",
    "format_mutation_result",
    "get_orchestration_settings",
    "get_repository_root",
    "get_sandbox_level",
    "get_task_diff",
    "land_tasks",
    "list_agent_names",
    "open_store",
    "parse_duration",
    "parse_task_spec",
    "read_plan",
    "reject_misplaced_settings",
    "release_worker",
    "reply_to_task",
    "resolve_target",
    "resume_run",
    "retain_worker",
    "retry_task",
    "set_limits",
    "shorten_id",
    "start_run",
    "wait_for_run",
]
