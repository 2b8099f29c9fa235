"""Find and exchange Python docstrings and Rust doc comments, whose examples are tests."""

import re
from collections import Counter
from dataclasses import dataclass

from tree_sitter import Node

from travis.traaviis.verification.syntax.inline_tests import (
    collect_inline_test_nodes,
    list_item_prefix,
)
from travis.traaviis.verification.syntax.source import (
    COMMENT_TYPES,
    Edit,
    SourceFile,
    apply_edits,
    get_end_offset,
    get_qualified_name,
    get_text,
    list_operands,
    split_string,
    walk_tree,
)
from travis.traaviis.verification.syntax.tokens import find_docstring

_PYTHON_OWNER_TYPES = frozenset({"module", "class_definition", "function_definition"})
_RUST_MEMBER_TYPES = frozenset({"field_declaration", "enum_variant", "macro_definition"})
_DOCTEST_PATTERN = re.compile(r"(?m)^[ \t]*>>>.*(?:\n[ \t]*\S.*)*")
_CODE_BLOCK_PATTERN = re.compile(r"(?s)(```|~~~).*?(?:\1|\Z)")


@dataclass(frozen=True)
class Documentation:
    owner: Node
    nodes: tuple[Node, ...]  # empty if `owner` is undocumented
    insertion_offset: int

    def list_example_lines(self) -> list[str]:
        """Return the non-blank lines of the examples, without indentation and comment markers."""
        if self.owner.type in _PYTHON_OWNER_TYPES:
            pattern, text = _DOCTEST_PATTERN, "".join(split_string(node)[2] for node in self.nodes)
        else:
            lines = (get_text(node.child_by_field_name("doc")) for node in self.nodes)
            pattern, text = _CODE_BLOCK_PATTERN, "".join(lines)
        examples = "\n".join(match[0] for match in pattern.finditer(text))
        return [line.strip() for line in examples.splitlines() if line.strip()]


def index_documentation(source: SourceFile) -> dict[tuple[tuple[str, ...], int], Documentation]:
    """Return each definition's documentation by its qualified name and occurrence number."""
    if source.language not in ("python", "rust"):
        return {}
    describe_node = _describe_python_node if source.language == "python" else _describe_rust_node
    test_nodes = collect_inline_test_nodes(source)
    entries, counts = {}, Counter[tuple[str, ...]]()
    for node in walk_tree(source.root, lambda node: node not in test_nodes):
        if node not in test_nodes and (documentation := describe_node(node)):
            name = get_qualified_name(node)
            counts[name] += 1
            entries[name, counts[name]] = documentation
    return entries


def _describe_python_node(node: Node) -> Documentation | None:
    if node.type not in _PYTHON_OWNER_TYPES:
        return None
    docstring = find_docstring(node)
    statements = list_operands(node.child_by_field_name("body") or node)
    offset = statements[0].start_byte if statements else node.end_byte
    return Documentation(node, (docstring,) if docstring else (), offset)


def _describe_rust_node(node: Node) -> Documentation | None:
    if node.type == "source_file":
        comments = (child for child in node.children if child.child_by_field_name("inner"))
        return Documentation(node, tuple(comments), 0)
    is_item = node.type.endswith("_item") and not node.type.endswith("attribute_item")
    if not is_item and node.type not in _RUST_MEMBER_TYPES:
        return None
    prefix = list_item_prefix(node)
    nodes = tuple(sibling for sibling in prefix if sibling.type in COMMENT_TYPES)
    return Documentation(node, nodes, [*prefix, node][0].start_byte)


def restore_documentation(new: SourceFile, old: SourceFile) -> bytes:
    """Return the content of `new`, with each definition documented as in `old`.

    A definition that `old` lacks keeps its prose, which a compiler may require, but no example.
    """
    old_entries, edits = index_documentation(old), list[Edit]()
    for key, entry in index_documentation(new).items():
        if old.content and key in old_entries:
            edits += _replace_documentation(new, entry, _list_texts(old, old_entries[key]))
        elif entry.list_example_lines():
            placeholder = b'"""Undocumented."""'
            if new.language == "rust":
                placeholder = (
                    b"//! Undocumented." if entry.owner == new.root else b"/// Undocumented."
                )
            edits += _replace_documentation(new, entry, [placeholder])
    return apply_edits(new.content, edits)


def replace_examples(target: SourceFile, donor: SourceFile) -> bytes:
    """Return the content of `target`, documented as in `donor` wherever their examples differ."""
    donor_entries, edits = index_documentation(donor), list[Edit]()
    for key, entry in index_documentation(target).items():
        donor_entry = donor_entries.get(key)
        if donor_entry and donor_entry.list_example_lines() != entry.list_example_lines():
            edits += _replace_documentation(target, entry, _list_texts(donor, donor_entry))
    return apply_edits(target.content, edits)


def _list_texts(source: SourceFile, entry: Documentation) -> list[bytes]:
    return [source.content[node.start_byte : get_end_offset(node)] for node in entry.nodes]


def _replace_documentation(
    source: SourceFile, entry: Documentation, texts: list[bytes]
) -> list[Edit]:
    if texts == _list_texts(source, entry):
        return []
    if source.language == "python" and entry.nodes:
        return [make_replacement(source, entry.nodes[0], b"".join(texts))]
    offset = entry.nodes[0].start_byte if entry.nodes else entry.insertion_offset
    edits = [source.make_deletion(node.start_byte, get_end_offset(node)) for node in entry.nodes]
    prefix = source.get_line_prefix(offset)
    if not prefix.strip():
        lines = b"".join(prefix + text + b"\n" for text in texts)
        return [Edit(offset - len(prefix), offset - len(prefix), lines), *edits]
    separator = b"; " if source.language == "python" else b"\n"
    return [Edit(offset, offset, b"".join(text + separator for text in texts)), *edits]


def make_replacement(source: SourceFile, comment: Node, text: bytes = b"") -> Edit:
    """Return the edit that replaces `comment` with `text`, or deletes it if the syntax allows."""
    start, end = comment.start_byte, get_end_offset(comment)
    if not text and comment.type == "expression_statement" and (block := comment.parent):
        is_first_in_block = block.type == "block" and list_operands(block)[0] == comment
        has_code = any(not get_text(node).endswith(("'", '"')) for node in list_operands(block))
        is_inline = source.get_line_suffix(end).lstrip().startswith(b";")
        if is_inline or (is_first_in_block and not has_code):
            text = b'""'
        elif suffix := source.get_line_suffix(end).strip():
            return Edit(start, source.content.index(suffix, end), b"")
    return Edit(start, end, text) if text else source.make_deletion(start, end)
