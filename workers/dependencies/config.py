"""The configuration for installing the dependencies of a task's commits."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from travis.callbacks import ignore
from travis.git import run_git
from travis.mailbox.records import LaunchConfig, Task
from travis.workers.config import OrchestrationSettings

DEPENDENCY_DIRECTORIES = ("node_modules", ".venv", "venv", "vendor")


class InstallConfig(NamedTuple):
    repository: str
    user_commit: str  # a commit that no worker wrote; only its install scripts get credentials
    settings: OrchestrationSettings
    env: Mapping[str, str]  # without credentials
    sandbox_level: Literal["guarded", "strict"] | None
    checks: Sequence[str] = ()  # a failed install is an error only if one of these needs it
    withheld_names: Sequence[str] = ()
    hidden_paths: Sequence[str] = ()
    report_progress: Callable[[str], object] = ignore


def is_install_configured(settings: OrchestrationSettings) -> bool:
    """Return False if `settings` disables the install, or provides the dependencies itself."""
    is_copied = any(Path(pattern).name in DEPENDENCY_DIRECTORIES for pattern in settings.copy)
    return settings.install and not (settings.setup or is_copied)


def is_install_enabled(
    settings: OrchestrationSettings, sandbox_level: str | None, is_trusted: bool
) -> bool:
    return is_install_configured(settings) and bool(sandbox_level or is_trusted)


def get_user_commit(task: Task, launch: LaunchConfig) -> str:
    """Return the commit that the run of `task` started from, without any worker's changes."""
    base = None if task.definition.merges else (task.launch or launch).base
    return base or run_git(launch.repository, "rev-parse", "HEAD")
