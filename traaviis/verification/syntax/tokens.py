"""Tell code from comments, and normalize code so that formatters do not change it."""

import re
from collections.abc import Container, Iterator

from tree_sitter import Node

from travis.traaviis.verification.syntax.source import (
    COMMENT_TYPES,
    STRING_TYPES,
    SourceFile,
    get_field_text,
    get_text,
    iterate_ancestors,
    list_operands,
    split_string,
)

_RUST_LINT_ATTRIBUTE_PATTERN = re.compile(
    r"#!?\[\s*(?:cfg_attr\s*\([^\]]*?,\s*)?"
    r"(?:(?:allow|expect|warn|deny|forbid|coverage)\s*\(|rustfmt::skip)"
)
_PYTHON_DIRECTIVE_PATTERN = re.compile(r"#!|#.*coding[:=]")
_GROUPING_TYPES = frozenset({"parenthesized_expression", "parenthesized_type"})
_INTERPOLATING_TYPES = frozenset({"string", "concatenated_string", "template_string"})
_INTERPOLATION_TYPES = frozenset({"interpolation", "template_substitution"})
_NUMBER_TYPES = frozenset({"integer", "float", "number", "int_literal", "float_literal"})
# Spellings of one construct, between which formatters convert.
_CANONICAL_TYPES = dict.fromkeys(("expression_list", "pattern_list", "tuple_pattern"), "tuple")
# A comma after the only element of one of these makes a tuple.
_TUPLE_TYPES = frozenset({"subscript", "tuple_pattern", "pattern_list"})
# Elsewhere the shape of the tree already says what these say.
_PARENTHESES = frozenset("()")
_LITERAL_PUNCTUATION_TYPES = frozenset({"token_tree", "for_statement", "for_clause", "ERROR"})


def find_docstring(definition: Node) -> Node | None:
    """Return the docstring statement of a Python module, class or function."""
    body = definition if definition.type == "module" else definition.child_by_field_name("body")
    for statement in list_operands(body)[:1]:
        if statement.type == "expression_statement" and _is_plain_string(statement):
            return statement
    return None


def _is_plain_string(statement: Node) -> bool:
    """Return whether `statement` is one string literal, which evaluates nothing."""
    if statement.child_count != 1 or (literal := statement.child(0)).type != "string":
        return False
    return split_string(literal)[0].lower() in ("", "r", "u")


def is_comment(source: SourceFile, node: Node) -> bool:
    """Return whether `node` is a comment, a docstring or a suppression, and so is not code."""
    match node.type:
        case "comment" | "line_comment" | "block_comment":
            return not _is_directive(source, node)
        case "expression_statement":
            return source.language == "python" and _is_plain_string(node)
        case "attribute_item" | "inner_attribute_item":
            return bool(_RUST_LINT_ATTRIBUTE_PATTERN.match(get_text(node)))
        case "decorator":
            return get_text(node) in ("@no_type_check", "@typing.no_type_check")
    return False


def _is_directive(source: SourceFile, comment: Node) -> bool:
    """Return whether `comment` affects how the program is built or what a test expects."""
    text = get_text(comment)
    if source.language == "python":
        is_header = source.get_line_number(comment.start_byte) <= 2
        is_own_line = not source.get_line_prefix(comment.start_byte)
        return is_header and is_own_line and bool(_PYTHON_DIRECTIVE_PATTERN.match(text))
    if source.language != "go":
        return False
    if text.startswith(("//go:", "//export ")):
        return True
    if source.path.endswith("_test.go") and any(
        get_field_text(ancestor, "name").startswith("Example")
        for ancestor in iterate_ancestors(comment)
    ):
        return True
    if b'import "C"' not in source.content:
        return False
    sibling = comment.next_named_sibling
    while sibling and sibling.type in COMMENT_TYPES:
        sibling = sibling.next_named_sibling
    return get_text(sibling) == 'import "C"'


def normalize_leaf(node: Node) -> str:
    """Return the text of a token or string literal, in the spelling that all formatters share."""
    if node.type in STRING_TYPES:
        prefix, quote, body = split_string(node)
        return get_text(node) if quote == "`" else _normalize_string(prefix, body)
    text = get_text(node)
    if node.type in _NUMBER_TYPES:
        text = re.sub(r"^\.", "0.", text.lower().replace("e+", "e"))
        return re.sub(r"(\.\d*?)0+$", r"\1", text)
    return " ".join(text.split()) if node.type == "jsx_text" else text


def _normalize_string(prefix: str, body: str) -> str:
    flags = set(prefix.lower()) - set("uf")
    if "f" in prefix.lower():
        body = body.replace("{{", "{").replace("}}", "}")
    if "r" not in flags:
        body = re.sub(r"""\\(["'])|(\\.)""", lambda match: match[1] or match[2], body)
    elif "\\" not in body:
        flags.remove("r")
    return f'{"".join(sorted(flags))}"{body}"'.replace("\r\n", "\n")


def _list_string_parts(source: SourceFile, node: Node) -> list[Node | str]:
    """Return the tokens and interpolations of `node`, with adjacent literals joined."""
    parts = list[Node | str]()
    for literal in list_operands(node) if node.type == "concatenated_string" else [node]:
        prefix, quote, _ = split_string(literal)
        offset = literal.start_byte + len(prefix + quote)
        for child in [*(n for n in literal.children if n.type in _INTERPOLATION_TYPES), None]:
            end_offset = child.start_byte if child else literal.end_byte - len(quote)
            body = source.content[offset:end_offset].decode(errors="surrogateescape")
            token = f"`{body}`" if quote == "`" else _normalize_string(prefix, body)
            flags, _, text = token.partition('"')
            if parts and isinstance(parts[-1], str) and parts[-1].startswith(f'{flags}"'):
                parts[-1] = parts[-1][:-1] + text
            else:
                parts.append(token)
            if child:
                parts.append(child)
                offset = child.end_byte
    return parts


def normalize_tokens(
    source: SourceFile, root: Node, excluded_nodes: Container[Node] = ()
) -> tuple[str, ...]:
    """Return the code of `root` as tokens, without `excluded_nodes`, comments and formatting.

    The tokens `<TYPE` and `/>` enclose each compound node. They record precedence and block
    structure, which lets parentheses and indentation be dropped.
    """
    tokens = list[str]()
    stack: list[Node | str] = [root]
    while stack:
        node = stack.pop()
        if isinstance(node, str):
            tokens.append(node)
        elif node in excluded_nodes or is_comment(source, node):
            continue
        elif node.is_error:  # the tree is unreliable here, so indentation must count
            tokens.append(get_text(node))
        elif node.type in _INTERPOLATING_TYPES and node.is_named:
            stack += _list_string_parts(source, node)[::-1]
        elif (leaf := _normalize_atom(source, node)) is not None:
            tokens += [leaf] if leaf else []
        elif _is_transparent(source, node):
            stack += list_operands(node)[::-1]
        else:
            tokens.append(f"<{_CANONICAL_TYPES.get(node.type, node.type)}")
            stack += ["/>", *list(_select_significant_children(source, node))[::-1]]
    return tuple(tokens)


def _normalize_atom(source: SourceFile, node: Node) -> str | None:
    """Return the one token for `node`, "" if it means nothing, or None if it is compound."""
    if node.type in ("line_continuation", "empty_statement"):
        return ""
    if node.type == "property_identifier":  # `{a: 1}` is `{"a": 1}`
        return f'"{get_text(node)}"'
    if (
        node.type == "format_specifier"
        or node.type in STRING_TYPES
        or (not node.child_count and node != source.root)
    ):
        return normalize_leaf(node)
    return None


def _is_transparent(source: SourceFile, node: Node) -> bool:
    """Return whether `node` only wraps its operands in syntax that a formatter adds or removes."""
    if node.type in _GROUPING_TYPES:
        return True
    if source.language == "rust" and node.type == "block":  # around a closure's or arm's value
        operands = list_operands(node)
        is_value = node.parent is not None and node.parent.type in (
            "match_arm",
            "closure_expression",
        )
        return is_value and len(operands) == 1 and not get_text(operands[0]).endswith(";")
    if source.language == "rust" and node.type == "expression_statement":
        return node.child_count == 1
    if node.type in ("union_type", "intersection_type"):  # with a leading operator
        return len(list_operands(node)) == 1
    if source.language == "python" and node.type == "tuple_pattern":
        return all(child.type != "," for child in node.children) and bool(list_operands(node))
    if source.language == "javascript" and node.type == "required_parameter":
        return node.child_count == 1
    return source.language == "javascript" and node.type == "formal_parameters"


def _select_significant_children(source: SourceFile, node: Node) -> Iterator[Node]:
    is_literal = node.type in _LITERAL_PUNCTUATION_TYPES
    children = [
        child
        for child in node.children
        if not is_comment(source, child) and (is_literal or child.type not in _PARENTHESES)
    ]
    for index, child in enumerate(children):
        if child.type == ";" and source.language != "rust" and not is_literal:
            continue
        if child.type == "," and not _is_significant_comma(node, children, index):
            continue
        yield child


def _is_significant_comma(parent: Node, children: list[Node], index: int) -> bool:
    if parent.type in ("object_type", "interface_body", "match_arm"):  # optional or like `;`
        return False
    if index + 1 < len(children) and children[index + 1].type not in (")", "]", "}", ">"):
        return True
    if parent.type in _TUPLE_TYPES:
        return sum(child.type == "," for child in children) == 1
    return children[index - 1].type in (",", "[")  # a hole in a JavaScript array
