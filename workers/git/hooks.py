"""Run the user's `pre-commit` and `commit-msg` hooks on a worker's commit, in its sandbox.

The hooks run in the worktree, where the project's dependencies are. They see the whole work as
staged changes on the base. Meanwhile the hooks and their configuration are the base's version.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import trio

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.git import (
    Repository,
    get_git_common_directory,
    get_inherited_environment,
    run_git,
    split_nul_paths,
    try_run_git,
)
from travis.supervisor import process
from travis.workers.git import commits, snapshots

_HOOK_NAMES = ("pre-commit", "commit-msg")
# The files in a project's root from which hook managers read what to run.
_CONFIG_NAME = re.compile(
    r"\.pre-commit-config\.ya?ml|prek\.toml|\.?lefthook(-local)?\.\w+|\.overcommit\.yml|\.gitlint"
    r"|\.(lintstaged|commitlint)rc(\.\w+)?|(lint-staged|commitlint)\.config\.\w+"
)
# Husky generates this untracked directory, whose scripts call the tracked ones in its parent.
_LAUNCHER_DIRECTORY_NAME = "_"
_RUNNABLE_MODES = ("100755", "120000")
_MAX_OUTPUT_BYTES = 4000
_MAX_MESSAGE_BYTES = 2**20


class Hooks(NamedTuple):
    programs: Mapping[str, Path]  # by hook name
    project_paths: Sequence[str] = ()  # the project's files and directories that define them
    launcher_path: str | None = None  # Husky's directory, relative to the user's checkout


def get_hooks_directory(root: Path, user_config: Mapping[str, str]) -> Path:
    """Return the directory in which git looks for the hooks of the checkout `root`."""
    if configured_path := user_config.get("core.hookspath"):
        return root / os.path.expanduser(configured_path)
    return get_git_common_directory(root) / "hooks"


def find_hooks(root: Path, hooks_directory: Path, base: str, worktree: Path) -> Hooks:
    """Return the hooks that a commit on `base` must pass, with their paths for `worktree`."""

    def get_project_path(path: Path) -> Path | None:
        path = Path(os.path.realpath(path))
        is_in_project = path.is_relative_to(root) and not path.is_relative_to(root / ".git")
        return path.relative_to(root) if is_in_project else None

    programs, project_paths, launcher_path = {}, [], None
    if (directory := get_project_path(hooks_directory)) and directory.parts:
        is_launcher = directory.name == _LAUNCHER_DIRECTORY_NAME and len(directory.parts) > 1
        directory = directory.parent if is_launcher else directory
        project_paths.append(str(directory))
        if (root / directory / _LAUNCHER_DIRECTORY_NAME).is_dir():
            launcher_path = str(directory / _LAUNCHER_DIRECTORY_NAME)
    for name in _HOOK_NAMES:
        program = hooks_directory / name
        path = get_project_path(program)
        if path and (mode := _get_mode(root, base, path)):
            if mode in _RUNNABLE_MODES:
                programs[name] = worktree / path
                project_paths.append(str(path))
        elif not (program.is_file() and os.access(program, os.X_OK)):
            continue
        elif path and str(path.parent) == launcher_path:
            programs[name] = worktree / path
        elif not (path and _get_mode(root, "HEAD", path)):  # else it was added after the base
            programs[name] = program
    return Hooks(programs, project_paths, launcher_path)


def _get_mode(root: Path, revision: str, path: Path) -> str:
    """Return the mode of `path` in `revision`, or "" if it has no such path."""
    return run_git(root, "ls-tree", revision, "--", str(path)).partition(" ")[0]


class HookRunner(NamedTuple):
    """Runs hooks inside `stage_work`. A refusal raises `hook_refused`."""

    repository: Repository
    hooks: Hooks
    index_env: Mapping[str, str]
    timeout_seconds: float

    def run_pre_commit(self) -> None:
        if program := self.hooks.programs.get("pre-commit"):
            self.run_program("The pre-commit hook refuses the work", str(program))

    def run_commit_msg(self, message: bytes) -> bytes:
        """Return `message` as the hook leaves it."""
        if not (program := self.hooks.programs.get("commit-msg")):
            return message
        assert self.repository.git_directory
        # The worker can create links and pipes there, so the file is never opened through one.
        path = self.repository.git_directory / "COMMIT_EDITMSG"
        path.unlink(missing_ok=True)
        with path.open("xb") as file:
            file.write(message)
        subject = message.decode(errors="replace").partition("\n")[0]
        self.run_program(
            f'The commit-msg hook refuses the message "{subject}". Report another title, or commit '
            "the work yourself, rewording any commit with that message",
            *(str(program), str(path)),
        )
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as edited_file:
            return edited_file.read(_MAX_MESSAGE_BYTES) or message

    def run_program(self, failure_text: str, *argv: str) -> None:
        """Run `argv` in the sandbox. Call this in a thread that trio started."""
        repository, output = self.repository, process.TailBuffer(_MAX_OUTPUT_BYTES)
        argv = ("/bin/sh", "-c", '"$@"', "sh", *argv)  # like git, it runs a script without `#!`
        run_process = partial(
            process.run_process,
            repository.wrap_command(argv) if repository.wrap_command else argv,
            cwd=repository.cwd,
            env={**get_inherited_environment(repository), **self.index_env, "GIT_EDITOR": ":"},
            stdout=output,
            timeout=self.timeout_seconds,
        )
        result = trio.from_thread.run(run_process)
        if result.exit_code:
            status = (
                f"timed out after {self.timeout_seconds:g} s"
                if result.timed_out
                else f"exited {result.exit_code}"
            )
            raise TravisError(
                ErrorCode.HOOK_REFUSED,
                f"{failure_text}. It {status}:\n{output.get_redacted_text().strip()}",
            )


@contextmanager
def stage_work(runner: HookRunner, root: Path, base: str, commit: str) -> Iterator[None]:
    """Show `commit` as staged on `base`, with the base's hooks, until the block ends.

    The worker's branch and its own index do not change.
    """
    repository, hooks, env = runner.repository, runner.hooks, runner.index_env
    hook_paths = _list_hook_paths(root, hooks, base, commit)
    head_ref = try_run_git(repository, "symbolic-ref", "--quiet", "HEAD")
    head = run_git(repository, "rev-parse", "HEAD")
    restore_args = ("--staged", "--worktree", "--ignore-skip-worktree-bits")
    snapshots.reset_index(repository, commit, env)
    run_git(repository, "update-ref", "--no-deref", "HEAD", base)
    try:
        commits.restore_paths(repository, base, hook_paths, *restore_args, env=env)
        try:
            if hooks.launcher_path:
                runner.run_program(
                    "Husky's scripts cannot be copied to the worktree",
                    *("sh", "-c", 'rm -rf "$2" && mkdir -p "$2" && cp -R "$1/." "$2"', "sh"),
                    *(str(root / hooks.launcher_path), hooks.launcher_path),
                )
            yield
        finally:
            commits.restore_paths(repository, commit, hook_paths, *restore_args, env=env)
    finally:
        if head_ref:
            run_git(repository, "symbolic-ref", "HEAD", head_ref)
        else:
            run_git(repository, "update-ref", "--no-deref", "HEAD", head)


def _list_hook_paths(root: Path, hooks: Hooks, *revisions: str) -> list[str]:
    """Return the files that define `hooks` in any of `revisions`."""
    paths: set[str] = set()
    for revision in revisions:
        list_args = ("ls-tree", "-z", "--name-only", revision)
        paths.update(filter(_CONFIG_NAME.fullmatch, split_nul_paths(run_git(root, *list_args))))
        if hooks.project_paths:
            paths.update(
                split_nul_paths(run_git(root, *list_args, "-r", "--", *hooks.project_paths))
            )
    return sorted(paths)
