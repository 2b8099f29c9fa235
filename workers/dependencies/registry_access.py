"""Find the user's registry credentials, and keep them out of the installed files."""

import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from travis.redact import REDACTED_PLACEHOLDER, Redactor, process_redactor
from travis.supervisor.sandbox.config_copies import (
    PROJECT_SETTINGS_FILES,
    REGISTRY_SETTINGS_FILES,
    read_settings_text,
    sanitize_settings,
)
from travis.supervisor.sandbox.path_templates import find_existing_paths
from travis.traaviis.dependencies.source_tree import DetectedProject, SourceTree
from travis.workers.dependencies.config import InstallConfig

# By language: the credential stores and variables that its package managers read.
_STORE_TEMPLATES = {
    "Python": (
        *("~/.netrc", "$NETRC", "$XDG_CONFIG_HOME/pypoetry/auth.toml"),
        *("$XDG_DATA_HOME/uv/credentials", "$UV_CREDENTIALS_DIR"),
    ),
    "Node": (),
    "Rust": ("$CARGO_HOME/credentials", "$CARGO_HOME/credentials.toml"),
    "Go": ("~/.netrc", "$NETRC"),
}
_VARIABLE_PATTERNS = {
    "Python": r"PIP_\w+|UV_(?!PUBLISH)\w+|POETRY_(?!PYPI_TOKEN)\w+",
    "Node": r"(?i)p?npm_config_.+|YARN_\w+|BUN_CONFIG_\w+|COREPACK_\w+",
    "Rust": r"CARGO_REGISTRIES_\w+",
    "Go": r"GOPROXY|GOAUTH",
}
_VARIABLE_REFERENCE_PATTERN = re.compile(r"\$\{?(\w+)")
_URL_TOKEN_PATTERN = re.compile(r"(?i)https?://([\w.~%-]+)@")  # a token as the user name
_URL_PATTERN = re.compile(r"""(?i)(https?://)([^/\s"']+@)?([^\s"']*)""")


class RegistryAccess(NamedTuple):
    """What an install needs in order to use the user's private registries."""

    paths: Sequence[str]  # files that the sandbox would hide or sanitize
    variables: Mapping[str, str]
    # The text of the settings files that the user's checkout has and git does not, by path in it.
    untracked_settings: Mapping[str, str]
    has_credentials: bool


def find_registry_access(
    config: InstallConfig, user_tree: SourceTree, project: DetectedProject
) -> RegistryAccess:
    """Return the credentials for `project`, and register them for redaction."""
    language_name = project.language.name
    store_paths = find_existing_paths(_STORE_TEMPLATES[language_name], os.environ)
    settings_paths = find_existing_paths(REGISTRY_SETTINGS_FILES[language_name], os.environ)
    local_paths = [posixpath.join(project.directory, name) for name in PROJECT_SETTINGS_FILES]
    untracked_settings = {
        path: text
        for path in local_paths
        if path not in user_tree.content_ids
        and (text := read_settings_text(os.path.join(config.repository, path)))
    }
    texts = [*map(read_settings_text, settings_paths), *untracked_settings.values()]
    referenced_names = {
        *_VARIABLE_REFERENCE_PATTERN.findall("\n".join(texts)),
        *list_referenced_variables(user_tree, project),
    }
    variables = {
        name: os.environ[name]
        for name in config.withheld_names
        if name in os.environ
        and (name in referenced_names or re.fullmatch(_VARIABLE_PATTERNS[language_name], name))
    }
    secret_paths = (*store_paths, *settings_paths, *untracked_settings)
    register_secrets(
        process_redactor, [Path(config.repository, path) for path in secret_paths], variables
    )
    has_credentials = store_paths or variables or any(sanitize_settings(t) != t for t in texts)
    return RegistryAccess(
        [*store_paths, *settings_paths], variables, untracked_settings, bool(has_credentials)
    )


def register_secrets(
    redactor: Redactor, paths: Sequence[Path], variables: Mapping[str, str]
) -> None:
    """Add the credentials in the settings files `paths` and in `variables` to `redactor`."""
    for path in paths:
        redactor.add_settings_file(path)
    redactor.add_variables(variables)
    for text in (*(read_settings_text(str(path)) for path in paths), *variables.values()):
        for token in _URL_TOKEN_PATTERN.findall(text):
            redactor.add_secret(token)


def list_referenced_variables(tree: SourceTree, project: DetectedProject) -> list[str]:
    """Return the names of the variables that the committed registry settings of `project` use."""
    names = (*PROJECT_SETTINGS_FILES, "requirements.txt")
    texts = (tree.read_text(posixpath.join(project.directory, name)) for name in names)
    return _VARIABLE_REFERENCE_PATTERN.findall("\n".join(texts))


def remove_url_credentials(text: str, redactor: Redactor) -> str:
    """Return `text` without the secrets of `redactor` that are part of an HTTP URL."""

    def sanitize_url(match: re.Match[str]) -> str:
        if redactor.redact(match[0]) == match[0]:
            return match[0]
        # The placeholder's brackets would end a scalar in a YAML flow mapping.
        return redactor.redact(match[1] + match[3]).replace(REDACTED_PLACEHOLDER, "redacted")

    return text if redactor.redact(text) == text else _URL_PATTERN.sub(sanitize_url, text)
