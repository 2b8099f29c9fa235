"""The `orchestration` settings and the worker limits."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal
lazy from difflib import get_close_matches

import msgspec

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.mailbox.records import MAX_ROUNDS, Budget, LaunchConfig, PositiveFloat, Run, Task
from travis.mailbox.store import Store
from travis.settings import Project, load_project
lazy from travis.supervisor.sandbox.bubblewrap import get_unavailable_reason
lazy from travis.supervisor.sandbox.workspace import require_sandbox

# What a worker and its checks can do when there is no sandbox.
UNPROTECTED_RESOURCES = (
    "your files, checkout and git history (writable)",
    "your credential stores and agent sockets (readable)",
    "Travis's store and signing key (writable)",
)
MAX_RETENTION_DAYS = 36_500
MAX_WORKERS = 64
MAX_CLUSTER_WORKERS = 1000
MAX_WORKERS_FOR_MODEL = 3
VARIABLE_NAME_PATTERN = r"\A[A-Za-z_][A-Za-z0-9_]*\Z"
JOB_AGENTS = ("pack", "eval")
BUILTIN_AGENTS = ("travis", *JOB_AGENTS)


class AgentSetting(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    command: Annotated[list[str], msgspec.Meta(min_length=1)]
    type: Literal["command", "acp"] = "command"
    keys: tuple[str, ...] | None = None  # the provider key variables that it receives


class OrchestrationSettings(
    msgspec.Struct, frozen=True, rename="camel", forbid_unknown_fields=True
):
    """The `orchestration` object of settings.json."""

    max_workers: Annotated[int, msgspec.Meta(ge=1, le=MAX_WORKERS)] = 2
    max_restarts: Annotated[int, msgspec.Meta(ge=0)] = 5
    stall_seconds: PositiveFloat = 600
    fallback: list[str] = []  # the default of `--fallback`
    # A wait for a provider that is longer than these uses a fallback, and stops the worker.
    fallback_after_seconds: Annotated[float, msgspec.Meta(ge=0)] = 300
    release_after_seconds: Annotated[float, msgspec.Meta(ge=0)] = 60
    host: Literal["auto", "process"] = "auto"
    scheduler: str | None = None  # the address of a Dask scheduler, or "none"
    sandbox: Literal["auto", "strict", "off"] = "auto"
    readable: list[str] = []  # paths that the sandbox would hide
    writable: list[str] = []  # paths that the sandbox would hide or make read-only
    budget: Budget = Budget()
    checks: list[str] = []
    check_seconds: PositiveFloat = 900
    commit_hooks: bool = True
    require_proof: bool = False  # for every task that has checks
    # None scales the limit with the duration of the checks, and 0 disables mutation.
    mutation_seconds: Annotated[float, msgspec.Meta(ge=0, le=86400)] | None = None
    copy: list[str] = []
    setup: str | None = None
    install: bool = True  # whether to install the detected dependencies, if there is no `setup`
    pass_env: list[Annotated[str, msgspec.Meta(pattern=VARIABLE_NAME_PATTERN)]] = []
    notify_command: str | None = None
    pull_request_rounds: Annotated[int, msgspec.Meta(ge=0, lt=MAX_ROUNDS)] = 5
    pull_request_poll_seconds: Annotated[float, msgspec.Meta(gt=0, le=3600)] = 15
    agents: dict[str, AgentSetting] = {}
    mcp: bool = False
    retention_days: Annotated[int, msgspec.Meta(ge=1, le=MAX_RETENTION_DAYS)] = 90

    def __post_init__(self) -> None:
        for pattern in self.copy:
            if not (parts := Path(pattern).parts) or parts[0] in ("/", "~") or ".." in parts:
                raise ValueError(f"`copy` takes relative paths inside the project; got {pattern!r}")
        if reserved_names := self.agents.keys() & BUILTIN_AGENTS:
            raise ValueError(
                f"The agent {reserved_names.pop()} is built in, so choose another name"
            )


# Other agents' settings files, which users may share with Travis, have these at the top level.
_UNAMBIGUOUS_KEYS = set(OrchestrationSettings.__struct_encode_fields__) - {
    "agents",
    "mcp",
    "sandbox",
}


def get_orchestration_settings(project: Project) -> OrchestrationSettings:
    return project.get("orchestration", OrchestrationSettings, OrchestrationSettings())


def reject_misplaced_settings(project: Project) -> None:
    """Raise `invalid_file` for a top-level key that was meant to be in `orchestration`."""
    for settings_file in (project.user_settings, project.project_settings):
        for key in settings_file.values.keys() - {"orchestration"}:
            if key in _UNAMBIGUOUS_KEYS:
                advice = f'Move it into "orchestration": {{"orchestration": {{"{key}": ...}}}}.'
            elif key.lower().startswith("orch") and get_close_matches(
                key.lower(), ["orchestration"]
            ):
                advice = 'Rename it to "orchestration".'
            else:
                continue
            message = f'{settings_file.path}: the top-level key "{key}" has no effect. {advice}'
            raise TravisError(ErrorCode.INVALID_FILE, message)


def get_sandbox_level(
    launch: LaunchConfig | None, settings: OrchestrationSettings
) -> Literal["guarded", "strict"] | None:
    """Return the sandbox level, or None for no sandbox. Raise if "strict" is unavailable."""
    if settings.sandbox == "strict" or (launch and launch.strict):
        require_sandbox()
        return "strict"
    if settings.sandbox == "off" or get_unavailable_reason():
        return None
    # At "guarded", `ps` shows the command lines of outside processes, and so the hidden checks.
    return "strict" if launch and launch.hidden_paths is not None else "guarded"


def get_sandbox_warning(launch: LaunchConfig, settings: OrchestrationSettings) -> str | None:
    """Return what is not protected if the default sandbox cannot start, or None.

    Raise `sandbox_unavailable` if `launch` or `settings` requires a sandbox.
    """
    if get_sandbox_level(launch, settings) or settings.sandbox == "off":
        return None
    return (
        f"Workers and checks run without a sandbox, because {get_unavailable_reason()}. "
        f"Not protected: {'; '.join(UNPROTECTED_RESOURCES)}."
    )


def load_run_settings(store: Store, run: Run) -> OrchestrationSettings:
    """Return the settings of `run`, or the defaults if a settings file has become invalid."""
    task = store.find_last(Task, run_id=run.id)
    approve = task.launch.approve if task and task.launch else None
    with suppress(TravisError):
        return get_orchestration_settings(load_project(Path(run.repository or "/"), approve))
    return OrchestrationSettings()
