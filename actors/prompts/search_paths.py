"""Search paths for extensions, skills, prompts, themes and roles."""

import os
from collections.abc import Iterator
from pathlib import Path

from travis.gitignore_walk import walk_unignored_paths
from travis.paths import PROJECT_CONFIG_DIRECTORY, get_agent_directory
from travis.settings import Project, SettingsFile
lazy from travis.actors.packages.installed import list_resource_paths

_IGNORE_FILES = (".gitignore", ".ignore", ".fdignore")
_PRUNED_DIRECTORIES = {
    *(".git/", "node_modules/", "build/", "dist/", "__pycache__/", ".venv/"),
    *(".mypy_cache/", ".pytest_cache/", ".ruff_cache/"),
}


def get_search_paths(project: Project, kind: str) -> list[Path]:
    """Return the locations of resources of `kind`, highest priority first.

    `kind` is extensions, skills, prompts, themes or roles. The project's locations precede the
    user's. A location may be a file, or may not exist.
    """
    home, config_directory = Path.home().resolve(), project.directory / PROJECT_CONFIG_DIRECTORY
    locations = [config_directory / kind] if project.trusted else []
    locations += _get_configured_paths(project.project_settings, kind, config_directory)
    locations += _get_package_paths(project.project_settings, kind)
    if kind == "skills":
        locations += [
            ancestor / ".agents/skills"
            for ancestor in (project.directory, *project.directory.parents)
            if ancestor != home
            and os.path.isdir(ancestor / ".agents/skills")
            and project.get_trust_decision(ancestor)
        ]
    locations.append(get_agent_directory() / kind)
    locations += _get_configured_paths(project.user_settings, kind, get_agent_directory())
    if kind == "skills":
        locations.append(home / ".agents/skills")
    return locations + _get_package_paths(project.user_settings, kind)


def _get_configured_paths(settings: SettingsFile, kind: str, base_directory: Path) -> list[Path]:
    return [base_directory / os.path.expanduser(path) for path in settings.get(kind, list[str], [])]


def _get_package_paths(settings: SettingsFile, kind: str) -> list[Path]:
    if not settings.values.get("packages"):
        return []
    return list_resource_paths(settings, kind)


def list_resource_files(location: Path, suffix: str) -> list[Path]:
    """Return the files with `suffix` under `location`, or `location` itself if it is a file."""
    if not location.is_dir():
        return [location] if location.is_file() else []
    paths = (location / name for name in _walk_directory(location))
    return [p for p in paths if p.suffix.lower() == suffix and p.name[0] != "." and p.is_file()]


def _walk_directory(directory: Path) -> Iterator[str]:
    return walk_unignored_paths(
        directory,
        lambda name: True,
        _IGNORE_FILES,
        inherit_rules=False,
        pruned_names=_PRUNED_DIRECTORIES,
    )


def iter_markdown_files(directory: Path) -> Iterator[Path]:
    for name in _walk_directory(directory):
        if name.lower().endswith(".md") and not os.path.basename(name).startswith("."):
            yield directory / name
        elif not name.endswith("/") and os.path.isfile(directory / name / "SKILL.md"):
            yield directory / name / "SKILL.md"  # the walk does not follow directory symlinks
