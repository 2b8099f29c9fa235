"""Store each episode of a batch as a `.tar.zst`. Its task and subject are in the task store."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from travis.traaviis.batches.result_store import ARCHIVE_SUFFIX, DATABASE_PATH, open_task_store
from travis.traaviis.episodes import (
    EPISODE_UNAVAILABLE,
    episode_files,
    load_verified_episode,
    save_episode,
    write_subject,
    write_task,
)
from travis.traaviis.kernel import Episode
from travis.traaviis.refusal import Refusal
from travis.traaviis.storage.archives import extract_archive, write_tar
from travis.traaviis.storage.canonical_json import read_document
from travis.traaviis.storage.temp_directories import create_temporary_directory
from travis.traaviis.tasks import Task


def build_episode_archive(episode: Episode) -> bytes:
    files, archive = episode_files(episode, with_logs=True), io.BytesIO()
    write_tar(((path, 0o644, io.BytesIO(data)) for path, data in files.items()), archive)
    return archive.getvalue()


@contextmanager
def _extract_episode(archive: Path | bytes) -> Iterator[Path]:
    with create_temporary_directory("stored") as scratch_directory:
        if isinstance(archive, bytes):
            (scratch_directory / "archive").write_bytes(archive)
            archive = scratch_directory / "archive"
        extract_archive(archive, scratch_directory / "episode")
        yield scratch_directory / "episode"


def load_episode_archive(archive: Path | bytes, task: Task, episode_id: str) -> Episode:
    """Return the episode in `archive`, after recomputing its receipt from its evidence."""
    with _extract_episode(archive) as episode_directory:
        return load_verified_episode(episode_directory, episode_id, task)


def find_episode_archives(batch_directory: Path, id_prefix: str = "") -> list[Path]:
    """Return the archives whose ids start with `id_prefix`, in which `episode-` is optional."""
    id_prefix = "episode-" + id_prefix.removeprefix("episode-").removesuffix(ARCHIVE_SUFFIX)
    directory = batch_directory / "episodes"
    names = os.listdir(directory) if directory.is_dir() else []
    return [directory / name for name in sorted(names) if name.startswith(id_prefix)]


def resolve_episode_archive(batch_directory: Path, id_prefix: str) -> Path:
    if len(archive_paths := find_episode_archives(batch_directory, id_prefix)) != 1:
        problem = "More than one" if archive_paths else "No"
        message = f"{problem} episode in {batch_directory} has the id prefix {id_prefix!r}."
        raise Refusal(EPISODE_UNAVAILABLE, message)
    return archive_paths[0]


@contextmanager
def open_episode_directory(path: Path) -> Iterator[Path]:
    """Yield a standalone, unverified episode directory for `path`.

    `path` is an episode directory, or a path under a batch's output directory whose last
    component is an archive name, an episode id or an id prefix.
    """
    batch_directories = (
        directory for directory in path.absolute().parents if (directory / DATABASE_PATH).exists()
    )
    if path.is_dir() or (batch_directory := next(batch_directories, None)) is None:
        yield path
        return
    with _extract_episode(resolve_episode_archive(batch_directory, path.name)) as directory:
        task_id = read_document(directory, "receipt.json", EPISODE_UNAVAILABLE).get("task_id")
        task = open_task_store(batch_directory).load_task(str(task_id))
        write_subject(task, directory)
        write_task(task, directory)
        yield directory


def export_episode(archive: Path, output_directory: Path) -> Path:
    """Write `archive` as a standalone bundle in `output_directory`, and return its path."""
    with open_episode_directory(archive) as episode_directory:
        return save_episode(
            load_verified_episode(episode_directory, archive.name.removesuffix(ARCHIVE_SUFFIX)),
            output_directory,
        )
