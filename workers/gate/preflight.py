"""Reject a check that the gate could never run, before the first model request."""

import os
import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import read_json_config
from travis.git import try_run_git
from travis.mailbox.records import LaunchConfig
from travis.redact import process_redactor, redact_registered_secrets
from travis.workers.config import OrchestrationSettings, get_sandbox_level
from travis.workers.dependencies.config import DEPENDENCY_DIRECTORIES
lazy from travis.supervisor.shell import SHELL

_PATH_TOKEN_PATTERN = re.compile(r"(?<![\w./$'\"-])[\w.][\w./-]*/[\w./-]+")
# Characters that a command can gain when it is copied from a web page or a terminal.
_INVISIBLE_CHARACTER_PATTERN = re.compile("[\0\x1b\xa0\u200b\ufeff]")
_ISOLATED_PYTHON_PATTERN = re.compile(
    r"\bpython[\d.]*(?: +-[XW] *\S+| +-[bBOPsSu]+)* +-[bBOPsSu]*[IE]|\benv +-i\b"
)
_ABSOLUTE_PATH_PATTERN = re.compile(r"""["'](/[^"'\n]+)["']|(?<![\w.$)}])(~?/[^\s"';&|<>():,]+)""")
_PACKAGE_SCRIPT_PATTERN = re.compile(r"(?:npm|pnpm|yarn|bun(?= run)) (?:run )?([\w:-]+)")
_TYPE_COMMAND = 'type -- "$0" >/dev/null'
_PROGRAM_PATTERN = re.compile(r"\s*(?:\w+=\S*\s+)*([\w./+-]+)(?:\s|$)")


def _find_command_problem(
    command: str, settings: OrchestrationSettings, launch: LaunchConfig | None
) -> str | None:
    if not command.strip():
        return "is empty"
    if process_redactor.contains_secret(command):
        return "contains a secret, and checks are stored. Write $NAME, and add `--pass-env NAME`"
    if invisible_match := _INVISIBLE_CHARACTER_PATTERN.search(command):
        return f"has the invisible character {invisible_match[0]!a}. Type it again"
    if _ISOLATED_PYTHON_PATTERN.search(command) and not get_sandbox_level(launch, settings):
        return (
            "ignores PYTHONPATH, so without the sandbox it could test your checkout in place of "
            "the worker's. Leave out -I, -E or `env -i`"
        )
    if syntax_error := _get_shell_error("-n", "-c", command):
        return f"is not a valid shell command: {syntax_error}"
    return None


def prepare_check_command(
    command: str,
    root: Path,
    working_directory: Path,
    base: str,
    settings: OrchestrationSettings,
    launch: LaunchConfig | None = None,
    installed_directories: Sequence[Path] = (),
) -> str:
    """Return `command`, typed in `working_directory`, in the form to run from a checkout's root.

    `installed_directories` are those under `root` in which each checkout gets installed programs.
    """

    def make_error(problem: str) -> TravisError:
        return TravisError(
            ErrorCode.INVALID_CHECK, redact_registered_secrets(f"The check `{command}` {problem}.")
        )

    def is_committed(path: Path) -> bool:
        relative_path = os.path.relpath(path, root).removesuffix(".")
        return try_run_git(root, "cat-file", "-e", f"{base}:{relative_path}") is not None

    if command_problem := _find_command_problem(command, settings, launch):
        raise make_error(command_problem)
    for path_suffix in re.findall(rf"{re.escape(str(root))}(/[^\s'\";&|)]*|(?![\w.-]))", command):
        if is_committed(Path(f"{root}{path_suffix}")):
            raise make_error("names your own checkout. Use a path from the project's root")
    # `settings.setup` may install the program, so then a missing one is not an error.
    # On a cluster, each machine looks for the program itself.
    if not (settings.setup or (launch and launch.scheduler)):
        command = _PATH_TOKEN_PATTERN.sub(
            lambda token_match: _resolve_virtualenv_path(
                token_match[0], root, working_directory, installed_directories
            ),
            command,
        )
        program = program_match[1] if (program_match := _PROGRAM_PATTERN.match(command)) else ":"
        if installed_directories:
            pass  # the worker calls `find_missing_first_program` after the install
        elif "/" not in program or program.startswith("/"):
            if _get_shell_error("-c", _TYPE_COMMAND, program):
                raise make_error(f"cannot start: {program} is not installed, or not on PATH")
        elif (working_directory / program).exists() and not (
            settings.copy or is_committed(working_directory / program)
        ):
            raise make_error(f"cannot start in a clean checkout: {program} is not committed")
    if working_directory == root:
        return command
    return f"cd {shlex.quote(working_directory.relative_to(root).as_posix())} || exit; {command}"


def find_missing_first_program(check: str, directory: Path, env: Mapping[str, str]) -> str | None:
    """Return the program that `check` or its package script starts with, if it is not on PATH.

    `directory` is a checkout that has its dependencies, and `env` is that of its commands.
    """
    commands = [check]
    # Yarn's Plug'n'Play runs programs that are in no directory.
    if (match := _PACKAGE_SCRIPT_PATTERN.fullmatch(check)) and not (
        directory / ".pnp.cjs"
    ).exists():
        with suppress(TravisError, LookupError, TypeError):
            commands.append(str(read_json_config(directory / "package.json")["scripts"][match[1]]))
    for program_match in filter(None, map(_PROGRAM_PATTERN.match, commands)):
        program = program_match[1]
        if "/" not in program and _get_shell_error("-c", _TYPE_COMMAND, program, env=env):
            return program
    return None


def find_revealing_paths(
    hidden_checks: Sequence[str],
    visible_checks: Sequence[str],
    plan_path: Path | None,
    root: Path,
    base: str,
) -> list[str]:
    """Return the paths that would reveal `hidden_checks` to a worker in the strict sandbox.

    These are `plan_path`, and the paths in the checkout `root` that only the hidden checks name.
    Raise `invalid_check` if the commit `base` contains a plan file with hidden checks.
    """
    paths = _find_named_paths(hidden_checks, root) - _find_named_paths(visible_checks, root)
    if plan_path and (plan_path := plan_path.resolve()).is_relative_to(root):
        relative_path = plan_path.relative_to(root)
        if "hidden_checks" in (try_run_git(root, "show", f"{base}:{relative_path}") or ""):
            raise TravisError(
                ErrorCode.INVALID_CHECK,
                f"{relative_path} has `hidden_checks` and is committed, so every worker can read "
                "it. Keep that plan out of git.",
            )
        paths.add(plan_path)
    return sorted(map(str, paths))


def _find_named_paths(commands: Sequence[str], root: Path) -> set[Path]:
    """Return the existing paths below `root` that `commands` name in absolute form."""
    tokens = [*_ABSOLUTE_PATH_PATTERN.findall(command) for command in commands]
    paths = {Path(os.path.expanduser(quoted or bare)).resolve() for quoted, bare in tokens}
    return {
        path
        for path in paths
        if root in path.parents
        and path.exists()
        and set(path.relative_to(root).parts).isdisjoint(DEPENDENCY_DIRECTORIES)
    }


def _get_shell_error(*args: str, env: Mapping[str, str] | None = None) -> str:
    """Run the shell with `args`, and return its error output if it fails."""
    result = subprocess.run(
        [SHELL, *args], env=env, capture_output=True, text=True, errors="replace"
    )
    return (result.stderr.strip() or "it failed") if result.returncode else ""


def _resolve_virtualenv_path(
    token: str, root: Path, working_directory: Path, installed_directories: Sequence[Path]
) -> str:
    """Make a path into a virtual environment absolute, if the clean checkout will not have it."""
    path = Path(os.path.normpath(working_directory / token))
    if path.parent in installed_directories:
        return token
    parents = path.relative_to(root).parents if path.is_relative_to(root) else ()
    is_in_virtualenv = any((root / parent / "pyvenv.cfg").exists() for parent in parents)
    return shlex.quote(str(path)) if is_in_virtualenv else token
