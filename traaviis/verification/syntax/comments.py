"""Undo the changes to a file's comments and suppressions, and keep the changes to its code."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tree_sitter import Node

from travis.traaviis.verification.syntax.alignment import TokenStream, align_tokens, tokenize_source
from travis.traaviis.verification.syntax.documentation import index_documentation, make_replacement
from travis.traaviis.verification.syntax.source import Edit, SourceFile, apply_edits, get_end_offset
from travis.traaviis.verification.syntax.tokens import find_docstring


@dataclass(frozen=True)
class _Comment:
    node: Node
    text: bytes
    is_trailing: bool  # whether it follows code on its line
    line_number: int  # of the code that it annotates; 0 at the end of the file
    is_header: bool  # whether it precedes all code, where it can apply to the whole file


def _list_comments(stream: TokenStream) -> list[_Comment]:
    source = stream.source
    documentation = {node for entry in index_documentation(source).values() for node in entry.nodes}
    comments = []
    for node in stream.comments:
        if node in documentation:
            continue
        index = bisect_left(stream.leaves, node.start_byte, key=lambda leaf: leaf.start_byte)
        is_trailing = index > 0 and (
            b"\n" not in source.content[stream.leaves[index - 1].end_byte : node.start_byte]
        )
        anchor_index = index - 1 if is_trailing else index
        line_number = stream.line_numbers[anchor_index] if anchor_index < len(stream.leaves) else 0
        text = source.content[node.start_byte : get_end_offset(node)]
        comments.append(_Comment(node, text, is_trailing, line_number, index == 0))
    return comments


def restore_comments(new_source: SourceFile, old_source: SourceFile) -> bytes:
    """Return the content of `new_source` with the comments of `old_source`, except documentation.

    A comment belongs to a line of code: it moves with that line and is deleted with it.
    """
    old, new = tokenize_source(old_source), tokenize_source(new_source)
    mapping = align_tokens(old, new)
    added_comments = defaultdict[tuple[bytes, bool], list[_Comment]](list)
    for comment in _list_comments(new):
        added_comments[comment.text, comment.is_trailing].append(comment)
    edits = list[Edit]()
    for comment in _list_comments(old):
        indexes = old.indexes_by_line.get(comment.line_number, ())
        line_numbers = [new.line_numbers[mapping[index]] for index in indexes if index in mapping]
        nearby_lines = line_numbers or _list_replacing_lines(new, mapping, indexes)
        line_texts = old.get_line_texts(comment.line_number)
        candidates = added_comments[comment.text, comment.is_trailing]
        for candidate in candidates:
            if (
                (comment.is_header and candidate.is_header)
                or candidate.line_number in nearby_lines
                or new.get_line_texts(candidate.line_number) == line_texts
            ):
                candidates.remove(candidate)
                break
        else:
            edits += _make_insertion(new, comment, line_numbers)
    for comments in added_comments.values():
        edits += [make_replacement(new_source, comment.node) for comment in comments]
    return apply_edits(new_source.content, edits)


def _list_replacing_lines(
    new: TokenStream, mapping: dict[int, int], old_indexes: Sequence[int]
) -> list[int]:
    """Return the lines of `new` that took the position of the deleted leaves `old_indexes`."""
    if not old_indexes:
        return []
    start = max((mapping[i] for i in mapping if i < old_indexes[0]), default=-1) + 1
    end = min((mapping[i] for i in mapping if i > old_indexes[-1]), default=len(new.leaves))
    return new.line_numbers[start:end]


def _find_header_offset(source: SourceFile, old_comment: Node) -> int:
    """Return the start of `source`, but after a shebang or docstring that `old_comment` follows."""
    if source.language == "python" and old_comment.parent:
        old_docstring, docstring = find_docstring(old_comment.parent), find_docstring(source.root)
        if docstring and old_docstring and old_docstring.start_byte < old_comment.start_byte:
            return docstring.end_byte + len(source.get_line_suffix(docstring.end_byte))
    has_shebang = source.content.startswith(b"#!") and source.language != "rust"
    return len(source.get_line_suffix(0)) if has_shebang else 0


def _make_insertion(new: TokenStream, comment: _Comment, line_numbers: list[int]) -> list[Edit]:
    """Return the edit that adds `comment` to one of `line_numbers`, if it can be placed there."""
    source = new.source
    if comment.node.type == "expression_statement":  # a string that no tool reads
        return []
    if comment.is_header and comment.node.type not in ("attribute_item", "decorator"):
        offset = _find_header_offset(source, comment.node)
        return [Edit(offset, offset, comment.text + b"\n")]
    if not comment.line_number:
        offset = len(source.content)
        separator = b"\n" if source.get_line_prefix(offset) else b""
        return [Edit(offset, offset, separator + comment.text + b"\n")]
    if not line_numbers:
        return []
    if comment.is_trailing:
        leaf = new.leaves[new.indexes_by_line[line_numbers[-1]][-1]]
        is_line_end = not source.get_line_suffix(leaf.end_byte).strip() or any(
            not source.content[leaf.end_byte : node.start_byte].strip(b" \t")
            for node in new.comments
            if leaf.end_byte <= node.start_byte <= leaf.end_byte + 80
        )
        if not is_line_end or leaf.type in ("line_continuation", "jsx_text"):
            return []
        padding = b"  " if source.language == "python" else b" "
        return [Edit(leaf.end_byte, leaf.end_byte, padding + comment.text)]
    leaf = new.leaves[new.indexes_by_line[line_numbers[0]][0]]
    prefix = source.get_line_prefix(leaf.start_byte)
    offset = leaf.start_byte - len(prefix)
    if prefix.strip() or source.content.endswith((b"\\\n", b"\\\r\n"), 0, offset):
        return []
    return [Edit(offset, offset, prefix + comment.text + b"\n")]
