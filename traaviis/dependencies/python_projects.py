"""Detect the package manager and the commands of a Python project."""

import configparser
import posixpath
import re
import shlex
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import field

from travis.traaviis.dependencies import managers
from travis.traaviis.dependencies.managers import PackageManager
from travis.traaviis.dependencies.source_tree import DetectedProject, SourceTree

# The first of these that a project has, as an extra, a group or a requirements file, is installed.
_TEST_GROUP_NAMES = ("test", "tests", "testing")
_DEVELOPMENT_GROUP_NAMES = ("dev", "develop", "development")
_TEST_FILE_PATTERN = r"(.*/)?(test_[^/]*|[^/]*_test|tests?)\.py"
_CONFIG_FILE_PATTERN = (
    r"pyproject\.toml|setup\.(py|cfg)|tox\.ini|noxfile\.py|Makefile|[^/]*requirements[^/]*\.txt"
    r"|requirements/[^/]+"
)
# A name with extras, versions and markers, but no path or URL.
_NAMED_REQUIREMENT_PATTERN = re.compile(r"[A-Za-z0-9][\w.-]*(\[[\w, .-]+\])? *([<>=!~;(][^@/{}]*)?")
_MAX_INSPECTED_TEST_FILES = 5


class _ProjectTable(msgspec.Struct, rename="kebab"):
    dependencies: list[str] = []
    optional_dependencies: dict[str, list[str]] = {}


class _PoetryGroup(msgspec.Struct):
    optional: bool = False


class _PoetryTable(msgspec.Struct):
    extras: dict[str, Any] = {}
    group: dict[str, _PoetryGroup] = {}


class _ToolTable(msgspec.Struct):
    poetry: _PoetryTable | None = None
    uv: dict[str, Any] = {}


class _Pyproject(msgspec.Struct, rename="kebab"):
    project: _ProjectTable | None = None
    dependency_groups: dict[str, list[str | dict[str, str]]] = {}
    tool: _ToolTable = field(default_factory=_ToolTable)

    @property
    def extras(self) -> dict[str, list[str]]:
        return self.project.optional_dependencies if self.project else {}


def detect_python_project(tree: SourceTree) -> DetectedProject:
    pyproject = tree.parse_manifest("pyproject.toml", _Pyproject)
    manager, test_command = _select_manager(tree, pyproject), _build_test_command(tree)
    needs_pytest = "pytest" in test_command
    if manager is managers.PIP:
        install_commands, download_command = _build_pip_commands(tree, pyproject, needs_pytest)
    else:
        options = "".join(f" {option}" for option in _list_selection_options(manager, pyproject))
        install_commands = [command + options for command in tree.list_install_commands(manager)]
        if manager is managers.POETRY and not tree.has_lockfile(manager):
            install_commands = [manager.locked_install + options]  # it creates the lockfile
        download_command = f"{install_commands[0]} {manager.download_options}"
        declarations = tree.read_text("pyproject.toml") + tree.read_text(manager.lockfiles[0])
        if needs_pytest and not re.search(r"""(?m)(^|["'])pytest\b""", declarations):
            pip = "uv pip" if manager is managers.UV else "poetry run pip"
            install_commands = [
                f"{command} && {pip} install pytest" for command in install_commands
            ]
    return DetectedProject(
        directory=tree.directory,
        manager=manager,
        install_commands=install_commands,
        download_command=download_command,
        test_command=test_command,
        local_dependency_paths=list(_iter_local_dependencies(tree, manager)),
    )


def _select_manager(tree: SourceTree, pyproject: _Pyproject) -> PackageManager:
    if manager := tree.find_manager([managers.UV, managers.POETRY]):
        return manager
    if pyproject.tool.poetry:
        return managers.POETRY
    # pip cannot resolve what these keys declare.
    has_uv_keys = pyproject.tool.uv.keys() & {"workspace", "sources", "dev-dependencies"}
    return managers.UV if has_uv_keys else managers.PIP


def _select_groups(names: Collection[str]) -> list[str]:
    """Return those of `names` that hold the test dependencies."""
    test_names = [name for name in _TEST_GROUP_NAMES if name in names]
    return test_names or [name for name in _DEVELOPMENT_GROUP_NAMES if name in names]


def _list_selection_options(manager: PackageManager, pyproject: _Pyproject) -> list[str]:
    """Return the options that add the test dependencies to what `manager` installs by default."""
    if manager is managers.UV:
        groups = [name for name in _select_groups(pyproject.dependency_groups) if name != "dev"]
        options = [f"--extra {name}" for name in _select_groups(pyproject.extras)]
        options += [f"--group {name}" for name in groups]
        return [*options, "--all-packages"] if "workspace" in pyproject.tool.uv else options
    poetry = pyproject.tool.poetry or _PoetryTable()
    groups = [name for name in _select_groups(poetry.group) if poetry.group[name].optional]
    extras = _select_groups({*pyproject.extras, *poetry.extras})
    return [*(f"--extras {name}" for name in extras), *(f"--with {name}" for name in groups)]


def _build_pip_commands(
    tree: SourceTree, pyproject: _Pyproject, needs_pytest: bool
) -> tuple[list[str], str]:
    """Return (the install commands, the download command)."""
    setup_text = tree.read_text("setup.py") + tree.read_text("setup.cfg")
    is_package = bool(pyproject.project or re.search(r"setup\(|(?m:^\[options\])", setup_text))
    setup_extras = re.findall(r"""(?m)^\s*(\w+) *=|["'](\w+)["'] *:""", setup_text)
    has_setup_extras = "extras_require" in setup_text
    extras = _select_groups(
        {*pyproject.extras, *(map("".join, setup_extras) if has_setup_extras else ())}
    )
    requirements = [
        *_expand_group(pyproject, name, ()) for name in _select_groups(pyproject.dependency_groups)
    ]
    files = _select_requirements_files(tree)
    if not (is_package or requirements or files):
        return [], ""
    if not (requirements or extras or set(files) - {"requirements.txt"}):
        requirements = _read_tox_requirements(tree)
    requirements += ["pytest"] if needs_pytest else []
    args = [*("-r", path) for path in files] + list(dict.fromkeys(requirements))
    named_requirements = [
        *requirements,
        *[*pyproject.extras.get(name, ()) for name in extras],
        *(pyproject.project.dependencies if pyproject.project else ()),
        *[*_list_named_requirements(tree.read_text(path)) for path in files],
    ]
    install = managers.PIP.unlocked_install
    download_args = filter(_NAMED_REQUIREMENT_PATTERN.fullmatch, named_requirements)
    download_command = f"{install} {managers.PIP.download_options} {shlex.join(download_args)}"
    if is_package:
        args[:0] = ["-e", f".[{','.join(extras)}]" if extras else "."]
    return [f"{install} {shlex.join(args)}"], download_command


def _expand_group(pyproject: _Pyproject, name: str, parent_names: tuple[str, ...]) -> Iterator[str]:
    for entry in () if name in parent_names else pyproject.dependency_groups.get(name, ()):
        if isinstance(entry, str):
            yield entry
        else:
            included_name = entry.get("include-group", "")
            yield from _expand_group(pyproject, included_name, (*parent_names, name))


def _select_requirements_files(tree: SourceTree) -> list[str]:
    """Return the file of the runtime requirements and those of the test requirements."""
    paths_by_group = {
        re.sub(r"requirements|\.txt$|[/_.-]", "", path): path
        for path in tree.find_paths(r"([\w-]+[/_.-])?requirements([/_.-]\w+)?\.txt")
    }
    groups = ["", "base", *_select_groups(paths_by_group)]
    return [paths_by_group[group] for group in groups if group in paths_by_group]


def _list_named_requirements(text: str) -> list[str]:
    lines = (re.sub(r"(^|\s)(#|--hash|\\$).*", "", line).strip() for line in text.splitlines())
    return list(filter(_NAMED_REQUIREMENT_PATTERN.fullmatch, lines))


def _read_tox_requirements(tree: SourceTree) -> list[str]:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    with suppress(configparser.Error):  # tox.ini is only a hint
        parser.read_string(tree.read_text("tox.ini"))
    return _list_named_requirements(parser.get("testenv", "deps", fallback=""))


def _iter_local_dependencies(tree: SourceTree, manager: PackageManager) -> Iterator[str]:
    for name in manager.lockfiles:
        pattern = r'source = \{ (?:directory|path) = "(.+?)"|(?m:^url = "([^:"]+)"$)'
        yield from map("".join, re.findall(pattern, tree.read_text(name)))
    for path in _select_requirements_files(tree) if manager is managers.PIP else ():
        for option, name in re.findall(r"(?m)^(-[rc] *|(?=\.+/))([^\s\[]+)", tree.read_text(path)):
            yield posixpath.join(posixpath.dirname(path), name) if option else name


def _build_test_command(tree: SourceTree) -> str:
    test_paths = tree.find_paths(_TEST_FILE_PATTERN)
    if tree.find_paths(r"\.?pytest\.(ini|toml)|(.*/)?conftest\.py") or any(
        "pytest" in tree.read_text(path) for path in tree.find_paths(_CONFIG_FILE_PATTERN)
    ):
        has_tests = test_paths or tree.find_paths(r"(.*/)?tests?/.*\.py")
        return "python -m pytest" if has_tests else ""
    if not test_paths:
        return ""
    if "manage.py" in tree.content_ids:
        return "python manage.py test"
    texts = map(tree.read_text, test_paths[:_MAX_INSPECTED_TEST_FILES])
    if not all(
        "unittest" in text and "pytest" not in text and "\ndef test" not in text for text in texts
    ):
        return "python -m pytest"
    directory = test_paths[0].rpartition("/")[0].partition("/")[0]
    if not directory or f"{directory}/__init__.py" in tree.content_ids:
        return "python -m unittest"
    return f"python -m unittest discover -s {shlex.quote(directory)}"
