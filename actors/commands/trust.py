"""The `/trust` command, which shows or changes whether the project may run code."""

from travis import trust
from travis.actors.agent import Agent
from travis.actors.commands.command import Choice, Command, CommandResult
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.text import format_name_list
from travis.unconfirmed_files import confirm_paths

_TRUST_DECISIONS = {"yes": True, "parent": True, "no": False, "forget": None}


def format_untrusted_notice(agent: Agent) -> str:
    """Return a notice that names the files ignored for lack of trust, or "" if there are none."""
    project = agent.config.project
    if project.trusted or not (gated_paths := trust.find_trust_gated_paths(project.directory)):
        return ""
    names = [str(path).removeprefix(f"{project.directory}/") for path in gated_paths]
    return f"Ignored {format_name_list(names)}: the project is not trusted. See /trust."


async def _handle_trust(agent: Agent, argument: str) -> CommandResult:
    project = agent.config.project
    project_directory = project.directory
    if argument and argument.lower() not in _TRUST_DECISIONS:
        raise TravisError(
            ErrorCode.USAGE, f"Use /trust, or /trust with one of: {', '.join(_TRUST_DECISIONS)}."
        )
    if argument := argument.lower():
        trust.save_decision(
            project_directory.parent if argument == "parent" else project_directory,
            _TRUST_DECISIONS[argument],
        )
        if _TRUST_DECISIONS[argument]:
            confirm_paths(project_directory)
        if argument == "parent":
            trust.save_decision(project_directory, None)  # an earlier "no" would take precedence
    decision = project.get_trust_decision(project_directory)
    state = {True: "trusted", False: "not trusted", None: "not trusted until you decide"}[decision]
    lines = [f"{project_directory} is {state}."]
    if project.trust_override is not None:
        lines.append("A flag or an extension decided that for this run, whatever is saved.")
    if bool(decision) != project.trusted:
        lines.append("Run /reload for that to take effect.")
    gated_paths = [str(path) for path in trust.find_trust_gated_paths(project_directory)]
    if gated_paths and not argument:
        lines += [
            "These are used only in a trusted project:",
            *(f"  {path}" for path in gated_paths),
        ]
    choices = [
        Choice("yes: trust this directory", "/trust yes"),
        Choice(f"parent: trust everything in {project_directory.parent}", "/trust parent"),
        Choice("no: do not trust this directory", "/trust no"),
        Choice("forget: remove this directory's decision", "/trust forget"),
    ]
    return CommandResult(
        "\n".join(lines), {"trusted": decision, "files": gated_paths}, () if argument else choices
    )


TRUST_COMMANDS: tuple[Command, ...] = (
    Command(
        "trust",
        "[yes | parent | no | forget]",
        "Show or change whether this project is trusted",
        _handle_trust,
        lambda agent, prefix: _TRUST_DECISIONS,
    ),
)
