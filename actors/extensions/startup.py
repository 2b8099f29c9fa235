"""Load extensions at startup, before project trust and the model are resolved."""

from collections.abc import Sequence
from pathlib import Path

from travis import trust
from travis.actors.extensions.discovery import find_extension_files, make_untrusted_project
from travis.settings import Project
lazy from travis.actors.extensions.loading import ExtensionManager


def preload_extensions(
    project: Project, explicit_paths: Sequence[Path] = (), mode: object = None
) -> ExtensionManager | None:
    """Return the loaded extensions, if any. A `project_trust` handler may update `project`."""
    pre_trust_files = find_extension_files(make_untrusted_project(project), explicit_paths)
    if not (pre_trust_files or (project.trusted and find_extension_files(project, explicit_paths))):
        return None
    extensions = ExtensionManager(project, explicit_paths, mode)
    extensions.load(pre_trust_files)
    if project.trust_override is None and trust.find_trust_gated_paths(project.directory):
        extensions.decide_trust()
    extensions.load_new_files()
    return extensions
