"""Decide whether a worker's manifests and lockfile may be downloaded with credentials."""

import json
import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress

from travis.traaviis.dependencies.managers import GO, NPM
from travis.traaviis.dependencies.manifest_paths import MANIFEST_NAMES
from travis.traaviis.dependencies.source_tree import DetectedProject, SourceTree

# In a manifest: a URL, a path, a variable, an escape or a plugin, but not the name `@scope/name`.
_SOURCE_TOKEN_PATTERN = re.compile(
    r"""(?<![^\s"',])(?!@[\w.-]+/[\w.-]+["'])[^\s"',]*(?:[/$]|\\\S|plugins)[^\s"',]*"""
)
# In a lockfile: the markers of a package that does not come from a registry, or that runs as code.
_SOURCE_MARKER_PATTERN = re.compile(
    r"""(?ix) \bgit\b | codeload | github: | exec:
    | (?<![\w-]) (?: file | link | portal | patch | gitlab | bitbucket | gist | ssh ) :\S
    | (?<![\w/-]) directory (?![\w@/-])
    | \.\.[/"'] | @[./~]  # a path
    | ::  # Yarn's parameters, such as __archiveUrl
    | pnpm[-/]plugin-
    | \\ | \$\{ | \x00  # an escape, a variable or a binary format"""
)
# In a lockfile: a field that locates a package, with a value other than an HTTP URL.
_LOCAL_SOURCE_PATTERN = re.compile(
    r"""(?x) (?<![\w/-])
    (?: (?:resolved|tarball) ["']? (?: \s*: | [ ] )
      | (?:path|editable|virtual|registry|url) ["']? \s*= )
    \s*+ (?! ["']? https?:// ) \S+"""
)
# This extends to the slash, because any earlier delimiter could be part of a user name.
_ORIGIN_PATTERN = re.compile(r"(?i)https?:/*[^/\n]*/?")


def select_downloadable_paths(
    user_tree: SourceTree, tree: SourceTree, project: DetectedProject, input_paths: Sequence[str]
) -> list[str]:
    """Return the changed manifests and lockfiles among `input_paths`, for a download.

    The download has credentials, so return none if they name a source that `user_tree` does not.
    """
    selected_paths = []
    for path in input_paths:
        name = posixpath.basename(path)
        is_lockfile = name in project.manager.lockfiles
        is_manifest = name in MANIFEST_NAMES[project.language.name] and not name.startswith("setup")
        is_changed = tree.content_ids[path] != user_tree.content_ids.get(path)
        if not (is_changed and (is_lockfile or is_manifest)):
            continue
        old_text, new_text = user_tree.read_text(path), tree.read_text(path)
        if name in NPM.lockfiles:
            old_text, new_text = map(_remove_npm_notices, (old_text, new_text))
        has_new_source = _has_new_lockfile_source if is_lockfile else _has_new_manifest_source
        # Go module paths contain slashes, and `go mod download` runs no code of a module.
        if project.language is not GO and has_new_source(old_text, new_text):
            return []
        selected_paths.append(path)
    return selected_paths


def _has_new_manifest_source(old_text: str, new_text: str) -> bool:
    old_sources, new_sources = map(_SOURCE_TOKEN_PATTERN.findall, (old_text, new_text))
    # pnpm loads these packages as plugins, also with --ignore-scripts.
    return "configDependencies" in new_text or not set(new_sources) <= set(old_sources)


def _has_new_lockfile_source(old_text: str, new_text: str) -> bool:
    # A host that only a deprecation notice names is not a registry.
    old_lines = [line for line in old_text.split("\n") if "deprecated:" not in line]
    added_lines = set(new_text.split("\n")) - set(old_text.split("\n"))
    old_origins = {*_ORIGIN_PATTERN.findall(line) for line in old_lines}
    old_paths, new_paths = map(_LOCAL_SOURCE_PATTERN.findall, (old_text, new_text))
    return not set(new_paths) <= set(old_paths) or any(
        _SOURCE_MARKER_PATTERN.search(line)
        or not old_origins.issuperset(_ORIGIN_PATTERN.findall(line))
        for line in added_lines
    )


def _remove_npm_notices(text: str) -> str:
    """Return the npm lockfile `text` without the fields whose URLs npm only displays."""
    with suppress(ValueError, AttributeError, TypeError, RecursionError):  # all of it then counts
        lockfile = json.loads(text)
        for package in lockfile.get("packages", {}).values():
            package.pop("funding", None)
            package.pop("deprecated", None)
        return json.dumps(lockfile, indent=0, ensure_ascii=False)
    return text
