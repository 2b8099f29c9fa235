"""Detect the projects in a source tree, their test commands and the inputs of their installs."""

import os
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from travis.errors import TravisError
from travis.traaviis.dependencies import managers
from travis.traaviis.dependencies.manifest_paths import (
    MAKEFILE_NAMES,
    MANIFEST_NAMES,
    is_project_directory,
)
from travis.traaviis.dependencies.node_projects import detect_node_project
from travis.traaviis.dependencies.python_projects import detect_python_project
from travis.traaviis.dependencies.source_tree import DetectedProject, SourceTree
from travis.traaviis.verification.shell_parser import find_invocations

MAX_PROJECTS = 12


def _detect_cargo_project(tree: SourceTree) -> DetectedProject:
    manager, manifest = managers.CARGO, tree.parse_manifest("Cargo.toml", dict)
    is_workspace = "workspace" in manifest
    has_dependencies = is_workspace or re.search(
        r"dependencies\.|dependencies\]\s*[^\s\[]", tree.read_text("Cargo.toml")
    )
    install_commands = tree.list_install_commands(manager) if has_dependencies else []
    return DetectedProject(
        directory=tree.directory,
        manager=manager,
        install_commands=install_commands,
        download_command=manager.unlocked_install,
        test_command=manager.workspace_test_command if is_workspace else manager.test_command,
    )


def _detect_go_project(tree: SourceTree) -> DetectedProject:
    manager = managers.GO_MODULES
    is_vendored = "vendor/modules.txt" in tree.content_ids
    has_dependencies = not is_vendored and re.search(r"(?m)^require\b", tree.read_text("go.mod"))
    return DetectedProject(
        directory=tree.directory,
        manager=manager,
        install_commands=[manager.unlocked_install] if has_dependencies else [],
        download_command=manager.unlocked_install,
        test_command=manager.test_command if tree.find_paths(r".*_test\.go") else "",
    )


# Each language has its default manager, and the function that detects its projects.
_DETECTORS: Sequence[tuple[managers.PackageManager, Callable[[SourceTree], DetectedProject]]] = (
    (managers.PIP, detect_python_project),
    (managers.NPM, detect_node_project),
    (managers.CARGO, _detect_cargo_project),
    (managers.GO_MODULES, _detect_go_project),
)


def detect_projects(tree: SourceTree) -> list[DetectedProject]:
    """Return up to `MAX_PROJECTS` projects, outermost first. A workspace is one project."""
    projects: list[DetectedProject] = []
    for default_manager, detect_project in _DETECTORS:
        language = default_manager.language
        language_projects: list[DetectedProject] = []
        lockfiles = [*m.lockfiles for m in managers.PACKAGE_MANAGERS if m.language is language]
        directories = {
            directory
            for directory, name in map(posixpath.split, tree.content_ids)
            if name in MANIFEST_NAMES[language.name] and is_project_directory(directory)
        }
        for directory in sorted(directories, key=_get_directory_order):
            is_independent = language is managers.GO or any(
                posixpath.join(directory, name) in tree.content_ids for name in lockfiles
            )
            is_member = not is_independent and any(
                project.install_commands
                and project.has_members
                and _contains_directory(project, directory)
                for project in language_projects
            )
            if is_member or len(language_projects) == MAX_PROJECTS:
                continue
            manifest_paths = (posixpath.join(directory, n) for n in MANIFEST_NAMES[language.name])
            if all(tree.read_file(path) is None for path in manifest_paths):
                continue  # it is outside a sparse checkout
            try:
                project = detect_project(tree.get_subtree(directory))
            except TravisError as error:
                project = DetectedProject(
                    directory=directory, manager=default_manager, problem=error.message
                )
            if project.install_commands or project.test_command or project.problem:
                language_projects.append(project)
        projects += language_projects
    projects.sort(key=lambda project: _get_directory_order(project.directory))
    return projects[:MAX_PROJECTS]


def _get_directory_order(directory: str) -> tuple[int, str]:
    return len(Path(directory).parts), directory


def _contains_directory(project: DetectedProject, directory: str) -> bool:
    return Path(directory).is_relative_to(project.directory)


def list_test_commands(
    tree: SourceTree, projects: Sequence[DetectedProject], is_installed: bool = True
) -> list[str]:
    """Return the commands that run the tests of `projects`, from the repository's root.

    `is_installed` is False if the projects' own install commands are not used.
    """
    tested_projects: list[DetectedProject] = []
    commands = []
    for project in projects:
        command, language = project.test_command, project.language
        # `go test ./...` stops at a nested module. Other commands are taken to cover theirs.
        is_covered = language is not managers.GO and any(
            other.language is language and _contains_directory(other, project.directory)
            for other in tested_projects
        )
        if not command or is_covered:
            continue
        if language is managers.PYTHON:
            if not (is_installed and project.install_commands):
                command = project.manager.run_prefix + command.replace("python", "python3", 1)
            elif project.directory:  # PATH may start with another project's environment
                command = f"{language.bin_directory}/{command}"
        tested_projects.append(project)
        commands.append(project.format_command(command))
    if not commands and any(
        re.search(r"(?m)^test *:(?!=)", tree.read_text(name)) for name in MAKEFILE_NAMES
    ):
        return ["make test"]
    return commands


def get_install_inputs(tree: SourceTree, project: DetectedProject) -> dict[str, str]:
    """Return the content id of each file that the install of `project` depends on, by path."""
    subtree = tree.get_subtree(project.directory)
    paths = [
        posixpath.join(project.directory, path)
        for path in subtree.find_paths(project.language.input_pattern)
    ]
    for relative_path in project.local_dependency_paths:
        path = posixpath.normpath(posixpath.join(project.directory, relative_path))
        if not Path(project.directory).is_relative_to(path):
            paths += tree.find_paths(f"{re.escape(path)}(/.*)?")
    return {path: tree.content_ids[path] for path in sorted(paths)}


def is_needed_by_checks(tree: SourceTree, project: DetectedProject, checks: Sequence[str]) -> bool:
    """Return whether one of `checks` starts a program that needs the dependencies of `project`."""
    return any(
        re.fullmatch(project.language.program_pattern, invocation.program)
        and (not project.directory or any(project.directory in check for check in checks))
        for invocation in find_invocations(checks, tree.read_file)
    )


def build_project_variables(
    projects: Sequence[DetectedProject], checkout_directory: Path, env: Mapping[str, str]
) -> dict[str, str]:
    """Return the variables with which commands use the installed dependencies of `projects`."""
    variables: dict[str, str] = {}
    for project in reversed([project for project in projects if project.install_commands]):
        variables |= project.manager.variables
        if not project.language.bin_directory:
            continue
        bin_directory = checkout_directory / project.directory / project.language.bin_directory
        search_path = variables.get("PATH") or env.get("PATH", os.defpath)
        variables["PATH"] = f"{bin_directory}{os.pathsep}{search_path}"
        if project.language is managers.PYTHON:
            variables["VIRTUAL_ENV"] = str(bin_directory.parent)
            if "UV_PROJECT_ENVIRONMENT" in env:
                variables["UV_PROJECT_ENVIRONMENT"] = ".venv"
    return variables
