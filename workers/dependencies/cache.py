"""The cache of installed dependencies. It is in the agent directory, which the sandbox hides."""

import hashlib
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from travis.files import LockBusyError, acquire_file_lock, remove_tree, write_atomically
from travis.paths import ensure_private_directory, get_agent_directory
from travis.redact import Redactor
from travis.traaviis.dependencies.source_tree import DetectedProject
from travis.workers.dependencies.config import InstallConfig
from travis.workers.dependencies.registry_access import remove_url_credentials

_MAX_ENTRY_COUNT = 12
_MAX_IDLE_SECONDS = 14 * 86400
_MIN_IDLE_SECONDS = 86400  # a check may still have a more recently used entry mounted
_MAX_REWRITTEN_BYTES = 2**24
# These select a version of the runtime or of the packages.
_TOOLCHAIN_VARIABLES = ("PYENV_VERSION", "UV_PYTHON", "NODENV_VERSION", "RUSTUP_TOOLCHAIN")


class InstallRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The result of one install. Its paths are relative to the checkout."""

    command: str
    error: str | None = None
    lockfile_error: str | None = None  # why the locked command failed, if the other one succeeded
    install_directory: str = ""  # the absolute path of the checkout in which it ran
    output_paths: list[str] = []
    relocated_paths: list[str] = []  # the files and symlinks that contain `install_directory`
    has_generated_files: bool = False  # whether the project's own scripts wrote other files


def get_cache_directory() -> Path:
    return get_agent_directory().resolve() / "dependencies"


def get_entry_directory(
    config: InstallConfig,
    project: DetectedProject,
    inputs: Mapping[str, str],
    worker_tree_id: str | None,
) -> Path:
    """Return the entry for `inputs`. `worker_tree_id` is set if a worker's code may run."""
    programs = [
        shutil.which(name, path=config.env.get("PATH"))
        for name in (project.manager.program, project.language.runtime)
    ]
    key = (
        config.repository,
        config.sandbox_level,
        project.directory,
        list(project.install_commands),
        sorted(inputs.items()),
        worker_tree_id,
        [(os.path.realpath(path), os.stat(path).st_mtime_ns) for path in programs if path],
        [config.env.get(name) for name in _TOOLCHAIN_VARIABLES],
    )
    name = hashlib.sha256(ascii(key).encode()).hexdigest()[:24]
    return ensure_private_directory(get_cache_directory() / "installs") / name


def get_files_directory(entry_directory: Path) -> Path:
    return entry_directory / "files"


def load_record(entry_directory: Path) -> InstallRecord | None:
    """Return the record of a finished install, and mark the entry as used."""
    with suppress(FileNotFoundError, msgspec.DecodeError):
        content = (entry_directory / "record.json").read_bytes()
        record = msgspec.json.decode(content, type=InstallRecord)
        if record.error is None:
            os.utime(entry_directory)
        return record
    return None


def save_record(entry_directory: Path, record: InstallRecord) -> None:
    write_atomically(entry_directory / "record.json", msgspec.json.encode(record))


def find_relocated_paths(files_directory: Path, install_directory: Path) -> Iterator[str]:
    """Yield the text files and symlinks in `files_directory` that contain `install_directory`."""
    prefix = bytes(install_directory)
    for parent, _, names in files_directory.walk():
        for path in (parent / name for name in names):
            content = b""
            if path.is_symlink():
                content = bytes(path.readlink())
            elif not path.is_file():
                path.unlink()  # a socket or a FIFO cannot be copied
            else:
                content = _read_text_content(path)
            if prefix in content:
                yield str(path.relative_to(files_directory))


def redact_installed_files(entry_directory: Path, redactor: Redactor) -> None:
    """Remove the credentials from the registry URLs that a manager recorded in the entry."""
    for parent, _, names in get_files_directory(entry_directory).walk():
        for path in (parent / name for name in names):
            if path.is_file(follow_symlinks=False):
                text = os.fsdecode(_read_text_content(path))
                if (new_text := remove_url_credentials(text, redactor)) != text:
                    write_atomically(path, os.fsencode(new_text), path.stat().st_mode & 0o777)


def _read_text_content(path: Path) -> bytes:
    """Return the content of the regular file `path`, or nothing if it is binary or too large."""
    if path.suffix == ".pyc" or path.stat().st_size > _MAX_REWRITTEN_BYTES:
        return b""
    content = path.read_bytes()
    return b"" if b"\0" in content else content


def remove_unused_entries() -> None:
    """Remove the entries that are expired, or beyond `_MAX_ENTRY_COUNT`."""
    idle_times = []
    for path in (get_cache_directory() / "installs").glob("*/"):
        with suppress(FileNotFoundError):
            idle_times.append((time.time() - path.stat().st_mtime, path))
    for index, (idle_seconds, path) in enumerate(sorted(idle_times)):
        if idle_seconds > (_MAX_IDLE_SECONDS if index < _MAX_ENTRY_COUNT else _MIN_IDLE_SECONDS):
            with suppress(LockBusyError, OSError), acquire_file_lock(path.with_suffix(".lock")):
                remove_tree(path / "record.json")  # first, so that a partial entry is never used
                remove_tree(path)
