"""Find the installed packages of a settings file, in the `packages` directory beside it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from travis.actors.packages.manifest import PackageManifest, read_manifest
from travis.actors.packages.sources import PackageSource, hash_source
from travis.errors import TravisError
from travis.files import read_json_config
from travis.settings import Project, SettingsFile

METADATA_FILE_NAME = ".travis-package.json"
DEPENDENCIES_DIRECTORY_NAME = ".dependencies"


class _SettingsEntry(msgspec.Struct, frozen=True):
    source: str
    enabled: bool = True


class InstallMetadata(msgspec.Struct, frozen=True):
    source: PackageSource
    scope: str
    version: str | None = None


def get_configured_sources(settings: SettingsFile) -> dict[str, bool]:
    """Return each source in the `packages` setting, with whether it is enabled."""
    entries = settings.get("packages", list[str | _SettingsEntry], [])
    normalized_entries = (
        _SettingsEntry(entry) if isinstance(entry, str) else entry for entry in entries
    )
    return {entry.source.strip(): entry.enabled for entry in normalized_entries}


def get_store_directory(settings: SettingsFile) -> Path:
    return settings.path.with_name("packages")


def find_package_directory(settings: SettingsFile, source_text: str) -> Path | None:
    metadata_paths = get_store_directory(settings).glob(
        f"[!.]*-{hash_source(source_text)}/{METADATA_FILE_NAME}"
    )
    return next((metadata_path.parent for metadata_path in metadata_paths), None)


def read_install_metadata(package_directory: Path) -> InstallMetadata | None:
    try:
        return msgspec.convert(
            read_json_config(package_directory / METADATA_FILE_NAME), InstallMetadata
        )
    except TravisError, msgspec.ValidationError:
        return None


def find_manifest(package_directory: Path) -> PackageManifest:
    """Return the package's manifest. A wheel may have it inside one of its import packages."""
    manifest = read_manifest(package_directory)
    if manifest.is_empty and any(package_directory.glob("*.dist-info")):
        nested_manifests = (
            read_manifest(subdirectory) for subdirectory in sorted(package_directory.glob("[!.]*/"))
        )
        return next(
            (candidate for candidate in nested_manifests if not candidate.is_empty), manifest
        )
    return manifest


def list_resource_paths(settings: SettingsFile, kind: str) -> list[Path]:
    paths: list[Path] = []
    for source_text, enabled in get_configured_sources(settings).items():
        if enabled and (package_directory := find_package_directory(settings, source_text)):
            with suppress(TravisError):  # `iter_package_errors` reports it
                paths += find_manifest(package_directory).resource_paths[kind]
    return paths


def iter_package_errors(project: Project) -> Iterator[str]:
    for settings, flag in ((project.user_settings, ""), (project.project_settings, " --local")):
        for source_text, enabled in get_configured_sources(settings).items():
            if not enabled:
                continue
            if not (package_directory := find_package_directory(settings, source_text)):
                yield f"The package {source_text} is not installed. Run `travis234 update{flag}`."
                continue
            try:
                find_manifest(package_directory)
            except TravisError as error:
                yield f"The package {source_text} was skipped. {error}"
