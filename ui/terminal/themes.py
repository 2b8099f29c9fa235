"""Colour themes. A theme maps each role to a colour, for ANSI output and for urwid.

Short commands use the terminal's 16 basic colours, which needs no settings or theme files:

    theme = get_basic_theme(sys.stdout)
    print(theme.apply_style("done", Style("success", bold=True)))

The chat and the dashboard use `load_configured_theme`.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO
lazy import math
lazy from unicodedata import normalize

import msgspec

from travis.callbacks import ignore
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.text import escape_unprintable, format_name_list, truncate_to_line
lazy from travis.actors.prompts.search_paths import get_search_paths, list_resource_files
lazy from travis.files import parse_json_config, read_config
lazy from travis.settings import Project

DEFAULT_THEME_NAME = "Signal Glass"
Color = str | int  # "#rrggbb", an xterm index, or "" for the terminal's default
PaletteEntry = tuple[str, str, str, str, str, str]

# Each colour group: its urwid colour on a 16-colour terminal, and its roles.
_COLOR_GROUPS = {
    "accent": (
        "dark cyan",
        "accent borderAccent toolTitle mdHeading mdListBullet syntaxFunction thinkingMedium",
    ),
    "secondary": (
        "dark magenta",
        "customMessageLabel mdLink mdCode syntaxKeyword syntaxType thinkingHigh",
    ),
    "success": ("dark green", "success toolDiffAdded syntaxString"),
    "error": ("dark red", "error toolDiffRemoved thinkingXhigh"),
    "warning": ("brown", "warning syntaxNumber bashMode"),
    "muted": (
        "default",
        "muted thinkingText toolOutput mdQuote toolDiffContext syntaxOperator syntaxPunctuation "
        "thinkingLow",
    ),
    "dim": ("dark gray", "dim mdLinkUrl syntaxComment thinkingMinimal"),
    "border": ("dark gray", "border borderMuted mdCodeBlockBorder mdQuoteBorder mdHr thinkingOff"),
    "panel_text": ("default", "userMessageText customMessageText"),
    "selection": ("default", "selectedBg"),
    "panel": ("default", "userMessageBg customMessageBg toolPendingBg"),
    "success_panel": ("default", "toolSuccessBg"),
    "error_panel": ("default", "toolErrorBg"),
    "plain": ("default", "text mdCodeBlock syntaxVariable"),
}
_COLOR_GROUP_BY_ROLE = {
    role: group for group, (_, roles) in _COLOR_GROUPS.items() for role in roles.split()
}
ROLES = tuple(_COLOR_GROUP_BY_ROLE)
# In the order of `_COLOR_GROUPS`. The default theme uses mid-tones, which are legible on both dark
# and light backgrounds.
_BUILTIN_HEX_COLORS = {
    DEFAULT_THEME_NAME: "2aa5b8 9a7fe6 3aa662 e8605a c48a1a 8691a1 6e7887 566070 "
    "e4e9f0 243140 1c242e 17291f 301c1e",
    "Black Ice": "6cc7ff 9fa8ff 6fe0c0 ff7a8f f0d58a 93a5ba 6a7b90 3a4a5e "
    "e6f2ff 15293f 0e1824 0d2420 28141b",
    "Neon Oni": "ff5fd2 5ff2ff 7dff9b ff5c72 ffd75f b09cc8 82709c 523f6e "
    "f8ecff 35194a 1f1030 12281c 33111f",
    "Blood Circuit": "ff7d6b e8a0b4 8fd18a ff4d5e ffb454 b39c9c 8a7070 5c3a3d "
    "f7e8e6 3d171b 241113 18251a 381014",
    "Reactor Gold": "f5c542 7fd0c4 a5d65b ff6f59 ff9f43 b0a68c 857c66 574e36 "
    "f8f1dc 352c12 211c0e 1b2610 321812",
    "Polar Ghost": "14708f 6650b8 1f7a48 bf3040 946200 5a6878 7a8796 aab6c3 "
    "1c2733 dce8f2 edf2f7 e3f3e9 fae6e8",
}
_XTERM_CUBE_LEVELS = (0, 95, 135, 175, 215, 255)
# Dark grey is drawn faint: some terminal palettes make it the same as the background.
_BASIC_SGR_CODES = {
    "dark red": "31",
    "dark green": "32",
    "brown": "33",
    "dark magenta": "35",
    "dark cyan": "36",
    "dark gray": "2",
}
_ROLE_BY_TASK_STATE = {
    "verified": "success",
    "waiting": "warning",
    **dict.fromkeys(("unproven", "unchecked", "needs_review", "question", "blocked"), "warning"),
    **dict.fromkeys(("rejected", "failed", "no_change", "lost"), "error"),
}


def supports_color(stream: TextIO) -> bool:
    """Return whether `stream` is a terminal, and neither NO_COLOR nor TERM=dumb is set."""
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def get_state_role(state: str, default_role: str = "text") -> str:
    """Return the theme role for the task `state`, or `default_role` if it has no colour."""
    return _ROLE_BY_TASK_STATE.get(state, default_role)


def _get_basic_color(role: str) -> str:
    return _COLOR_GROUPS[_COLOR_GROUP_BY_ROLE[role]][0]


class Style(NamedTuple):
    role: str = "text"
    background: str | None = None  # a role whose name ends in Bg
    bold: bool = False
    italic: bool = False
    underline: bool = False

    def select_attributes(self, bold: str, italic: str, underline: str) -> list[str]:
        """Return the arguments whose attribute is enabled in this style."""
        pairs = ((bold, self.bold), (italic, self.italic), (underline, self.underline))
        return [name for name, is_enabled in pairs if is_enabled]


class Theme(msgspec.Struct, frozen=True):
    name: str
    colors: Mapping[str, Color]  # empty to use the terminal's 16 basic colours
    use_color: bool = True

    def adapt_to_stream(self, stream: TextIO) -> Theme:
        """Return a copy that uses colour only if `stream` supports it."""
        return msgspec.structs.replace(self, use_color=supports_color(stream))

    def apply_style(self, text: str, style: Style | str) -> str:
        """Return `text` with control characters escaped, in the colours of a style or role."""
        style, text = Style(style) if isinstance(style, str) else style, escape_unprintable(text)
        if not (self.use_color and text):
            return text
        codes = style.select_attributes("1", "3", "4") + self._get_color_codes(style)
        return f"\x1b[{';'.join(codes)}m{text}\x1b[0m" if codes else text

    def _get_color_codes(self, style: Style) -> list[str]:
        if not self.colors:
            basic_code = _BASIC_SGR_CODES.get(_get_basic_color(style.role))
            return [basic_code] if basic_code else []
        foreground, background = self._resolve_style_colors(style)
        return [
            f"{sgr_code};{_format_sgr_color(color)}"
            for sgr_code, color in ((38, foreground), (48, background))
            if color != ""
        ]

    def build_palette(self, styles: Mapping[str, Style] | None = None) -> list[PaletteEntry]:
        """Return an urwid palette with an entry for each role and for each of `styles`."""
        roles = {
            role: Style(background=role) if role.endswith("Bg") else Style(role) for role in ROLES
        }
        return [
            self._build_palette_entry(name, style)
            for name, style in {**roles, **(styles or {})}.items()
        ]

    def _build_palette_entry(self, name: str, style: Style) -> PaletteEntry:
        attributes = style.select_attributes("bold", "italics", "underline")
        # With 16 colours or none, a selection uses reverse video in place of a background.
        reverse = ["standout"] if style.background == "selectedBg" else []
        monochrome = ",".join(["default", *attributes, *reverse])
        if not self.use_color:
            return name, monochrome, "default", monochrome, monochrome, "default"
        basic_foreground = (
            monochrome if reverse else ",".join([_get_basic_color(style.role), *attributes])
        )
        foreground, background = (
            f"h{color}" if isinstance(color, int) else color or "default"
            for color in self._resolve_style_colors(style)
        )
        return (
            name,
            basic_foreground,
            "default",
            monochrome,
            ",".join([foreground, *attributes]),
            background,
        )

    def _resolve_style_colors(self, style: Style) -> tuple[Color, Color]:
        foreground = self.colors[style.role]
        background = self.colors.get(style.background or "", "")
        if foreground == "" and background != "":
            # The terminal's default foreground may have no contrast with this background.
            foreground = self.colors["userMessageText"]
        return foreground, background


BASIC_THEME = Theme("Basic", {})
PLAIN_THEME = Theme("Plain", {}, use_color=False)


def get_basic_theme(stream: TextIO) -> Theme:
    """Return the 16-colour theme if `stream` supports colour, and otherwise the plain one."""
    return BASIC_THEME if supports_color(stream) else PLAIN_THEME


def _format_sgr_color(color: Color) -> str:
    """Return SGR parameters for `color`: 24-bit if supported, else the nearest xterm index."""
    if isinstance(color, int):
        return f"5;{color}"
    rgb = bytes.fromhex(color[1:])
    if os.environ.get("COLORTERM") in ("truecolor", "24bit"):
        return "2;{};{};{}".format(*rgb)
    r, g, b = (min(range(6), key=lambda n: abs(_XTERM_CUBE_LEVELS[n] - channel)) for channel in rgb)
    grey = min(23, max(0, round((sum(rgb) / 3 - 8) / 10)))
    candidates = {
        16 + 36 * r + 6 * g + b: (
            _XTERM_CUBE_LEVELS[r],
            _XTERM_CUBE_LEVELS[g],
            _XTERM_CUBE_LEVELS[b],
        )
    }
    candidates[232 + grey] = (8 + 10 * grey,) * 3
    return f"5;{min(candidates, key=lambda n: math.dist(candidates[n], rgb))}"


def _build_builtin_theme(name: str) -> Theme:
    color_by_group = dict(
        zip(
            _COLOR_GROUPS,
            [*(f"#{code}" for code in _BUILTIN_HEX_COLORS[name].split()), ""],
            strict=True,
        )
    )
    return Theme(
        name, {role: color_by_group[group] for role, group in _COLOR_GROUP_BY_ROLE.items()}
    )


BUILTIN_THEMES = {name: _build_builtin_theme(name) for name in _BUILTIN_HEX_COLORS}


def read_theme(path: Path, warn: Callable[[str], object] = ignore) -> Theme:
    """Read the JSON theme at `path`. Missing and invalid roles get their default colour."""
    document = parse_json_config(read_config(path), path)
    declared_colors, variables = document.get("colors"), document.get("vars") or {}
    if not (isinstance(declared_colors, dict) and isinstance(variables, dict)):
        raise TravisError(
            ErrorCode.INVALID_FILE,
            f'{path}: a theme needs a "colors" object. "vars", if present, must be an object too.',
        )
    resolved_colors = {
        role: _resolve_color(declared_colors[role], variables)
        for role in ROLES
        if role in declared_colors
    }
    if invalid_roles := [role for role, color in resolved_colors.items() if color is None]:
        expected_format = '"#RRGGBB", 0 to 255, "" or a key of "vars"'
        warn(
            f"{path}: {format_name_list(invalid_roles)} must be {expected_format}. "
            f"Using the colour from {DEFAULT_THEME_NAME}."
        )
    valid_colors = {role: color for role, color in resolved_colors.items() if color is not None}
    name = truncate_to_line(str(document.get("name") or ""), 80) or path.stem
    return Theme(name, {**BUILTIN_THEMES[DEFAULT_THEME_NAME].colors, **valid_colors})


def _resolve_color(value: Any, variables: Mapping[str, Any]) -> Color | None:
    for _ in range(32):  # variables may refer to each other, even in a cycle
        if value not in [*variables] and re.fullmatch(r"[0-9]{1,3}(\.0)?", str(value)):
            return index if (index := int(float(value))) <= 255 else None
        if not isinstance(value, str):
            break
        if re.fullmatch(r"(#[0-9a-fA-F]{6})?", value):
            return value.lower()
        value = variables.get(value)
    return None


def load_themes(
    project: Project, paths: Sequence[Path] = (), warn: Callable[[str], object] = ignore
) -> dict[str, Theme]:
    """Return all themes by name.

    Precedence: `paths`, project themes, user themes, built-in themes. An invalid file raises if it
    is in `paths`, and is otherwise skipped with a warning.
    """
    custom_themes: dict[str, Theme] = {}
    for location in (*paths, *get_search_paths(project, "themes")):
        if not location.exists() and location not in paths:
            continue
        for path in list_resource_files(location, ".json") if location.exists() else [location]:
            try:
                theme = read_theme(path, warn)
                custom_themes.setdefault(theme.name, theme)
            except TravisError as error:
                if path in paths:
                    raise
                warn(f"{error} The theme is skipped.")
    return BUILTIN_THEMES | custom_themes


def find_theme(themes: Mapping[str, Theme], name: str) -> Theme:
    """Return the theme called `name`, ignoring case, spaces, hyphens and underscores."""

    def normalize_name(text: str) -> str:
        return re.sub(r"[\s_-]", "", normalize("NFKC", text)).casefold()

    if theme := themes.get(name) or {
        normalize_name(theme_name): candidate for theme_name, candidate in themes.items()
    }.get(normalize_name(name)):
        return theme
    raise TravisError(
        ErrorCode.NOT_FOUND,
        f"Unknown theme {name}. Available themes: {format_name_list([*themes], 20)}.",
    )


def load_configured_theme(
    project: Project, paths: Sequence[Path] = (), warn: Callable[[str], object] = ignore
) -> Theme:
    """Return the theme in the `theme` setting. If it is unknown, warn and return the default."""
    themes, name = load_themes(project, paths, warn), project.get("theme", str, "")
    try:
        return find_theme(themes, name or DEFAULT_THEME_NAME)
    except TravisError as error:
        warn(f"{error} Using {DEFAULT_THEME_NAME}.")
        return themes[DEFAULT_THEME_NAME]
