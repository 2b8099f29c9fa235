import subprocess
import sys

from hypothesis import given
from hypothesis import strategies as st

from travis.ui.terminal.columns import format_table, shrink_columns
from travis.ui.terminal.styled_text import measure_text
from travis.ui.terminal.themes import BASIC_THEME


@given(st.lists(st.text("a漢é🙂", min_size=1, max_size=8), min_size=1, max_size=5))
def test_wide_characters_keep_columns_aligned(names):
    lines = format_table([name, "end"] for name in names)
    assert {measure_text(line) for line in lines} == {max(map(measure_text, names)) + 5}


def test_right_aligned_column_is_padded_on_the_left():
    assert format_table([["a", "1"], ["b", "100"]], right_aligned={1}) == ["a    1", "b  100"]


def test_styled_cell_is_colored_without_its_padding():
    lines = format_table([[("success", "ok"), "a"], ["longer", ("dim", "")]], BASIC_THEME)
    assert lines == ["\x1b[32mok\x1b[0m      a", "longer"]


def test_control_characters_are_escaped_before_measuring():
    assert format_table([["\x1b[2J", "a"], ["b", "c"]]) == ["\\x1b[2J  a", "b        c"]


def test_no_records_produce_no_lines():
    assert format_table([]) == []


def test_widest_columns_shrink_first():
    assert shrink_columns([4, 20, 30], [4, 5, 5], available_width=34) == [4, 15, 15]


def test_shrinking_returns_no_widths_if_the_minimums_do_not_fit():
    assert shrink_columns([10, 10], [8, 8], available_width=15) == []


def test_ascii_table_loads_no_settings_or_unicode_tables():
    script = (
        "import sys; from travis.ui.terminal import columns, themes;"
        "columns.format_table([[('error', 'a')]], themes.BASIC_THEME);"
        "print({'wcwidth', 'travis.settings', 'travis.actors'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
