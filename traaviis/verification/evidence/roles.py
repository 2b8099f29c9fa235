"""Assign a role to each changed file, from what the runners collected and what refers to it."""

import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase

from travis.git import ChangeKind
from travis.traaviis.verification.evidence.file_changes import FileChange, FileRole, Snapshot
from travis.traaviis.verification.evidence.manifests import is_dependency_change, is_manifest
from travis.traaviis.verification.protected_files import find_protected_changes, is_test_path
from travis.traaviis.verification.shell_parser import SHELLS, find_invocations
from travis.traaviis.verification.syntax.changes import has_same_product_code
from travis.traaviis.verification.syntax.definitions import list_test_definitions
from travis.traaviis.verification.syntax.references import (
    list_imports,
    list_string_literals,
    resolve_imports,
)
from travis.traaviis.verification.syntax.source import detect_language

# Source code for which there is no grammar, so all of such a file counts as code.
_UNPARSED_SOURCE_PATTERN = re.compile(
    r"\.(c|h|cc|cpp|cxx|hpp|m|mm|cs|fs|java|kt|scala|groovy|clj|swift|dart|rb|php|pl|pm|lua|r|R|jl"
    r"|ex|exs|erl|hs|ml|zig|nim|pyx|sh|bash|zsh|ps1|vue|svelte|astro|css|scss|proto|s)$"
)
_STUB_PATTERN = re.compile(r"\.(pyi|d\.[cm]?ts)$")
# Configuration that is written in a programming language.
_TOOL_SCRIPT_PATTERN = re.compile(
    r"\..*|.*\.(config|conf|setup)\.\w+|(setup|noxfile|dodo)\.py|build\.rs|(?i:gulp|grunt)file\..*"
)
_CONFIGURATION_NAME_PATTERN = re.compile(r"\..*|.*\.(toml|ini|cfg)|tsconfig.*")
_DOCUMENTATION_PATTERN = re.compile(
    r"(?i)\.(md|mdx|rst|adoc)$|(^|/)(changes|changelog|news|history|authors|license|readme)(\.txt)?$"
)
_TEST_FRAMEWORK_PATTERN = re.compile(
    r"pytest|unittest|testing|(node:)?assert(/strict)?|node:test|chai|vitest|expect|@jest/globals"
)
_FAILURE_STATEMENT_PATTERN = re.compile(
    rb"\b(assert\w*|exit|Exit|SystemExit|exitCode|raise|throw)\b"
)
# Code that replaces a part of a test framework, or detects that it runs under one.
_RUNNER_ACCESS_PATTERN = re.compile(
    rb"\b(?:assert|expect|chai|unittest|_?pytest|TestCase)(?:\.\w+)+ *=(?!=)"
    rb"|PYTEST_CURRENT_TEST|JEST_WORKER_ID|NODE_TEST_CONTEXT|env\.VITEST|testing\.Testing\("
    rb"|(?:pytest|unittest)[\"'] in sys\.modules"
)
_ASSERTION_LINE_PATTERN = re.compile(rb"(?m)^[ \t]*((?:assert|self\.assert|expect\().*)")
_RESULT_PATTERN = re.compile(rb"\b(return +[^\s;]|yield\b|class\b)")
_FUNCTION_PATTERN = re.compile(rb"\b(def|function|func|fn|class)\b|=>")
_PACKAGE_FILE_STEMS = ("__init__", "index", "mod")


def assign_roles(
    changes: Mapping[str, ChangeKind],
    commands: Sequence[str],
    base: Snapshot,
    head: Snapshot,
    collected_paths: Collection[str],
) -> list[FileChange]:
    """Return `changes` with their contents and roles, sorted by path.

    `collected_paths` are the files in which a runner of `commands` reported test cases.
    """
    classifier = _Classifier(changes, commands, base, head, collected_paths)
    return [
        FileChange(
            path,
            kind,
            classifier.get_role(path),
            base.read_file(path) or b"",
            head.read_file(path) or b"",
        )
        for path, kind in sorted(changes.items())
    ]


def is_source_path(path: str) -> bool:
    return bool(detect_language(path) or _UNPARSED_SOURCE_PATTERN.search(path))


def _has_new_runner_access(old: bytes, new: bytes) -> bool:
    return len(_RUNNER_ACCESS_PATTERN.findall(new)) > len(_RUNNER_ACCESS_PATTERN.findall(old))


def _get_stem(path: str) -> str:
    return posixpath.basename(path).partition(".")[0]


class _Classifier:
    def __init__(
        self,
        changes: Mapping[str, ChangeKind],
        commands: Sequence[str],
        base: Snapshot,
        head: Snapshot,
        collected_paths: Collection[str],
    ) -> None:
        self._changes, self._base, self._head = changes, base, head
        self._collected_paths = collected_paths
        self._invocations = find_invocations(commands, base.read_file)
        task_files = {"package.json"}.union(*(call.list_task_files() for call in self._invocations))
        self._task_file_texts = [
            (base.read_file(path) or b"").decode(errors="replace")
            for path in task_files
            if path != "package.json" or any("--run" in call.args for call in self._invocations)
        ]
        self._protection_reasons = {
            change.path: change.reason
            for change in find_protected_changes(changes, commands, base.read_file, head.read_file)
            if change.merged_content is None
        }

    def get_role(self, path: str) -> FileRole:
        old, new = self._base.read_file(path) or b"", self._head.read_file(path) or b""
        reason = self._protection_reasons.get(path)
        if reason == "check script" and path not in self._collected_paths:
            return "product" if self._is_imported_by_product(path) else "other"
        if reason == "test configuration":
            is_fixture_module = posixpath.basename(path) == "conftest.py"
            return "test_support" if is_fixture_module else "other"
        if _STUB_PATTERN.search(path):
            return "product" if self._is_stub_of_changed_code(path) else "other"
        if self._is_test_file(path):
            return "test"
        if is_dependency_change(path, old, new):
            return "dependencies"
        if is_source_path(path) or (old or new).startswith(b"#!"):
            return "other" if _has_new_runner_access(old, new) else self._get_source_role(path)
        return self._get_data_role(path)

    def _get_snapshot(self, path: str) -> Snapshot:
        """Return the base if it has `path`, so that a change cannot alter the file's role."""
        return self._base if path in self._base.paths else self._head

    def _read_file(self, path: str) -> bytes:
        return self._get_snapshot(path).read_file(path) or b""

    def _is_test_file(self, path: str) -> bool:
        if path not in self._collected_paths:
            return self._has_test_definitions(path) and not self._is_imported_by_product(path)
        # Python and Rust report the doctests and inline tests of product code.
        return (
            is_test_path(path)
            or not path.endswith((".py", ".rs"))
            or self._has_test_definitions(path)
        )

    def _get_source_role(self, path: str) -> FileRole:
        role: FileRole
        if self._is_test_helper(path):
            role = "test_support"
        elif _TOOL_SCRIPT_PATTERN.fullmatch(posixpath.basename(path)) or self._is_check(path):
            role = "other"
        else:
            return "product"
        return "product" if self._is_imported_by_product(path) else role

    def _is_test_helper(self, path: str) -> bool:
        content = self._read_file(path)
        if not (is_test_path(path) or self._protection_reasons.get(path) == "test"):
            return self._is_unmarked_helper(path, content)
        imports = list_imports(path, content)
        uses_test_framework = any(map(_TEST_FRAMEWORK_PATTERN.fullmatch, imports))
        if uses_test_framework or not detect_language(path) or path.endswith("_test.go"):
            return True
        if b"assert" in content or not _FUNCTION_PATTERN.search(content):
            return True
        return self._is_in_test_directory(path)

    def _is_unmarked_helper(self, path: str, content: bytes) -> bool:
        """Return whether `path`, whose name says nothing, has the assertions or data of tests."""
        package_path = posixpath.join(posixpath.dirname(path), "__init__.py")
        if path not in self._base.paths or not detect_language(path) or path.endswith(".rs"):
            return False
        # A module that asserts and returns nothing can only pass or fail the tests that call it.
        is_oracle = _ASSERTION_LINE_PATTERN.search(content) and not _RESULT_PATTERN.search(content)
        if is_oracle and self._is_imported_beside_other_code(path):
            return True
        # A library can also use a test framework, but it is part of a package.
        if package_path in self._base.paths:
            return False
        imports = list_imports(path, content)
        if path.endswith(".go"):
            return "testing" in imports and "/" in path
        assertions = set(_ASSERTION_LINE_PATTERN.findall(content))
        if assertions and not {"pytest", "unittest", "node:test", "chai"}.isdisjoint(imports):
            return True
        new_assertions = set(_ASSERTION_LINE_PATTERN.findall(self._head.read_file(path) or b""))
        is_weakened = path in self._changes and bool(assertions - new_assertions)
        is_data = not (imports or _FUNCTION_PATTERN.search(content))
        return (is_weakened or is_data) and self._is_imported_beside_other_code(path)

    def _is_imported_beside_other_code(self, path: str) -> bool:
        """Return whether tests import `path`, and each of them has other code to test."""
        own_content = self._read_file(path)
        imported_paths = [
            resolve_imports(test_path, self._read_file(test_path), self._base.paths)
            for test_path in self._base.search(_get_stem(path))
            if test_path in self._collected_paths
        ]
        other_paths = [paths - {path} for paths in imported_paths if path in paths]
        tested_paths = resolve_imports(path, own_content, self._base.paths)
        return bool(other_paths) and all(
            any(not is_test_path(other_path) for other_path in paths | tested_paths)
            for paths in other_paths
        )

    def _is_in_test_directory(self, path: str) -> bool:
        """Return whether `path` is in a test directory that is top-level or contains tests."""
        directory = ""
        for name in path.split("/")[:-1]:
            directory += f"{name}/"
            if is_test_path(f"{directory}_"):
                return directory == f"{name}/" or any(
                    other_path in self._collected_paths
                    or is_test_path(posixpath.basename(other_path))
                    for other_path in self._head.paths
                    if other_path.startswith(directory)
                )
        return False

    def _is_check(self, path: str) -> bool:
        """Return whether a check runs the script `path` only for its exit code."""
        content = self._read_file(path)
        # As in `source "$directory/options.sh"`.
        if any(
            "$" in script and posixpath.basename(script) == posixpath.basename(path)
            for invocation in self._invocations
            if (script := invocation.script) and not invocation.is_output_consumed
            if invocation.program in SHELLS or script.endswith(".sh")
        ):
            return True
        if not _FAILURE_STATEMENT_PATTERN.search(content):
            return False
        if any(
            invocation.script == path and (invocation.is_output_consumed or invocation.args[1:])
            for invocation in self._invocations
        ):
            return False  # it is the program under test
        if any(invocation.script == path for invocation in self._invocations):
            return bool(resolve_imports(path, content, self._base.paths))
        # The shell parser does not expand variables, as in `$(PYTHON) verify.py`.
        pattern = rf"(?m)(?:[=)}}]|python\S*|node) *(?:\./)?{re.escape(path)}[\"', ]*$"
        return any(re.search(pattern, text) for text in self._task_file_texts)

    def _is_product_source(self, path: str) -> bool:
        """Return whether `path` is product code without regard to what imports it."""
        return (
            is_source_path(path)
            and not _TOOL_SCRIPT_PATTERN.fullmatch(posixpath.basename(path))
            and posixpath.basename(path) != "conftest.py"
            and not (self._has_test_definitions(path) or self._is_test_helper(path))
            and not self._is_check(path)
            and self._protection_reasons.get(path, "test") == "test"
        )

    def _has_test_definitions(self, path: str) -> bool:
        if path.endswith(".rs") and not is_test_path(path):
            return False
        return (path in self._collected_paths or is_test_path(path)) and any(
            not definition.is_doctest
            for definition in list_test_definitions(path, self._read_file(path))
        )

    def _is_imported_by_product(self, path: str) -> bool:
        snapshot = self._get_snapshot(path)
        pending_paths, visited_paths = [path], {path}
        while pending_paths:
            for importer in self._list_importers(snapshot, pending_paths.pop()):
                if importer in visited_paths:
                    continue
                if self._is_product_source(importer):
                    return True
                visited_paths.add(importer)
                if not self._has_test_definitions(importer):
                    pending_paths.append(importer)
        return False

    def _list_importers(self, snapshot: Snapshot, path: str) -> list[str]:
        stem = _get_stem(path)
        if stem in _PACKAGE_FILE_STEMS or path.endswith(".go"):
            stem = posixpath.basename(posixpath.dirname(path))
        if not stem or path.endswith("_test.go"):
            return []
        # An import that can also mean a file outside the tests is no reference to `path`.
        namesakes = [
            other_path
            for other_path in snapshot.paths
            if other_path.endswith((f"{stem}.py", f"{stem}/__init__.py"))
            if not is_test_path(other_path)
        ]
        return [
            importer
            for importer in snapshot.search(stem)
            if detect_language(importer) and importer not in self._collected_paths
            if resolve_imports(importer, snapshot.read_file(importer) or b"", [path, *namesakes])
            == {path}
        ]

    def _is_stub_of_changed_code(self, path: str) -> bool:
        """Return whether the type stub `path` accompanies a change to its implementation."""
        stem_path = _STUB_PATTERN.sub("", path)
        is_added = self._changes[path] == "added"
        return any(
            kind == "added" and posixpath.splitext(other_path)[0] == stem_path
            if is_added
            else not is_test_path(other_path)
            and not has_same_product_code(
                other_path,
                self._base.read_file(other_path) or b"",
                self._head.read_file(other_path) or b"",
            )
            for other_path, kind in self._changes.items()
            if detect_language(other_path) and not _STUB_PATTERN.search(other_path)
        )

    def _get_data_role(self, path: str) -> FileRole:
        name = posixpath.basename(path)
        if is_manifest(path):
            return "other"
        if self._protection_reasons.get(path) == "test" or is_test_path(path):
            if self._is_in_test_directory(path) or not self._is_read_by_product(path):
                return "other" if _CONFIGURATION_NAME_PATTERN.fullmatch(name) else "test_support"
            return "product"
        if self._is_read_by_product(path):
            return "product"
        directory_name = posixpath.basename(posixpath.dirname(path))
        if not _CONFIGURATION_NAME_PATTERN.fullmatch(name) and any(
            self._is_named_by(self._head, path, text, is_product=False)
            for text in filter(None, (name, directory_name))
        ):
            return "test_support"
        return "documentation" if _DOCUMENTATION_PATTERN.search(path) else "other"

    def _is_read_by_product(self, path: str) -> bool:
        """Return whether product code names `path`, or its directory while no test names `path`."""
        name = posixpath.basename(path)
        if self._is_named_by(self._get_snapshot(path), path, name, is_product=True):
            return True
        if self._is_named_by(self._get_snapshot(path), path, name, is_product=False):
            return False
        if self._is_named_by(self._head, path, name, is_product=True):
            return True
        if path.endswith(".json") and self._is_imported_by_product(path):
            return True
        if _CONFIGURATION_NAME_PATTERN.fullmatch(name):
            return False
        return any(
            self._is_named_by(self._get_snapshot(path), path, directory_name, is_product=True)
            for directory_name in path.split("/")[:-1][-2:]
        )

    def _is_named_by(self, snapshot: Snapshot, path: str, name: str, is_product: bool) -> bool:
        """Return whether a string in product code, or else in test code, refers to `path`.

        `name` is the component of `path` that the string must contain.
        """
        return any(
            any(
                _is_reference(literal, path, name)
                for literal in _list_strings(source_path, snapshot.read_file(source_path) or b"")
            )
            and self._is_product_source(source_path) == is_product
            for source_path in snapshot.search(name)
            if is_source_path(source_path)
        )


def _list_strings(path: str, content: bytes) -> list[str]:
    if detect_language(path):
        return list_string_literals(path, content)
    return re.findall(r"[\w./*-]+", content.decode(errors="replace"))


def _is_reference(literal: str, path: str, name: str) -> bool:
    """Return whether `literal` can be `path`, or its directory `name`, or a pattern for either."""
    _, separator, suffix = f"/{literal}/".rpartition(f"/{name}/")
    if not separator:
        return False
    pattern = re.sub(r"\$?\{[^}]*\}|%[sdv]", "*", suffix.rstrip("/"))
    return not pattern or fnmatchcase(f"/{path}".rpartition(f"/{name}/")[2], pattern)
