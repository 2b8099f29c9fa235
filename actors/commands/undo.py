"""The commands `/undo`, `/redo` and `/diff`, and the file restoration of `/tree`."""

import re

from travis.actors.agent import Agent
from travis.actors.commands.command import Command, CommandResult
from travis.error_codes import ErrorCode
from travis.errors import TravisError
lazy from travis.actors.checkpoints.operations import Report, SessionCheckpoints


def _combine_reports(reports: list[Report]) -> CommandResult:
    text = "\n".join(report.text for report in reports)
    return CommandResult(text, {"turns": [report.data for report in reports]})


def _parse_turn_count(argument: str, usage: str) -> int:
    if not re.fullmatch("([1-9][0-9]{0,5})?", argument):
        raise TravisError(ErrorCode.USAGE, f"{argument!r} is not a number of turns. Use {usage}.")
    return int(argument or 1)


async def _handle_undo(agent: Agent, arguments: str) -> CommandResult:
    tokens = arguments.split()
    count_argument = " ".join(token for token in tokens if token != "force")
    turn_count = _parse_turn_count(count_argument, "/undo [COUNT] [force]")
    return _combine_reports(
        await SessionCheckpoints(agent).restore_turns(True, turn_count, force="force" in tokens)
    )


async def _handle_redo(agent: Agent, arguments: str) -> CommandResult:
    turn_count = _parse_turn_count(arguments, "/redo [COUNT]")
    return _combine_reports(
        await SessionCheckpoints(agent).restore_turns(False, turn_count, force=False)
    )


async def _handle_diff(agent: Agent, arguments: str) -> CommandResult:
    if arguments not in ("", "all"):
        raise TravisError(ErrorCode.USAGE, f"Unknown argument {arguments!r}. Use /diff [all].")
    report = await SessionCheckpoints(agent).build_diff(include_all=arguments == "all")
    return CommandResult(report.text, report.data)


async def count_restorable_files(agent: Agent, leaf_id: str | None) -> int:
    """Return the number of files that turns changed between the workspace and `leaf_id`."""
    steps = await SessionCheckpoints(agent).plan_branch_restore(leaf_id)
    return len({change.path for step in steps for change in step.checkpoint.changes})


async def restore_branch_files(agent: Agent) -> CommandResult:
    """Give the workspace the files that it had at the end of the active branch."""
    if reports := await SessionCheckpoints(agent).restore_branch():
        return _combine_reports(reports)
    return CommandResult("No file needs to be restored.", {"turns": []})


UNDO_COMMANDS: tuple[Command, ...] = (
    Command(
        "undo",
        "[COUNT] [force]",
        "Revert the file changes of the last turn, or of COUNT turns",
        _handle_undo,
        lambda agent, prefix: ["force"],
    ),
    Command("redo", "[COUNT]", "Reapply the file changes that /undo reverted", _handle_redo),
    Command(
        "diff",
        "[all]",
        "Show the file changes of the last turn, or of all turns",
        _handle_diff,
        lambda agent, prefix: ["all"],
    ),
)
