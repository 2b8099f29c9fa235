"""Find and exchange the tests inside product files: Rust's test items and Vitest's blocks."""

import re
from collections import Counter
from dataclasses import dataclass

from tree_sitter import Node

from travis.traaviis.verification.syntax.source import (
    COMMENT_TYPES,
    Edit,
    SourceFile,
    apply_edits,
    get_field_text,
    get_qualified_name,
    get_text,
    list_operands,
    walk_tree,
)

TEST_ATTRIBUTE_PATTERN = re.compile(r"#\[(?:\w+::)*(?:test|rstest|test_case|quickcheck)\b")
_TEST_CONFIGURATION_PATTERN = re.compile(r"#\[cfg\((?:all\((?:[^()]*,)?)?(?:doc)?test[,)]")
_CONTAINER_TYPES = frozenset({"source_file", "declaration_list"})


@dataclass(frozen=True)
class InlineTest:
    container: Node
    nodes: tuple[Node, ...]  # the attributes, and then the item

    @property
    def byte_range(self) -> tuple[int, int]:
        return self.nodes[0].start_byte, self.nodes[-1].end_byte


def list_item_prefix(item: Node) -> list[Node]:
    """Return the attributes and outer doc comments of the Rust `item`, in source order."""
    nodes, sibling = list[Node](), item.prev_named_sibling
    while sibling and (sibling.type == "attribute_item" or sibling.type in COMMENT_TYPES):
        if sibling.type == "attribute_item" or sibling.child_by_field_name("outer"):
            nodes.append(sibling)
        sibling = sibling.prev_named_sibling
    return nodes[::-1]


def _list_containers(source: SourceFile) -> list[Node]:
    nodes = walk_tree(source.root, lambda node: node.type != "function_item")
    return [node for node in nodes if node.type in _CONTAINER_TYPES]


def list_inline_tests(source: SourceFile) -> list[InlineTest]:
    """Return the outermost items of `source` that exist only in a test build."""
    if source.language == "javascript":
        return [
            InlineTest(source.root, (statement,))
            for statement in source.root.named_children
            if get_field_text(statement, "condition") == "(import.meta.vitest)"
        ]
    tests = list[InlineTest]()
    for container in _list_containers(source) if source.language == "rust" else ():
        if any(test.byte_range[0] <= container.start_byte < test.byte_range[1] for test in tests):
            continue
        for item in list_operands(container):
            prefix = [] if item.type == "attribute_item" else list_item_prefix(item)
            if any(map(_is_test_attribute, prefix)):
                tests.append(InlineTest(container, (*prefix, item)))
    return tests


def collect_inline_test_nodes(source: SourceFile) -> set[Node]:
    return {node for test in list_inline_tests(source) for node in test.nodes}


def _is_test_attribute(node: Node) -> bool:
    text = "".join(get_text(node).split())
    return bool(TEST_ATTRIBUTE_PATTERN.match(text) or _TEST_CONFIGURATION_PATTERN.match(text))


def _index_inline_tests(source: SourceFile) -> dict[tuple[tuple[str, ...], int], InlineTest]:
    tests, counts = {}, Counter[tuple[str, ...]]()
    for test in list_inline_tests(source):
        name = (test.nodes[-1].type, *get_qualified_name(test.nodes[-1]))
        counts[name] += 1
        tests[name, counts[name]] = test
    return tests


def replace_inline_tests(target: SourceFile, donor: SourceFile) -> bytes:
    """Return the content of `target` with the inline tests of `donor` instead of its own.

    A test is dropped if its enclosing module does not exist in `target`.
    """
    target_tests, donor_tests = _index_inline_tests(target), _index_inline_tests(donor)
    edits = [
        target.make_deletion(*test.byte_range)
        for key, test in target_tests.items()
        if key not in donor_tests
    ]
    end_offsets: dict[tuple[str, ...], int] = {(): len(target.content)}
    for container in _list_containers(target) if donor_tests else ():
        end_offsets.setdefault(get_qualified_name(container), container.end_byte - 1)
    for key, test in donor_tests.items():
        text = donor.content[slice(*test.byte_range)]
        if key in target_tests:
            edits.append(Edit(*target_tests[key].byte_range, text))
        elif (offset := end_offsets.get(get_qualified_name(test.container))) is not None:
            edits.append(Edit(offset, offset, b"\n" + text + b"\n"))
    return apply_edits(target.content, edits)
