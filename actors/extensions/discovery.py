"""Finds extension files. Every start imports this module; the loader is imported on demand."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from travis.actors.prompts.search_paths import get_search_paths, list_resource_files
from travis.settings import Project, SettingsFile

ENTRY_FILE_NAMES = ("__init__.py", "index.py")


def find_extension_files(project: Project, explicit_paths: Sequence[Path]) -> list[Path]:
    """Return the files in load order: the user's, `explicit_paths`, then the project's."""
    root_paths = [
        *reversed(get_search_paths(make_untrusted_project(project), "extensions")),
        *explicit_paths,
    ]
    root_paths += reversed(get_search_paths(project, "extensions")) if project.trusted else []
    files = (file for root_path in dict.fromkeys(root_paths) for file in _find_modules(root_path))
    return list({file.resolve(): file for file in files}.values())


def make_untrusted_project(project: Project) -> Project:
    return msgspec.structs.replace(
        project, trusted=False, project_settings=SettingsFile(project.project_settings.path, {})
    )


def _find_modules(root_path: Path) -> list[Path]:
    """Return the extension files. A directory with an entry file is a single extension."""
    files = list_resource_files(root_path, ".py")
    if not root_path.is_dir():
        return files
    links = [link for link in sorted(root_path.iterdir()) if link.is_symlink() and link.is_dir()]
    files += [link / name for link in links for name in ENTRY_FILE_NAMES if (link / name).is_file()]
    entry_files = {file.parent: file for file in reversed(files) if _is_entry_file(file)}
    modules = []
    for file in files:
        entry_file = next(
            (entry_files[parent] for parent in reversed(file.parents) if parent in entry_files),
            None,
        )
        if file == entry_file or not (entry_file or file.name.startswith("_")):
            modules.append(file)
    return modules


def _is_entry_file(file: Path) -> bool:
    """Return whether `file` is an entry file. An empty `__init__.py`, as in a wheel, is not."""
    has_entry_name = file.name in ENTRY_FILE_NAMES and os.access(file, os.R_OK)
    return has_entry_name and bool(re.search(rb"\bextension\b", file.read_bytes()))
