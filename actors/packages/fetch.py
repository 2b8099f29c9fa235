"""Copy, clone or pip-install a package into a staging directory."""

import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Mapping
from importlib.metadata import distributions
from pathlib import Path

import trio

from travis.actors.packages.installed import DEPENDENCIES_DIRECTORY_NAME, find_manifest
from travis.actors.packages.manifest import RESOURCE_KINDS, read_manifest
from travis.actors.packages.sources import PackageSource
from travis.actors.providers.auth.environment import strip_credentials
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.git import (
    GIT_LOCATION_VARIABLES,
    SAFE_GIT_OPTIONS,
    Repository,
    as_repository,
    build_git_environment,
)
from travis.paths import PROJECT_CONFIG_DIRECTORY
from travis.redact import redact_all_secrets
from travis.supervisor import process

_FETCH_TIMEOUT_SECONDS = 900
_SECRET_NAME_PATTERN = r"TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIAL|(API|ACCESS|PRIVATE)_?KEY"
_EXCLUDED_NAMES = (".git", ".venv", ".env", "node_modules", "__pycache__", PROJECT_CONFIG_DIRECTORY)
EMPTY_PACKAGE_MESSAGE = (
    "has no manifest entry and no directory named "
    f"{', '.join(RESOURCE_KINDS[:-1])} or {RESOURCE_KINDS[-1]}"
)


async def fetch_package(source: PackageSource, target_directory: Path, offline: bool) -> str | None:
    """Fetch `source` into `target_directory`. Return its version if the installer reports one."""
    if offline and source.is_remote:
        raise TravisError(
            ErrorCode.OFFLINE, f"{source.raw} needs the network, which --offline disables."
        )
    if source.kind == "python":
        return await _install_python_package(source, target_directory, offline)
    if source.kind == "git":
        await _clone_repository(source, target_directory)
    else:
        await trio.to_thread.run_sync(_copy_directory, Path(source.location), target_directory)
    return None


def _copy_directory(source_directory: Path, target_directory: Path) -> None:
    if not source_directory.is_dir():
        raise TravisError(
            ErrorCode.INVALID_PACKAGE, f"The directory {source_directory} no longer exists."
        )
    if read_manifest(source_directory).is_empty:  # check first: the directory may be very large
        raise TravisError(ErrorCode.INVALID_PACKAGE, f"{source_directory} {EMPTY_PACKAGE_MESSAGE}.")

    def get_ignored_names(parent: str, names: list[str]) -> list[str]:
        return [
            n for n in names if n in _EXCLUDED_NAMES or Path(parent, n) == target_directory.parent
        ]

    shutil.copytree(source_directory, target_directory, symlinks=True, ignore=get_ignored_names)


async def _clone_repository(source: PackageSource, target_directory: Path) -> None:
    clone_option = "--no-checkout" if source.revision else "--depth=1"
    await _run_git(
        Repository(target_directory.parent, git_directory=None, work_tree=None),
        *("clone", "--quiet", clone_option, "--", source.location, str(target_directory)),
    )
    if source.revision:
        await _run_git(
            as_repository(target_directory), "checkout", "--quiet", source.revision, "--"
        )
    shutil.rmtree(target_directory / ".git")


async def _run_git(repository: Repository, *args: str) -> None:
    """Run git in `repository`. Unlike `travis.git.run_git`, this is cancellable and times out."""
    argv = ["git", *SAFE_GIT_OPTIONS, "-c", "protocol.ext.allow=never", *args]
    await _run_installer(argv, repository.cwd, build_git_environment(repository))


async def _install_python_package(
    source: PackageSource, target_directory: Path, offline: bool
) -> str | None:
    install_argv = [sys.executable, "-m", "pip", "install", "--disable-pip-version-check"]
    if not importlib.util.find_spec("pip"):
        if not shutil.which("uv"):
            raise TravisError(
                ErrorCode.UNAVAILABLE, "A Python package needs pip or uv. Install either."
            )
        install_argv = ["uv", "pip", "install", "--python", sys.executable]
    if offline:
        install_argv.append("--no-index")
    install_argv += ["--quiet", "--target"]
    cwd = target_directory.parent
    # Install dependencies separately, so that their `extensions` directories are not loaded.
    await _run_installer([*install_argv, str(target_directory), "--no-deps", source.location], cwd)
    distribution = next(iter(distributions(path=[str(target_directory)])), None)
    if distribution and distribution.requires and not find_manifest(target_directory).is_empty:
        dependencies_directory = target_directory / DEPENDENCIES_DIRECTORY_NAME
        await _run_installer([*install_argv, str(dependencies_directory), source.location], cwd)
    return distribution.version if distribution else None


async def _run_installer(
    argv: list[str], cwd: Path, extra_env: Mapping[str, str] | None = None
) -> None:
    """Run `argv` without credentials or prompts. Raise `cannot_fetch` if it fails."""
    base_env = strip_credentials({**os.environ, "TRAVIS234_TOOL_ENV_PASSTHROUGH": ""})
    env = {
        name: value
        for name, value in base_env.items()
        if name not in GIT_LOCATION_VARIABLES and not re.search(_SECRET_NAME_PATTERN, name.upper())
    }
    env |= {"GIT_TERMINAL_PROMPT": "0", "PIP_NO_INPUT": "1", **(extra_env or {})}
    output_tail = process.TailBuffer(1500)
    exit_status = await process.run_process(
        argv,
        cwd=cwd,
        env=env,
        stdout=output_tail,
        timeout=_FETCH_TIMEOUT_SECONDS,
    )
    if exit_status.exit_code:
        name = "pip" if argv[0] == sys.executable else argv[0]
        cause = (
            f"it timed out after {_FETCH_TIMEOUT_SECONDS // 60} minutes."
            if exit_status.timed_out
            else output_tail.get_redacted_text()
        )
        raise TravisError(
            ErrorCode.CANNOT_FETCH, f"{name} failed: {redact_all_secrets(cause.strip())}"
        )
