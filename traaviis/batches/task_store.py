"""A content-addressed store of subjects and tasks.

Episodes run from this copy, so editing a package does not affect a running batch.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from travis.traaviis.episodes import write_subject, write_task
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.storage.canonical_json import Document, read_document
from travis.traaviis.storage.content_ids import has_valid_content_id
from travis.traaviis.storage.file_trees import FileTree
from travis.traaviis.storage.snapshots import VerifiedFiles
from travis.traaviis.storage.temp_directories import create_scratch_directory
from travis.traaviis.tasks import Task, bind_task, verify_subject

# Tasks run in order, so only the last few subjects are reused.
_SUBJECT_CACHE_SIZE = 8


class TaskStore:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._get_cached_subject = lru_cache(_SUBJECT_CACHE_SIZE)(self._load_subject)

    def get_entry_path(self, content_id: str) -> Path:
        if not re.fullmatch("(snap|task|file)-[0-9a-f]{64}", content_id):
            raise Refusal(RefusalCode.SHELF_DAMAGED, f"{content_id[:100]!r} is not a content id.")
        return self.directory / content_id.partition("-")[0] / content_id

    def add_entry(self, content_id: str, write_contents: Callable[[Path], object]) -> None:
        """Create the entry `content_id` with `write_contents(directory)`, unless it exists."""
        if (entry_path := self.get_entry_path(content_id)).exists():
            return
        try:
            entry_path.parent.mkdir(parents=True, exist_ok=True)
            # The parent is scanned for stale scratch directories, so use one with few entries.
            with create_scratch_directory(self.directory) as staging_directory:
                write_contents(staging_directory)
                staging_directory.chmod(entry_path.parent.stat().st_mode)
                staging_directory.rename(entry_path)
        except Refusal, OSError:
            if not entry_path.exists():  # otherwise another process added it first
                raise

    def add_task(self, task: Task) -> None:
        self.add_entry(
            task.snapshot["snapshot_id"], lambda directory: write_subject(task, directory)
        )
        self.add_entry(task.id, lambda directory: write_task(task, directory))

    def load_task(self, task_id: str) -> Task:
        """Return the task `task_id`, after verifying every file against its content id."""
        directory = self.get_entry_path(task_id)
        try:
            document = self._read_verified_document(directory, "task", "task", task_id)
            reward = self._read_verified_document(directory, "reward", "rew", document["reward_id"])
            snapshot, subject = self._get_cached_subject(document["subject"]["snapshot_id"])
            return bind_task(FileTree(directory), document, reward, snapshot, subject, "hidden")
        except Refusal as error:
            message = f"{error} Remove the directory {self.directory}; the next run recreates it."
            raise Refusal(RefusalCode.SHELF_DAMAGED, message, **error.detail) from None

    def _load_subject(self, snapshot_id: str) -> tuple[Document, VerifiedFiles]:
        directory = self.get_entry_path(snapshot_id)
        snapshot = self._read_verified_document(directory, "snapshot", "snap", snapshot_id)
        return snapshot, verify_subject(FileTree(directory), "subject", snapshot)

    def _read_verified_document(
        self, directory: Path, document_kind: str, id_prefix: str, expected_id: str
    ) -> Document:
        document = read_document(directory, f"{document_kind}.json", RefusalCode.SHELF_DAMAGED)
        if document.get(f"{document_kind}_id") != expected_id or not has_valid_content_id(
            id_prefix, document
        ):
            raise Refusal(
                RefusalCode.SHELF_DAMAGED,
                f"{directory}/{document_kind}.json does not match {expected_id}.",
            )
        return document
