"""Render a Markdown table as a grid if it fits, and otherwise as a list of records."""

import re
from itertools import zip_longest

from travis.ui.terminal.columns import join_cells, measure_columns, shrink_columns
from travis.ui.terminal.markdown.inline import render_inline
from travis.ui.terminal.styled_text import (
    BLANK_ROW,
    Row,
    join_rows,
    measure_text,
    strip_styles,
    wrap_spans,
)

# Column widths are fixed after this many rows, so that a long table can scroll while it streams.
WIDTH_SAMPLE_ROWS = 40
_COLUMN_SEPARATOR = ("border", " │ ")
_MIN_COLUMN_WIDTH = 12


def split_cells(line: str) -> list[str]:
    cell_texts = re.split(r"(?<!\\)\|", line.strip().removeprefix("|"))
    return [
        cell.strip().replace("\\|", "|")
        for cell in (cell_texts if cell_texts[-1] else cell_texts[:-1])
    ]


def is_delimiter_row(line: str, header: str) -> bool:
    delimiters = split_cells(line) if "|" in line else []
    has_same_column_count = bool(delimiters) and len(delimiters) == len(split_cells(header))
    return has_same_column_count and all(
        re.fullmatch(r":?-+:?", delimiter) for delimiter in delimiters
    )


class TableRenderer:
    def __init__(self, header: str, delimiter_row: str) -> None:
        self._header = [render_inline(cell, "text bold") for cell in split_cells(header)]
        self._right_aligned = {
            index
            for index, delimiter in enumerate(split_cells(delimiter_row))
            if delimiter.endswith(":") and not delimiter.startswith(":")
        }
        self._records: list[list[Row]] = []
        # None until fixed; empty for the record layout
        self._column_widths: list[int] | None = None
        self._render_cache: tuple[object, list[Row]] = None, []

    def add_row(self, line: str, width: int) -> list[Row]:
        """Add the table row `line`, and return the screen rows that are now final."""
        cell_texts, last_index = split_cells(line.replace("<br>", " ")), len(self._header) - 1
        cell_texts = [
            *cell_texts[:last_index],
            *[""] * (last_index - len(cell_texts)),
            " | ".join(cell_texts[last_index:]),
        ]
        record = list(map(render_inline, cell_texts))
        if self._column_widths is not None:
            return self._render_record(record, self._column_widths, width)
        self._records.append(record)
        if len(self._records) < WIDTH_SAMPLE_ROWS:
            return []
        rows, self._column_widths = self.render_pending(width), self._compute_column_widths(width)
        return rows

    def render_pending(self, width: int) -> list[Row]:
        if self._column_widths is not None:
            return []
        if self._render_cache[0] != (cache_key := (len(self._records), width)):
            rows = [
                row for record in self._records for row in self._render_record(record, [], width)
            ][1:]
            if column_widths := self._compute_column_widths(width):
                delimiter_row: Row = (
                    ("border", "─┼─".join("─" * column_width for column_width in column_widths)),
                )
                header_rows, *body = (
                    self._render_record(record, column_widths, width)
                    for record in (self._header, *self._records)
                )
                rows = [*header_rows, delimiter_row, *(row for record in body for row in record)]
            self._render_cache = cache_key, rows or wrap_spans(join_rows(self._header), width)
        return self._render_cache[1]

    def _compute_column_widths(self, width: int) -> list[int]:
        available_width = width - 3 * (len(self._header) - 1)
        records = [self._header, *self._records]
        preferred_widths = [max(2, column_width) for column_width in measure_columns(records)]
        min_widths = []
        for preferred_width, *cells in zip(preferred_widths, *records, strict=True):
            words = (word for cell in cells for word in strip_styles(cell).split())
            max_word_width = min(30, max(map(measure_text, words), default=0))
            min_widths.append(min(preferred_width, max(_MIN_COLUMN_WIDTH, max_word_width)))
        return shrink_columns(preferred_widths, min_widths, available_width)

    def _render_record(self, record: list[Row], column_widths: list[int], width: int) -> list[Row]:
        if not column_widths or sum(column_widths) + 3 * (len(column_widths) - 1) > width:
            pairs = zip(self._header, record, strict=True)
            lines = (
                (*name, ("dim", ": " if strip_styles(name) else ""), *cell) for name, cell in pairs
            )
            return [BLANK_ROW, *(row for line in lines for row in wrap_spans(line, width))]
        wrapped_cells = [
            wrap_spans(cell, column_width)
            for cell, column_width in zip(record, column_widths, strict=True)
        ]
        return [
            join_cells(parts, column_widths, self._right_aligned, _COLUMN_SEPARATOR)
            for parts in zip_longest(*wrapped_cells, fillvalue=BLANK_ROW)
        ]
