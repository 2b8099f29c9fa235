"""The package caches that stay writable in the `guarded` sandbox."""

import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from travis.supervisor.sandbox.path_templates import (
    expand_template,
    find_existing_paths,
    get_home_directory,
)
from travis.supervisor.sandbox.policy import is_within, list_outermost_paths


class PackageCache(NamedTuple):
    """The paths that a tool writes, as templates for `path_templates`."""

    programs: tuple[str, ...]  # if one is on PATH, or none is listed, missing paths are created
    directories: tuple[str, ...]
    lock_files: tuple[str, ...] = ()


def _prefix_names(directory: str, names: str) -> tuple[str, ...]:
    return tuple(f"{directory}/{name}" for name in names.split())


PACKAGE_CACHES = (
    PackageCache((), ("$XDG_CACHE_HOME",)),
    PackageCache(("npm",), ("$NPM_CONFIG_CACHE",)),
    PackageCache(
        ("pnpm",),
        (
            "$PNPM_HOME/store",
            "$PNPM_HOME/.tools",
            "$PNPM_HOME/package-manager-envs",
            "$XDG_STATE_HOME/pnpm",
            "$PNPM_CONFIG_STORE_DIR",
            "$NPM_CONFIG_STORE_DIR",
        ),
    ),
    PackageCache(("corepack",), ("$COREPACK_HOME",)),
    PackageCache(("yarn",), ("~/.yarn/berry", "$YARN_CACHE_FOLDER", "$YARN_GLOBAL_FOLDER")),
    PackageCache(("bun",), ("$BUN_INSTALL/install/cache", "$BUN_INSTALL_CACHE_DIR")),
    PackageCache(("deno",), ("$DENO_DIR",)),
    PackageCache(("uv",), ("$UV_CACHE_DIR",)),
    PackageCache(("pip", "pip3"), ("$PIP_CACHE_DIR",)),
    PackageCache(("poetry",), ("$POETRY_CACHE_DIR",)),
    PackageCache(("conda", "mamba", "micromamba"), ("~/.conda/pkgs", "$CONDA_PKGS_DIRS")),
    PackageCache(
        ("cargo",),
        ("$CARGO_HOME/registry", "$CARGO_HOME/git", "$CARGO_TARGET_DIR", "$SCCACHE_DIR"),
        _prefix_names("$CARGO_HOME", ".package-cache .package-cache-mutate"),
    ),
    PackageCache(("go",), ("$GOPATH/pkg", "$GOMODCACHE", "$GOCACHE")),
    PackageCache(("mvn", "java"), ("~/.m2/repository", "~/.m2/wrapper")),
    PackageCache(
        ("gradle", "java"),
        _prefix_names("$GRADLE_USER_HOME", "caches wrapper native jdks notifications workers .tmp"),
    ),
    PackageCache(("sbt",), ("~/.ivy2/cache", "~/.sbt/boot", "$COURSIER_CACHE")),
    PackageCache(("dotnet",), ("$NUGET_PACKAGES", "$XDG_DATA_HOME/NuGet")),
    PackageCache(("bundle",), ("~/.bundle/cache", "$BUNDLE_USER_CACHE")),
    PackageCache(("composer",), ("$COMPOSER_CACHE_DIR",)),
    PackageCache(("mix",), ("~/.hex/packages",)),
    PackageCache(("dart",), _prefix_names("$PUB_CACHE", "hosted hosted-hashes git _temp")),
    PackageCache(("ccache",), ("$CCACHE_DIR",)),
)
# Gradle registers its daemons here. A shared registry would run builds outside the sandbox.
_PRIVATE_CACHE = PackageCache(("gradle", "java"), ("$GRADLE_USER_HOME/daemon",))
_CACHE_SETTING_FILES = (
    "~/.npmrc",
    "$NPM_CONFIG_USERCONFIG",
    "$XDG_CONFIG_HOME/pnpm/rc",
    "$XDG_CONFIG_HOME/pnpm/config.yaml",
    "$XDG_CONFIG_HOME/uv/uv.toml",
    "$XDG_CONFIG_HOME/pip/pip.conf",
    "$XDG_CONFIG_HOME/go/env",
)
_CACHE_SETTING_PATTERN = re.compile(
    r"(?m)^(store-dir|storeDir|cache|cache-dir|GOMODCACHE|GOCACHE) *[=:] *[\"']?([~/][^\"'\r\n]*)"
)


def prepare_shared_caches(env: Mapping[str, str]) -> list[str]:
    """Create the missing caches of installed tools, and return the real paths of all caches."""
    paths = [*_prepare_cache(cache, env) for cache in PACKAGE_CACHES]
    paths += list_configured_caches(env)
    home = os.path.realpath(get_home_directory(env))
    paths = [path for path in paths if not is_within(home, path) and path != "/tmp"]
    # Hard links and renames cannot cross mounts, so a cache inside another gets no mount.
    return list_outermost_paths(paths)


def prepare_private_caches(env: Mapping[str, str]) -> list[str]:
    """Return the directories that each sandbox needs its own empty, writable copy of."""
    return _prepare_cache(_PRIVATE_CACHE, env)


def _prepare_cache(cache: PackageCache, env: Mapping[str, str]) -> list[str]:
    templates = (*cache.directories, *cache.lock_files)
    is_installed = not cache.programs or any(
        shutil.which(program, path=env.get("PATH")) for program in cache.programs
    )
    for template in templates if is_installed else ():
        for path in map(Path, expand_template(template, env)[:1]):
            with suppress(OSError):  # the tool could not write it without the sandbox either
                if template in cache.directories:
                    path.mkdir(parents=True, exist_ok=True)
                elif not path.exists():
                    path.touch()
    return find_existing_paths(templates, env)


def list_configured_caches(env: Mapping[str, str]) -> list[str]:
    """Return the existing caches that the user's configuration files name."""
    return find_existing_paths(_read_cache_settings(env).values(), env)


def _read_cache_settings(env: Mapping[str, str]) -> dict[str, str]:
    """Return the cache paths that the user's configuration files set, by setting name."""
    settings: dict[str, str] = {}
    for path in find_existing_paths(_CACHE_SETTING_FILES, env):
        with suppress(OSError):
            settings |= _CACHE_SETTING_PATTERN.findall(Path(path).read_text(errors="replace"))
    return {name: value.strip() for name, value in settings.items()}


def build_cache_variables(env: Mapping[str, str], workspace: Path) -> dict[str, str]:
    """Return variables for tools that find no hard link possible from their cache to `workspace`.

    uv would warn on each install, and pnpm would move its store into the workspace.
    """
    variables = {"UV_LINK_MODE": env.get("UV_LINK_MODE", "copy")}
    configured_names = {*_read_cache_settings(env), *map(str.lower, env)}
    store_settings = ("store-dir", "storeDir", "pnpm_config_store_dir", "npm_config_store_dir")
    if configured_names.isdisjoint(store_settings):
        store_directory = expand_template("$PNPM_HOME/store", env)[0]
        variables["pnpm_config_store_dir"] = store_directory
        # pnpm 10 and earlier read this name. npm warns about it, so it is set only where needed.
        if any((workspace / name).exists() for name in ("pnpm-lock.yaml", "pnpm-workspace.yaml")):
            variables["npm_config_store_dir"] = store_directory
    return variables
