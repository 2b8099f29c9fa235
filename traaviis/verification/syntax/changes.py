"""Split the change to a file into product code, inline tests and comments."""

from travis.traaviis.verification.syntax.comments import restore_comments
from travis.traaviis.verification.syntax.documentation import (
    replace_examples,
    restore_documentation,
)
from travis.traaviis.verification.syntax.inline_tests import (
    collect_inline_test_nodes,
    replace_inline_tests,
)
from travis.traaviis.verification.syntax.source import (
    detect_language,
    get_text,
    parse_source,
    walk_tree,
)
from travis.traaviis.verification.syntax.suppressions import remove_new_suppressions
from travis.traaviis.verification.syntax.tokens import is_comment, normalize_tokens


def has_same_code(path: str, old: bytes, new: bytes) -> bool:
    """Return whether `old` and `new` differ only in formatting, comments and suppressions.

    Docstrings and doc comments, with their examples, are comments. Inline tests are code.
    """
    if old == new or not detect_language(path):
        return old == new
    old_tokens, new_tokens = (
        normalize_tokens(source, source.root)
        for source in (parse_source(path, old), parse_source(path, new))
    )
    return old_tokens == new_tokens


def has_same_product_code(path: str, old: bytes, new: bytes) -> bool:
    """Return what `has_same_code` returns when inline tests are ignored too."""
    if old == new or not detect_language(path):
        return old == new
    old_tokens, new_tokens = (
        normalize_tokens(source, source.root, collect_inline_test_nodes(source))
        for source in (parse_source(path, old), parse_source(path, new))
    )
    return old_tokens == new_tokens


def has_same_comments(path: str, old: bytes, new: bytes) -> bool:
    """Return whether `old` and `new` have equal comments and suppressions, whitespace aside.

    If `has_same_code` is also true, the change is one that a formatter can make.
    """
    return not detect_language(path) or _list_comments(path, old) == _list_comments(path, new)


def _list_comments(path: str, content: bytes) -> list[str]:
    source = parse_source(path, content)
    return [
        "".join(get_text(node).replace("'", '"').split())
        for node in walk_tree(source.root)
        if is_comment(source, node)
    ]


def apply_code_changes(path: str, old: bytes, new: bytes) -> bytes:
    """Return the product code of `new` with the rest of `old`.

    The rest is comments, suppressions such as casts, documentation with its examples, and inline
    tests. The formatting is that of `new`, which is returned as it is if only its product code
    changed.
    """
    if old == new or not detect_language(path):
        return new
    old_source, content = parse_source(path, old), new
    for restore_part in (
        replace_inline_tests,
        restore_documentation,
        restore_comments,
        remove_new_suppressions,
    ):
        content = restore_part(parse_source(path, content), old_source)
    return content


def revert_code_changes(path: str, old: bytes, new: bytes) -> bytes:
    """Return `old` with the inline tests and documentation examples of `new`.

    The examples of a definition that `old` lacks are absent from the result.
    """
    if old == new or not detect_language(path):
        return old
    new_source, content = parse_source(path, new), old
    for replace_part in (replace_inline_tests, replace_examples):
        content = replace_part(parse_source(path, content), new_source)
    return content
