"""Render streaming Markdown. A complete line is rendered once and never parsed again.

The cost of a delta therefore does not depend on the length of the reply. In exchange, blocks are
recognized line by line: emphasis does not span lines, and setext headings and link references are
not supported.

markdown-it-py parses only inline markup, because it cannot resume a block parse. Re-parsing just
the open block after each line is quadratic in the block's length: 80 KB into one code block or one
table, that parse alone costs about 1 ms or 10 ms per delta, against 0.2 ms for a whole frame here
(the replies of scripts/bench_chat.py).
"""

import re
from typing import NamedTuple

from travis.ui.terminal.markdown.highlight import Highlighter
from travis.ui.terminal.markdown.inline import render_inline
from travis.ui.terminal.markdown.tables import TableRenderer, is_delimiter_row
from travis.ui.terminal.styled_text import (
    BLANK_ROW,
    Row,
    fit_row,
    render_horizontal_rule,
    wrap_spans,
)

_MAX_LINE_LENGTH = 2000  # longer lines are rendered in chunks
_QUOTE_PREFIX_PATTERN = re.compile(r"(?: {0,3}> ?){0,6}")
_CODE_FENCE_PATTERN = re.compile(
    r"( *(?:(?:[-*+]|\d{1,9}[.)]) +)?)(`{3,}(?=[^`]*$)|~{3,}) *([^\s,:{]*).*"
)
_HEADING_PATTERN = re.compile(r" {0,3}(#{1,6}) +(.*?)(?: #+)?")
_THEMATIC_BREAK_PATTERN = re.compile(r" {0,3}([-*_])(?: *\1){2,}")
_LIST_ITEM_PATTERN = re.compile(r"( *)(?:([-*+]|\d{1,9}[.)]) +(\[[ xX]\] )?)?")


class _CodeBlock(NamedTuple):
    quote_prefix_length: int
    indent: int
    fence: str
    highlighter: Highlighter


class _TextLine(NamedTuple):
    """A parsed text line. For a long line, the state from which its next chunk continues."""

    prefix: Row
    continuation_prefix: Row
    style: str
    spans: Row = BLANK_ROW


class MarkdownRenderer:
    def __init__(self) -> None:
        self._partial_line = ""
        self._code_block: _CodeBlock | None = None
        self._table: TableRenderer | None = None
        self._pending_header: str | None = None  # a table header if a delimiter row follows
        self._continued_line: _TextLine | None = None  # a long line that is partly rendered
        self._has_pending_blank = self._has_output = False

    def feed(self, text: str, width: int) -> list[Row]:
        """Append `text`, and return the rows that are now final.

        Code rows are not wrapped to `width`, so that they can be copied intact.
        """
        rows: list[Row] = []
        *complete_lines, self._partial_line = (self._partial_line + text).split("\n")
        for line in complete_lines:
            remainder = self._flush_long_line(line, rows, width)
            rows += self._render_complete_line(remainder.removesuffix("\r"), width)
        self._partial_line = self._flush_long_line(self._partial_line, rows, width)
        return rows

    def close(self, width: int) -> list[Row]:
        rows = self.feed("\n", width) if self._partial_line else []
        rows += self._flush_table(width)
        if self._code_block:
            rows.append(self._render_code_border(width))
        return rows

    def render_pending(self, width: int) -> list[Row]:
        """Return the rows that later text may still change."""
        line = self._partial_line.rstrip()
        if self._table:
            rows = self._table.render_pending(width)
        elif self._pending_header is not None:
            rows = self._render_text_line(self._pending_header, width)
            rows += self._render_text_line(line, width) if line.strip(" |:-") else []
        elif not line.strip(" >`~") or (
            not self._code_block and _CODE_FENCE_PATTERN.fullmatch(line)
        ):
            rows = []
        elif self._code_block:
            rows = wrap_spans(self._render_code_line(self._code_block, line, False), width)
        else:
            rows = self._render_text_line(line, width)
        return [BLANK_ROW, *rows] if rows and self._has_pending_blank else rows

    def _flush_long_line(self, line: str, rows: list[Row], width: int) -> str:
        start = 0
        while len(line) - start > _MAX_LINE_LENGTH:
            chunk = line[start : start + _MAX_LINE_LENGTH]
            if self._code_block:
                rows.append(self._render_code_line(self._code_block, chunk))
            else:
                chunk = chunk[: _find_split_index(chunk)]
                rows += self._flush_table(width)
                text_line = self._parse_text_line(chunk, width)
                *finished_rows, last_row = wrap_spans(
                    text_line.spans, width, text_line.prefix, text_line.continuation_prefix
                )
                prefix = text_line.continuation_prefix if finished_rows else text_line.prefix
                self._continued_line = text_line._replace(
                    prefix=prefix, spans=last_row[len(prefix) :]
                )
                rows += self._prepend_pending_blank(finished_rows)
            start += len(chunk)
        return line[start:]

    def _render_complete_line(self, line: str, width: int) -> list[Row]:
        if code_block := self._code_block:
            unquoted_line = line[
                len(_get_quote_prefix(line)) if code_block.quote_prefix_length else 0 :
            ]
            indent, stripped_line = (
                len(unquoted_line) - len(unquoted_line.lstrip()),
                unquoted_line.strip(),
            )
            if (
                stripped_line.startswith(code_block.fence)
                and len(set(stripped_line)) == 1
                and indent < code_block.indent + 4
            ):
                self._code_block = None
                return [self._render_code_border(width)]
            return [self._render_code_line(code_block, line)]
        if self._pending_header is not None and is_delimiter_row(line, self._pending_header):
            self._table, self._pending_header = TableRenderer(self._pending_header, line), None
            return []
        if self._table and "|" in line:
            return self._prepend_pending_blank(self._table.add_row(line, width))
        return self._flush_table(width) + self._render_block_line(line.rstrip(), width)

    def _render_block_line(self, line: str, width: int) -> list[Row]:
        quote_prefix = _get_quote_prefix(line)
        if self._continued_line:
            rows, self._continued_line = self._render_text_line(line, width), None
        elif fence := _CODE_FENCE_PATTERN.fullmatch(line[len(quote_prefix) :]):
            self._code_block = _CodeBlock(
                len(quote_prefix), len(fence[1]), fence[2], Highlighter(fence[3])
            )
            rows = [self._render_code_border(width, fence[3])]
        elif not line or "|" in line:
            self._has_pending_blank |= self._has_output and not line
            self._pending_header, rows = line or None, []
        elif _THEMATIC_BREAK_PATTERN.fullmatch(line):
            rows = [render_horizontal_rule(width, style="mdHr")]
        else:
            rows = self._render_text_line(line, width)
        return self._prepend_pending_blank(rows)

    def _flush_table(self, width: int) -> list[Row]:
        rows = self._table.render_pending(width) if self._table else []
        rows = (
            self._render_text_line(self._pending_header, width)
            if self._pending_header is not None
            else rows
        )
        self._table = self._pending_header = None
        return self._prepend_pending_blank(rows)

    def _prepend_pending_blank(self, rows: list[Row]) -> list[Row]:
        """Return `rows`, after the blank row that was deferred until more content arrived."""
        if not rows:
            return []
        if self._has_pending_blank:
            rows = [BLANK_ROW, *rows]
        self._has_pending_blank, self._has_output = False, True
        return rows

    def _render_code_border(self, width: int, language: str = "") -> Row:
        return fit_row(
            render_horizontal_rule(min(width, 80), language, "mdCodeBlockBorder"), min(width, 80)
        )

    def _render_code_line(self, code_block: _CodeBlock, line: str, is_complete: bool = True) -> Row:
        line = line[min(code_block.quote_prefix_length, len(_get_quote_prefix(line))) :]
        indent = min(code_block.indent, len(line) - len(line.lstrip(" ")))
        return code_block.highlighter.highlight_line(line[indent:], is_complete)

    def _render_text_line(self, line: str, width: int) -> list[Row]:
        text_line = self._parse_text_line(line, width)
        return wrap_spans(text_line.spans, width, text_line.prefix, text_line.continuation_prefix)

    def _parse_text_line(self, line: str, width: int) -> _TextLine:
        if continued_line := self._continued_line:
            return continued_line._replace(
                spans=continued_line.spans + render_inline(line, continued_line.style)
            )
        quote_prefix = _get_quote_prefix(line)
        gutter: Row = (("mdQuoteBorder", "│ " * quote_prefix.count(">")),)
        line, style = (
            line[len(quote_prefix) :].expandtabs(4),
            "mdQuote italic" if quote_prefix else "text",
        )
        if heading := _HEADING_PATTERN.fullmatch(line):
            style = "mdHeading bold underline" if heading[1] == "#" else "mdHeading bold"
            return _TextLine(gutter, gutter, style, render_inline(heading[2], style))
        item = _LIST_ITEM_PATTERN.match(line)
        assert item
        indent, list_marker, checkbox = item[1][: width // 3], item[2] or "", item[3]
        if list_marker in ("-", "*", "+"):
            list_marker = "◦" if indent else "•"
        list_marker = indent + (f"{list_marker} " if list_marker else "") + (checkbox or "")
        prefix, continuation_prefix = (
            (*gutter, ("mdListBullet", list_marker)),
            (*gutter, ("text", " " * len(list_marker))),
        )
        return _TextLine(
            prefix, continuation_prefix, style, render_inline(line[item.end() :], style)
        )


def _get_quote_prefix(line: str) -> str:
    match = _QUOTE_PREFIX_PATTERN.match(line)
    return match[0] if match else ""


def _find_split_index(chunk: str) -> int:
    """Return the last space in the second half of `chunk` outside code, emphasis and links."""
    end = len(chunk)
    while (end := chunk.rfind(" ", len(chunk) // 2, end)) > 0:
        head = chunk[:end]
        has_open_span = any(head.count(delimiter) % 2 for delimiter in ("`", "*", "**"))
        if not (head.endswith(" ") or has_open_span or head.count("[") > head.count("]")):
            return end
    return len(chunk)


def render_markdown(text: str, width: int) -> list[Row]:
    renderer = MarkdownRenderer()
    return renderer.feed(text, width) + renderer.close(width)
