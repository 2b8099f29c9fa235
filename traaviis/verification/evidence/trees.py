"""Build the tree of each experiment from the parts of a change."""

import re
from collections.abc import Collection, Sequence

from travis.traaviis.verification.evidence.file_changes import FileChange, Tree
from travis.traaviis.verification.syntax.broken_bodies import break_changed_bodies
from travis.traaviis.verification.syntax.changes import (
    apply_code_changes,
    has_same_code,
    has_same_comments,
    has_same_product_code,
    revert_code_changes,
)
from travis.traaviis.verification.syntax.references import list_imports, list_signature_names
from travis.traaviis.verification.syntax.source import detect_language

_FORMATTED_DATA_SUFFIXES = (".json", ".md", ".yaml", ".yml", ".toml", ".html", ".pyi", ".d.ts")
_DEFINITION_PATTERN = re.compile(rb"\b(?:(?:def|class|function|export const) +|exports\.)(\w+)")
_IDENTIFIER_PATTERN = re.compile(rb"[A-Za-z_]\w*")


def is_formatting(change: FileChange) -> bool:
    """Return whether a formatter could have made `change`."""
    if change.kind != "modified" or change.old == change.new:
        return False
    if detect_language(change.path):
        contents = (change.path, change.old, change.new)
        return has_same_code(*contents) and has_same_comments(*contents)
    return (
        change.role != "test_support"
        and change.path.endswith(_FORMATTED_DATA_SUFFIXES)
        and b"".join(change.old.split()) == b"".join(change.new.split())
    )


def is_behavior_change(change: FileChange) -> bool:
    """Return whether `change` alters product code or data, beyond comments and inline tests."""
    return change.role == "product" and (
        change.kind != "modified"
        or change.old == change.new  # only the mode differs
        or not has_same_product_code(change.path, change.old, change.new)
    )


def build_product_tree(changes: Sequence[FileChange]) -> Tree:
    """Return the base with only the changes to product code and to formatting."""
    tree: dict[str, bytes | None] = {}
    for change in changes:
        if is_formatting(change):
            continue
        if change.role != "product":
            tree[change.path] = None
        elif (content := remove_comment_changes(change)) is not None:
            tree[change.path] = content
    return tree


def remove_comment_changes(change: FileChange) -> bytes | None:
    """Return the new code with the old comments and inline tests, or None if that is `new`."""
    if change.kind == "deleted":
        return None
    content = apply_code_changes(change.path, change.old, change.new)
    return None if content == change.new else content


def build_tests_tree(changes: Sequence[FileChange], subjects: Collection[str] = ()) -> Tree:
    """Return the reported commit without its changes to the product and to `subjects`."""
    tree: dict[str, bytes | None] = {}
    for change in changes:
        if change.path in subjects or (change.role == "product" and is_formatting(change)):
            tree[change.path] = None
        elif is_behavior_change(change):
            content = change.old
            if change.kind == "modified":
                content = revert_code_changes(change.path, change.old, change.new)
            tree[change.path] = None if content == change.old else content
    return tree


def build_broken_tree(changes: Sequence[FileChange]) -> Tree:
    """Return the reported commit with the product's new and changed bodies broken."""
    return {
        change.path: content
        for change in changes
        if change.role == "product" and change.kind != "deleted"
        if (content := break_changed_bodies(change.path, change.old, change.new)) != change.new
    }


def find_new_names(changes: Sequence[FileChange]) -> frozenset[str]:
    """Return the identifiers that the changed product files gain."""
    product_changes = [change for change in changes if change.role == "product"]
    old_names = {n for change in product_changes for n in _IDENTIFIER_PATTERN.findall(change.old)}
    new_names = {n for change in product_changes for n in _IDENTIFIER_PATTERN.findall(change.new)}
    return frozenset(name.decode() for name in new_names - old_names)


def find_new_declarations(changes: Sequence[FileChange]) -> frozenset[str]:
    """Return the names of the functions, classes, parameters and exports that the product gains."""
    names = set[str]()
    for change in changes:
        if change.role == "product":
            names.update(name.decode() for name in _DEFINITION_PATTERN.findall(change.new))
            names.update(list_signature_names(change.path, change.new))
    return find_new_names(changes) & names


def has_new_imports(change: FileChange) -> bool:
    old_imports = set(list_imports(change.path, change.old))
    return not old_imports.issuperset(list_imports(change.path, change.new))
