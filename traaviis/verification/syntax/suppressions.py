"""Remove new suppressions that are written as code, to learn whether a check needs them."""

import re
from collections import Counter
from collections.abc import Iterator

from tree_sitter import Node

from travis.traaviis.verification.syntax.source import (
    Edit,
    SourceFile,
    apply_edits,
    get_field_text,
    get_text,
    list_operands,
    walk_tree,
)

_CAST_IMPORT_PATTERN = re.compile(rb"from typing(?:_extensions)? import (?:\([^)]*|.*)\bcast\b")
_WARNING_FILTER_PATTERN = re.compile(r"(?:warnings\.)?(?:simplefilter|filterwarnings)")


def remove_new_suppressions(source: SourceFile, old_source: SourceFile) -> bytes:
    """Return `source` without the casts and the warning filters that `old_source` lacks."""
    old_counts = Counter(key for key, _ in _find_suppressions(old_source))
    edits = []
    for key, removal in _find_suppressions(source):
        old_counts[key] -= 1
        if old_counts[key] < 0:
            edits += removal
    return apply_edits(source.content, edits)


def _find_suppressions(source: SourceFile) -> Iterator[tuple[str, list[Edit]]]:
    """Yield each suppression's text without its operand, and the edits that remove it."""
    cast_names = {"typing.cast"}
    if _CAST_IMPORT_PATTERN.search(source.content):
        cast_names.add("cast")
    # A suppression inside a warning filter's arguments would give overlapping edits.
    for node in walk_tree(source.root, lambda node: not _is_warning_filter(node)):
        if _is_warning_filter(node):
            yield "ignore", [Edit(node.start_byte, node.end_byte, b"None")]
        elif node.type == "call":
            arguments = list_operands(node.child_by_field_name("arguments"))
            if get_field_text(node, "function") in cast_names and len(arguments) == 2:
                yield f"cast {get_text(arguments[0])}", _unwrap_operand(node, arguments[1])
        elif node.has_error:
            continue
        elif node.type == "non_null_expression":
            yield "!", _unwrap_operand(node, list_operands(node)[0])
        elif node.type == "as_expression" and get_text(list_operands(node)[-1]) == "any":
            yield "as any", _unwrap_operand(node, list_operands(node)[0])


def _is_warning_filter(node: Node) -> bool:
    if node.type != "call" or not _WARNING_FILTER_PATTERN.fullmatch(
        get_field_text(node, "function")
    ):
        return False
    arguments = list_operands(node.child_by_field_name("arguments"))
    return bool(arguments) and get_text(arguments[0]).strip("\"'") == "ignore"


def _unwrap_operand(node: Node, operand: Node) -> list[Edit]:
    """Return the edits that reduce `node` to `operand`, in parentheses if it has an operator."""
    is_enclosed = node.type == "call" and operand.type not in ("identifier", "attribute", "call")
    return [
        Edit(node.start_byte, operand.start_byte, b"(" if is_enclosed else b""),
        Edit(operand.end_byte, node.end_byte, b")" if is_enclosed else b""),
    ]
