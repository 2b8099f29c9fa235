"""Find the files that a check inspects as text, such as the operands of `grep`."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import filterfalse

from travis.traaviis.verification.evidence.file_changes import FileChange
from travis.traaviis.verification.evidence.roles import is_source_path
from travis.traaviis.verification.shell_parser import (
    SHELLS,
    TASK_FILES,
    FileReader,
    Invocation,
    find_invocations,
)

# Programs whose exit code is a statement about their operands.
_PREDICATES = frozenset({"grep", "egrep", "fgrep", "rg", "test", "[", "[[", "jq", "yq"})
# Programs and shell keywords that run no code of the project.
_TEXT_UTILITIES = _PREDICATES | frozenset(
    """awk cat cmp cut diff done echo exit false fi find for git head ls printf sed set sort stat
    tail tr true uniq wc xargs""".split()  # noqa: SIM905
)


def find_subjects(command: str, changes: Iterable[FileChange], read_base: FileReader) -> set[str]:
    """Return the paths in `changes` whose whole content, comments too, is what `command` checks."""
    invocations = _list_leaf_invocations(command, read_base)
    if not all(invocation.program in _TEXT_UTILITIES for invocation in invocations):
        invocations = [
            invocation
            for invocation in invocations
            if invocation.program in _PREDICATES
            and not invocation.is_output_consumed
            # `grep -f` reads its patterns, which are expectations, from a file.
            and not ("grep" in invocation.program and _has_pattern_file(invocation))
        ]
    scripts = _list_scripts(command, read_base)
    return {
        change.path
        for change in changes
        if change.path not in scripts
        and any(
            _is_operand(change.path, invocation)
            and not (invocation.program in ("diff", "cmp") and change.role == "test_support")
            for invocation in invocations
        )
    }


def find_named_data_files(
    command: str, changes: Iterable[FileChange], read_base: FileReader
) -> set[str]:
    """Return the paths in `changes`, other than code, that occur in an argument of `command`.

    Such a file is a subject if the result of `command` does not depend on any code.
    """
    patterns = {
        invocation.resolve_path(pattern)
        for invocation in _list_leaf_invocations(command, read_base)
        for arg in invocation.args
        for pattern in arg.replace('"', "'").split("'")
    }
    scripts = _list_scripts(command, read_base)
    return {
        change.path
        for change in changes
        if change.role != "product" and not is_source_path(change.path)
        if change.path not in scripts
        and any(fnmatchcase(change.path, pattern) for pattern in patterns)
    }


def is_check_wrapper(invocation: Invocation) -> bool:
    """Return whether `invocation` only starts other commands, and is not the program under test."""
    is_shell = invocation.program in SHELLS or invocation.program.endswith(".sh")
    return (is_shell or invocation.program in TASK_FILES) and not invocation.is_output_consumed


def _list_leaf_invocations(command: str, read_base: FileReader) -> list[Invocation]:
    return list(filterfalse(is_check_wrapper, find_invocations([command], read_base)))


def _list_scripts(command: str, read_base: FileReader) -> set[str | None]:
    return {
        path
        for invocation in find_invocations([command], read_base)
        for path in (invocation.script, *invocation.list_task_files())
    }


def _has_pattern_file(invocation: Invocation) -> bool:
    return any(
        arg.startswith("--file") or (fnmatchcase(arg, "-*f") and not arg.startswith("--"))
        for arg in invocation.args
    )


def _is_operand(path: str, invocation: Invocation) -> bool:
    operands = (invocation.resolve_path(arg) for arg in invocation.args if arg)
    is_recursive = invocation.program in ("grep", "egrep", "fgrep", "rg", "find", "ls", "git")
    return any(
        fnmatchcase(path, operand)
        or (is_recursive and (operand == "." or path.startswith(f"{operand}/")))
        for operand in operands
    )
