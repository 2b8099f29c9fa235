"""Plan what a handoff installs and runs, and reject what cannot work."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from travis.error_codes import ErrorCode
from travis.errors import TravisError, require
from travis.traaviis.dependencies.projects import (
    detect_projects,
    is_needed_by_checks,
    list_test_commands,
)
from travis.traaviis.dependencies.source_tree import DetectedProject, SourceTree, read_commit_tree
from travis.workers.config import OrchestrationSettings
from travis.workers.dependencies.config import is_install_configured

_CHECK_ADVICE = "Or name a check with --check CMD, or go without one with --no-check."


class ProjectPlan(NamedTuple):
    """What a commit's manifests imply under the user's settings."""

    tree: SourceTree
    projects: Sequence[DetectedProject]
    installed_projects: Sequence[DetectedProject]
    test_commands: Sequence[str]
    may_run_commands: bool  # whether there is a sandbox, or the project is trusted

    def list_install_commands(self) -> list[str]:
        return [
            project.format_command(project.install_commands[0])
            for project in self.installed_projects
            if project.install_commands
        ]

    def list_bin_directories(self, root: Path) -> list[Path]:
        """Return the directories under `root` in which a checkout gets installed programs."""
        return [
            root / project.directory / project.language.bin_directory
            for project in self.installed_projects
            if project.language.bin_directory and self.may_run_commands
        ]

    def require_test_commands(self) -> list[str]:
        """Return `test_commands`, or raise an error that says why they cannot run."""
        for project in self.projects:
            require(
                not project.problem,
                ErrorCode.INVALID_FILE,
                f"{project.problem} Fix it. {_CHECK_ADVICE}",
            )
        require(
            self.may_run_commands or not self.test_commands,
            ErrorCode.UNTRUSTED_PROJECT,
            f"There is no sandbox, so {format_commands(self.test_commands)} would run this "
            "project's code with your permissions. Run `travis234 trust` to allow that. "
            f"{_CHECK_ADVICE}",
        )
        return list(self.test_commands)

    def validate_installs(self, checks: Sequence[str], warn: Callable[[str], object]) -> None:
        """Raise `setup_failed` if a package manager that `checks` need is missing."""
        for project in self.installed_projects:
            if not self.may_run_commands:
                warn("No dependencies are installed without a sandbox, until `travis234 trust`.")
                return
            if project.problem or not (problem := describe_install_problem(project, None)):
                continue
            if is_needed_by_checks(self.tree, project, checks):
                message = f"{problem} Or set `orchestration.setup` to your own install command."
                raise TravisError(ErrorCode.SETUP_FAILED, message)
            warn(problem)


def build_project_plan(
    root: Path, commit: str, settings: OrchestrationSettings, may_run_commands: bool
) -> ProjectPlan:
    tree = read_commit_tree(root, commit)
    projects, is_installed = detect_projects(tree), is_install_configured(settings)
    installed_projects = [p for p in projects if is_installed and (p.install_commands or p.problem)]
    test_commands = list_test_commands(tree, projects, is_installed)
    return ProjectPlan(tree, projects, installed_projects, test_commands, may_run_commands)


def format_commands(commands: Sequence[str]) -> str:
    return ", ".join(f"`{command}`" for command in commands)


def describe_install_problem(project: DetectedProject, search_path: str | None) -> str | None:
    """Return why the install of `project` cannot start, or None."""
    program = project.manager.program
    if project.problem or shutil.which(program, path=search_path):
        return project.problem or None
    location = f"The project in {project.directory}" if project.directory else "This project"
    return f"{location} uses {program}, which is not installed, or not on PATH. Install it."
