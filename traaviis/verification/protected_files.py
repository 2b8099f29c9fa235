"""Find the candidate's changes to tests, check scripts and test configuration.

The strict profile reverts these changes before it runs the tests. The gate derives roles from them.
"""

import json
import posixpath
import re
import tomllib
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

from travis.git import ChangeKind
from travis.json_depth import check_json_depth
from travis.traaviis.verification.shell_parser import (
    FileReader,
    Invocation,
    find_invocations,
    is_shell_script,
)

# Stored format: these values are written to signed verdicts.
ProtectionReason = Literal["test", "check script", "test configuration"]


class ProtectedChange(NamedTuple):
    """A change to revert: restore the base's file, or delete the file if it was added.

    `merged_content` is set for a source file with inline tests. It combines the candidate's code
    with the base's tests, and is written instead of the base's file.
    """

    path: str
    change: ChangeKind
    reason: ProtectionReason
    merged_content: bytes | None = None


_TEST_DIRECTORY = re.compile(
    r"(^|/)(tests?|specs?|e2e|cypress|test[-_]?(data|suite|fixtures|utils)|testFixtures|goldens?"
    r"|(unit|integration|functional|acceptance|android)[-_]?[tT]ests?|Tests|[\w.]+\.Tests?"
    r"|__(tests|snapshots|mocks|fixtures)__)/|^(testing|t)/"
)
_TEST_FILE = re.compile(
    r"test_.*|tests?\.\w+|test-.*\.([cm]?[jt]s|sh|c)|.*[._-](tests?|spec|unittest|cy)\.\w+"
    r"|.*(Tests?|TestCase|Spec|IT)\.(java|kt|scala|groovy|cs|swift|php)|Test[A-Z]\w*\.java"
    r"|.*\.(snap|ambr|golden|bats|feature)|.*\.approved\.\w+"
)
_DOCUMENTATION_OR_SCHEMA = re.compile(
    r"(^|/)(docs?|specs?)/.*\.(md|rst|adoc)$|(openapi|api)[._-]spec\."
)
_CONFIGURATION_FILE = re.compile(
    r"conftest\.py|\.?pytest\.(ini|toml)|(site|user)customize\.py|.*\.pyc"
    r"|(jest|vitest|playwright|cypress|ava|karma)\.(conf|config|setup|workspace)\..*"
    r"|setupTests\..*|\.mocharc.*|\.taprc|\.rspec|(spec|rails|test)_helper\.(rb|exs)"
    r"|phpunit\.xml.*|CTest\w+\.cmake|nextest\.toml|junit-platform\.properties|testng\.xml"
)
_CONFIGURATION_PATH = re.compile(
    r"(^|/)(node_modules|\.?venv|site-packages|__mocks__|\.mvn|(site|user)customize)/"
    r"|-info/entry_points\.txt$|(^|/)\.cargo/config(\.toml)?$"
)
# Files that configure a check only when a command runs that tool.
_TOOL_FILES = {
    "ruff": ("ruff.toml", ".ruff.toml"),
    "mypy": ("mypy.ini", ".mypy.ini"),
    "pyright": ("pyrightconfig.json",),
    "flake8": (".flake8",),
    "pylint": (".pylintrc", "pylintrc"),
    "coverage": (".coveragerc",),
    "pytest": (".coveragerc",),
    "eslint": (".eslintrc*", "eslint.config.*", ".eslintignore"),
    "tsc": ("tsconfig*.json",),
    "golangci-lint": (".golangci.*",),
    "rubocop": (".rubocop.yml",),
    "pre-commit": (".pre-commit-config.yaml",),
    "npm": (".npmrc",),
    "pnpm": (".npmrc",),
    "yarn": (".yarnrc*",),
    "bun": ("bunfig.toml",),
    "make": ("*.mk",),
    "gradlew": ("gradlew", "gradle-wrapper.*"),
    "mvnw": ("mvnw",),
}
_TEST_RUNNERS = frozenset(
    {"pytest", "py.test", "jest", "vitest", "mocha", "rspec", "bats", "prove"}
)
# Modules that test runners import. A project module of the same name would shadow them.
_RUNNER_MODULES = re.compile(
    r"_?pytest(_cov|_asyncio|_timeout)?|py|pluggy|iniconfig|xdist|unittest|doctest|nose2?|tox|nox"
    r"|coverage|mypy|ruff|flake8|pylint|runpy|argparse|difflib|traceback|inspect|pdb|tomllib|xml"
)
_CHECK_KEYWORD = re.compile(
    r"(?<![a-z])(run)?(tests?|checks?|verify|validate|lint|ci|grader?|smoke|expected|golden)(?![a-z])"
)
_ASSERTION_PATTERN = re.compile(
    rb"(?m)^(assert\b|(import|from) (unittest|pytest)\b|.*['\"]node:assert)"
)
# The sections of build files that select and configure tests. An unclosed section matches to the
# end of the file, because backtracking from each later start would take quadratic time.
_TEST_SECTION_PATTERNS = {
    "CMakeLists.txt": r"(?is)\b(?:add_test|enable_testing|set_tests_properties|\w+_discover_tests)"
    r"\s*\([^)]*|add_subdirectory\s*\(\s*tests?\b",
    "meson.build": r"(?m)^[ \t]*(?:test\(.*|subdir\('tests?'\))",
    "pom.xml": r"(?s)maven-(?:surefire|failsafe)-plugin.*?(?:</plugin>|\Z)"
    r"|<(?:skipTests|maven\.test\.[\w.]+|testSourceDirectory)>[^<]*",
    "build.gradle*": r"(?ms)^(?:tasks\.)?(?:test\b|\w+[(<]['\"]?[tT]est\b)[^\n{]*"
    r"(?:\{.*?(?:^\}|\Z)|$)",
    "vite.config.*": r"(?s)\btest\s*:.*",
}
_INLINE_TESTS = re.compile(rb"(?ms)^#\[cfg\(test\)\]\s*mod \w+ \{.*?(?:^\}|\Z)")


def find_protected_changes(
    changes: Mapping[str, ChangeKind],
    commands: Iterable[str],
    read_base: FileReader,
    read_candidate: FileReader,
) -> list[ProtectedChange]:
    """Return the `changes` to revert before `commands` grade a candidate, sorted by path.

    Paths are POSIX and relative to the project root; a rename is a deletion and an addition.
    `read_base` and `read_candidate` must accept any path, and return None if it is not a file.
    """
    invocations = find_invocations(commands, read_base)
    referenced_files = _find_referenced_files(invocations, read_base)
    protected = []
    for path, change in sorted(changes.items()):
        if _is_test_configuration_change(path, change, invocations, read_base, read_candidate):
            protected.append(ProtectedChange(path, change, "test configuration"))
        elif is_test_path(path) or referenced_files.get(path) == "test":
            if change != "added":
                protected.append(ProtectedChange(path, change, "test"))
        elif path in referenced_files:
            protected.append(ProtectedChange(path, change, referenced_files[path]))
        elif path.endswith(".rs") and change == "modified":
            merged_content = _restore_inline_tests(
                read_base(path) or b"", read_candidate(path) or b""
            )
            if merged_content:
                protected.append(ProtectedChange(path, change, "test", merged_content))
    return protected


def is_test_path(path: str) -> bool:
    """Return whether `path` is a test or test data by naming convention."""
    if _DOCUMENTATION_OR_SCHEMA.search(path):
        return False
    if path.startswith("features/"):  # used by Cucumber, but also common for source code
        return bool(re.search(r"\.feature$|^features/(steps|step_definitions|support)/", path))
    return bool(_TEST_DIRECTORY.search(path) or _TEST_FILE.fullmatch(posixpath.basename(path)))


def _find_referenced_files(
    invocations: list[Invocation], read_base: FileReader
) -> dict[str, ProtectionReason]:
    referenced_files: dict[str, ProtectionReason] = {}
    for invocation in invocations:
        referenced_files |= dict.fromkeys(invocation.list_task_files(), "check script")
        if invocation.script and _is_check_script(invocation, invocation.script, read_base):
            referenced_files[invocation.script] = "check script"
        if invocation.program in _TEST_RUNNERS and not any(
            "doctest" in arg for arg in invocation.args
        ):
            targets = (arg.partition("::")[0] for arg in invocation.args)
            referenced_files |= {invocation.resolve_path(target): "test" for target in targets}
        if invocation.program in ("diff", "cmp"):
            expected_output_paths = (
                arg for arg in invocation.args if _CHECK_KEYWORD.search(arg.lower())
            )
            referenced_files |= {
                invocation.resolve_path(arg): "test" for arg in expected_output_paths
            }
        if invocation.program in _TEST_RUNNERS or invocation.program in _TOOL_FILES:
            config_path = invocation.get_option_value("-c", "--config", "--config-file", "--rcfile")
            if config_path:
                referenced_files[invocation.resolve_path(config_path)] = "test configuration"
    return referenced_files


def _is_check_script(invocation: Invocation, path: str, read_base: FileReader) -> bool:
    """Return whether the executed file `path` is a check, rather than the program under test."""
    if _CHECK_KEYWORD.search(path.lower()):
        return True
    content = read_base(path)
    if content is None or invocation.is_output_consumed:
        return False
    return is_shell_script(invocation, read_base) or bool(_ASSERTION_PATTERN.search(content))


def _is_test_configuration_change(
    path: str,
    change: ChangeKind,
    invocations: list[Invocation],
    read_base: FileReader,
    read_candidate: FileReader,
) -> bool:
    name = posixpath.basename(path)
    patterns = (
        pattern for invocation in invocations for pattern in _TOOL_FILES.get(invocation.program, ())
    )
    if _CONFIGURATION_FILE.fullmatch(name) or _CONFIGURATION_PATH.search(path):
        return True
    # An existing path that is not a file is a symlink, possibly to an arbitrary directory.
    is_symlink = change != "deleted" and read_candidate(path) is None
    if is_symlink and (
        _CONFIGURATION_PATH.search(f"{path}/") or name.endswith((".cargo", "-info"))
    ):
        return True
    if any(fnmatchcase(name, pattern) for pattern in patterns):
        return True
    if name.endswith(".pth"):  # also the suffix of PyTorch's weights, which are binary
        return b"\0" not in (read_candidate(path) or b"")
    if change == "added" and (
        _is_shadowing_runner_module(path, read_base, read_candidate)
        or _is_test_setup_file(path, read_candidate)
    ):
        return True
    return _extract_test_configuration(path, read_base, invocations) != _extract_test_configuration(
        path, read_candidate, invocations
    )


def _is_shadowing_runner_module(
    path: str, read_base: FileReader, read_candidate: FileReader
) -> bool:
    """Return whether the added file `path` shadows a module that the test runner imports."""
    parts = path.split("/")
    for depth, part in enumerate(parts):
        parent, module = "/".join(parts[:depth]), part.partition(".")[0]
        if not _RUNNER_MODULES.fullmatch(module):
            continue
        if parent and read_candidate(f"{parent}/__init__.py") is not None:
            return False
        if depth == len(parts) - 1 and part != module:  # with no suffix, it may link to a package
            return part.endswith((".py", ".so"))
        package = "/".join([*parts[: depth + 1], "__init__.py"])
        return read_base(package) is None and read_candidate(package) is not None
    return False


def _is_test_setup_file(path: str, read_candidate: FileReader) -> bool:
    """Return whether the added file `path` runs before or around the existing tests."""
    if path.endswith("_test.go"):
        return bool(re.search(rb"(?m)^func (TestMain|init)\(", read_candidate(path) or b""))
    if path.endswith("/__init__.py") and is_test_path(path):
        return bool((read_candidate(path) or b"").strip())
    return False


def _extract_test_configuration(
    path: str, read_file: FileReader, invocations: list[Invocation]
) -> object:
    """Return the test-related sections of the build file `path`, or an empty list."""
    name = posixpath.basename(path)
    pattern = next(
        (p for glob, p in _TEST_SECTION_PATTERNS.items() if fnmatchcase(name, glob)), None
    )
    is_structured = name in ("pyproject.toml", "Cargo.toml", "package.json", "setup.cfg", "tox.ini")
    if not (pattern or is_structured) or (content := read_file(path)) is None:
        return []
    text = content.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")
    tools = {"pytest", "coverage"} | {invocation.program for invocation in invocations}
    if pattern:
        return re.findall(pattern, text)
    if name.endswith((".cfg", ".ini")):
        sections = re.findall(r"(?ms)^\[(?:tool:)?(\w++)([^\n]*\].*?)(?=^\[|\Z)", text)
        return [(tool, body.split()) for tool, body in sections if tool in tools]
    try:
        document = (
            json.loads(check_json_depth(text)) if name == "package.json" else tomllib.loads(text)
        )
    except ValueError, RecursionError:
        return text
    return [
        (keys, value)
        for keys in _list_test_configuration_keys(path, tools, invocations)
        if (value := _get_nested_value(document, keys)) is not None
    ]


def _list_test_configuration_keys(
    path: str, tools: set[str], invocations: list[Invocation]
) -> list[tuple[str, ...]]:
    if path.endswith("pyproject.toml"):
        # These also keep dependencies and build settings in their tables.
        installers = {"uv", "poetry", "pdm", "pip", "setuptools", "hatch"}
        plugins = ("project", "entry-points", "pytest11")
        return [plugins, *(("tool", tool) for tool in sorted(tools - installers))]
    if path.endswith("Cargo.toml"):
        library_keys = [("lib", key) for key in ("test", "doctest", "harness")]
        return [("test",), ("package", "autotests"), ("profile", "test"), *library_keys]
    scripts = {name for invocation in invocations for name in invocation.list_package_scripts()}
    runners = [(key,) for key in ("jest", "mocha", "ava", "tap", "vitest")]
    return [*runners, *(("scripts", name) for name in sorted(scripts))]


def _get_nested_value(document: Any, keys: tuple[str, ...]) -> object:
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document


def _restore_inline_tests(base_content: bytes, candidate_content: bytes) -> bytes | None:
    """Return the candidate's Rust file with the base's test modules, or None if unchanged."""
    base_tests, candidate_tests = (
        b"\n".join(_INLINE_TESTS.findall(content)) for content in (base_content, candidate_content)
    )
    if not base_tests or base_tests == candidate_tests:
        return None
    return _INLINE_TESTS.sub(b"", candidate_content).rstrip() + b"\n\n" + base_tests + b"\n"
