import re

from travis.ui.terminal.terminal_io import LiveRegion, RenderedLine


def build_lines(*texts):
    return [RenderedLine(text, len(text)) for text in texts]


def test_frame_writes_only_changed_lines_atomically():
    region = LiveRegion()
    region.render_frame(["done"], build_lines("spinner 1", "editor", "footer"), (1, 2), 80)
    assert region.render_frame([], build_lines("spinner 1", "editor", "footer"), (1, 2), 80) == ""
    frame = region.render_frame([], build_lines("spinner 2", "editor", "footer"), (1, 2), 80)
    assert frame.startswith("\x1b[?2026h") and frame.endswith("\x1b[?2026l")
    assert re.sub(r"\x1b\[[?\d]*\w", "", frame).strip() == "spinner 2"


def test_narrowing_a_truncating_terminal_preserves_scrollback():
    def count_rows_erased(reflows):
        region = LiveRegion(reflows)
        region.render_frame([], build_lines("-" * 80, "editor"), (1, 2), 80)
        return re.search(r"\[(\d+)A", region.erase(30))[1]

    assert (count_rows_erased(reflows=True), count_rows_erased(reflows=False)) == ("3", "1")
