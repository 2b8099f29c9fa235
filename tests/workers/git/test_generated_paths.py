"""Which new files count as generated."""

import pytest

from support import make_repo, write_files
from travis.git import as_repository
from travis.workers.git.generated_paths import GENERATED_PATTERNS, find_generated_paths
from travis.workers.git.snapshots import list_new_paths

TRACKED_PATHS = ("package.json", "crate/Cargo.toml", "web/package.json", "web/dist/app.js", "src/a")
SOURCE_PATHS = (
    "src/build/index.js",  # no manifest is beside it
    "web/dist/new.js",  # the project commits this directory
    "src/CMakeCache.txt",  # its directory holds tracked files
    "tests/fixtures/app/package.json",
    "tests/fixtures/app/dist/a.js",
    "tests/fixtures/app/node_modules/a/a.js",
    *("native/CMakeLists.txt", "native/CMakeCache.txt", "native/src/a.c"),  # an in-source build
    *("tool/pyvenv.cfg", "tool/main.py"),
    "new/Cargo.toml",
    "new/Cargo.lock",
    "distance.js",
    "out",
)
GENERATED_PATHS = (
    *("dist/a.js", "crate/Cargo.lock", "new/target/debug/a", ".yarn/cache/a.zip", ".pnp.cjs"),
    *("env/pyvenv.cfg", "env/lib/a.py", "cache/CACHEDIR.TAG", "cache/a", "web/node_modules/a/a.js"),
    *("cmake/CMakeCache.txt", "cmake/_deps/CMakeLists.txt", "node_modules/a/fixtures/node_modules"),
)


@pytest.fixture
def repo(tmp_path):
    return make_repo(tmp_path / "repo", dict.fromkeys(TRACKED_PATHS, ""))


def test_a_snapshot_has_only_source_files(repo):
    write_files(repo, dict.fromkeys((*SOURCE_PATHS, *GENERATED_PATHS), ""))
    assert list_new_paths(as_repository(repo)) == sorted(SOURCE_PATHS)


def test_each_pattern_matches_the_same_paths_as_in_git(repo):
    names = [pattern.removeprefix("**/").replace("*", "x") for pattern in GENERATED_PATTERNS]
    paths = [f"sub/{name}{'file' * name.endswith('/')}" for name in names]
    similar_paths = [f"sub/{name.rstrip('/')}2/file" for name in names]
    write_files(repo, dict.fromkeys((*paths, *similar_paths), ""))
    assert list_new_paths(repo) == sorted(similar_paths)
    generated = find_generated_paths(repo, "HEAD", [*paths, *similar_paths])
    assert generated.certain == {f"sub/{name.rstrip('/')}" for name in names}
