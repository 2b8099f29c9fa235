"""Load and validate the `languageServers` setting."""

import os
from pathlib import Path
from typing import Annotated, Any

import msgspec

from travis.settings import Project

_NonEmptyString = Annotated[str, msgspec.Meta(min_length=1)]


class LanguageServerConfig(msgspec.Struct, frozen=True, rename="camel"):
    name: _NonEmptyString
    command: _NonEmptyString
    languages: list[str]
    extensions: dict[str, str]  # file suffix -> language id
    args: list[str] = []
    root_markers: list[str] = []
    initialization_options: Any = None

    def __post_init__(self) -> None:
        # A relative path would run a program from the open repository, which may be untrusted.
        if not os.path.isabs(os.path.expanduser(self.command)) and set(self.command) & set("/ "):
            raise ValueError("`command` must be a bare name or an absolute path, with no arguments")
        if not self.extensions or set(self.extensions.values()) - set(self.languages):
            raise ValueError("`extensions` must map each suffix to one of the `languages`")

    def get_language(self, file_name: str) -> str | None:
        lowercase_name = file_name.lower()
        for suffix, language in self.extensions.items():
            if lowercase_name.endswith("." + suffix.lower().lstrip("*.")):
                return language
        return None

    def find_root(self, file: Path, workspace: Path) -> Path:
        """Return the nearest ancestor of `file` with a root marker, or else `workspace`."""
        ancestors = (parent for parent in file.parents if parent.is_relative_to(workspace))
        roots = (
            parent
            for parent in ancestors
            if any((parent / name).exists() for name in self.root_markers)
        )
        return next(roots, workspace)


def load_server_configs(project: Project) -> tuple[list[LanguageServerConfig], list[str]]:
    """Return (valid configurations with the project's first, one error per skipped entry)."""
    configs_by_name: dict[str, LanguageServerConfig] = {}
    errors = []
    for file in (project.project_settings, project.user_settings):
        for entry_number, entry in enumerate(file.get("languageServers", list[Any], []), 1):
            try:
                definition = msgspec.convert(entry, LanguageServerConfig)
                configs_by_name.setdefault(definition.name, definition)
            except msgspec.ValidationError as error:
                errors.append(f"{file.path}: language server {entry_number} was skipped: {error}.")
    return list(configs_by_name.values()), errors
