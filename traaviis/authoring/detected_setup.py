"""Detect the test command and the setup command of a task from its subject."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from travis.traaviis.dependencies import managers
from travis.traaviis.dependencies.projects import (
    detect_projects,
    is_needed_by_checks,
    list_test_commands,
)
from travis.traaviis.dependencies.source_tree import DetectedProject, SourceTree
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.storage.safe_paths import try_read_member


class TaskCommands(NamedTuple):
    test: str
    setup: str
    test_variables: dict[str, str]


def detect_task_commands(
    subject_directory: Path, paths: Sequence[str], test: str | None, setup: str | None
) -> TaskCommands:
    """Return `test` and `setup`, with the project's own command for each one that is not given.

    `paths` are the subject's files. An empty `setup` installs nothing.
    """
    tree = SourceTree(dict.fromkeys(paths, ""), partial(try_read_member, subject_directory))
    projects = detect_projects(tree) if not test or setup is None else []
    test = test or _join_commands(list_test_commands(tree, projects, is_installed=setup is None))
    if not test:
        problem = next((p.problem for p in projects if p.problem), "No test command was detected.")
        raise Refusal(RefusalCode.TESTS_CANNOT_RUN, f"{problem} Pass --test CMD.")
    if setup is not None:
        return TaskCommands(test, setup, {})
    projects = [p for p in projects if p.install_commands and is_needed_by_checks(tree, p, [test])]
    test_variables = {**project.manager.variables for project in projects}
    if any(project.manager is managers.UV for project in projects):
        test_variables["UV_NO_SYNC"] = "1"  # the tests have no network
    setup = _join_commands([_build_setup_command(tree, project) for project in projects])
    return TaskCommands(test, setup, test_variables)


def _build_setup_command(tree: SourceTree, project: DetectedProject) -> str:
    variables = dict(project.manager.variables)
    manifest_text = tree.get_subtree(project.directory).read_text("pyproject.toml")
    if any(name in manifest_text for name in ("setuptools_scm", "setuptools-scm", "hatch-vcs")):
        variables["SETUPTOOLS_SCM_PRETEND_VERSION"] = "0.0.0"  # a subject has no git history
    exports = [f"export {name}={value}" for name, value in variables.items()]
    command = _join_commands(project.install_commands, "||")
    return project.format_command(_join_commands([*exports, command]))


def _join_commands(commands: Sequence[str], operator: str = "&&") -> str:
    if len(commands) == 1:
        return commands[0]
    return f" {operator} ".join(f"({c})" if "&&" in c or "||" in c else c for c in commands)
