"""Generate small faults in the lines that a change touches."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest

from tree_sitter import Node

from travis.traaviis.verification.syntax.alignment import find_changed_lines
from travis.traaviis.verification.syntax.inline_tests import collect_inline_test_nodes
from travis.traaviis.verification.syntax.literals import alter_literal
from travis.traaviis.verification.syntax.source import (
    STRING_TYPES,
    SourceFile,
    detect_language,
    get_text,
    list_operands,
    parse_source,
    walk_tree,
)
from travis.traaviis.verification.syntax.tokens import is_comment

_OPERATOR_REPLACEMENTS = {
    "==": "!=", "!=": "==", "===": "!==", "!==": "===",
    "<": "<=", "<=": "<", ">": ">=", ">=": ">",
    "is": "is not", "is not": "is", "in": "not in", "not in": "in",
    "and": "or", "or": "and", "&&": "||", "||": "&&",
    "+": "-", "-": "+", "*": "/", "/": "*", "//": "*", "%": "*", "**": "*",
    "&": "|", "|": "&", "^": "|", "<<": ">>", ">>": "<<",
    "+=": "-=", "-=": "+=", "*=": "/=", "/=": "*=", "|=": "&=", "&=": "|=",
}  # fmt: skip
_OPERATION_TYPES = frozenset(
    {
        "binary_operator",
        "boolean_operator",
        "comparison_operator",
        "augmented_assignment",
        "binary_expression",
        "augmented_assignment_expression",
        "assignment_statement",
        "compound_assignment_expr",
    }
)
_CONDITIONAL_TYPES = frozenset(
    {"if_statement", "elif_clause", "if_expression", "ternary_expression"}
)
# Types, patterns and imports, in which a mutant is rejected by the compiler or has no effect.
_EXCLUDED_TYPES = frozenset(
    {
        "type",
        "type_annotation",
        "type_arguments",
        "type_alias_declaration",
        "literal_type",
        "array_type",
        "attribute_item",
        "inner_attribute_item",
        "match_pattern",
        "case_pattern",
        "token_tree",
        "macro_definition",
        "import_declaration",
        "import_statement",
        "ERROR",
    }
)
# A string elsewhere is usually a message or a key.
_STRING_VALUE_PARENT_TYPES = frozenset(
    {"return_statement", "return_expression", "assignment", "variable_declarator", "const_item"}
    | {"expression_list", "block", "arrow_function"}
)


@dataclass(frozen=True)
class Mutant:
    path: str
    line: int  # 1-based
    start_offset: int
    original: str
    replacement: str


def apply_mutant(content: bytes, mutant: Mutant) -> bytes:
    """Return `content`, from which `mutant` was generated, with the fault in it."""
    end_offset = mutant.start_offset + len(mutant.original.encode(errors="surrogateescape"))
    replacement = mutant.replacement.encode(errors="surrogateescape")
    before, after = content[: mutant.start_offset], content[end_offset:]
    # Without spaces, `a+-b` would become `a--b`, and `return[1]` would become `returnNone`.
    left_padding = b" " if before[-1:].strip() else b""
    right_padding = b" " if after[:1].strip() else b""
    return before + left_padding + replacement + right_padding + after


def generate_mutants(path: str, old: bytes, new: bytes) -> list[Mutant]:
    """Return the mutants of the product code on the lines of `new` that differ from `old`.

    Every line's first mutant precedes any line's second, so a prefix of the list covers the most
    lines. Each mutant parses. Types are unknown here, so a compiler can still reject one.
    """
    if not detect_language(path):
        return []
    source = parse_source(path, new)
    changed_lines = find_changed_lines(parse_source(path, old), source)
    test_nodes = collect_inline_test_nodes(source)

    def is_mutable(node: Node) -> bool:
        return not (node in test_nodes or node.type in _EXCLUDED_TYPES or is_comment(source, node))

    mutants_by_line = defaultdict[int, list[Mutant]](list)
    for node in filter(is_mutable, walk_tree(source.root, is_mutable)):
        for target, replacement in _mutate_node(source, node):
            if (line := source.get_line_number(target.start_byte)) in changed_lines:
                mutant = Mutant(path, line, target.start_byte, get_text(target), replacement)
                mutants_by_line[line].append(mutant)
    # The smallest mutant of a line is the one that a weak test most likely misses.
    lines = (
        sorted(mutants, key=lambda mutant: len(mutant.original))
        for _, mutants in sorted(mutants_by_line.items())
    )
    return [mutant for mutants in zip_longest(*lines) for mutant in mutants if mutant]


def _mutate_node(source: SourceFile, node: Node) -> Iterator[tuple[Node, str]]:
    """Yield each node to replace, which is `node` or a part of it, and its replacement."""
    if node.type in _OPERATION_TYPES:
        yield from _mutate_operators(source, node)
    elif node.type in _CONDITIONAL_TYPES:
        yield from _negate_condition(source, node)
    elif node.type == "expression_statement":
        yield from _disable_call(source, node)
    elif node.type == "return_statement" and source.language in ("python", "javascript"):
        for value in list_operands(node):
            if get_text(value) not in ("None", "null", "undefined") and not alter_literal(value):
                yield value, "None" if source.language == "python" else "undefined"
    elif node.type in ("not_operator", "unary_expression") and node.child(0).type in ("not", "!"):
        if node.parent and node.parent.type != "expression_statement":
            yield node, get_text(list_operands(node)[-1])
    elif (literal := alter_literal(node)) and _is_value(node):
        yield node, literal


def _mutate_operators(source: SourceFile, node: Node) -> Iterator[tuple[Node, str]]:
    operand_types = {operand.type for operand in list_operands(node)}
    for operator in node.children:
        replacement = None if operator.is_named else _OPERATOR_REPLACEMENTS.get(operator.type)
        if not replacement or (operator.type == "in" and source.language != "python"):
            continue
        if operator.type in ("+", "+=", "%", "*") and _has_string_operand(node):
            continue
        if operator.type == ">>" and "type_cast_expression" in operand_types:
            continue  # Rust reads `as u8 <<` as the start of generic arguments
        if operator.type == "<=" and source.language == "rust":
            replacement = ">"  # likewise
        yield operator, replacement


def _has_string_operand(operation: Node) -> bool:
    """Return whether a chain of operators that includes `operation` has a string literal."""
    while operation.parent and operation.parent.type == operation.type:
        operation = operation.parent
    nodes = walk_tree(operation, lambda node: node.type in (*_OPERATION_TYPES, "expression_list"))
    return any(node.type in STRING_TYPES for node in nodes)


def _negate_condition(source: SourceFile, node: Node) -> Iterator[tuple[Node, str]]:
    condition = node.child_by_field_name("condition")
    if not condition or condition.type in ("let_condition", "let_chain"):
        return
    if source.language == "javascript" and node.type == "if_statement":
        condition = list_operands(condition)[0]
    # Another mutant already has the same effect.
    child_types = {child.type for child in condition.children}
    if child_types.isdisjoint(("not", "!", "==", "!=", "===", "!==", "is", "is not", "not in")):
        text = get_text(condition)
        yield condition, f"(not ({text}))" if source.language == "python" else f"!({text})"


def _disable_call(source: SourceFile, statement: Node) -> Iterator[tuple[Node, str]]:
    call, text = statement.child(0), get_text(statement)
    if call.type not in ("call", "call_expression", "await", "await_expression"):
        return
    is_in_block = statement.parent and statement.parent.type in ("block", "statement_list")
    if source.language == "python":
        yield statement, "pass"
    elif source.language == "javascript":
        if not text.startswith("super"):
            yield call, "void 0"
    elif is_in_block and not text.startswith("panic("):
        # The call remains, so that its variables and imports are still used.
        yield statement, f"if false {{ {text} }}"


def _is_value(literal: Node) -> bool:
    """Return whether `literal` is a value that can change without changing a type or a key."""
    parent = literal.parent
    if not parent or parent.type in ("field_expression", "slice_expression"):
        return False
    if literal in (parent.child_by_field_name("length"), parent.child_by_field_name("key")):
        return False
    if (grandparent := parent.parent) and (
        grandparent.type == "expression_case" or parent == grandparent.child_by_field_name("key")
    ):
        return False
    return literal.type not in STRING_TYPES or parent.type in _STRING_VALUE_PARENT_TYPES
