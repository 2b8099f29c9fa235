import io
import json
from pathlib import Path

import pytest
import urwid
from hypothesis import given
from hypothesis import strategies as st

from support import save_settings, write_files
from travis.callbacks import ignore
from travis.errors import TravisError
from travis.settings import load_project
from travis.ui.terminal import themes
from travis.ui.terminal.themes import BUILTIN_THEMES, ROLES, Style

GLASS = BUILTIN_THEMES["Signal Glass"]


class Tty(io.StringIO):
    def isatty(self):
        return True


def read_theme_document(directory, document, warn=ignore):
    write_files(directory, {"night.json": json.dumps(document)})
    return themes.read_theme(directory / "night.json", warn)


def compute_contrast(*colors):
    def compute_luminance(colour):
        parts = [((part / 255 + 0.055) / 1.055) ** 2.4 for part in bytes.fromhex(colour[1:])]
        return 0.2126 * parts[0] + 0.7152 * parts[1] + 0.0722 * parts[2] + 0.05

    return max(map(compute_luminance, colors)) / min(map(compute_luminance, colors))


@pytest.mark.parametrize("theme", BUILTIN_THEMES.values(), ids=list(BUILTIN_THEMES))
def test_builtin_theme_has_every_role_with_enough_contrast(theme):
    urwid.display.raw.Screen().register_palette(theme.build_palette())
    assert len(BUILTIN_THEMES) == 6
    assert len(theme.colors) == len(theme.build_palette()) == 51
    backgrounds = {"Signal Glass": ["#000000", "#ffffff"], "Polar Ghost": ["#ffffff"]}
    for background in [*backgrounds.get(theme.name, ["#000000"]), theme.colors["selectedBg"]]:
        for role in ("accent", "success", "error", "warning", "muted"):
            assert compute_contrast(theme.colors[role], background) > 2.9, (role, background)


def test_json_theme_accepts_every_color_format(tmp_path):
    colors = {"accent": "#FF8800", "error": 196, "muted": "", "success": "leaf", "dim": 0}
    theme = read_theme_document(
        tmp_path, {"vars": {"leaf": "green", "green": 34}, "colors": colors}
    )
    assert theme.name == "night"
    assert theme.colors == {**GLASS.colors, **colors, "accent": "#ff8800", "success": 34}
    assert theme.apply_style("x", "dim") == "\x1b[38;5;0mx\x1b[0m"
    assert theme.apply_style("x", "muted") == "x"


def test_quoted_index_and_decomposed_name_are_accepted(tmp_path):
    theme = read_theme_document(
        tmp_path, {"name": "Cafe\u0301", "colors": {"error": "196", "dim": 8.0}}
    )
    assert (theme.colors["error"], theme.colors["dim"]) == (196, 8)
    assert themes.find_theme({theme.name: theme}, "caf\u00e9") is theme


@pytest.mark.parametrize(
    "invalid_color", ["#fff", "red", 256, -1, True, 1.5, None, [], "ring", "#12345g"]
)
def test_invalid_color_falls_back_with_warning(tmp_path, invalid_color):
    warnings = []
    document = {"vars": {"ring": "ring"}, "colors": {"accent": invalid_color, "error": 1}}
    theme = read_theme_document(tmp_path, document, warnings.append)
    assert theme.colors == {**GLASS.colors, "error": 1}
    assert "night.json: accent must be" in warnings[0]


VALUES = st.recursive(
    st.none() | st.integers(-5, 300) | st.sampled_from(["", "a", "b", "#0a0B0c", "#1"]), st.lists
)


@given(st.dictionaries(st.sampled_from(ROLES[:4]), VALUES), st.dictionaries(st.just("a"), VALUES))
def test_any_color_values_produce_a_valid_urwid_palette(tmp_path, colors, variables):
    theme = read_theme_document(tmp_path, {"colors": colors, "vars": variables})
    urwid.display.raw.Screen().register_palette(
        [e for e in theme.build_palette() if e[0] in colors]
    )


def test_theme_precedence_depends_on_project_trust(tmp_path):
    def format_theme(accent):
        return json.dumps({"name": "Mine", "colors": {"accent": accent}})

    user = {"deep/a.json": format_theme(1), "broken.json": "{", "node_modules/b.json": "{"}
    write_files(Path.home() / ".travis234/agent/themes", user)
    write_files(
        tmp_path, {".travis234/themes/a.json": format_theme(2), "given.json": format_theme(3)}
    )
    save_settings(theme="mine")
    warnings = []

    def load_accent(trusted, *paths):
        project = load_project(tmp_path, trusted)
        return themes.load_configured_theme(project, paths, warnings.append).colors["accent"]

    assert [load_accent(False), load_accent(True), load_accent(True, tmp_path / "given.json")] == [
        1,
        2,
        3,
    ]
    assert len(warnings) == 3
    assert all("broken.json, line 1" in warning for warning in warnings)
    with pytest.raises(TravisError, match=r"Cannot read .*absent\.json"):
        load_accent(True, tmp_path / "absent.json")


def test_unknown_theme_setting_falls_back_with_warning(tmp_path):
    save_settings(theme="Mauve")
    warnings = []
    assert themes.load_configured_theme(load_project(tmp_path), warn=warnings.append) == GLASS
    assert "Neon Oni" in warnings[0]
    assert themes.find_theme(BUILTIN_THEMES, "neon-oni").name == "Neon Oni"


def test_truecolor_requires_colorterm(tmp_path, monkeypatch):
    theme = read_theme_document(
        tmp_path, {"colors": {"accent": "#ff8700", "selectedBg": "#303030"}}
    )
    style = Style("accent", "selectedBg", bold=True)
    assert theme.apply_style("a\x1b[2J", style) == "\x1b[1;38;5;208;48;5;236ma\\x1b[2J\x1b[0m"
    monkeypatch.setenv("COLORTERM", "truecolor")
    assert theme.apply_style("a", style) == "\x1b[1;38;2;255;135;0;48;2;48;48;48ma\x1b[0m"


@pytest.mark.parametrize("variable", [("NO_COLOR", "1"), ("TERM", "dumb")])
def test_disabled_color_uses_reverse_video_for_selection(monkeypatch, variable):
    assert GLASS.adapt_to_stream(Tty()).use_color
    assert not GLASS.adapt_to_stream(io.StringIO()).use_color
    monkeypatch.setenv(*variable)
    theme = GLASS.adapt_to_stream(Tty())
    assert theme.apply_style("a", Style("error", bold=True)) == "a"
    used = {
        part for entry in theme.build_palette() for spec in entry[1:] for part in spec.split(",")
    }
    assert used == {"default", "standout"}
