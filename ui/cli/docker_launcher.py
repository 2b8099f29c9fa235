"""`travis234 --sandbox docker`: the whole agent, in a container that sees only the workspace.

`container/npm/travis234.js` builds the same command for machines without Python.
"""

import argparse
import csv
import io
import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

lazy from dotenv import dotenv_values

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import read_config
from travis.paths import (
    PROJECT_CONFIG_DIRECTORY,
    ensure_private_directory,
    expand_user_path,
    get_agent_directory,
)

LOCAL_IMAGE = "travis234:local"
_CONTAINER_HOME = "/travis-home"
_ISOLATION_FLAGS = (
    *("--rm", "--init", "--interactive", "--cap-drop=ALL", "--security-opt=no-new-privileges"),
    *("--pids-limit=4096", "--add-host=host.docker.internal:host-gateway"),
)


def exec_in_container(argv: Sequence[str]) -> NoReturn:
    """Replace this process with `docker run`.

    `argv` is the agent's command line, without `--sandbox docker`.
    """
    if not (docker := shutil.which("docker")):
        raise TravisError(ErrorCode.USAGE, "--sandbox docker needs docker on PATH.")
    host_options, agent_argv = _parse_host_options(argv)
    workspace = expand_user_path(host_options.cwd).resolve()
    sandbox_home = os.environ.get("TRAVIS234_SANDBOX_HOME") or "~/.travis234/sandbox-home"
    state_directory = expand_user_path(sandbox_home).resolve()
    if not workspace.is_dir():
        raise TravisError(ErrorCode.USAGE, f"The workspace {workspace} is not a directory.")
    if any(
        private_directory.resolve().is_relative_to(workspace)
        for private_directory in (Path.home(), get_agent_directory())
    ):
        hint = "Give --cwd a directory that contains neither your home nor Travis's keys."
        raise TravisError(ErrorCode.USAGE, f"The container would see all of {workspace}. {hint}")
    image = os.environ.get("TRAVIS234_SANDBOX_IMAGE") or os.environ.get("TRAVIS234_IMAGE")
    container_env = {
        "HOME": _CONTAINER_HOME,
        "TRAVIS234_CODING_AGENT_DIR": f"{_CONTAINER_HOME}/agent",
        "TRAVIS234_SANDBOX": "1",
        "TRAVIS234_WORKSPACE_ROOT": str(workspace),
    }
    command = [docker, "run", *_ISOLATION_FLAGS, f"--user={os.getuid()}:{os.getgid()}"]
    if os.isatty(0) and os.isatty(1):
        command += ["--tty", "--env=TERM", "--env=COLORTERM"]
    # The workspace keeps its path, because sessions, trust and memory are keyed by path.
    command += [
        _format_mount_flag(workspace, workspace),
        _format_mount_flag(ensure_private_directory(state_directory), _CONTAINER_HOME),
    ]
    command += _build_readonly_mounts(workspace)
    command.append(f"--workdir={workspace}")
    command += [f"--env={name}={value}" for name, value in container_env.items()]
    with tempfile.TemporaryFile() as env_file:  # unlinked, so that no key stays on disk
        if host_options.dotenv:
            env_file.write(_convert_to_env_file(expand_user_path(host_options.dotenv)))
            env_file.seek(0)
            os.set_inheritable(env_file.fileno(), True)
            command.append(f"--env-file=/dev/fd/{env_file.fileno()}")
        # The local image is never published, so a registry image of that name is untrusted.
        command += ["--", image] if image else ["--pull=never", "--", LOCAL_IMAGE]
        os.execv(docker, [*command, *agent_argv])


def _parse_host_options(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Return (the options that name host paths, the remaining arguments for the agent)."""
    parser = argparse.ArgumentParser("travis234", add_help=False, allow_abbrev=False)
    parser.add_argument("--cwd", default=".")
    parser.add_argument("--dotenv")
    separator_index = argv.index("--") if "--" in argv else len(argv)
    host_options, agent_argv = parser.parse_known_args(argv[:separator_index])
    return host_options, [*agent_argv, *argv[separator_index:]]


def _build_readonly_mounts(workspace: Path) -> list[str]:
    """Return flags that protect the files that git or Travis would later execute on the host."""
    git_directory = workspace / ".git"
    directories, names, flags = [workspace / PROJECT_CONFIG_DIRECTORY], [".git"], []
    if git_directory.is_dir() and git_directory == git_directory.resolve():
        directories.append(git_directory / "hooks")
        names = [".git/config", ".git/hooks"]
        # A mount point cannot be renamed, so the agent cannot replace .git.
        flags.append(_format_mount_flag(git_directory, git_directory))
    for directory in directories:
        with suppress(OSError):  # then the agent cannot create it either
            directory.mkdir()
    for name in (*names, PROJECT_CONFIG_DIRECTORY, ".mcp.json"):
        path = workspace / name
        if path.exists() and path == path.resolve():  # mounting a symlink would expose its target
            flags.append(f"{_format_mount_flag(path, path)},readonly")
    return flags


def _format_mount_flag(source: Path, target: Path | str) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerow(["type=bind", f"source={source}", f"target={target}"])
    return "--mount=" + buffer.getvalue().removesuffix("\r\n")


def _convert_to_env_file(dotenv_path: Path) -> bytes:
    """Return the .env file in Docker's --env-file format.

    Docker would keep the quotes of a value, and take the value of a bare name from the host.
    """
    values = dotenv_values(stream=io.StringIO(read_config(dotenv_path)), interpolate=False)
    if multiline_names := [name for name, value in values.items() if value and "\n" in value]:
        raise TravisError(
            ErrorCode.INVALID_FILE, f"{dotenv_path}: Docker needs {multiline_names[0]} on one line."
        )
    return "".join(f"{name}={value}\n" for name, value in values.items() if value).encode()
