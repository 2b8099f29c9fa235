"""Detect the package manager and the commands of a Node project."""

import posixpath
import re
import shlex
from contextlib import suppress
from typing import Any

import msgspec

from travis.errors import TravisError
from travis.traaviis.dependencies import managers
from travis.traaviis.dependencies.managers import PackageManager
from travis.traaviis.dependencies.manifest_paths import is_project_directory
from travis.traaviis.dependencies.source_tree import DetectedProject, SourceTree

_NODE_MANAGERS = [m for m in managers.PACKAGE_MANAGERS if m.language is managers.NODE]
_TEST_SCRIPT_NAMES = ("test", "test:ci", "test:run", "test:unit")
# The placeholder that `npm init` writes, and a script that never exits.
_UNUSABLE_SCRIPT_PATTERN = re.compile(
    r"no test specified|--watch(All)?(?![\w=-])|vitest (dev|watch)"
)
_INSTALL_SCRIPT_NAMES = ("postinstall", "prepare")


class _PackageJson(msgspec.Struct, rename="camel"):
    scripts: dict[str, Any] | None = None
    dependencies: Any = None
    dev_dependencies: Any = None
    optional_dependencies: Any = None
    peer_dependencies: Any = None
    workspaces: Any = None
    package_manager: str | None = None

    def find_test_script(self) -> str | None:
        for name in _TEST_SCRIPT_NAMES:
            script = str((self.scripts or {}).get(name) or "")
            if script.strip() and not _UNUSABLE_SCRIPT_PATTERN.search(script):
                return name
        return None


def detect_node_project(tree: SourceTree) -> DetectedProject:
    package = tree.parse_manifest("package.json", _PackageJson)
    manager = _select_manager(tree, package)
    is_workspace = bool(package.workspaces) or "pnpm-workspace.yaml" in tree.content_ids
    packages = {"": package} | (_read_members(tree) if is_workspace else {})
    has_dependencies = is_workspace or any(
        (
            package.dependencies,
            package.dev_dependencies,
            package.optional_dependencies,
            package.peer_dependencies,
        )
    )
    # Yarn 2 and later run no script before an install.
    is_install_needed = has_dependencies or manager is managers.YARN_BERRY
    install_commands = tree.list_install_commands(manager) if is_install_needed else []
    return DetectedProject(
        directory=tree.directory,
        manager=manager,
        install_commands=install_commands,
        download_command=" || ".join(f"{c} {manager.download_options}" for c in install_commands),
        prepare_command=_build_prepare_command(manager, packages),
        test_command=_build_test_command(tree, manager, packages),
        has_members=is_workspace,
        local_dependency_paths=[
            posixpath.join(directory, path)
            for directory in packages
            for path in re.findall(
                r'"file:([^"]+)"', tree.read_text(posixpath.join(directory, "package.json"))
            )
        ],
    )


def _select_manager(tree: SourceTree, package: _PackageJson) -> PackageManager:
    program, _, version = (package.package_manager or "").partition("@")
    manager = next((m for m in _NODE_MANAGERS if m.program == program), None)
    manager = manager or tree.find_manager(_NODE_MANAGERS)
    if manager is None:
        return managers.PNPM if "pnpm-workspace.yaml" in tree.content_ids else managers.NPM
    if manager is managers.YARN_CLASSIC and (
        not version.startswith("1.") if version else "\n__metadata:" in tree.read_text("yarn.lock")
    ):
        return managers.YARN_BERRY
    return manager


def _read_members(tree: SourceTree) -> dict[str, _PackageJson]:
    members = {}
    for path in tree.find_paths(r".+/package\.json"):
        if is_project_directory(directory := posixpath.dirname(path)):
            with suppress(TravisError):  # if it is a member, the package manager reports it
                members[directory] = tree.parse_manifest(path, _PackageJson)
    return members


def _build_prepare_command(manager: PackageManager, packages: dict[str, _PackageJson]) -> str:
    return " && ".join(
        f"(cd {shlex.quote(f'./{directory}')} && {manager.program} run {name})"
        for directory, package in reversed(packages.items())  # the root comes last
        for name in _INSTALL_SCRIPT_NAMES
        if name in (package.scripts or {})
    )


def _build_test_command(
    tree: SourceTree, manager: PackageManager, packages: dict[str, _PackageJson]
) -> str:
    if script_name := packages[""].find_test_script():
        is_default = script_name == "test"
        return manager.test_command if is_default else f"{manager.program} run {script_name}"
    if any(package.find_test_script() == "test" for package in packages.values()):
        return manager.workspace_test_command
    if manager is managers.BUN and tree.find_paths(r".*[._](test|spec)\.[cm]?[jt]sx?"):
        return "bun test"
    return ""
