"""Complete the token before the cursor as a command, a command argument or a path."""

import heapq
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from travis.actors.agent import Agent
from travis.actors.commands.registry import CommandRegistry
from travis.errors import TravisError
from travis.gitignore_walk import list_directory_names, walk_unignored_paths
from travis.text import truncate_to_line
from travis.ui.chat.dialogs import MenuOption

_MENTION_PATTERN = re.compile(r'(?<!\S)@(?:"([^"\n]*)|([^\s"]*))\Z')
_MAX_FILES, _MAX_COMPLETIONS = 100_000, 200
_FILE_CACHE_TTL_SECONDS = 10


class Completion(NamedTuple):
    start: int  # index of the first character to replace
    text: str
    option: MenuOption
    submits_on_enter: bool = False  # Enter accepts the completion and submits the line


class InputCompleter:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._files: list[str] = []
        self._file_cache_time = -float("inf")

    def get_completions(self, text_before_cursor: str, is_explicit: bool) -> list[Completion]:
        """Return completions.

        This may block on the file system. A token without `@` is completed as a path only if
        `is_explicit` (the user pressed Tab).
        """
        with suppress(OSError, ValueError, TravisError):
            if mention := _MENTION_PATTERN.search(text_before_cursor[-500:]):
                paths = self._find_matching_paths(mention[1] or mention[2] or "")
                start = len(text_before_cursor) - len(mention[0])
                return [
                    Completion(start, _format_mention(path), MenuOption(path)) for path in paths
                ]
            if (
                text_before_cursor.startswith("/")
                and "\n" not in text_before_cursor
                and (completions := self._complete_command(text_before_cursor))
            ):
                return completions
            if is_explicit and (token := get_last_token(text_before_cursor)):
                start = len(text_before_cursor) - len(token.lstrip("!"))
                paths = _complete_path(self._agent.config.cwd, text_before_cursor[start:])
                return [
                    Completion(start, path.replace(" ", "\\ "), MenuOption(path)) for path in paths
                ]
        return []

    def _complete_command(self, line: str) -> list[Completion]:
        commands = self._agent.get_component(CommandRegistry)
        if " " in line:
            lines = commands.complete(line)[:_MAX_COMPLETIONS]
            return [
                Completion(0, full_line, MenuOption(full_line.partition(" ")[2]))
                for full_line in lines
            ]
        commands_by_name, name_prefix = commands.get_all(), line[1:]
        commands_by_name |= {
            alias: command
            for command in commands_by_name.values()
            for alias in command.aliases
            if alias == name_prefix
        }
        names = [
            name
            for name in commands_by_name
            if name.startswith((name_prefix, f"skill:{name_prefix}"))
        ]
        return [
            Completion(
                0,
                f"/{name} ",
                MenuOption(f"/{name}", truncate_to_line(commands_by_name[name].summary, 100)),
                True,
            )
            for name in sorted(names, key=lambda name: name != name_prefix)
        ]

    def _find_matching_paths(self, partial_path: str) -> Sequence[str]:
        cwd = self._agent.config.cwd
        if (
            not partial_path
            or partial_path.startswith(("/", "~", "./", "../"))
            or partial_path.endswith("/")
        ):
            return _complete_path(cwd, partial_path)
        if time.monotonic() - self._file_cache_time > _FILE_CACHE_TTL_SECONDS:
            self._files = list(islice(walk_unignored_paths(cwd, lambda path: True), _MAX_FILES))
            self._file_cache_time = time.monotonic()
        query = partial_path.lower()
        # Match `query` as a subsequence. Possessive quantifiers keep a failed match linear.
        subsequence_pattern = re.compile(
            "".join(f"[^{re.escape(character)}]*+{re.escape(character)}" for character in query)
        )

        def rank_path(path: str) -> tuple[bool, bool, bool, int]:
            name = os.path.basename((path := path.lower()).rstrip("/"))
            return not name.startswith(query), query not in name, query not in path, len(path)

        matches = (path for path in self._files if subsequence_pattern.match(path.lower()))
        return heapq.nsmallest(_MAX_COMPLETIONS, matches, key=rank_path)


def get_last_token(text_before_cursor: str) -> str:
    return (
        ""
        if not text_before_cursor or text_before_cursor[-1].isspace()
        else text_before_cursor.rsplit(maxsplit=1)[-1]
    )


def _complete_path(cwd: Path, partial_path: str) -> list[str]:
    parent_directory, slash, name_prefix = partial_path.rpartition("/")
    names = list_directory_names(cwd / os.path.expanduser(parent_directory + slash))
    matches = (
        entry_name
        for entry_name in names
        if entry_name.startswith(name_prefix) and (name_prefix or not entry_name.startswith("."))
    )
    return [parent_directory + slash + name for name in islice(matches, _MAX_COMPLETIONS)]


def _format_mention(path: str) -> str:
    if path.endswith("/"):
        return f'@"{path}' if " " in path else f"@{path}"
    return f'@"{path}" ' if " " in path else f"@{path} "
