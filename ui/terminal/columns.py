"""Column layout for tables. Widths are terminal cells, so wide characters stay aligned."""

from collections.abc import Container, Iterable, Sequence

from travis.ui.terminal.styled_text import AnsiRenderer, Row, Span, fit_row, join_rows, measure_row
from travis.ui.terminal.themes import PLAIN_THEME, Theme

_DEFAULT_SEPARATOR = ("text", "  ")


def measure_columns(records: Iterable[Sequence[Row]]) -> list[int]:
    """Return the width of the widest cell in each column of `records`."""
    return [max(map(measure_row, column)) for column in zip(*records, strict=True)]


def shrink_columns(
    preferred_widths: Sequence[int], min_widths: Sequence[int], available_width: int
) -> list[int]:
    """Return widths that fit `available_width`, narrowing the widest columns first.

    Return an empty list if even `min_widths` do not fit.
    """
    for width_limit in range(min(available_width, max(preferred_widths)), 0, -1):
        column_widths = [
            max(min_width, min(preferred_width, width_limit))
            for min_width, preferred_width in zip(min_widths, preferred_widths, strict=True)
        ]
        if sum(column_widths) <= available_width:
            return column_widths
    return []


def join_cells(
    cells: Iterable[Row],
    column_widths: Iterable[int],
    right_aligned: Container[int] = (),
    separator: Span = _DEFAULT_SEPARATOR,
) -> Row:
    """Return `cells` as one row, each padded or truncated to the width of its column.

    `right_aligned` holds the indices of the right-aligned columns.
    """
    fitted_cells = [
        fit_row(cell, width, index in right_aligned)
        for index, (cell, width) in enumerate(zip(cells, column_widths, strict=True))
    ]
    return join_rows(fitted_cells, separator)


def format_table(
    records: Iterable[Sequence[str | Span]],
    theme: Theme = PLAIN_THEME,
    right_aligned: Container[int] = (),
) -> list[str]:
    """Return one printable line per record, with aligned columns and no trailing spaces.

    A cell is text, or a (style, text) pair that `theme` colours. Control characters are escaped.
    """
    cell_rows = [
        [(("text", cell) if isinstance(cell, str) else cell,) for cell in record]
        for record in records
    ]
    column_widths, renderer = measure_columns(cell_rows), AnsiRenderer(theme)
    return [
        renderer.render(join_cells(cells, column_widths, right_aligned)).rstrip()
        for cells in cell_rows
    ]
