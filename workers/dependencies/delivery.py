"""Make a cached install appear in a checkout, as a copy or as an overlay mount."""

import os
import re
import shlex
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from travis.files import LockBusyError, acquire_file_lock, remove_tree
from travis.supervisor.sandbox.policy import is_within
from travis.workers.dependencies.cache import InstallRecord, get_files_directory
from travis.workers.git.checkout_setup import SetupError

# The directories that hold nearly all of an install's files. Each gets several `cp` processes.
_PACKAGE_PARENT_PATTERN = re.compile(
    r"node_modules|\.(venv|pnpm|bun)|lib|python[\d.]+|site-packages"
)
_STAGED_NAME = "staged"
_MAX_COPY_PROCESSES = 8
_MAX_SHEBANG_BYTES = 127


def deliver_install(
    entry_directory: Path,
    record: InstallRecord,
    checkout_directory: Path,
    mounted_directory: str | None,
) -> list[tuple[str, str]]:
    """Put the outputs of `record` in `checkout_directory`, and return the overlay mounts they need.

    The directories directly in `mounted_directory`, a relative path, are mounted and not copied.
    """
    files_directory, mounts = get_files_directory(entry_directory), []
    checkout_directory = checkout_directory.resolve()
    claimed_directory = entry_directory / f"claimed-{os.urandom(6).hex()}"
    if mounted_directory is None:
        with suppress(FileNotFoundError):  # the rename succeeds for only one of several workers
            (entry_directory / _STAGED_NAME).rename(claimed_directory)
    for output_path in record.output_paths:
        source, target = files_directory / output_path, checkout_directory / output_path
        # The checkout may lack a directory, or have a symlink in its place.
        if not (target.parent.is_dir() and target.parent.resolve() == target.parent):
            continue
        remove_tree(target)
        if os.path.dirname(output_path) == mounted_directory and _is_package_parent(source):
            target.mkdir()
            # The second layer has the relocated files.
            mounts += [(str(source), str(target)), (str(target), str(target))]
        elif claimed_directory.exists():
            (claimed_directory / output_path).move(target)
        else:
            _copy_tree(source, target)
        for path in record.relocated_paths:
            if is_within(path, output_path):
                _write_relocated_file(files_directory, path, record, checkout_directory)
    remove_tree(claimed_directory)
    return mounts


def stage_copy(entry_directory: Path) -> None:
    """Copy the entry's files ahead of time, so that the next worktree gets them by a rename."""
    partial_directory = entry_directory / f"{_STAGED_NAME}.partial"
    with (
        suppress(LockBusyError, SetupError, OSError),  # the next worktree then makes its own copy
        acquire_file_lock(entry_directory / f"{_STAGED_NAME}.lock"),
    ):
        if not (entry_directory / _STAGED_NAME).exists():
            remove_tree(partial_directory)
            _copy_tree(get_files_directory(entry_directory), partial_directory)
            partial_directory.rename(entry_directory / _STAGED_NAME)


def _is_package_parent(path: Path) -> bool:
    return bool(_PACKAGE_PARENT_PATTERN.fullmatch(path.name)) and path.is_dir(follow_symlinks=False)


def _iter_copy_commands(source: Path, target: Path, process_count: int) -> Iterator[list[Path]]:
    """Create the upper directories of `target`, and yield the operands of `cp` for the rest."""
    target.mkdir()
    children = []
    for child in source.iterdir():
        if _is_package_parent(child):
            yield from _iter_copy_commands(child, target / child.name, process_count)
        else:
            children.append(child)
    batch_count = min(4 * process_count, (len(children) + 15) // 16)
    for index in range(batch_count):
        yield [*children[index::batch_count], target]


def _copy_tree(source: Path, target: Path) -> None:
    """Copy `source` to `target`. No hard link is made, since a write would then reach the cache."""

    def run_copy(operands: list[Path]) -> None:
        result = subprocess.run(["cp", "-PRp", *operands], capture_output=True, check=False)
        if result.returncode:
            stderr_line = result.stderr.decode(errors="replace").partition("\n")[0]
            raise SetupError(f"Cannot copy the dependencies to {target}: {stderr_line}")

    if not _is_package_parent(source):
        run_copy([source, target])
        return
    process_count = min(os.process_cpu_count() or 1, _MAX_COPY_PROCESSES)
    with ThreadPoolExecutor(process_count) as executor:
        list(executor.map(run_copy, _iter_copy_commands(source, target, process_count)))


def _write_relocated_file(
    files_directory: Path, path: str, record: InstallRecord, checkout_directory: Path
) -> None:
    source, target = files_directory / path, checkout_directory / path
    old_prefix, new_prefix = os.fsencode(record.install_directory), bytes(checkout_directory)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    if source.is_symlink():
        os.symlink(bytes(source.readlink()).replace(old_prefix, new_prefix), target)
    else:
        target.write_bytes(relocate_text(source.read_bytes(), old_prefix, new_prefix))
        target.chmod(source.stat().st_mode & 0o777)


def relocate_text(content: bytes, old_prefix: bytes, new_prefix: bytes) -> bytes:
    """Return `content` with `new_prefix` for `old_prefix`, and with a shebang that still works."""
    new_content = content.replace(old_prefix, new_prefix)
    shebang, _, body = new_content.partition(b"\n")
    is_python_script = content.startswith(b"#!" + old_prefix) and re.search(
        rb"/python[\d.]*$", shebang
    )
    if is_python_script and (b" " in shebang or len(shebang) > _MAX_SHEBANG_BYTES):
        # The shell runs the second line, which Python reads as the start of a string.
        interpreter = os.fsencode(shlex.quote(os.fsdecode(shebang[2:])))
        return b"#!/bin/sh\n'''exec' " + interpreter + b" \"$0\" \"$@\"\n' '''\n" + body
    return new_content
