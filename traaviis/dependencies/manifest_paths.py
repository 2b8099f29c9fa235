"""Where the manifests of a repository's projects can be. This module has no slow import."""

import os
import re
from contextlib import suppress
from pathlib import Path

# The files that mark the directory of a project, by language.
MANIFEST_NAMES = {
    "Python": ("pyproject.toml", "setup.py", "setup.cfg", "requirements.txt"),
    "Node": ("package.json",),
    "Rust": ("Cargo.toml",),
    "Go": ("go.mod",),
}
MAKEFILE_NAMES = ("GNUmakefile", "makefile", "Makefile")
_ALL_MANIFEST_NAMES = frozenset({*names for names in MANIFEST_NAMES.values()})
_MAX_PROJECT_DEPTH = 3
# A manifest under one of these directories is not a part of the product.
_AUXILIARY_NAME_PATTERN = re.compile(
    r"(?i)[._].*|node_modules|venv|vendor|third[_-]?party|target|dist|build|tests?|e2e|testdata"
    r"|fixtures?|examples?|samples?|demos?|playgrounds?|templates?|docs?|website|bench(marks?|es)?"
    r"|fuzz"
)


def is_project_directory(relative_path: str) -> bool:
    """Return whether a manifest in `relative_path`, which is "" for the root, marks a project."""
    names = relative_path.split("/") if relative_path else []
    return len(names) <= _MAX_PROJECT_DEPTH and not any(
        map(_AUXILIARY_NAME_PATTERN.fullmatch, names)
    )


def has_manifest(checkout_directory: Path) -> bool:
    """Return whether the checkout may have a project. This starts no process."""
    relative_paths = [""]
    for relative_path in relative_paths:  # breadth first: the list grows
        with suppress(OSError), os.scandir(checkout_directory / relative_path) as entries:
            for entry in entries:
                if entry.name in _ALL_MANIFEST_NAMES or entry.name in MAKEFILE_NAMES:
                    return True
                child_path = os.path.join(relative_path, entry.name)
                if entry.is_dir(follow_symlinks=False) and is_project_directory(child_path):
                    relative_paths.append(child_path)
    return False
