"""The commands that manage packages. `--local` selects the project's packages."""

from collections.abc import Awaitable, Callable
from typing import Literal

from travis.actors.agent import Agent
from travis.actors.commands.command import Command, CommandResult, unquote_path
from travis.error_codes import ErrorCode
from travis.errors import TravisError
lazy from travis.actors.packages.manager import PackageManager


def _parse_arguments(agent: Agent, arguments: str) -> tuple[PackageManager, str]:
    config, padded = agent.config, f" {arguments} "
    manager = PackageManager(
        config.project, config.cwd, " --local " in padded, config.choice.offline
    )
    return manager, unquote_path(padded.replace(" --local ", " ").strip())


def _make_package_handler(
    action: Literal["install", "remove", "update"], warning: str
) -> Callable[[Agent, str], Awaitable[CommandResult]]:
    async def run(agent: Agent, arguments: str) -> CommandResult:
        manager, source = _parse_arguments(agent, arguments)
        if not source and action != "update":
            raise TravisError(ErrorCode.USAGE, f"Name the package: /{action} SOURCE [--local].")
        screen, question = agent.config.screen, f"{action.title()} {source or 'every package'}?"
        if screen.has_ui and not await screen.confirm(question, warning):
            return CommandResult("Nothing was changed.")
        methods = {"install": manager.install, "remove": manager.remove, "update": manager.update}
        summary = await methods[action](source)
        return CommandResult(f"{summary}\nRun /reload for that to take effect.")

    return run


async def _handle_packages(agent: Agent, arguments: str) -> CommandResult:
    manager = _parse_arguments(agent, arguments)[0]
    return CommandResult(manager.format_table(), manager.list_installed())


_SECURITY_WARNING = "A package can run any code, with your permissions."
PACKAGE_COMMANDS: tuple[Command, ...] = (
    Command("packages", "[--local]", "List the installed packages", _handle_packages),
    Command(
        "install",
        "SOURCE [--local]",
        "Install a package",
        _make_package_handler("install", _SECURITY_WARNING),
    ),
    Command("remove", "SOURCE [--local]", "Remove a package", _make_package_handler("remove", "")),
    Command(
        "update",
        "[SOURCE] [--local]",
        "Fetch packages again",
        _make_package_handler("update", _SECURITY_WARNING),
    ),
)
