"""Load a project's trust decision and settings.

Each feature declares a Struct for its settings, and reads them with `Project.get`.
"""

from collections.abc import Callable
from enum import StrEnum, auto
from pathlib import Path
from typing import Any

import msgspec

from travis import trust
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import LockBusyError, acquire_file_lock, read_json_config, write_atomically
from travis.paths import PROJECT_CONFIG_DIRECTORY, ensure_private_directory, get_agent_directory
from travis.unconfirmed_files import is_unconfirmed


class _DefaultTrust(StrEnum):
    ask = auto()
    always = auto()
    never = auto()


class SettingsFile(msgspec.Struct, frozen=True):
    path: Path
    values: dict[str, Any]

    def get[T](self, key: str, value_type: type[T], default: T) -> T:
        value = self.values.get(key)
        try:
            if value is None:
                return default
            # Lax mode converts strings such as "3" to numbers.
            return msgspec.convert(_drop_null_values(value), value_type, strict=False)
        except msgspec.ValidationError as error:
            error_message = str(error).replace("`$", f"`{key}")
            raise TravisError(
                ErrorCode.INVALID_FILE, f'{self.path}: in "{key}": {error_message}.'
            ) from None


class Project(msgspec.Struct):
    directory: Path
    trust_override: bool | None  # from the command line; overrides a saved decision
    user_settings: SettingsFile
    project_settings: SettingsFile  # empty unless the project is trusted
    trusted: bool = False  # as of the last load, so a new decision takes effect only on `reload`

    def reload(self) -> None:
        """Read the settings and the trust decision again. On an error, nothing is changed."""
        reloaded_project = load_project(self.directory, self.trust_override)
        self.user_settings, self.project_settings, self.trusted = (
            reloaded_project.user_settings,
            reloaded_project.project_settings,
            reloaded_project.trusted,
        )

    def get_trust_decision(self, directory: Path) -> bool | None:
        """Return whether `directory` is trusted, or None if the user has not decided."""
        explicit_decision = (
            trust.get_saved_decision(directory)
            if self.trust_override is None
            else self.trust_override
        )
        default = self.user_settings.get("defaultProjectTrust", _DefaultTrust, _DefaultTrust.ask)
        return (
            {"always": True, "never": False}.get(default)
            if explicit_decision is None
            else explicit_decision
        )

    def get[T](self, key: str, value_type: type[T], default: T) -> T:
        """Return the project's value of `key`, or else the user's. Objects merge one level deep."""
        inherited = self.user_settings.get(key, value_type, default)
        user_value, project_value = (
            self.user_settings.values.get(key),
            self.project_settings.values.get(key),
        )
        if isinstance(user_value, dict) and isinstance(project_value, dict):
            project_value = user_value | _drop_null_values(project_value)
        return SettingsFile(self.project_settings.path, {key: project_value}).get(
            key, value_type, inherited
        )


def _drop_null_values(value: Any) -> Any:
    return {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else value


def load_project(directory: Path, trust_override: bool | None = None) -> Project:
    directory = directory.resolve()
    user_settings_path, project_settings_path = (
        get_agent_directory() / "settings.json",
        directory / PROJECT_CONFIG_DIRECTORY / "settings.json",
    )
    project = Project(
        directory,
        trust_override,
        SettingsFile(user_settings_path, read_json_config(user_settings_path)),
        SettingsFile(project_settings_path, {}),
    )
    if project.get_trust_decision(directory) and not is_unconfirmed(project_settings_path.parent):
        project.project_settings, project.trusted = (
            SettingsFile(project_settings_path, read_json_config(project_settings_path)),
            True,
        )
    return project


def update_json_file(path: Path, mutate: Callable[[dict[str, Any]], object]) -> None:
    """Apply `mutate` to the JSON object in `path`, preserving its mode and any symlink to it."""
    path = path.resolve()
    try:
        with acquire_file_lock(
            ensure_private_directory(get_agent_directory()) / f"{path.stem}.lock", timeout_seconds=5
        ):
            mutate(document := read_json_config(path))
            mode = path.stat().st_mode & 0o7777 if path.exists() else 0o600
            write_atomically(path, msgspec.json.format(msgspec.json.encode(document)) + b"\n", mode)
    except LockBusyError:
        raise TravisError(
            ErrorCode.BUSY, f"Another process has locked {path}. Try again."
        ) from None


def merge_stricter_limits[S: msgspec.Struct](
    project: Project, key: str, settings_type: type[S]
) -> S:
    user_settings = project.user_settings.get(key, settings_type, settings_type())
    project_values = msgspec.structs.asdict(project.get(key, settings_type, user_settings))
    limits = {
        name: (max if name.startswith("min_") else min)(limit, getattr(user_settings, name))
        for name, limit in project_values.items()
        if type(limit) is int
    }
    return msgspec.structs.replace(user_settings, **limits)
