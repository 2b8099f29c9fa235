"""Match the product code of two versions of a file token by token."""

from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import groupby

from tree_sitter import Node

from travis.traaviis.verification.syntax.inline_tests import collect_inline_test_nodes
from travis.traaviis.verification.syntax.source import STRING_TYPES, SourceFile, walk_tree
from travis.traaviis.verification.syntax.tokens import is_comment, normalize_leaf

# Matching is quadratic, so a longer sequence is matched without its most frequent elements.
_MAX_EXACT_MATCH_LENGTH = 1500


@dataclass(frozen=True)
class TokenStream:
    source: SourceFile
    leaves: list[Node]  # of product code, with each string literal as one leaf
    texts: list[str]  # for each leaf
    line_numbers: list[int]  # for each leaf
    indexes_by_line: dict[int, list[int]]
    comments: list[Node]

    def get_line_texts(self, line_number: int) -> tuple[str, ...]:
        return tuple(self.texts[index] for index in self.indexes_by_line.get(line_number, ()))


def tokenize_source(source: SourceFile) -> TokenStream:
    """Return the leaves and comments of `source` that are outside its inline tests."""
    test_nodes = collect_inline_test_nodes(source)

    def should_descend(node: Node) -> bool:
        return not (node.type in STRING_TYPES or node in test_nodes or is_comment(source, node))

    leaves, comments = list[Node](), list[Node]()
    for node in walk_tree(source.root, should_descend):
        if node in test_nodes or node == source.root:
            continue
        if is_comment(source, node):
            comments.append(node)
        elif (node.type in STRING_TYPES or not node.child_count) and (node.text or b"").strip():
            leaves.append(node)
    line_numbers = [source.get_line_number(leaf.start_byte) for leaf in leaves]
    groups = groupby(range(len(leaves)), line_numbers.__getitem__)
    indexes_by_line = {line_number: list(indexes) for line_number, indexes in groups}
    texts = list(map(normalize_leaf, leaves))
    return TokenStream(source, leaves, texts, line_numbers, indexes_by_line, comments)


def _make_matcher[T: (str, tuple[str, ...])](old: list[T], new: list[T]) -> SequenceMatcher[T]:
    return SequenceMatcher(None, old, new, autojunk=len(new) > _MAX_EXACT_MATCH_LENGTH)


def align_tokens(old: TokenStream, new: TokenStream) -> dict[int, int]:
    """Return the index in `new` of each leaf of `old` that the change retains."""
    old_lines, new_lines = list(old.indexes_by_line), list(new.indexes_by_line)
    line_matcher = _make_matcher(
        list(map(old.get_line_texts, old_lines)), list(map(new.get_line_texts, new_lines))
    )
    mapping = dict[int, int]()
    for tag, old_start, old_end, new_start, new_end in line_matcher.get_opcodes():
        old_indexes = [
            i for line in old_lines[old_start:old_end] for i in old.indexes_by_line[line]
        ]
        new_indexes = [
            i for line in new_lines[new_start:new_end] for i in new.indexes_by_line[line]
        ]
        if tag == "equal":
            mapping.update(zip(old_indexes, new_indexes, strict=True))
        elif tag == "replace":
            matcher = _make_matcher(
                [old.texts[i] for i in old_indexes], [new.texts[i] for i in new_indexes]
            )
            for old_offset, new_offset, size in matcher.get_matching_blocks():
                for i in range(size):
                    mapping[old_indexes[old_offset + i]] = new_indexes[new_offset + i]
    return mapping


def find_changed_lines(old_source: SourceFile, new_source: SourceFile) -> set[int]:
    """Return the lines of `new_source` whose product code gained or lost a token.

    Parentheses and separators, which formatters add and remove, do not count.
    """
    old, new = tokenize_source(old_source), tokenize_source(new_source)
    mapping, punctuation = align_tokens(old, new), set("(),;")
    retained_indexes = set(mapping.values())
    changed_lines = {
        new.line_numbers[index]
        for index, text in enumerate(new.texts)
        if index not in retained_indexes and text not in punctuation
    }
    for indexes in old.indexes_by_line.values():
        if any(index not in mapping and old.texts[index] not in punctuation for index in indexes):
            changed_lines |= {new.line_numbers[mapping[i]] for i in indexes if i in mapping}
    return changed_lines
