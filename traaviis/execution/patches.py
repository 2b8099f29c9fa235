"""Create and apply byte-exact patches, using a git directory that the agent cannot access."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from travis.callbacks import ignore
from travis.files import remove_tree
from travis.git import NO_GIT_CONFIG_ENV, ChangeKind, GitError, run_git_bytes
from travis.redact import Redactor
from travis.traaviis.execution.git_pack_writer import refresh_index, write_trees
from travis.traaviis.execution.working_copy import WorkingCopy
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.storage.file_trees import walk_files, write_file
from travis.traaviis.storage.safe_paths import MAX_READ_BYTES
from travis.traaviis.storage.snapshots import SYMLINK_MODE

# Directories that tools generate. New ones are excluded from a candidate, even if not ignored.
GENERATED_PATHS = (
    *(".git", "__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis"),
    *(".venv", "venv", ".tox", ".nox", "node_modules", ".travis234"),
)
MAX_CHANGED_FILES = 20_000
_GIT_CONFIG = {
    "core.excludesFile": os.devnull,
    "core.attributesFile": os.devnull,
    "core.fsync": "none",
    "gc.auto": "0",
    "maintenance.auto": "false",
}
_GIT_MODES = {"0644": b"100644", "0755": b"100755", SYMLINK_MODE: b"120000"}
# A batch checks out the same subject repeatedly, so the most recent small repositories are cached.
_checkout_cache: dict[str, dict[str, bytes]] = {}
_CHECKOUT_CACHE_SIZE = 4
_MAX_CACHED_CHECKOUT_BYTES = 32 * 2**20
_NO_CONVERSION_ATTRIBUTES = b"* -text -eol -filter -ident -working-tree-encoding !diff\n"
_CHECKOUT_CONFIG = (
    b"[core]\nrepositoryformatversion = 0\nfilemode = true\nbare = false\n"
    b"[user]\nname = agent\nemail = agent@example.invalid\n"
)
_COMMIT_DATE = "2000-01-01T00:00:00Z"


def _run_git(
    work_directory: Path, git_directory: Path, *args: str, stdin: bytes = b"", **core_config: str
) -> bytes:
    config_entries = [
        *_GIT_CONFIG.items(),
        *((f"core.{key}", value) for key, value in core_config.items()),
    ]
    env = {**NO_GIT_CONFIG_ENV, "GIT_DIR": str(git_directory), "GIT_WORK_TREE": str(work_directory)}
    env |= {
        "GIT_AUTHOR_DATE": _COMMIT_DATE,
        "GIT_COMMITTER_DATE": _COMMIT_DATE,
        "GIT_LITERAL_PATHSPECS": "0",
    }
    env |= {"GIT_CONFIG_COUNT": str(len(config_entries)), "GIT_INDEX_VERSION": "2"}
    for index, (key, value) in enumerate(config_entries):
        env |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
    return run_git_bytes(work_directory, *args, stdin=stdin, env=env)


def _create_git_directory(git_directory: Path, ignored_paths: Iterable[str] | None = None) -> Path:
    """Create an empty repository at `git_directory` that ignores .gitattributes conversions."""
    remove_tree(git_directory)
    for name in ("", "info", "objects", "refs"):
        os.mkdir(f"{git_directory}/{name}")
    write_file(f"{git_directory}/HEAD", [b"ref: refs/heads/main\n"])
    write_file(f"{git_directory}/info/attributes", [_NO_CONVERSION_ATTRIBUTES])
    if ignored_paths is not None:
        escaped_patterns = ("/" + re.sub(r"([^\w/.-])", r"\\\1", path) for path in ignored_paths)
        lines = [*(f"{name}/" for name in GENERATED_PATHS), "*.egg-info/", *escaped_patterns, ""]
        write_file(f"{git_directory}/info/exclude", [os.fsencode("\n".join(lines))])
    return git_directory


def make_checkout(
    work_directory: Path, ignored_paths: Iterable[str], snapshot_id: str = ""
) -> None:
    """Initialize a repository in `work_directory`, with all its files in one commit.

    Pass `snapshot_id` if the directory contains exactly that snapshot, to enable caching.
    """
    git_directory = _create_git_directory(work_directory / ".git", ignored_paths)
    write_file(f"{git_directory}/config", [_CHECKOUT_CONFIG])
    if cached_files := _checkout_cache.get(snapshot_id):
        for path, data in cached_files.items():
            write_file(
                f"{git_directory}/{path}",
                [refresh_index(data, work_directory) if path == "index" else data],
            )
        return
    # bigFileThreshold=1 streams all blobs into one pack instead of loose objects.
    _run_git(
        work_directory,
        git_directory,
        "add",
        "--all",
        "--force",
        bigFileThreshold="1",
        compression="0",
    )
    _run_git(
        work_directory, git_directory, "commit", "--quiet", "--allow-empty", "--message", "Start"
    )
    # Pack the loose tree objects too, so that a cached checkout has few files to write.
    _run_git(work_directory, git_directory, "repack", "-adnq", "--window=0", compression="0")
    git_files = {
        p: s
        for p, s in walk_files(git_directory).items()
        if p.startswith(("objects/", "refs/", "index"))
    }
    if (
        snapshot_id
        and sum(stat_result.st_size for stat_result in git_files.values())
        <= _MAX_CACHED_CHECKOUT_BYTES
    ):
        _checkout_cache[snapshot_id] = {
            path: (git_directory / path).read_bytes() for path in git_files
        }
        for evicted_id in list(_checkout_cache)[:-_CHECKOUT_CACHE_SIZE]:
            _checkout_cache.pop(evicted_id, None)


def list_candidate_changes(
    workspace: WorkingCopy, scratch_directory: Path, ignored_paths: Iterable[str]
) -> dict[str, ChangeKind]:
    """Return the changes that `git add --all` would record, except `ignored_paths`."""
    changes = workspace.list_changes(skipped_names=GENERATED_PATHS)
    added_paths = [path for path, change in changes.items() if change == "added"]
    if added_paths:
        git_directory = _create_git_directory(scratch_directory / "store", ignored_paths)
        # check-ignore fails if no path is ignored, so the first path always is.
        git_input = b"".join(
            os.fsencode(f"./{path}\0") for path in ("__pycache__/x/y", *added_paths)
        )
        git_output = _run_git(
            workspace.root,
            git_directory,
            "check-ignore",
            "--no-index",
            "-z",
            "--stdin",
            stdin=git_input,
        )
        for path in git_output.split(b"\0"):
            changes.pop(os.fsdecode(path[2:]), None)
    return {path: change for path, change in changes.items() if ".git" not in path.split("/")}


def make_patch(
    workspace: WorkingCopy,
    changes: Mapping[str, ChangeKind],
    scratch_directory: Path,
    redactor: Redactor,
) -> bytes:
    old_paths = [path for path, change in changes.items() if change != "added"]
    new_paths = [path for path, change in changes.items() if change != "deleted"]
    paths_by_root = ((workspace.content.root, old_paths), (workspace.root, new_paths))
    total_bytes = sum(
        os.lstat(root / path).st_size for root, paths in paths_by_root for path in paths
    )
    if total_bytes > MAX_READ_BYTES or len(changes) > MAX_CHANGED_FILES:
        raise _make_patch_too_large_error()
    git_directory, content = _create_git_directory(scratch_directory / "store"), workspace.content
    old_files = {
        path: (_GIT_MODES[content.modes[path]], b"".join(content.stream(path)))
        for path in old_paths
    }
    new_files = {}
    for path in new_paths:
        mode, data = _read_git_entry(workspace.root / path)
        # A value already in the subject's file is not secret, and the tests may depend on it.
        new_files[path] = (
            mode,
            redactor.redact_encoded(
                data, public_content=old_files[path][1] if path in old_files else b""
            ),
        )
    tree_ids = write_trees(git_directory, old_files, new_files)
    # Use `git_directory` as the work tree, so that the candidate's .gitattributes is ignored.
    patch = _run_git(
        git_directory, git_directory, "diff-tree", "-p", "--binary", "--full-index", "-M", *tree_ids
    )
    if len(patch) > MAX_READ_BYTES:
        raise _make_patch_too_large_error()
    return patch


def _read_git_entry(file: Path) -> tuple[bytes, bytes]:
    if file.is_symlink():
        return _GIT_MODES[SYMLINK_MODE], os.fsencode(os.readlink(file))
    return _GIT_MODES["0755" if file.stat().st_mode & 0o100 else "0644"], file.read_bytes()


def _make_patch_too_large_error() -> Refusal:
    message = f"The changed files are over the limit of 64 MiB or {MAX_CHANGED_FILES:,} files."
    return Refusal(RefusalCode.PATCH_TOO_LARGE, message)


def apply_patch(
    workspace: WorkingCopy,
    patch: bytes,
    scratch_directory: Path,
    report_error: Callable[[str], object] = ignore,
) -> bool:
    """Apply `patch` atomically, and return whether it applied. Pass any error to `report_error`."""
    git_directory = scratch_directory / "store"
    git_directory = (
        git_directory if git_directory.exists() else _create_git_directory(git_directory)
    )
    sizes = re.findall(rb"(?m)^(?:literal|delta) (\d{1,20})", patch)
    try:
        if sum(map(int, sizes)) > 2 * MAX_READ_BYTES:
            raise _make_patch_too_large_error()
        _run_git(
            workspace.root,
            git_directory,
            "apply",
            "--whitespace=nowarn",
            "--unidiff-zero",
            stdin=patch,
        )
    except (GitError, Refusal) as error:
        report_error(error.message)
        return False
    return True
