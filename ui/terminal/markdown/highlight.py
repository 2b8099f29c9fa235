"""Highlight code line by line, at a cost that does not depend on the preceding lines."""

from functools import lru_cache

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

from travis.ui.terminal.styled_text import Row, sanitize_text

# Token type prefix -> theme role. The first matching prefix applies.
_ROLE_BY_TOKEN_TYPE = {
    "Generic.Inserted": "toolDiffAdded",
    "Generic.Deleted": "toolDiffRemoved",
    "Generic.Subheading": "dim",
    "Generic.Heading": "mdHeading",
    "Generic.Prompt": "dim",
    "Comment": "syntaxComment",
    "Keyword.Type": "syntaxType",
    "Keyword": "syntaxKeyword",
    "Operator.Word": "syntaxKeyword",
    "Operator": "syntaxOperator",
    "Punctuation": "syntaxPunctuation",
    "Literal.String": "syntaxString",
    "Literal.Number": "syntaxNumber",
    "Name.Class": "syntaxType",
    "Name.Variable": "syntaxVariable",
    **dict.fromkeys(("Name.Function", "Name.Builtin", "Name.Tag"), "syntaxFunction"),
    "Name.Decorator": "syntaxFunction",
}
_MULTILINE_TOKEN_TYPES = ("Token.Literal.String", "Token.Comment.Multiline")
_LANGUAGE_ALIASES = {"patch": "diff", "yml": "yaml", "jsonc": "json"}


@lru_cache(maxsize=64)
def _get_lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(_LANGUAGE_ALIASES.get(language, language), startinline=True)
    except ClassNotFound:
        return None


@lru_cache(maxsize=256)
def _get_token_role(token_type: object) -> str:
    name = str(token_type).removeprefix("Token.")
    return next(
        (role for prefix, role in _ROLE_BY_TOKEN_TYPE.items() if name.startswith(prefix)),
        "mdCodeBlock",
    )


class Highlighter:
    def __init__(self, language: str) -> None:
        self._lexer = _get_lexer(language.lower()) if language else None
        self._unterminated_line = ""  # first line of an unclosed string or comment

    def highlight_line(self, text: str, is_complete: bool = True) -> Row:
        text = sanitize_text(text)
        if self._lexer is None:
            return (("mdCodeBlock", text),)
        start, spans, offset = len(self._unterminated_line), [], 0
        end = start + len(text)
        # Some lexers recognize a block comment only if it is terminated.
        for _, token_type, token in self._lexer.get_tokens_unprocessed(
            f"{self._unterminated_line}{text}\n*/\n"
        ):
            if chunk := token[max(0, start - offset) : end - offset]:
                spans.append((_get_token_role(token_type), chunk))
            if (offset := offset + len(token)) > end:
                if is_complete:
                    is_open = str(token_type).startswith(_MULTILINE_TOKEN_TYPES)
                    opening_line = self._unterminated_line or f"{text}\n"
                    self._unterminated_line = opening_line if is_open else ""
                break
        # A few lexers drop or add characters.
        return (
            tuple(spans) if "".join(span[1] for span in spans) == text else (("mdCodeBlock", text),)
        )
