"""List the tests that a file defines."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from tree_sitter import Node

from travis.traaviis.verification.syntax.documentation import index_documentation
from travis.traaviis.verification.syntax.inline_tests import (
    TEST_ATTRIBUTE_PATTERN,
    list_item_prefix,
)
from travis.traaviis.verification.syntax.source import (
    FUNCTION_TYPES,
    STRING_TYPES,
    SourceFile,
    detect_language,
    get_end_offset,
    get_field_text,
    get_qualified_name,
    get_text,
    iterate_ancestors,
    list_operands,
    parse_source,
    split_string,
    walk_tree,
)
from travis.traaviis.verification.syntax.tokens import normalize_tokens

_GO_TEST_NAME_PATTERN = re.compile(r"(?!TestMain$)(?:Test|Example|Fuzz)(?![a-z])")
_SUITE_FUNCTIONS = frozenset({"describe", "xdescribe", "fdescribe", "suite", "context"})
_TEST_FUNCTIONS = frozenset({"test", "it"})
_TEST_MODIFIERS = frozenset({"skip", "only", "todo", "each", "concurrent", "failing", "fails"})


@dataclass(frozen=True)
class TestDefinition:
    __test__ = False  # pytest must not collect this class

    name: str  # the function or title; for a doctest, the documented definition ("" for a module)
    scope: tuple[str, ...]  # the enclosing classes, modules or suites, outermost first
    start_line: int  # 1-based; includes decorators and attributes
    end_line: int  # inclusive
    tokens: tuple[str, ...]  # without `name`, so that a renamed or moved test compares equal
    is_doctest: bool = False


def list_test_definitions(path: str, content: bytes) -> list[TestDefinition]:
    """Return the tests and documentation examples that `content` defines, in source order.

    A parametrized test is one definition, and a subtest is part of its parent. Only the runner
    knows whether it collects `path`.
    """
    if not detect_language(path):
        return []
    source = parse_source(path, content)
    list_tests = _list_test_calls if source.language == "javascript" else _list_test_functions
    definitions = [*list_tests(source), *_list_doctests(source)]
    return sorted(definitions, key=lambda definition: definition.start_line)


def _get_line_range(source: SourceFile, first: Node, last: Node) -> tuple[int, int]:
    return source.get_line_number(first.start_byte), source.get_line_number(get_end_offset(last))


def _list_test_functions(source: SourceFile) -> Iterator[TestDefinition]:
    for node in walk_tree(source.root, lambda node: node.type not in FUNCTION_TYPES):
        if node.type not in FUNCTION_TYPES or not (name_node := node.child_by_field_name("name")):
            continue
        name, nodes = get_text(name_node), [node]
        if source.language == "rust":
            nodes = [*list_item_prefix(node), node]
            is_test = any(TEST_ATTRIBUTE_PATTERN.match(get_text(prefix)) for prefix in nodes[:-1])
        elif source.language == "go":
            is_test = bool(_GO_TEST_NAME_PATTERN.match(name))
        else:
            is_test = name.startswith("test")
            if node.parent and node.parent.type == "decorated_definition":
                nodes = [node.parent]
        if is_test:
            tokens = [token for n in nodes for token in normalize_tokens(source, n, {name_node})]
            line_range = _get_line_range(source, nodes[0], node)
            yield TestDefinition(name, get_qualified_name(node)[:-1], *line_range, tuple(tokens))


def _classify_call(node: Node) -> tuple[bool, Node] | None:
    """Return whether the call `node` defines a suite, and its title; None if it defines nothing."""
    if node.type != "call_expression":
        return None
    arguments = list_operands(node.child_by_field_name("arguments"))
    if len(arguments) < 2 or not any(argument.type in FUNCTION_TYPES for argument in arguments[1:]):
        return None
    names = re.split(r"[(`]", get_field_text(node, "function"))[0].replace(" ", "").split(".")
    names = [name.strip() for name in names]
    if not _SUITE_FUNCTIONS.isdisjoint(names):
        return True, arguments[0]
    # The test function can be imported under any name.
    is_alias = arguments[0].type in STRING_TYPES and _TEST_MODIFIERS.issuperset(names[1:])
    return (False, arguments[0]) if is_alias or not _TEST_FUNCTIONS.isdisjoint(names) else None


def _get_title(node: Node) -> str:
    return re.sub(r"""\\(["'`\\])""", r"\1", split_string(node)[2])


def _list_test_calls(source: SourceFile) -> Iterator[TestDefinition]:
    def is_outside_test(node: Node) -> bool:
        call = _classify_call(node)
        return call is None or call[0]

    for node in walk_tree(source.root, is_outside_test):
        if (call := _classify_call(node)) and not call[0]:
            suites = filter(None, map(_classify_call, iterate_ancestors(node)))
            yield TestDefinition(
                _get_title(call[1]),
                tuple(_get_title(title) for _, title in suites)[::-1],
                *_get_line_range(source, node, node),
                normalize_tokens(source, node, {call[1]}),
            )


def _list_doctests(source: SourceFile) -> Iterator[TestDefinition]:
    for (names, _), entry in index_documentation(source).items():
        if lines := entry.list_example_lines():
            line_range = _get_line_range(source, entry.nodes[0], entry.nodes[-1])
            name = names[-1] if names else ""
            yield TestDefinition(name, names[:-1], *line_range, tuple(lines), is_doctest=True)
