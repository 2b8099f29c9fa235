"""The registry of slash commands, which also provides `/help` and completion."""

from collections.abc import Callable

from travis.actors.agent import Agent
from travis.actors.commands import models, packages, sessions, trust
from travis.actors.commands.command import Command, CommandResult, split_first_token
from travis.actors.commands.export import EXPORT_COMMANDS
from travis.actors.commands.undo import UNDO_COMMANDS
from travis.actors.prompts.skills import Skill
from travis.actors.prompts.templates import PromptTemplate
from travis.actors.prompts.user_input import compose_user_message, expand_mentions
from travis.actors.types.messages import make_user_message
from travis.text import format_count, truncate_to_line

_SHELL_HELP = (
    ("!COMMAND", "Run a shell command, and show the model its output"),
    ("!!COMMAND", "Run a shell command, without showing it to the model"),
)


class CommandRegistry:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        feature_commands = (
            command for get_commands in agent.config.commands for command in get_commands()
        )
        self._commands = {
            command.name: command for command in (*BUILT_IN_COMMANDS, *feature_commands)
        }

    def add(self, command: Command) -> Callable[[], object]:
        """Register `command`, as `name:1` if its name is taken. Return a function to remove it."""
        name, suffix = command.name, 0
        while name in self._commands:
            name = f"{command.name}:{(suffix := suffix + 1)}"
        self._commands[name] = command
        return lambda: self._commands.pop(name, None)

    def get_all(self) -> dict[str, Command]:
        """Return the registered commands, prompt templates and skills by name, in that order."""
        agent, commands = self._agent, dict(self._commands)
        resource_commands = list(map(_make_template_command, agent.resources.templates.values()))
        if agent.config.project.get("enableSkillCommands", bool, True):
            resource_commands += map(_make_skill_command, agent.resources.skills.values())
        return commands | {
            command.name: command for command in resource_commands if command.name not in commands
        }

    def find(self, line: str) -> tuple[Command, str] | None:
        """Return (command, arguments) for `line`, or `None` if it names no command."""
        token, arguments = split_first_token(line)
        commands = self.get_all()
        commands_by_alias = {
            alias: command for command in commands.values() for alias in command.aliases
        }
        command = (commands_by_alias | commands).get(token[1:]) if token.startswith("/") else None
        return (command, arguments) if command else None

    def complete(self, line: str) -> list[str]:
        """Return the full lines that complete `line`. This may block."""
        token, separator, prefix = line.partition(" ")
        if not separator:
            return [f"/{name}" for name in self.get_all() if f"/{name}".startswith(token)]
        completions = (
            command_match[0].complete(self._agent, prefix)
            if (command_match := self.find(token))
            else ()
        )
        return [
            f"{token} {completion}"
            for completion in completions
            if prefix.lower() in completion.lower()
        ]


def _make_template_command(template: PromptTemplate) -> Command:
    async def run(agent: Agent, arguments: str) -> CommandResult:
        return CommandResult(
            prompt=compose_user_message(template.render_prompt(arguments), agent.config.cwd)
        )

    metadata = (template.name, template.argument_hint, template.description)
    return Command(*metadata, run, allowed_in_prompts=True, expands_to_prompt=True)


def _make_skill_command(skill: Skill) -> Command:
    async def run(agent: Agent, arguments: str) -> CommandResult:
        request, images = expand_mentions(arguments, agent.config.cwd)
        return CommandResult(prompt=make_user_message(skill.render_prompt(request), images))

    metadata = (f"skill:{skill.name}", "[TEXT]", skill.description)
    return Command(*metadata, run, allowed_in_prompts=True, expands_to_prompt=True)


async def _handle_help(agent: Agent, arguments: str) -> CommandResult:
    commands = agent.get_component(CommandRegistry).get_all().items()
    help_entries = [
        *((f"/{name} {command.usage}".strip(), command.summary) for name, command in commands),
        *_SHELL_HELP,
    ]
    help_entries = [
        help_entry
        for help_entry in help_entries
        if help_entry[0][1:].startswith(arguments.removeprefix("/"))
    ]
    lines = (f"{usage:<38}  {truncate_to_line(summary, 80)}" for usage, summary in help_entries)
    return CommandResult(
        "\n".join(lines) or f"There is no command {arguments}.", dict(help_entries)
    )


async def _handle_reload(agent: Agent, arguments: str) -> CommandResult:
    await agent.reload()
    skills, templates = agent.resources.skills, agent.resources.templates
    loaded_summary = (
        f"{format_count(len(skills), 'skill')} and {format_count(len(templates), 'template')}"
    )
    if agent.extensions and agent.extensions.paths:
        loaded_summary = (
            f"{format_count(len(agent.extensions.paths), 'extension')}, {loaded_summary}"
        )
    return CommandResult(
        " ".join(filter(None, [f"Loaded {loaded_summary}.", trust.format_untrusted_notice(agent)]))
    )


async def _handle_exit(agent: Agent, arguments: str) -> CommandResult:
    return CommandResult(exit=True)


BUILT_IN_COMMANDS = (
    Command(
        "help",
        "[NAME]",
        "List the commands",
        _handle_help,
        lambda agent, _: agent.get_component(CommandRegistry).get_all(),
    ),
    *models.MODEL_COMMANDS,
    *sessions.SESSION_COMMANDS,
    *UNDO_COMMANDS,
    *EXPORT_COMMANDS,
    *trust.TRUST_COMMANDS,
    *packages.PACKAGE_COMMANDS,
    Command("reload", "", "Read the settings, extensions and resources again", _handle_reload),
    Command("exit", "", "Exit Travis", _handle_exit, aliases=["quit"]),
)
