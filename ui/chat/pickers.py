"""Selection dialogs for commands that return choices, such as /model and /resume."""

import re
from collections.abc import Sequence
from datetime import date, datetime

from travis.actors.commands.command import CommandResult, split_first_token
from travis.actors.sessions.index import SessionInfo
from travis.actors.sessions.tree_rows import SessionTreeRow
from travis.text import format_count, truncate_to_line
from travis.ui.chat.base_screen import ChatScreen
from travis.ui.chat.dialogs import MenuOption

SESSION_PICKER_TITLE = "Resume which session?"
_ROLE_PREFIXES = {"user": "you: ", "assistant": "  ", "bashExecution": "! "}
_PICKER_TITLES = {
    "/resume": SESSION_PICKER_TITLE,
    "/model": "Which model?",
    "/tree": "Go to which point? (* active branch)",
    "/fork": "Fork from before which prompt?",
}


async def pick_command(screen: ChatScreen, line: str, outcome: CommandResult) -> str | None:
    """Return the command of the selected choice, or None. A `*` label marks the current one."""
    choices = outcome.choices
    title = outcome.text or _PICKER_TITLES.get(
        split_first_token(choices[0].command)[0], line.strip()
    )
    first_item = next(iter(outcome.data), None) if isinstance(outcome.data, list) else None
    options = [MenuOption(choice.label) for choice in choices]
    if isinstance(first_item, SessionInfo):
        options = build_session_options(outcome.data)
    elif isinstance(first_item, SessionTreeRow):
        pairs = zip(choices, outcome.data, strict=True)
        visible_pairs = [
            (choice, row) for choice, row in pairs if row.label or row.role != "toolResult"
        ]
        choices, options = (
            [choice for choice, _ in visible_pairs],
            [_build_entry_option(row) for _, row in visible_pairs],
        )
    initial_index = max(
        (index for index, choice in enumerate(choices) if choice.label[:1] == "*"), default=0
    )
    selected_index = await screen.pick_option(title, options, initial_index)
    return None if selected_index is None else choices[selected_index].command


def _build_entry_option(row: SessionTreeRow) -> MenuOption:
    branch_prefix = ("* " if row.in_active_branch else "  ") + "  " * min(row.depth, 8)
    role_prefix = _ROLE_PREFIXES.get(row.role or "", f"{row.role or row.type}: ")
    label = f"[{row.label}] " if row.label else ""
    summary = _collapse_file_blocks(row.summary) or "(tool calls)"
    return MenuOption(f"{branch_prefix}{label}{role_prefix}{summary}", row.id)


def _collapse_file_blocks(prompt_prefix: str) -> str:
    """Replace each `<file>` block with `@name`, including a last block that is truncated."""
    return re.sub(r'<file name="(?:[^"]*/)?([^"]*)(?:">.*?</file>|.*)', r"@\1", prompt_prefix)


def build_session_options(sessions: Sequence[SessionInfo]) -> list[MenuOption]:
    options = []
    for session in sessions:
        modified_time = datetime.fromtimestamp(session.modified_ns / 1e9)
        time_text = (
            f"{modified_time:%H:%M}"
            if modified_time.date() == date.today()
            else f"{modified_time:%Y-%m-%d}"
        )
        size_text = "damaged" if session.damaged else format_count(session.messages, "message")
        title = truncate_to_line(session.name or _collapse_file_blocks(session.opening), 70)
        options.append(MenuOption(title, f"{time_text} · {size_text} · {session.id[:8]}"))
    return options
