"""Compare the test definitions, and the code around them, in two versions of a file."""

import re
from collections.abc import Iterable, Sequence

from tree_sitter import Node

from travis.traaviis.verification.evidence.file_changes import FileChange
from travis.traaviis.verification.runners.results import TestCase
from travis.traaviis.verification.syntax.definitions import TestDefinition, list_test_definitions
from travis.traaviis.verification.syntax.references import list_imports
from travis.traaviis.verification.syntax.source import (
    detect_language,
    get_end_offset,
    get_text,
    parse_source,
    walk_tree,
)
from travis.traaviis.verification.syntax.tokens import normalize_tokens

_IMPORT_TYPES = frozenset(
    {"import_statement", "import_from_statement", "import_declaration", "use_declaration"}
)
_DEFINITION_TYPES = frozenset(
    {"function_definition", "decorated_definition", "function_declaration", "expression_statement"}
)
_BODY_START_TOKENS = frozenset({"<block", "<statement_block", "=>"})
_EFFECT_TOKENS = frozenset(
    {
        "<assert_statement",
        "<attribute",
        "<await_expression",
        "<call",
        "<call_expression",
        "<macro_invocation",
        "<new_expression",
        "<raise_statement",
        "<throw_statement",
    }
)


def list_new_definitions(change: FileChange) -> list[TestDefinition]:
    """Return the tests that `change` adds or edits. A renamed test is neither."""
    old_tokens = {test.tokens for test in list_test_definitions(change.path, change.old)}
    new_definitions = list_test_definitions(change.path, change.new)
    return [test for test in new_definitions if test.tokens not in old_tokens]


def is_additive(change: FileChange) -> bool:
    """Return whether `change` only adds a test file, adds tests to one, or edits its imports."""
    if change.role != "test" or change.kind == "deleted":
        return False
    if change.kind == "added":
        return True
    new_tokens = {test.tokens for test in list_test_definitions(change.path, change.new)}
    return has_same_shared_code(change) and all(
        test.tokens in new_tokens for test in list_test_definitions(change.path, change.old)
    )


def is_extension(change: FileChange) -> bool:
    """Return whether `change` is additive, and its file still imports all that it imported."""
    new_imports = set(list_imports(change.path, change.new))
    return is_additive(change) and new_imports.issuperset(list_imports(change.path, change.old))


def has_same_shared_code(change: FileChange) -> bool:
    """Return whether `change` is confined to test definitions, imports and comments."""
    return bool(detect_language(change.path)) and (
        _tokenize_shared_code(change.path, change.old)
        == _tokenize_shared_code(change.path, change.new)
    )


def _tokenize_shared_code(path: str, content: bytes) -> tuple[str, ...]:
    source = parse_source(path, content)
    line_ranges = {
        (test.start_line, test.end_line) for test in list_test_definitions(path, content)
    }
    excluded_nodes: dict[tuple[int, ...], Node] = {}
    for node in walk_tree(source.root):
        if node.type in _DEFINITION_TYPES:
            lines = tuple(map(source.get_line_number, (node.start_byte, get_end_offset(node))))
            if lines in line_ranges:  # a second statement on the same line is shared code
                excluded_nodes.setdefault(lines, node)
    imports = {
        node
        for node in source.root.children
        # An alias can bind a name that the existing tests use to other code.
        if node.type in _IMPORT_TYPES and " as " not in get_text(node)
    }
    return normalize_tokens(source, source.root, {*excluded_nodes.values(), *imports})


def is_empty(definition: TestDefinition) -> bool:
    """Return whether the body of `definition` neither calls nor asserts anything."""
    tokens = definition.tokens
    body_index = next((i for i, token in enumerate(tokens) if token in _BODY_START_TOKENS), 0)
    return not definition.is_doctest and _EFFECT_TOKENS.isdisjoint(tokens[body_index:])


def find_definitions(
    test_case: TestCase, definitions: Sequence[TestDefinition]
) -> list[TestDefinition]:
    """Return the members of `definitions`, which are in its file, that can define `test_case`."""
    name = test_case.declared_name or test_case.name
    matches = [test for test in definitions if test.name == name]
    if len(matches) > 1:
        matches = [
            test for test in matches if all(scope in test_case.name for scope in test.scope)
        ] or matches
    return matches or [
        test
        for test in definitions
        if (test.is_doctest and test.name == name.rpartition(".")[2])
        or test.start_line <= (test_case.line or 0) <= test.end_line
    ]


def uses_any_name(definitions: Iterable[TestDefinition], names: frozenset[str]) -> bool:
    """Return whether an identifier or a string in `definitions` has one of `names`."""
    tokens = (token for test in definitions for token in test.tokens if not token.startswith("<"))
    return not names.isdisjoint(re.findall(r"\w+", " ".join(tokens)))
