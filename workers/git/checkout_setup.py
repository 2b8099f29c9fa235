"""Prepare a new checkout and its environment variables, for a worker and for the gate."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import trio

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.git import (
    GIT_LOCATION_VARIABLES,
    NO_GIT_TRANSPORT_ENV,
    list_checkout_paths,
    run_git,
    split_nul_paths,
    try_run_git,
)
from travis.supervisor import process
from travis.supervisor.sandbox.workspace import WorkspaceSandbox, append_explanation, wrap_command
from travis.supervisor.shell import SHELL
from travis.workers.config import OrchestrationSettings
from travis.workers.credentials import append_withheld_hint, find_suspected_names
from travis.workers.git.config import block_pushes

_PACKAGE_DIRECTORY = Path(__file__).parent


def build_workspace_environment(
    env: Mapping[str, str], repository: str, checkout_directory: Path
) -> dict[str, str]:
    """Return `env` with its paths into `repository` redirected to `checkout_directory`."""
    other_checkouts = sorted(
        set(list_checkout_paths(repository)) - {str(checkout_directory)}, key=len, reverse=True
    )

    def redirect_entry(entry: str) -> list[str]:
        is_in_repository = Path(entry).is_relative_to(repository)
        return (
            [str(checkout_directory / Path(entry).relative_to(repository)), entry]
            if is_in_repository
            else [entry]
        )

    path_entries = [
        e for entry in env.get("PATH", os.defpath).split(os.pathsep) for e in redirect_entry(entry)
    ]
    python_path_entries = filter(
        None, [str(_PACKAGE_DIRECTORY / "import_redirect"), env.get("PYTHONPATH")]
    )
    env = {name: value for name, value in env.items() if name not in GIT_LOCATION_VARIABLES}
    return block_pushes(env, Path(repository)) | {
        # If the checkout is removed, git must not find a repository that encloses it.
        "GIT_CEILING_DIRECTORIES": str(checkout_directory.parent),
        "PATH": os.pathsep.join(path_entries),
        "PYTHONPATH": os.pathsep.join(python_path_entries),
        "TRAVIS234_REDIRECT": str(_PACKAGE_DIRECTORY / "import_redirect"),
        "TRAVIS234_CHECKOUTS": "\n".join([str(checkout_directory), *other_checkouts]),
    }


def preserve_import_redirect(command: str) -> str:
    """Return `command` with Travis's `sitecustomize` first on any PYTHONPATH that it sets."""
    return re.sub(r"(?<![\w$])PYTHONPATH=", "PYTHONPATH=${TRAVIS234_REDIRECT}:", command)


def list_ignored_paths(checkout: Path | str) -> list[str]:
    git_args = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    return [path.rstrip("/") for path in split_nul_paths(run_git(checkout, *git_args))]


class SetupError(TravisError):
    def __init__(self, message: str) -> None:
        super().__init__(ErrorCode.SETUP_FAILED, message)


class SetupTimeoutError(SetupError):
    pass


async def set_up_checkout(
    repository: str,
    checkout_directory: Path,
    settings: OrchestrationSettings,
    env: Mapping[str, str],
    sandbox: WorkspaceSandbox | None,
    withheld_names: Sequence[str],
) -> None:
    """Copy the ignored files that `settings.copy` names, and run `settings.setup`."""
    await trio.to_thread.run_sync(
        _copy_ignored_files, Path(repository), checkout_directory, settings.copy
    )
    if settings.setup:
        await run_setup_command(
            settings.setup,
            "The set-up command",
            checkout_directory,
            env,
            sandbox,
            settings.check_seconds,
            withheld_names,
        )


async def run_setup_command(
    command: str,
    description: str,
    directory: Path,
    env: Mapping[str, str],
    sandbox: WorkspaceSandbox | None,
    timeout_seconds: float,
    withheld_names: Sequence[str],
) -> None:
    """Run `command`, or raise `SetupError` with a message that starts with `description`."""
    argv = wrap_command(sandbox, [SHELL, "-c", command], directory)
    output = process.TailBuffer(2000)
    result = await process.run_process(
        argv, cwd=directory, env=env, stdout=output, timeout=timeout_seconds
    )
    if result.exit_code:
        failure_reason = "timed out" if result.timed_out else f"exited {result.exit_code}"
        output_text = output.get_redacted_text().strip()
        suspected_names = find_suspected_names(withheld_names, command, output_text)
        output_text = append_explanation(sandbox, command, output_text, directory)
        message = append_withheld_hint(
            f"{description} {failure_reason}: {output_text}", suspected_names
        )
        raise SetupTimeoutError(message) if result.timed_out else SetupError(message)


def _copy_ignored_files(
    source_directory: Path, checkout_directory: Path, patterns: list[str]
) -> None:
    for pattern in patterns:
        for source_path in source_directory.glob(pattern.rstrip("/")):
            target_path = checkout_directory / source_path.relative_to(source_directory)
            # A link in the checkout must not lead the copy out of it.
            if os.path.lexists(target_path) or not target_path.resolve().is_relative_to(
                checkout_directory.resolve()
            ):
                continue
            relative_path = str(source_path.relative_to(source_directory))
            if source_path.is_dir():
                relative_path += "/"
            if not try_run_git(
                checkout_directory,
                "check-ignore",
                relative_path,
                # An install script may have changed the checkout's configuration.
                env=NO_GIT_TRANSPORT_ENV | {"GIT_LITERAL_PATHSPECS": "0"},
            ):
                raise SetupError(f"`copy` names {relative_path}, which git does not ignore.")
            target_path.parent.mkdir(parents=True, exist_ok=True)
            source_path.resolve().copy(target_path, follow_symlinks=False, preserve_metadata=True)
