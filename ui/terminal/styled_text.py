"""Measure, wrap and truncate styled text, and render it as escape sequences.

A style is a theme role followed by any of: bold, italic, underline, selected, a role that ends in
Bg, link=URL and sgr=CODES.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

lazy import wcwidth

from travis.text import escape_unprintable
from travis.ui.terminal.themes import Style, Theme
lazy from travis.actors.types.ui_interface import Component, Content

Span = tuple[str, str]  # (style, text)
Row = tuple[Span, ...]

BLANK_ROW: Row = ()
BOLD, SELECTED = " bold", " selected"
PROMPT_PREFIX = "\N{HEAVY RIGHT-POINTING ANGLE QUOTATION MARK ORNAMENT} "
_DOT_SEPARATOR = ("dim", " · ")
_SGR_PATTERN = re.compile(r"\x1b\[([0-9;:]*)m")


def sanitize_text(text: str) -> str:
    """Return `text` with control characters escaped and tabs expanded."""
    return escape_unprintable(text).expandtabs(4)


def iter_line_ranges(line: str, available_width: int) -> Iterator[tuple[int, int]]:
    """Yield (start, end) for each wrapped row of a sanitized `line`.

    The space at a line break belongs to neither row.
    """
    start = 0
    for row in wrap_text(line, "", available_width):
        end = start + len(row[-1][1])
        yield start, end
        start = end + (line[end : end + 1] == " ")


def wrap_spans(
    spans: Iterable[Span],
    width: int,
    prefix: Row = BLANK_ROW,
    continuation_prefix: Row | None = None,
) -> list[Row]:
    """Wrap one line of `spans` to `width`.

    The first row starts with `prefix`, and the others with `continuation_prefix`.
    """
    pending = [(style, _sanitize_line(text)) for style, text in spans][::-1]
    indent, rows, offset = measure_row(prefix), [], 0
    line = "".join(text for _, text in reversed(pending))
    for start, end in iter_line_ranges(line, width - indent):
        row = list(prefix)
        while pending and offset < end:
            style, text = pending[-1]
            if chunk := text[max(0, start - offset) : end - offset]:
                row.append((style, chunk))
            if offset + len(text) > end:
                break
            offset += len(pending.pop()[1])
        rows.append(tuple(row))
        prefix = (("text", " " * indent),) if continuation_prefix is None else continuation_prefix
    return rows


def wrap_with_gutter(gutter: Row, text: str, style: str, width: int) -> list[Row]:
    """Wrap `text` to `width`, with `gutter` at the start of every row."""
    return [(*gutter, row[-1]) for row in wrap_text(text, style, width - measure_row(gutter))]


def render_horizontal_rule(width: int, title: str = "", style: str = "border") -> Row:
    title_spans: Row = ((style, "── "), ("muted", title), (style, " ")) if title else BLANK_ROW
    return (*title_spans, (style, "─" * (width - measure_row(title_spans))))


def render_extension_content(content: Content, width: int) -> list[Row]:
    """Render an extension's `content`. SGR colours are kept; other sequences are escaped."""
    try:
        lines = content.render(width) if isinstance(content, Component) else content or ()
        text = lines if isinstance(lines, str) else "\n".join(lines)
    except Exception as error:
        return wrap_text(f"An extension failed to render: {error!r}", "error", width)
    rows = (
        wrap_spans(_parse_sgr_spans(_SGR_PATTERN.split(line)), width) for line in text.splitlines()
    )
    return [row for wrapped_rows in rows for row in wrapped_rows]


def _parse_sgr_spans(parts: Sequence[str]) -> Iterator[Span]:
    yield "text", parts[0]
    active_codes: list[str] = []
    for codes, text in zip(parts[1::2], parts[2::2], strict=True):
        active_codes = [*active_codes, codes] if codes.strip("0") else []
        yield (f"text sgr={';'.join(active_codes)}" if active_codes else "text"), text


class AnsiRenderer:
    def __init__(self, theme: Theme) -> None:
        self.theme = theme
        self._escape_cache: dict[str, tuple[str, str]] = {}

    def render(self, row: Row) -> str:
        chunks = []
        for style, text in (span for span in row if span[1]):
            prefix, suffix = self._escape_cache.get(style) or self._escape_cache.setdefault(
                style, self._build_escape_sequences(style)
            )
            chunks += [prefix, _sanitize_line(text), suffix]
        return "".join(chunks)

    def _build_escape_sequences(self, style: str) -> tuple[str, str]:
        role, *tokens = style.split()
        parameters = dict(token.split("=", 1) for token in tokens if "=" in token)
        backgrounds = [token for token in tokens if token.endswith("Bg") and "=" not in token]
        background = "selectedBg" if "selected" in tokens else next(iter(backgrounds), None)
        attribute_flags = (attribute in tokens for attribute in ("bold", "italic", "underline"))
        prefix, _, suffix = self.theme.apply_style(
            "_", Style(role, background, *attribute_flags)
        ).partition("_")
        if self.theme.use_color and "sgr" in parameters:
            prefix, suffix = f"{prefix}\x1b[{parameters['sgr']}m", "\x1b[0m"
        if self.theme.use_color and "link" in parameters:
            prefix += f"\x1b]8;;{escape_unprintable(parameters['link'])}\x1b\\"
            suffix += "\x1b]8;;\x1b\\"
        return prefix, suffix


def _sanitize_line(text: str) -> str:
    return text if text.isprintable() else sanitize_text(text).replace("\n", " ")


@lru_cache(maxsize=1024)
def measure_text(text: str) -> int:
    return len(text) if text.isascii() else wcwidth.width(text, control_codes="ignore")


def measure_row(row: Row) -> int:
    return sum(measure_text(_sanitize_line(text)) for _, text in row)


def count_fitting_characters(text: str, width: int) -> int:
    """Return how many leading characters of `text` fit in `width` cells."""
    if text[: width + 1].isascii():
        return min(width, len(text))
    character_count = 0
    for cluster in wcwidth.iter_graphemes(text):
        if (width := width - measure_text(cluster)) < 0:
            break
        character_count += len(cluster)
    return character_count


@lru_cache(maxsize=4096)
def fit_row(row: Row, width: int, align_right: bool = False, fill: Span = ("text", " ")) -> Row:
    """Return `row` sanitized and exactly `width` wide: padded, or truncated with an ellipsis."""
    spans, width = [(style, _sanitize_line(text)) for style, text in row if text], max(0, width)
    remaining_width = width - sum(measure_text(text) for _, text in spans)
    if remaining_width < 0:
        truncated_spans, remaining_width = [], width - 1
        for style, text in spans if width else ():
            visible_text = text[: count_fitting_characters(text, remaining_width)]
            remaining_width -= measure_text(visible_text)
            if visible_text != text:
                truncated_spans.append((style, f"{visible_text}…"))
                break
            truncated_spans.append((style, text))
        spans = truncated_spans
    padding = [(fill[0], fill[1] * remaining_width)] if remaining_width > 0 else []
    return tuple(padding + spans if align_right else spans + padding)


def justify_row(left: Row, right: Row, width: int, fill: Span = ("text", " ")) -> Row:
    """Align `left` and `right` to the edges of `width`. `left` is truncated first."""
    right_width = min(measure_row(right), width)
    return fit_row(left, width - right_width, False, fill) + fit_row(right, right_width)


def join_rows(parts: Sequence[Row], separator: Span = _DOT_SEPARATOR) -> Row:
    return tuple(span for part in parts if part for span in (separator, *part))[1:]


def join_fitting_rows(parts: Sequence[Row], width: int, separator: Span = _DOT_SEPARATOR) -> Row:
    """Join the first of `parts` with as many following parts as fit in `width`."""
    candidates = (
        join_rows(parts[:part_count], separator) for part_count in range(len(parts), 1, -1)
    )
    return next((row for row in candidates if measure_row(row) <= width), parts[0])


def wrap_text(
    text: str, style: str, width: int, prefix: Row = BLANK_ROW, break_at_spaces: bool = True
) -> list[Row]:
    """Wrap `text` to `width`. The first row starts with `prefix`; the others are indented."""
    indent, rows = measure_row(prefix), []
    available_width = max(width - indent, 2)
    for line in map(_sanitize_line, text.replace("\r\n", "\n").split("\n")):
        start = 0
        while True:
            remaining_text = line[start : start + 16 * available_width + 1]
            end = max(1, count_fitting_characters(remaining_text, available_width))
            space_index = (
                remaining_text.rfind(" ", available_width // 3, end + 1)
                if break_at_spaces and end < len(remaining_text)
                else -1
            )
            rows.append(
                (*prefix, (style, remaining_text[: space_index if space_index > 0 else end]))
            )
            prefix = (("text", " " * indent),)
            start += space_index + 1 if space_index > 0 else end
            if start >= len(line):
                break
    return rows


def highlight_row(row: Row) -> Row:
    return tuple((style + SELECTED, text) for style, text in row)


def strip_styles(row: Row) -> str:
    return "".join(text for _, text in row).rstrip()
