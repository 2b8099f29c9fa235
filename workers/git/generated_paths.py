"""Recognize the files that installing, building or testing a project creates."""

import posixpath
import re
from collections.abc import Collection, Iterable
from functools import cache
from typing import NamedTuple

from travis.git import RepositoryLike, run_git, split_nul_paths

# Dependencies and caches, as gitignore patterns. No project has source files with these names.
GENERATED_PATTERNS = (
    *("__pycache__/", "*.pyc", "*.egg-info/", ".eggs/", ".venv", "__pypackages__/", ".pixi/"),
    *(".pytest_cache/", ".mypy_cache/", ".ruff_cache/", ".hypothesis/", ".tox/", ".nox/"),
    *(".coverage", "htmlcov/", ".ipynb_checkpoints/"),
    *("node_modules", ".pnpm-store/", ".npm/", "bower_components/", "*.tsbuildinfo"),
    *(".eslintcache", ".nyc_output/", ".parcel-cache/", ".turbo/", ".next/", ".nuxt/"),
    *(".svelte-kit/", "**/.yarn/unplugged/", "**/.yarn/install-state.gz"),
    *(".gradle/", ".dart_tool/", ".terraform/", ".zig-cache/", "CMakeFiles/", ".DS_Store"),
)
# A new directory that holds one of these files is an environment, a cache or a build tree.
_MARKER_NAMES = frozenset(("pyvenv.cfg", "CACHEDIR.TAG", "CMakeCache.txt", ".rustc_info.json"))
# Unless it also holds source, as after `cmake .` or `python -m venv .`.
_SOURCE_PATTERN_BY_MARKER = {
    "CMakeCache.txt": r"CMakeLists\.txt",
    "pyvenv.cfg": r"[^/]+\.py|pyproject\.toml|requirements\.txt",
}
_NODE_MANIFESTS = ("package.json",)
_PYTHON_MANIFESTS = ("pyproject.toml", "setup.py", "setup.cfg")
_GRADLE_MANIFESTS = ("build.gradle", "build.gradle.kts")
# Names that are usually generated if one of these manifests is beside them, but may be source.
_MANIFESTS_BY_OUTPUT = {
    "build": (*_NODE_MANIFESTS, *_PYTHON_MANIFESTS, *_GRADLE_MANIFESTS, "meson.build"),
    "dist": (*_NODE_MANIFESTS, *_PYTHON_MANIFESTS),
    "out": _NODE_MANIFESTS,
    "coverage": (*_NODE_MANIFESTS, "Gemfile"),
    "target": ("Cargo.toml", "pom.xml", "build.sbt"),
    "vendor": ("go.mod", "composer.json", "Gemfile", "Cargo.toml"),
    "_build": ("mix.exs", "conf.py", "dune-project"),
    "deps": ("mix.exs",),
}
# Installing creates these, also in a project that does not commit them.
MANIFESTS_BY_INSTALL_FILE = {
    "Cargo.lock": ("Cargo.toml",),
    **dict.fromkeys(("uv.lock", "poetry.lock"), _PYTHON_MANIFESTS),
    **dict.fromkeys(
        ("package-lock.json", "pnpm-lock.yaml", "yarn.lock", "bun.lock"), _NODE_MANIFESTS
    ),
    **dict.fromkeys((".pnp.cjs", ".pnp.loader.mjs", ".yarn/cache"), _NODE_MANIFESTS),
}
_MANIFESTS_BY_NAME = _MANIFESTS_BY_OUTPUT | MANIFESTS_BY_INSTALL_FILE
_FIXTURE_DIRECTORIES = frozenset(("fixtures", "__fixtures__", "testdata", "test_data"))
# The tests of a module resolver, a bundler or a linter have source files in such a directory.
FIXTURE_PATTERNS = tuple(f"**/{name}/**/node_modules" for name in sorted(_FIXTURE_DIRECTORIES))


class GeneratedPaths(NamedTuple):
    """Files, and directories that stand for all their content."""

    certain: frozenset[str]
    probable: frozenset[str]


def find_generated_paths(
    repository: RepositoryLike, revision: str, new_paths: Collection[str]
) -> GeneratedPaths:
    """Return what tools generated among `new_paths`, which are files that `revision` lacks.

    A test fixture does not count, and neither does a directory that `revision` tracks.
    """
    certain_paths: set[str] = set()
    manifests_by_path: dict[str, tuple[str, ...]] = {}
    generated_pattern, name_pattern = _compile_patterns()
    for path in new_paths:
        directory, _, name = path.rpartition("/")
        if name in _MARKER_NAMES and directory and not _has_source(directory, name, new_paths):
            certain_paths.add(directory)
        if match := generated_pattern.search(path):
            certain_paths.add(path[: match.end()].rstrip("/"))
        elif match := name_pattern.search(path):
            parent, manifests = path[: match.start(1)], _MANIFESTS_BY_NAME[match[1]]
            manifests_by_path[path[: match.end(1)]] = tuple(parent + name for name in manifests)
    if not (certain_paths or manifests_by_path):
        return GeneratedPaths(frozenset(), frozenset())
    tree_args = ("ls-tree", "-r", "-t", "-z", "--name-only", "--full-tree", revision)
    tracked_paths = set(split_nul_paths(run_git(repository, *tree_args)))
    all_paths = tracked_paths.union(new_paths)
    probable_paths = [
        path
        for path, manifests in manifests_by_path.items()
        # The lockfile of a new package belongs to the work.
        if not (tracked_paths if is_install_file(path) else all_paths).isdisjoint(manifests)
    ]

    def select_new(paths: Iterable[str]) -> frozenset[str]:
        return frozenset(
            path
            for path in paths
            if path not in tracked_paths and _FIXTURE_DIRECTORIES.isdisjoint(path.split("/"))
        )

    certain = select_new(certain_paths)
    return GeneratedPaths(
        certain, select_new(path for path in probable_paths if not is_under(path, certain))
    )


def _has_source(directory: str, marker_name: str, paths: Iterable[str]) -> bool:
    if not (name_pattern := _SOURCE_PATTERN_BY_MARKER.get(marker_name)):
        return False
    return any(map(re.compile(f"{re.escape(directory)}/(?:{name_pattern})").fullmatch, paths))


def is_install_file(path: str) -> bool:
    return f"/{path}".endswith(tuple(f"/{name}" for name in MANIFESTS_BY_INSTALL_FILE))


def is_under(path: str, roots: Collection[str]) -> bool:
    """Return whether `path` is one of `roots`, or is inside one."""
    while roots and path:
        if path in roots:
            return True
        path = posixpath.dirname(path)
    return False


@cache
def _compile_patterns() -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Return expressions for `GENERATED_PATTERNS`, and for the names that need a manifest."""
    alternatives = [
        re.escape(pattern.removeprefix("**/")).replace(r"\*", "[^/]*")
        + ("" if pattern.endswith("/") else "(?:/|$)")
        for pattern in GENERATED_PATTERNS
    ]
    names = [f"{name}(?=/)" for name in _MANIFESTS_BY_OUTPUT]
    names += [f"{re.escape(name)}(?=/|$)" for name in MANIFESTS_BY_INSTALL_FILE]
    return (
        re.compile(f"(?:^|/)(?:{'|'.join(alternatives)})"),
        re.compile(f"(?:^|/)({'|'.join(names)})"),
    )
