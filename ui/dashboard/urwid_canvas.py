"""Convert styled rows to urwid canvases and palette entries."""

from collections.abc import Hashable, Sequence
from functools import lru_cache

import urwid

from travis.ui.terminal.styled_text import (
    BOLD,
    SELECTED,
    Row,
    count_fitting_characters,
    fit_row,
    measure_text,
)
from travis.ui.terminal.themes import PaletteEntry, Style, Theme

_ROLES = (
    *("text", "accent", "border", "borderAccent", "success", "error", "warning", "muted", "dim"),
    *("toolTitle", "toolOutput", "toolDiffAdded", "toolDiffRemoved", "toolDiffContext"),
)


def build_palette(theme: Theme) -> list[PaletteEntry]:
    styles = {
        role + (BOLD if is_bold else "") + (SELECTED if is_selected else ""): Style(
            role, "selectedBg" if is_selected else None, is_bold
        )
        for role in _ROLES
        for is_bold in (False, True)
        for is_selected in (False, True)
    }
    return theme.build_palette(styles)


@lru_cache(maxsize=1024)
def _encode_row(row: Row, width: int) -> tuple[bytes, list[tuple[Hashable, int]]]:
    spans = [(style, text.encode()) for style, text in fit_row(row, width)]
    text = b"".join(span_bytes for _, span_bytes in spans)
    # Characters from adjacent spans can form one grapheme with a different width.
    if not text.isascii() and measure_text(decoded_text := text.decode()) != width:
        decoded_text = decoded_text[: count_fitting_characters(decoded_text, width)]
        # Measure after padding: a trailing zero-width joiner absorbs the first space.
        while (missing_width := width - measure_text(decoded_text)) > 0:
            decoded_text += " " * missing_width
        return decoded_text.encode(), []
    return text, [(style, len(span_bytes)) for style, span_bytes in spans if span_bytes]


def build_canvas(rows: Sequence[Row], width: int) -> urwid.TextCanvas:
    lines = [_encode_row(row, width) for row in rows]
    texts, styles = (
        [text for text, _ in lines],
        [list(attribute_runs) for _, attribute_runs in lines],
    )
    return urwid.TextCanvas(texts, styles, maxcol=width, check_width=False)
