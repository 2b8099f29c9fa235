"""Parse source files with tree-sitter, traverse their trees and edit their bytes."""

import posixpath
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple

from tree_sitter import Language, Node, Parser
lazy import tree_sitter_go
lazy import tree_sitter_javascript
lazy import tree_sitter_python
lazy import tree_sitter_rust
lazy import tree_sitter_typescript

# TypeScript's grammars extend JavaScript's, so the same rules serve both.
LanguageName = Literal["python", "javascript", "go", "rust"]

_GRAMMARS: dict[tuple[str, ...], tuple[LanguageName, Callable[[], object]]] = {
    (".py", ".pyw"): ("python", lambda: tree_sitter_python.language()),
    (".js", ".mjs", ".cjs", ".jsx"): ("javascript", lambda: tree_sitter_javascript.language()),
    (".ts", ".mts", ".cts"): ("javascript", lambda: tree_sitter_typescript.language_typescript()),
    (".tsx",): ("javascript", lambda: tree_sitter_typescript.language_tsx()),
    (".go",): ("go", lambda: tree_sitter_go.language()),
    (".rs",): ("rust", lambda: tree_sitter_rust.language()),
}
_GRAMMAR_BY_EXTENSION = {
    extension: grammar for extensions, grammar in _GRAMMARS.items() for extension in extensions
}
_DECLARATION_FILE_SUFFIXES = (".d.ts", ".d.mts", ".d.cts")

COMMENT_TYPES = frozenset({"comment", "line_comment", "block_comment"})
STRING_TYPES = frozenset(
    {
        "string",
        "template_string",
        "interpreted_string_literal",
        "raw_string_literal",
        "string_literal",
    }
)
FUNCTION_TYPES = frozenset(
    {
        "function_definition",
        "lambda",
        "function_declaration",
        "function_expression",
        "generator_function",
        "generator_function_declaration",
        "arrow_function",
        "method_definition",
        "method_declaration",
        "func_literal",
        "function_item",
        "closure_expression",
    }
)
_STRING_PATTERN = re.compile(
    r"""(?s)(?P<prefix>[A-Za-z]*)(?P<hashes>\#*)(?P<quote>\"{3}|'{3}|["'`])"""
    r"(?P<body>.*)(?P=quote)(?P=hashes)"
)


class Edit(NamedTuple):
    """The replacement of the bytes from `start` up to `end` with `text`."""

    start: int
    end: int
    text: bytes


@dataclass(frozen=True, eq=False)
class SourceFile:
    path: str
    language: LanguageName
    content: bytes
    root: Node

    @cached_property
    def _line_offsets(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer(rb"\n", self.content))]

    def get_line_number(self, offset: int) -> int:
        """Return the 1-based number of the line that holds the byte at `offset`."""
        return bisect_right(self._line_offsets, offset)

    def get_line_prefix(self, offset: int) -> bytes:
        """Return the bytes from the start of the line up to `offset`."""
        return self.content[self._line_offsets[self.get_line_number(offset) - 1] : offset]

    def get_line_suffix(self, offset: int) -> bytes:
        """Return the bytes from `offset` to the end of the line, including its terminator."""
        return self.content[offset : self.content.find(b"\n", offset) + 1 or None]

    def get_separator(self, offset: int, inline_separator: bytes = b" ") -> bytes:
        """Return what must follow a statement or comment that is inserted at `offset`."""
        prefix = self.get_line_prefix(offset)
        return inline_separator if prefix.strip() else b"\n" + prefix

    def make_deletion(self, start: int, end: int) -> Edit:
        """Return the edit that deletes a range, and its lines if they hold nothing else."""
        prefix, suffix = self.get_line_prefix(start), self.get_line_suffix(end)
        if suffix.strip():
            # A line break inside a comment can terminate a statement.
            return Edit(start, end, b"\n" if b"\n" in self.content[start:end] else b" ")
        if prefix.strip():
            return Edit(start - len(prefix) + len(prefix.rstrip()), end, b"")
        return Edit(start - len(prefix), end + len(suffix), b"")


def detect_language(path: str) -> LanguageName | None:
    """Return the language of `path`, or None if it has no grammar or holds only type stubs."""
    grammar = _GRAMMAR_BY_EXTENSION.get(posixpath.splitext(path)[1])
    return grammar[0] if grammar and not path.endswith(_DECLARATION_FILE_SUFFIXES) else None


@lru_cache(maxsize=16)
def parse_source(path: str, content: bytes) -> SourceFile:
    """Parse `content`. `detect_language` must know `path`."""
    language, load_grammar = _GRAMMAR_BY_EXTENSION[posixpath.splitext(path)[1]]
    tree = Parser(Language(load_grammar())).parse(content)
    return SourceFile(path, language, content, tree.root_node)


def walk_tree(root: Node, should_descend: Callable[[Node], bool] | None = None) -> Iterator[Node]:
    """Yield `root` and its descendants in source order, without recursion.

    The children of a descendant for which `should_descend` returns false are left out.
    """
    yield root
    stack = root.children[::-1]
    while stack:
        node = stack.pop()
        yield node
        if node.child_count and (should_descend is None or should_descend(node)):
            stack += node.children[::-1]


def iterate_ancestors(node: Node) -> Iterator[Node]:
    """Yield the ancestors of `node`, innermost first."""
    while parent := node.parent:
        yield parent
        node = parent


def get_text(node: Node | None) -> str:
    return (node.text or b"").decode(errors="surrogateescape") if node else ""


def get_field_text(node: Node, field_name: str) -> str:
    return get_text(node.child_by_field_name(field_name))


def get_end_offset(node: Node) -> int:
    """Return the end of `node` without the line terminator that some comments include."""
    return node.start_byte + len((node.text or b"").rstrip())


def list_operands(node: Node | None) -> list[Node]:
    """Return the named children of `node` that are not comments or line continuations."""
    return [child for child in node.named_children if not child.is_extra] if node else []


def split_string(node: Node) -> tuple[str, str, str]:
    """Return a string literal's prefix, opening quote and body, with escapes left as written."""
    text = get_text(node)
    match = _STRING_PATTERN.fullmatch(text)
    return (match["prefix"], match["quote"], match["body"]) if match else ("", "", text)


def get_definition_name(node: Node) -> str:
    """Return the name that `node` defines, with its receiver or trait, or "" if it has none."""
    match node.type:
        case "impl_item":
            trait, type_name = get_field_text(node, "trait"), get_field_text(node, "type")
            return f"<{type_name} as {trait}>" if trait else type_name
        case "method_declaration":
            receivers = list_operands(node.child_by_field_name("receiver"))
            receiver_type = "".join(get_field_text(receiver, "type") for receiver in receivers)
            return f"{receiver_type}.{get_field_text(node, 'name')}"
        case "pair":
            return get_field_text(node, "key").strip("\"'")
        case "assignment" | "assignment_expression":
            return get_field_text(node, "left")
    return get_field_text(node, "name") or get_field_text(node, "property")


def get_qualified_name(node: Node) -> tuple[str, ...]:
    """Return the names of the definitions around `node`, outermost first, and then its own."""
    names = map(get_definition_name, [node, *iterate_ancestors(node)])
    return tuple(filter(None, names))[::-1]


def apply_edits(content: bytes, edits: Iterable[Edit]) -> bytes:
    """Return `content` with `edits` applied. Insertions at one offset keep their order."""
    chunks, offset = list[bytes](), 0
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
        chunks += content[offset : edit.start], edit.text
        offset = max(offset, edit.end)
    return b"".join([*chunks, content[offset:]])
