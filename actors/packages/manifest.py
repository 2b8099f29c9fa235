"""Read and validate the resource paths that a package declares."""

import os
from itertools import chain
from pathlib import Path
from typing import Any
lazy import tomllib

import msgspec

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import read_config, read_json_config

RESOURCE_KINDS = ("extensions", "skills", "prompts", "themes", "roles")


class PackageManifest(msgspec.Struct, frozen=True):
    version: str | None
    resource_paths: dict[str, list[Path]]  # by kind; each exists, inside the package

    @property
    def is_empty(self) -> bool:
        return not any(self.resource_paths.values())


def read_manifest(package_directory: Path) -> PackageManifest:
    file, version, entries = _read_declaration(package_directory)
    try:
        raw_entries = {kind: entries.get(kind) for kind in RESOURCE_KINDS}
        declared_paths = msgspec.convert(raw_entries, dict[str, str | list[str] | None])
    except msgspec.ValidationError, AttributeError:
        constraint = f"each of {', '.join(RESOURCE_KINDS)} must be a path or a list of paths"
        raise TravisError(ErrorCode.INVALID_PACKAGE, f"{file}: {constraint}.") from None
    resource_paths = {}
    for kind, names in declared_paths.items():
        if names is None:
            names = [kind] if (package_directory / kind).is_dir() else []
        resource_paths[kind] = [
            _validate_resource_path(package_directory, n)
            for n in ([names] if isinstance(names, str) else names)
        ]
    return PackageManifest(
        str(version) if isinstance(version, str | int | float) else None, resource_paths
    )


def _read_declaration(package_directory: Path) -> tuple[Path, object, Any]:
    """Return (manifest file, version, resource entries), none of them validated."""
    file = package_directory / "package.json"
    package_json = read_json_config(file)
    if "travis" in package_json or not (package_directory / "pyproject.toml").exists():
        return file, package_json.get("version"), package_json.get("travis") or {}
    file = package_directory / "pyproject.toml"
    try:
        document = tomllib.loads(read_config(file))
        tools, version = document.get("tool", {}), document.get("project", {}).get("version")
        return (
            file,
            version or package_json.get("version"),
            tools.get("travis234", tools.get("travis", {})),
        )
    except (ValueError, AttributeError, RecursionError) as error:
        raise TravisError(ErrorCode.INVALID_PACKAGE, f"{file} is not valid: {error}.") from None


def _validate_resource_path(package_directory: Path, name: str) -> Path:
    if not os.path.exists(path := package_directory / name):
        raise TravisError(
            ErrorCode.INVALID_PACKAGE, f"The manifest names {name!r}, which does not exist."
        )
    if not path.resolve().is_relative_to(package_directory.resolve()):
        raise TravisError(ErrorCode.INVALID_PACKAGE, f"{name!r} is outside the package.")
    return path


def reject_external_symlinks(package_directory: Path, manifest: PackageManifest) -> None:
    """Raise if a resource links outside the package, which could load a user's file as a prompt."""
    for resource_path in chain.from_iterable(manifest.resource_paths.values()):
        for path in resource_path.rglob("*"):
            if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(
                package_directory
            ):
                error_message = (
                    f"{path.relative_to(package_directory)} is a symlink out of the package."
                )
                raise TravisError(ErrorCode.INVALID_PACKAGE, error_message)
