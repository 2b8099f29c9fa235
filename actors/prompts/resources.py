"""Skills and prompt templates: Markdown files whose bodies are read only when they are used."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from travis.actors.prompts.search_paths import get_search_paths, iter_markdown_files
from travis.actors.prompts.skills import Skill, iter_skill_files, load_skill
from travis.actors.prompts.templates import PromptTemplate, load_template
from travis.errors import TravisError
from travis.settings import Project
lazy from travis.actors.packages.installed import iter_package_errors


class ResourceSources(msgspec.Struct, frozen=True):
    """Resource options from the command line. These paths do not require project trust."""

    skills: Sequence[Path] = ()
    prompts: Sequence[Path] = ()
    discover_skills: bool = True
    extensions: Sequence[Path] = ()
    themes: Sequence[Path] = ()


class ResourceLoader:
    def __init__(
        self,
        project: Project,
        sources: ResourceSources,
        warn: Callable[[str], object],
        discovered_paths: Mapping[str, Sequence[Path]] | None = None,
    ) -> None:
        self._discovered_paths = discovered_paths or {}  # by kind, from extensions
        self.theme_paths = [
            *sources.themes,
            *filter(Path.exists, self._discovered_paths.get("themes", ())),
        ]
        self._project, self._sources, self._warn = project, sources, warn
        if project.user_settings.values.get("packages") or project.project_settings.values.get(
            "packages"
        ):
            for problem in iter_package_errors(project):
                warn(problem)

    @cached_property
    def skills(self) -> dict[str, Skill]:
        locations = list(self._sources.skills)
        if self._sources.discover_skills:
            locations += [*self._get_locations("skills"), Path(__file__).parents[1] / "skills"]
        return self._load_resources(locations, iter_skill_files, load_skill, self._sources.skills)

    @cached_property
    def templates(self) -> dict[str, PromptTemplate]:
        locations = [*self._sources.prompts, *self._get_locations("prompts")]
        return self._load_resources(
            locations, iter_markdown_files, load_template, self._sources.prompts
        )

    def _get_locations(self, kind: str) -> list[Path]:
        return [*get_search_paths(self._project, kind), *self._discovered_paths.get(kind, ())]

    def _load_resources(
        self,
        locations: Sequence[Path],
        list_files: Callable[[Path], Iterator[Path]],
        load_resource: Callable[[Path], Any],
        required_paths: Sequence[Path],
    ) -> dict[str, Any]:
        resources: dict[str, Any] = {}
        for location in locations:
            paths = list_files(location) if location.is_dir() else filter(Path.is_file, [location])
            for path in paths:
                try:
                    resource = load_resource(path)
                    resources.setdefault(resource.name, resource)
                except TravisError as error:
                    if path in required_paths:
                        raise
                    self._warn(f"{error} It is left out.")
        return dict(sorted(resources.items()))
