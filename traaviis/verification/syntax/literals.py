"""Change the value of a literal and keep its type."""

import re
from collections.abc import Container

from tree_sitter import Node

from travis.traaviis.verification.syntax.source import STRING_TYPES, get_text, split_string

INTEGER_TYPES = frozenset({"integer", "number", "int_literal", "integer_literal"})
_FLOAT_TYPES = frozenset({"float", "number", "float_literal"})
_OPPOSITE_BOOLEANS = {"true": "false", "false": "true", "True": "False", "False": "True"}
_INTEGER_PATTERN = re.compile(
    r"(0[xX][\da-fA-F_]+|0[bB][01_]+|0[oO][0-7_]+|0|[1-9][\d_]{0,40})(n|_?[iuf](?:\d+|size))?"
)
_FLOAT_PATTERN = re.compile(r"(\d*\.\d*(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+)(_?f\d+)?")
_MAX_INTEGERS = tuple(2**bits - 1 for bits in (7, 8, 15, 16, 31, 32, 53, 63, 64, 127, 128))


def parse_integer(node: Node) -> int | None:
    match = _INTEGER_PATTERN.fullmatch(get_text(node)) if node.type in INTEGER_TYPES else None
    digits = match[1].replace("_", "") if match else ""
    return (
        int(digits, 0)
        if digits[-1:] not in ("", "x", "X", "o", "O") and digits.lower() != "0b"
        else None
    )


def alter_literal(node: Node, used_integers: Container[int | None] = ()) -> str | None:
    """Return a literal of the same type as `node` with another value, or None if it is not one.

    An integer stays within the narrowest integer type that holds it, and is not in `used_integers`.
    """
    text = get_text(node)
    if node.type in ("true", "false", "boolean_literal"):
        return _OPPOSITE_BOOLEANS.get(text)
    if (value := parse_integer(node)) is not None and (match := _INTEGER_PATTERN.fullmatch(text)):
        limit = next((limit for limit in _MAX_INTEGERS if value <= limit), value)
        candidates = (
            *range(value + 1, min(value + 128, limit + 1)),
            *range(value - 1, 0, -1)[:128],
        )
        unused = (candidate for candidate in candidates if candidate not in used_integers)
        return f"{next(unused, candidates[0])}{match[2] or ''}"
    if node.type in _FLOAT_TYPES and (match := _FLOAT_PATTERN.fullmatch(text)):
        return f"{float(match[1]) / 2 or 1.0!r}{match[2] or ''}"
    if node.type in STRING_TYPES and node.is_named:
        prefix, quote, _ = split_string(node)
        # The length of a Rust byte string is part of its type.
        if quote and not (prefix and node.type != "string" and prefix != "r"):
            return text.replace(quote, f"{quote}XX", 1)
    return None
