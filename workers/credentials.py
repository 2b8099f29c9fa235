"""Withhold credentials from workers, setup commands and checks, and explain resulting failures."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from travis.credentials import withhold_credentials
from travis.error_codes import ErrorCode
from travis.errors import require
from travis.mailbox.records import LaunchConfig
from travis.text import format_name_list
from travis.workers.config import VARIABLE_NAME_PATTERN, OrchestrationSettings

# What programs print when a credential, an index URL or a database URL is missing.
_ACCESS_FAILURE_PATTERN = (
    r"(?i)\bE?40[13]\b|ENEEDAUTH|unauthori[sz]ed|forbidden|authenticat|credential|password"
    r"|access denied|\(publickey|api[ _-]?key|(?:missing|invalid|no) \w* ?token|not logged in"
    r"|connection refused|ECONNREFUSED|could not connect|environment variable"
    r"|no matching distribution|could not read username"
)
# Nobody can answer an editor, a pager or a password prompt, so each returns at once.
_NON_INTERACTIVE_VARIABLES = {
    **dict.fromkeys(("EDITOR", "VISUAL", "GIT_EDITOR", "GIT_SEQUENCE_EDITOR", "HGEDITOR"), "true"),
    **dict.fromkeys(
        ("PAGER", "GIT_PAGER", "MANPAGER", "GH_PAGER", "AWS_PAGER", "SYSTEMD_PAGER"), "cat"
    ),
    **dict.fromkeys(("GIT_ASKPASS", "SSH_ASKPASS", "SUDO_ASKPASS"), "false"),
    "SSH_ASKPASS_REQUIRE": "force",
    "GIT_TERMINAL_PROMPT": "0",
    "GCM_INTERACTIVE": "never",
    "GH_PROMPT_DISABLED": "1",
    "PIP_NO_INPUT": "1",
    "COREPACK_ENABLE_DOWNLOAD_PROMPT": "0",
}


def build_unattended_environment(
    env: Mapping[str, str], launches: Iterable[LaunchConfig | None], settings: OrchestrationSettings
) -> tuple[dict[str, str], list[str]]:
    """Return (`env` without the credentials that the user has not passed on, their names).

    Editors, pagers and password prompts are disabled in it, unless their variables are passed on.
    """
    passed_names = {*launch.pass_env for launch in launches if launch}.union(settings.pass_env)
    filtered_env, withheld_names = withhold_credentials(env, passed_names)
    filtered_env |= {k: v for k, v in _NON_INTERACTIVE_VARIABLES.items() if k not in passed_names}
    # No project needs the keys that configure Travis, so naming them would only distract.
    return filtered_env, [name for name in withheld_names if not name.startswith("TRAVIS234_")]


def validate_passed_names(names: Iterable[str], warn: Callable[[str], object]) -> None:
    """Raise `invalid_request` unless each of `names` is a variable name. Warn if one is unset."""
    for name in names:
        require(
            re.search(VARIABLE_NAME_PATTERN, name),
            ErrorCode.INVALID_REQUEST,
            # The argument is not quoted, because it may be the secret itself.
            "--pass-env takes the name of one variable, without a value. "
            "Export the variable, then pass its name, as in `--pass-env NPM_TOKEN`.",
        )
        if name not in os.environ:
            warn(f"--pass-env {name} has no effect: the variable is not set in this shell.")


def find_suspected_names(withheld_names: Sequence[str], command: str, output: str) -> list[str]:
    """Return those of `withheld_names` whose absence may have made `command` fail with `output`."""
    identifiers = set(re.findall(r"\w+", f"{command}\n{output}")) if withheld_names else set()
    if mentioned_names := [name for name in withheld_names if name in identifiers]:
        return mentioned_names
    is_unexplained = not output.strip() or re.search(_ACCESS_FAILURE_PATTERN, output)
    return list(withheld_names) if is_unexplained else []


def append_withheld_hint(message: str, names: Sequence[str]) -> str:
    """Return `message`, followed by the withheld `names`, if any, and how to pass them on."""
    if not names:
        return message
    return (
        f"{message} Withheld as credentials: {format_name_list(names)}. If that is the cause, the"
        f" user can add `--pass-env {names[0] if len(names) == 1 else 'NAME'}`, or list the name"
        " in the setting `orchestration.passEnv`."
    )
