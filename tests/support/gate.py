"""Run the gate on a commit, without a worker or a conductor."""

import os
import subprocess

from support import BIN_DIRECTORY, commit_files, make_repo, run_git
from support.commands import get_forked_pytest_directory
from travis.mailbox.records import Task, TaskDefinition
from travis.workers.config import OrchestrationSettings
from travis.workers.gate.config import GateConfig
from travis.workers.gate.verifier import verify_commit


def make_gate_config(repo, *checks, **overrides):
    # The plugins of this suite would triple the start-up time of each check.
    env = os.environ | {
        "PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        # Each run would otherwise analyze the standard library's stubs again.
        "MYPY_CACHE_DIR": str(repo.parent / "mypy-cache"),
    }
    if any("--cov" in check for check in checks):
        env["PYTEST_PLUGINS"] = "pytest_cov.plugin"
    if any("pytest" in check or "make" in check for check in checks) and not overrides.get(
        "sandbox_level"
    ):
        env["PATH"] = f"{get_forked_pytest_directory()}{os.pathsep}{env['PATH']}"
    defaults = {
        "settings": OrchestrationSettings(mutation_seconds=0),
        "timeout_seconds": 120,
        "env": env,
    }
    return GateConfig(
        repository=str(repo),
        scratch_directory=repo.parent / "scratch",
        checks=checks,
        **(defaults | overrides),
    )


def make_task(base, owned_paths=(".",)):
    definition = TaskDefinition(objective="x", ownership={"ownedPaths": list(owned_paths)})
    return Task(id="t", run_id="r", name="t", definition=definition, base=base)


def commit_edit(directory, files, edit):
    """Return a repository with `files`, its task, and the commit of `edit` in a worktree.

    `edit` is a shell command, or the files to write.
    """
    repo, worktree = make_repo(directory / "project", files), directory / "worktree"
    task = make_task(run_git(repo, "rev-parse", "HEAD"))
    run_git(repo, "worktree", "add", "--quiet", "-b", "work", str(worktree))
    if isinstance(edit, str):
        env = make_gate_config(repo).env | {"RUFF_NO_CACHE": "true"}
        subprocess.run(["bash", "-c", edit], cwd=worktree, env=env, check=True)
    return repo, task, commit_files(worktree, {} if isinstance(edit, str) else edit)


async def verify_edit(directory, files, edit, *checks, claims=None, **overrides):
    """Return the gate's findings for `edit`. See `commit_edit`."""
    repo, task, commit = commit_edit(directory, files, edit)
    gate_config = make_gate_config(repo, *checks, **overrides)
    return await verify_commit(gate_config, task, commit, str(directory / "worktree"), True, claims)
