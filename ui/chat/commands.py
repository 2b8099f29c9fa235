"""The slash commands that exist only in the chat: /theme, /motion and /keys."""

from functools import lru_cache, partial

from travis.actors.agent import Agent
from travis.actors.commands.command import Command, CommandResult
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.settings import update_json_file
from travis.ui.chat import message_rendering
from travis.ui.chat.base_screen import ChatScreen
from travis.ui.chat.dialogs import MenuOption
from travis.ui.terminal.columns import format_table
from travis.ui.terminal.styled_text import BLANK_ROW, Row
from travis.ui.terminal.themes import find_theme
lazy from travis.ui.terminal.markdown.renderer import render_markdown

KEY_BINDING_HELP = {
    "Enter": "Send. During a turn, steer it",
    "Shift-Enter, Alt-Enter": "New line. Also Ctrl-J, or a \\ before Enter",
    "Tab": "Complete. During a turn, queue a follow-up",
    "Alt-Up": "Move queued messages back to the editor",
    "Esc": "Stop the turn or, if idle, your running commands",
    "Ctrl-C": "Stop work; again to clear the editor and warn; again to exit",
    "Ctrl-D": "Exit, if the editor is empty",
    "Up, Down": "Move by rows, then through earlier prompts",
    "Ctrl-R": "Search earlier prompts",
    "Ctrl-O": "Expand the last truncated output. Repeat for earlier ones",
    "Shift-Tab": "Go to the next thinking level",
    "Ctrl-G": "Edit the prompt in $VISUAL or $EDITOR",
    "Ctrl-A, E; Alt-B, F": "Move to the line start or end; move by word",
    "Ctrl-W, U, K, Y; Alt-D": "Cut and yank, as in readline",
    "Ctrl-_": "Undo",
    "Ctrl-L": "Scroll the screen into the scrollback",
    "Ctrl-Z": "Suspend",
}
_SAMPLE_MARKDOWN = """## A heading, `code` and a [link](https://example.com)
```python
def pages(items: int) -> str:  # rounds up
    return f"{-(-items // 20)} pages"
```"""
_SAMPLE_DIFF = ("@@ -7 +7 @@", "-count = items // 20", "+count = pages(items)")


def build_screen_commands(screen: ChatScreen) -> list[Command]:
    return [
        Command(
            "theme",
            "[NAME]",
            "Preview the themes, or choose one",
            partial(_run_theme_command, screen),
            lambda agent, prefix: screen.get_themes(),
        ),
        Command(
            "motion",
            "[on | off]",
            "Show or set whether the activity line is animated",
            partial(_run_motion_command, screen),
            lambda agent, prefix: ["on", "off"],
        ),
        Command(
            "keys", "", "List the keys", partial(_run_keys_command, screen), aliases=["hotkeys"]
        ),
    ]


async def _run_theme_command(screen: ChatScreen, agent: Agent, name: str) -> CommandResult:
    themes, original_theme = screen.get_themes(), screen.ansi_renderer.theme
    names = list(themes)

    def render_preview(index: int, width: int) -> list[Row]:
        if screen.ansi_renderer.theme.name != names[index]:
            screen.apply_theme(themes[names[index]])
        return _render_theme_sample(width)

    if not name:
        options = [
            MenuOption(theme_name, "in use" if theme_name == original_theme.name else "")
            for theme_name in names
        ]
        initial_index = names.index(original_theme.name) if original_theme.name in names else 0
        try:
            index = await screen.pick_option("Which theme?", options, initial_index, render_preview)
        finally:
            screen.apply_theme(original_theme)
        if index is None:
            return CommandResult(f"The theme is still {original_theme.name}.")
        name = names[index]
    screen.apply_theme(theme := find_theme(themes, name))
    update_json_file(
        agent.config.project.user_settings.path, lambda settings: settings.update(theme=theme.name)
    )
    project_settings = agent.config.project.project_settings
    message = f"The theme is now {theme.name}."
    if project_settings.values.get("theme"):
        message += f" At the next start, {project_settings.path} overrides it."
    return CommandResult(message, theme.name)


@lru_cache(maxsize=1)
def _render_theme_sample(width: int) -> list[Row]:
    render_style = message_rendering.RenderStyle(width)
    edit_rows = message_rendering.render_call_title(
        "edit", {"path": "pager.py"}, "done", render_style
    )
    prompt_rows = message_rendering.render_prompt("Fix the page count", render_style)
    return [
        BLANK_ROW,
        *prompt_rows,
        *edit_rows,
        *message_rendering.render_diff(_SAMPLE_DIFF, render_style),
        *render_markdown(_SAMPLE_MARKDOWN, width),
    ]


async def _run_motion_command(screen: ChatScreen, agent: Agent, argument: str) -> CommandResult:
    if argument.lower() not in ("", "on", "off"):
        raise TravisError(ErrorCode.USAGE, "Use /motion on, or /motion off.")
    if argument and not screen.use_color:
        return CommandResult("Motion stays off without colour.", False)
    screen.motion_enabled = argument.lower() == "on" if argument else screen.motion_enabled
    return CommandResult(
        f"Motion is {'on' if screen.motion_enabled else 'off'}.", screen.motion_enabled
    )


async def _run_keys_command(screen: ChatScreen, agent: Agent, arguments: str) -> CommandResult:
    extension_keys = {
        key.title().replace(" ", "-"): description
        for key, (_, description) in screen.shortcuts.items()
    }
    return CommandResult("\n".join(format_table((KEY_BINDING_HELP | extension_keys).items())))
