"""Make text safe to post: no secret, mention, closing keyword, HTML, image or disguised link."""

import re
from pathlib import Path

from travis.redact import redact_all_secrets
from travis.text import escape_unprintable, replace_surrogates

_CLOSING_KEYWORD_PATTERN = re.compile(
    r"(?i)(?<![a-z0-9])((?:close[sd]?|fix(?:e[sd])?|resolve[sd]?)[*_~]*:?)[\s*_~]*+"
    r"(?=(?P<reference>(?:[\w.-]{1,100}/[\w.-]{1,100})?#\d+|GH-\d"
    r"|<?https?://\S{1,300}/(?:issues|pull)/\d))"
)
_MENTION_PATTERN = re.compile(r"(?<![A-Za-z0-9])@(?=[A-Za-z0-9])")
# Only forms that every Markdown parser reads as code. Any other backtick is escaped.
_CODE_PATTERN = re.compile(
    r"(?ms)^```(?P<language>[\w+-]*)\n(?P<block>.*?)\n```$"
    r"|(?:^|(?<=[ (]))(?P<span>`[^`\n|]+`)(?!`)"
)
_MARKUP_PATTERN = re.compile(r"[\\`<\[\]&|~$]")
_HEADING_PATTERN = re.compile(r"(?m)^([ \t]*)(#+(?: |$)|=+[ \t]*$|-+[ \t]*$)")


def sanitize_title(text: str, closed_issue: str | None = None) -> str:
    """Return `text` for a title, which GitHub does not render as Markdown."""
    return _MENTION_PATTERN.sub("@\u200b", remove_side_effects(text, closed_issue))


def remove_side_effects(text: str, closed_issue: str | None = None) -> str:
    """Return `text` without secrets, the home directory, control codes and closing keywords.

    A keyword stays if it is followed by `closed_issue`, a reference such as `#412`.
    """

    def replace_keyword(match: re.Match[str]) -> str:
        return match[0] if match["reference"] == closed_issue else f"{match[1]} issue "

    text = escape_unprintable(redact_all_secrets(replace_surrogates(text)))
    if len(home := str(Path.home())) > 1:
        text = re.sub(rf"(?<![\w/.-]){re.escape(home)}(?![\w.-])", "~", text)
    return _CLOSING_KEYWORD_PATTERN.sub(replace_keyword, text)


def sanitize_markdown(text: str) -> str:
    """Return Markdown that shows `text`. Code, lists and emphasis keep their formatting."""
    text, parts, position = remove_side_effects(text), [], 0
    for match in _CODE_PATTERN.finditer(text):
        code = match["span"] or _format_code_block(match["block"], match["language"])
        parts += [_escape_markdown(text[position : match.start()]), code]
        position = match.end()
    return "".join([*parts, _escape_markdown(text[position:])])


def format_code_span(text: str) -> str:
    """Return `text` as inline code, on one line."""
    line = " ".join(remove_side_effects(text).split())
    delimiter = _build_delimiter(line, min_length=1)
    padding = " " if "`" in line or not line else ""
    return f"{delimiter}{padding}{line}{padding}{delimiter}"


def _format_code_block(text: str, language: str) -> str:
    fence = _build_delimiter(text, min_length=3)
    return f"{fence}{language}\n{text}\n{fence}"


def _build_delimiter(text: str, min_length: int) -> str:
    return "`" * max([min_length, *(len(run) + 1 for run in re.findall("`+", text))])


def _escape_markdown(text: str) -> str:
    text = _HEADING_PATTERN.sub(r"\1\\\2", _MARKUP_PATTERN.sub(r"\\\g<0>", text))
    return _MENTION_PATTERN.sub("@&#8203;", text)
