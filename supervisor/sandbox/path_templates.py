"""Expand the path templates of the sandbox's tables.

A template starts with `/`, `~` or `$NAME`. `$NAME` stands for the variable's value and, for the
variables in `_DEFAULTS`, for the tool's default as well: a store may remain at the default path
after the variable is set. A template may contain `*`.
"""

import glob
import os
from collections.abc import Iterable, Mapping

_DEFAULTS = {
    "XDG_CACHE_HOME": "~/.cache",
    "XDG_CONFIG_HOME": "~/.config",
    "XDG_DATA_HOME": "~/.local/share",
    "XDG_STATE_HOME": "~/.local/state",
    "AZURE_CONFIG_DIR": "~/.azure",
    "BUN_INSTALL": "~/.bun",
    "CARGO_HOME": "~/.cargo",
    "CLAUDE_CONFIG_DIR": "~/.claude",
    "CODEX_HOME": "~/.codex",
    "COMPOSER_HOME": "$XDG_CONFIG_HOME/composer",
    "DOCKER_CONFIG": "~/.docker",
    "GEMINI_CLI_HOME": "~",
    "GNUPGHOME": "~/.gnupg",
    "GOPATH": "~/go",
    "GRADLE_USER_HOME": "~/.gradle",
    "HF_HOME": "$XDG_CACHE_HOME/huggingface",
    "NPM_CONFIG_CACHE": "~/.npm",
    "NUGET_PACKAGES": "~/.nuget/packages",
    "PASSWORD_STORE_DIR": "~/.password-store",
    "PI_CODING_AGENT_DIR": "~/.pi/agent",
    "PNPM_HOME": "$XDG_DATA_HOME/pnpm",
    "PUB_CACHE": "~/.pub-cache",
    "UV_PYTHON_INSTALL_DIR": "$XDG_DATA_HOME/uv/python",
    "ZDOTDIR": "~",
}


def get_home_directory(env: Mapping[str, str]) -> str:
    return os.path.normpath(env.get("HOME") or os.path.expanduser("~"))


def expand_template(template: str, env: Mapping[str, str]) -> list[str]:
    """Return the absolute paths for `template`, with the one that the tool uses first.

    A variable may hold several paths, as KUBECONFIG does. Relative paths in it are ignored.
    """
    head, separator, tail = template.partition("/")
    if head == "~":
        roots = [get_home_directory(env)]
    elif head.startswith("$"):
        name = head[1:]
        value = env.get(name) or env.get(name.lower(), "")  # npm reads both spellings
        roots = [entry for entry in value.split(os.pathsep) if entry.startswith("/")]
        if name in _DEFAULTS:
            roots += expand_template(_DEFAULTS[name], env)
    else:
        roots = [head]
    if "*" in tail:
        return [*sorted(glob.glob(f"{glob.escape(root)}/{tail}")) for root in roots]
    return [os.path.normpath(root + separator + tail) for root in roots]


def find_existing_paths(templates: Iterable[str], env: Mapping[str, str]) -> list[str]:
    """Return the real path of each file or directory that one of `templates` matches."""
    return resolve_existing_paths(*expand_template(template, env) for template in templates)


def resolve_existing_paths(paths: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(os.path.realpath(path) for path in paths if os.path.exists(path)))
