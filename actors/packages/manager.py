"""Install, update and remove the packages of one scope: global or project."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from travis.actors.packages import installed
from travis.actors.packages.installed import METADATA_FILE_NAME, InstallMetadata
from travis.actors.packages.manifest import reject_external_symlinks
from travis.actors.packages.sources import PackageSource, parse_source
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import LockBusyError, acquire_file_lock, write_atomically
from travis.paths import ensure_private_directory
from travis.settings import Project, SettingsFile, load_project, update_json_file
lazy from travis.actors.packages.fetch import EMPTY_PACKAGE_MESSAGE, fetch_package


class PackageManager:
    def __init__(self, project: Project, cwd: Path, local: bool, offline: bool) -> None:
        self._project, self._cwd, self._local, self._offline = project, cwd, local, offline
        self._scope = "project" if local else "global"
        if local and not project.get_trust_decision(project.directory):
            hint = "Run `travis234 trust` there, or add -a."
            raise TravisError(ErrorCode.UNTRUSTED, f"{project.directory} is not trusted. {hint}")

    def _load_settings(self) -> SettingsFile:
        project = load_project(self._project.directory, self._project.trust_override)
        return project.project_settings if self._local else project.user_settings

    def get_sources(self) -> dict[str, bool]:
        return installed.get_configured_sources(self._load_settings())

    def list_installed(self) -> list[dict[str, Any]]:
        return [
            {
                "source": source_text,
                "scope": self._scope,
                "path": str(package_directory),
                "version": metadata.version,
            }
            for source_text in self.get_sources()
            if (
                package_directory := installed.find_package_directory(
                    self._load_settings(), source_text
                )
            )
            and (metadata := installed.read_install_metadata(package_directory))
        ]

    def format_table(self) -> str:
        rows_by_source, lines = {row["source"]: row for row in self.list_installed()}, []
        for source_text, enabled in self.get_sources().items():
            row = rows_by_source.get(source_text)
            details = [row["version"], row["path"]] if row else ["not installed"]
            if not enabled:
                details.append("(disabled)")
            lines.append("  ".join(filter(None, [source_text, *details])))
        return "\n".join(lines) or f"There are no {self._scope} packages."

    async def install(self, text: str) -> str:
        source = self._normalize_source(text)
        with self._lock_store() as staging_directory:
            previous_sources = self._find_equivalent_sources(source)
            package_directory = await self._install_source(source, staging_directory)
            self._save_sources(previous_sources, source.raw)
            for source_text in previous_sources:
                if source_text != source.raw:
                    self._delete_package(source_text, staging_directory)
        return f"Installed {source.raw}: {package_directory}"

    async def update(self, text: str = "") -> str:
        """Reinstall the package `text`, or all enabled ones. Continue after a failure."""
        lines, has_failures = [], False
        enabled = [source_text for source_text, enabled in self.get_sources().items() if enabled]
        for source_text in [self._find_configured_source(text)] if text else enabled:
            try:
                with self._lock_store() as staging_directory:
                    source = self._resolve_source(source_text)
                    package_directory = await self._install_source(source, staging_directory)
                    lines.append(f"Updated {source_text}: {package_directory}")
            except (TravisError, OSError) as error:
                has_failures = True
                lines.append(f"Could not update {source_text}: {error}")
        if has_failures:
            raise TravisError(ErrorCode.CANNOT_FETCH, "\n".join(lines))
        return "\n".join(lines) or f"There are no {self._scope} packages."

    async def remove(self, text: str) -> str:
        with self._lock_store() as staging_directory:
            self._save_sources([source_text := self._find_configured_source(text)])
            self._delete_package(source_text, staging_directory)
        return f"Removed {source_text}."

    def configure(self, add: str | None, remove: str | None) -> None:
        """Add or remove a source in the `packages` setting, without installing or deleting it."""
        with self._lock_store():
            if add is not None:
                source = self._normalize_source(add)
                self._save_sources(self._find_equivalent_sources(source), source.raw)
            if remove is not None:
                self._save_sources([self._find_configured_source(remove)])

    def _normalize_source(self, text: str) -> PackageSource:
        """Parse `text`, making a local path absolute, or project-relative in the project scope."""
        source, project_directory = parse_source(text, self._cwd), self._project.directory
        if not os.path.isabs(location := source.location):
            return source
        if self._local and Path(location).is_relative_to(project_directory):
            location = f"./{os.path.relpath(location, project_directory)}"
        if source.kind == "git":
            location = f"git+{location}" + (f"@{source.revision}" if source.revision else "")
        return msgspec.structs.replace(source, raw=location)

    def _resolve_source(self, source_text: str) -> PackageSource:
        settings = self._load_settings()
        if not self._local:  # a project's metadata may hold paths from another machine
            package_directory = installed.find_package_directory(settings, source_text)
            if package_directory and (
                metadata := installed.read_install_metadata(package_directory)
            ):
                return metadata.source
        return parse_source(
            source_text, self._project.directory if self._local else settings.path.parent
        )

    def _iter_sources(self) -> Iterator[PackageSource]:
        for source_text in self.get_sources():
            with suppress(TravisError):
                yield self._resolve_source(source_text)

    def _find_equivalent_sources(self, source: PackageSource) -> list[str]:
        return [
            configured_source.raw
            for configured_source in self._iter_sources()
            if configured_source.identity == source.identity
        ]

    def _find_configured_source(self, text: str) -> str:
        """Return the configured source whose text, name or location is `text`."""
        if (text := text.strip()) in self.get_sources():
            return text
        matches = [
            configured_source.raw
            for configured_source in self._iter_sources()
            if configured_source.name == text
        ]
        with suppress(TravisError):
            matches = matches or self._find_equivalent_sources(parse_source(text, self._cwd))
        if len(matches) != 1:
            error_prefix = (
                f"Several {self._scope} packages are" if matches else f"No {self._scope} package is"
            )
            raise TravisError(
                ErrorCode.NOT_FOUND, f"{error_prefix} named {text}. `travis234 list` shows them."
            )
        return matches[0]

    def _save_sources(self, removed_sources: list[str], added_source: str | None = None) -> None:
        settings = self._load_settings()
        retained_entries = [
            entry
            for entry in settings.values.get("packages") or []
            if (entry if isinstance(entry, str) else entry["source"]).strip() not in removed_sources
        ]
        update_json_file(
            settings.path,
            lambda file: file.update(
                packages=[*retained_entries, added_source] if added_source else retained_entries
            ),
        )

    @contextmanager
    def _lock_store(self) -> Iterator[Path]:
        """Hold the scope's lock, and yield an empty staging directory beside the packages."""
        store_directory = ensure_private_directory(
            installed.get_store_directory(self._load_settings())
        ).resolve()
        with ExitStack() as exit_stack:
            try:
                exit_stack.enter_context(acquire_file_lock(store_directory / ".lock"))
            except LockBusyError:
                raise TravisError(ErrorCode.BUSY, "Another package command is running.") from None
            _clean_staging_directory(staging_directory := store_directory / ".work")
            exit_stack.callback(_clean_staging_directory, staging_directory)
            yield ensure_private_directory(staging_directory)

    async def _install_source(self, source: PackageSource, staging_directory: Path) -> Path:
        version = await fetch_package(
            source, staged_directory := staging_directory / "new", self._offline
        )
        if (manifest := installed.find_manifest(staged_directory)).is_empty:
            raise TravisError(ErrorCode.INVALID_PACKAGE, f"{source.raw} {EMPTY_PACKAGE_MESSAGE}.")
        reject_external_symlinks(staged_directory, manifest)
        metadata = InstallMetadata(source, self._scope, version or manifest.version)
        write_atomically(
            staged_directory / METADATA_FILE_NAME,
            msgspec.json.format(msgspec.json.encode(metadata)),
            0o644,
        )
        existing_directory = installed.find_package_directory(self._load_settings(), source.raw)
        package_directory = existing_directory or staging_directory.with_name(source.directory_name)
        if package_directory.exists():
            package_directory.rename(
                ensure_private_directory(staging_directory / "replaced") / package_directory.name
            )
        return staged_directory.rename(package_directory)

    def _delete_package(self, source_text: str, staging_directory: Path) -> None:
        if package_directory := installed.find_package_directory(
            self._load_settings(), source_text
        ):
            package_directory.rename(staging_directory / package_directory.name)


def _clean_staging_directory(staging_directory: Path) -> None:
    """Restore any package that a killed command was replacing, and delete `staging_directory`."""
    for backup_directory in staging_directory.glob("replaced/*"):
        if not staging_directory.with_name(backup_directory.name).exists():
            backup_directory.rename(staging_directory.with_name(backup_directory.name))
    shutil.rmtree(staging_directory, ignore_errors=True)
