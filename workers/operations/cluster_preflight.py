"""Reject a run that cannot work on a cluster, before anything is stored."""

from collections.abc import Callable
from pathlib import Path

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.git import run_git, try_run_git
from travis.mailbox.records import LaunchConfig
from travis.text import format_name_list
from travis.workers.config import OrchestrationSettings
from travis.workers.transport.client import connect_to_scheduler


def validate_cluster_run(
    launch: LaunchConfig,
    settings: OrchestrationSettings,
    plan_path: Path | None,
    warn: Callable[[str], object],
) -> None:
    """Raise unless the repository can be sent as bundles, and the scheduler answers."""
    if problem := _find_unsent_content(launch, plan_path):
        raise TravisError(
            ErrorCode.CLUSTER_UNSUPPORTED,
            f"{problem}, which other machines do not receive. Run here, with `--scheduler none`.",
        )
    if settings.copy:
        warn("`orchestration.copy` has no effect on a cluster: ignored files are not sent.")
    if launch.choice.get("dotenv"):
        warn("--dotenv has no effect on a cluster: each machine uses its own keys.")
    connect_to_scheduler(str(launch.scheduler)).close()


def _find_unsent_content(launch: LaunchConfig, plan_path: Path | None) -> str | None:
    root, base = launch.repository, str(launch.base)
    if "160000" in run_git(root, "ls-tree", "-r", "--format=%(objectmode)", base).split():
        return "The repository has a submodule"
    lfs_args = ("grep", "-qE", "^[^#]*filter=lfs", base, "--", ":(glob)**/.gitattributes")
    if try_run_git(root, *lfs_args, env={"GIT_LITERAL_PATHSPECS": "0"}) is not None:
        return "The repository has Git LFS files"
    plan_paths = {str(plan_path.resolve())} if plan_path else set()
    if paths := sorted(set(launch.hidden_paths or ()) - plan_paths):
        return f"A hidden check reads {format_name_list(paths)}"
    return None
