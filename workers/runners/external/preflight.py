"""Resolve an external agent, and reject a launch that it cannot honour before it starts."""

import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from travis.actors.external import presets
from travis.actors.external.presets import Preset
from travis.actors.providers.auth.environment import load_model_variables
from travis.actors.providers.catalog.registry import load_providers
from travis.actors.providers.catalog.selection import ModelChoice
from travis.callbacks import ignore
from travis.error_codes import ErrorCode
from travis.errors import require
from travis.git import run_git, split_nul_paths
from travis.mailbox.records import Budget, LaunchConfig
from travis.redact import register_secret
from travis.settings import Project
from travis.text import format_name_list
from travis.workers.config import get_orchestration_settings
from travis.workers.tasks.agent_types import resolve_preset
from travis.workers.tasks.path_ownership import find_overlapping_path

WarningCallback = Callable[[str], object]


class ExternalAgent(msgspec.Struct, frozen=True):
    """An agent that is ready to be started."""

    name: str
    preset: Preset  # with the full path of its program
    model: str | None
    key_variables: dict[str, str]


def resolve_external_agent(
    launch: LaunchConfig, project: Project, warn: WarningCallback = ignore
) -> ExternalAgent:
    name, choice = launch.agent, msgspec.convert(launch.choice, ModelChoice)
    preset, model = resolve_preset(name, get_orchestration_settings(project)), choice.model
    if model and choice.provider and preset.keys is None:
        model = f"{choice.provider}/{model.removeprefix(f'{choice.provider}/')}"
    is_valid_model = model is None or (model.isprintable() and not model.startswith("-"))
    require(is_valid_model, ErrorCode.INVALID_REQUEST, f"{model!r} is not a valid model name.")
    providers = load_providers()
    available_variables = dict(os.environ) | load_model_variables(
        project, choice.dotenv, providers.values(), warn
    )
    available_variables = {
        variable: value for variable, value in available_variables.items() if value
    }
    if (
        required_variables := presets.get_key_variables(
            preset, model, providers, available_variables
        )
    ) is None:
        warn(f"{name} gets none of your provider keys. To give it one, add --model PROVIDER/ID.")
    key_variables = {
        variable: available_variables[variable]
        for variable in required_variables or ()
        if variable in available_variables
    }
    for variable in key_variables.keys() & (preset.keys or ()):
        register_secret(key_variables[variable])
    key_variables = presets.add_key_alias(preset, key_variables)
    command = (_find_program(name, preset, launch.repository), *preset.command[1:])
    return ExternalAgent(
        name, msgspec.structs.replace(preset, command=command), model, key_variables
    )


def _find_program(agent_name: str, preset: Preset, repository: str) -> str:
    """Return the program's absolute path. A relative one is resolved in the user's checkout."""
    program = os.path.expanduser(preset.command[0])
    program_path = "\0" not in program and shutil.which(
        Path(repository, program) if "/" in program else program
    )
    install_hint = f" Install it with `npm install -g {preset.package}`." if preset.package else ""
    error_message = (
        f"The agent {agent_name} needs the program {program}, which is missing or cannot be run."
    )
    require(program_path, ErrorCode.AGENT_MISSING, error_message + install_hint)
    return os.path.abspath(str(program_path))


def validate_launch(
    launch: LaunchConfig, project: Project, budget: Budget, warn: WarningCallback
) -> None:
    agent = resolve_external_agent(launch, project, warn)
    _validate_model_choice(agent, launch, warn)
    _validate_budget(agent, budget, warn)
    policies = (
        file.get("toolPolicy", dict, {})
        for file in (project.user_settings, project.project_settings)
    )
    require(
        all(policy.get("mode") != "enforce" for policy in policies),
        ErrorCode.POLICY_UNENFORCEABLE,
        f"Your toolPolicy is enforced, and Travis cannot enforce it on {agent.name}.",
    )
    if agent.preset.project_files and not project.trusted:
        committed_files = _find_committed_files(launch, agent.preset.project_files)
        require(
            not committed_files,
            ErrorCode.UNTRUSTED_PROJECT,
            f"{agent.name} would obey this project's {format_name_list(committed_files, 3)}, "
            "which can run code or send your key elsewhere. If you trust the project, "
            "run `travis234 trust` or add -a.",
        )


def _find_committed_files(launch: LaunchConfig, paths: Sequence[str]) -> list[str]:
    """Return the base commit's files at `paths`, in any letter case, and symlinks above them."""
    git_args = ("ls-tree", "-z", "--name-only", launch.base or "HEAD")
    top_level_names = {path.partition("/")[0] for path in paths}
    top_level_paths = [
        entry
        for entry in split_nul_paths(run_git(launch.repository, *git_args))
        if entry.lower() in top_level_names
    ]
    files = (
        split_nul_paths(run_git(launch.repository, *git_args, "-r", "--", *top_level_paths))
        if top_level_paths
        else []
    )
    return [file for file in files if find_overlapping_path([file.lower()], paths)]


def _validate_model_choice(
    agent: ExternalAgent, launch: LaunchConfig, warn: WarningCallback
) -> None:
    name, preset = agent.name, agent.preset
    presets.build_command_line(
        preset, prompt="text" if preset.type == "command" else None, model=agent.model
    )
    require(
        not agent.model or preset.type == "acp" or preset.has_placeholder("model"),
        ErrorCode.INVALID_AGENT,
        f"The command of {name} has no {{model}}, so --model cannot reach it.",
    )
    # Ignoring these would send the user's code to a server that they did not choose.
    provider = launch.choice.get("provider") and not (agent.model and preset.keys is None)
    require(
        not (provider or launch.choice.get("baseUrl")),
        ErrorCode.INVALID_REQUEST,
        f"{name} does not take {'--provider here' if provider else '--base-url'}. "
        "Set that in its own configuration, and give only --model.",
    )
    flags = [key for key in ("thinking", "offline", "models") if launch.choice.get(key)]
    if flags := [*flags, *launch.choice.get("params", ())]:
        warn(f"Not passed to {name}, which has settings of its own: {', '.join(flags)}.")


def _validate_budget(agent: ExternalAgent, budget: Budget, warn: WarningCallback) -> None:
    name, preset = agent.name, agent.preset
    supported_limits = "time" if preset.tokens == "never" else "tokens or time"
    require(
        not budget.usd or preset.reports_cost,
        ErrorCode.UNKNOWN_COST,
        f"The cost of {name} is unknown, so a money limit cannot be enforced. "
        f"Limit {supported_limits} instead.",
    )
    require(
        not budget.tokens or preset.tokens != "never",
        ErrorCode.UNKNOWN_TOKENS,
        f"The tokens of {name} are unknown, so a token limit cannot be enforced. "
        "Limit time instead.",
    )
    if budget.tokens and preset.tokens == "exit":
        warn(f"{name} reports tokens only after each prompt, so one prompt can pass the limit.")
