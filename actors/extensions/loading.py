"""Imports extensions and runs their factories."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from travis import trust
from travis.actors.extensions.api import ExtensionApi
from travis.actors.extensions.discovery import ENTRY_FILE_NAMES, find_extension_files
from travis.actors.extensions.registry import Extension, ExtensionRegistry
from travis.actors.extensions.thread_bridge import (
    EventLoopPool,
    ExtensionCall,
    ExtensionError,
)
from travis.actors.extensions.types import to_mapping
from travis.actors.extensions.ui import ExtensionUi
from travis.actors.packages.installed import DEPENDENCIES_DIRECTORY_NAME, METADATA_FILE_NAME
from travis.actors.types.ui_interface import Screen
from travis.files import MAX_CONFIG_BYTES
from travis.settings import Project


class ExtensionManager(ExtensionRegistry):
    """An `ExtensionRegistry` that loads and unloads extension files."""

    def __init__(self, project: Project, explicit_paths: Sequence[Path], mode: object) -> None:
        super().__init__(mode)
        self.project, self._explicit_paths = project, explicit_paths
        self._attempted_paths: set[Path] = set()

    def load_new_files(self) -> None:
        self.load(find_extension_files(self.project, self._explicit_paths))

    def load(self, files: Sequence[Path]) -> None:
        for path in files:
            if path.resolve() in self._attempted_paths:
                continue
            self._attempted_paths.add(path.resolve())
            self.loaded_extensions.append(extension := Extension(self, path))
            try:
                self.loop_pool.run_blocking(ExtensionCall(), self._run_factory, extension)
            except ExtensionError as failure:
                self._unload_extension(extension)
                self.report_error(f"The extension {path} is skipped. {failure}")

    def unload(self) -> None:
        for extension in reversed(list(self.loaded_extensions)):
            self._unload_extension(extension)
        self.loop_pool.close()
        self.loop_pool, self._attempted_paths = EventLoopPool(), set()

    def _unload_extension(self, extension: Extension) -> None:
        self.loaded_extensions.remove(extension)
        extension.deactivate()
        for name in [name for name in list(sys.modules) if name.startswith(extension.module_name)]:
            del sys.modules[name]

    def _run_factory(self, extension: Extension) -> object:
        path = extension.path
        if path.suffix != ".py" or path.stat().st_size > MAX_CONFIG_BYTES:
            raise ExtensionError("An extension is a Python file of up to 4 MiB.")
        module = sys.modules[extension.module_name] = ModuleType(extension.module_name)
        vars(module).update(__file__=str(path), print=self._print)
        if path.name in ENTRY_FILE_NAMES:
            module.__path__, module.__package__ = [str(path.parent)], extension.module_name
        _add_package_to_sys_path(path)
        # Not through the import system, whose cache misses an edit within the same second.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
        if not callable(factory := vars(module).get("extension")):
            raise ExtensionError("It has no function `extension(travis)`.")
        return factory(ExtensionApi(extension))

    def _print(self, *values: object, file: Any = None, **options: Any) -> None:
        """Print to stderr except in print mode, so that JSON output and the chat stay intact."""
        if self.mode == "print" or file not in (None, sys.stdout, sys.stderr):
            print(*values, file=file, **options)
        else:
            print(*values, file=sys.stderr, **options)

    def decide_trust(self) -> None:
        """Run the `project_trust` handlers. The first yes or no applies to this process."""
        project_directory = self.project.directory
        event = {"type": "project_trust", "cwd": str(project_directory)}
        for registration in self.iter_registrations("event", "project_trust"):
            headless_ui = ExtensionUi(registration.owner, Screen())
            context = SimpleNamespace(
                cwd=str(project_directory), mode=self.mode, has_ui=False, ui=headless_ui
            )
            try:
                result = to_mapping(self.call_blocking(registration.value, dict(event), context))
            except ExtensionError as failure:
                self.report_error(registration.owner.format_error("project_trust", failure))
                continue
            if (decision := result.get("trusted")) in ("yes", "no"):
                if result.get("remember"):
                    trust.save_decision(project_directory, decision == "yes")
                self.project.trust_override = decision == "yes"
                self.project.reload()
                return


def _add_package_to_sys_path(path: Path) -> None:
    """Let an extension import its package's modules and dependencies, after the agent's own."""
    if root := next(
        (parent for parent in path.parents if os.path.exists(parent / METADATA_FILE_NAME)), None
    ):
        sys.path += [
            str(directory)
            for directory in (root, root / DEPENDENCIES_DIRECTORY_NAME)
            if str(directory) not in sys.path
        ]
