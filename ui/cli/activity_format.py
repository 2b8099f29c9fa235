"""Format a line of a task's activity log for a plain terminal."""

from travis.ui.terminal.themes import BASIC_THEME, PLAIN_THEME, Style
from travis.workers.api import ActivityEntry

_LINE_STYLES = {
    "prompt": ("> ", Style("dim")),
    "text": ("", Style()),
    "tool": ("$ ", Style("accent")),
    "output": ("  ", Style("dim")),
    "status": ("* ", Style(bold=True)),
    "error": ("! ", Style("warning")),
}


def format_activity_line(entry: ActivityEntry, use_color: bool, prefix: str = "") -> str:
    """Return `entry` with the marker of its kind, and with `prefix` before each line."""
    theme = BASIC_THEME if use_color else PLAIN_THEME
    marker, style = _LINE_STYLES[entry.tone]
    continuation_marker = marker if entry.tone == "prompt" else " " * len(marker)
    first_line, *other_lines = entry.text.split("\n")
    lines = [marker + first_line, *(continuation_marker + line for line in other_lines)]
    return "\n".join(
        theme.apply_style(prefix, "dim") + theme.apply_style(line.rstrip(), style) for line in lines
    )
