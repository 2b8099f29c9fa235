"""Store long output outside the conversation, to be read by id. The store loads lazily."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Protocol

import msgspec
import trio

from travis.actors.artifacts.naming import ARTIFACT_ID_PATTERN, get_manifest_path
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.settings import Project, merge_stricter_limits
lazy from travis.actors.artifacts.store import (
    ArtifactLimits,
    ArtifactStore,
    get_artifacts_directory,
)
lazy from travis.actors.sessions.log import SessionTree


class ScratchProvider(Protocol):
    def ensure_scratch_directory(self) -> Path: ...


class Workspace(Protocol):
    """The part of `travis.actors.tools.base.Workspace` that artifacts use."""

    @property
    def project(self) -> Project: ...

    @property
    def processes(self) -> ScratchProvider: ...

    @property
    def artifact_scope(self) -> ArtifactScope: ...

    @property
    def call_id(self) -> str: ...


class ArtifactScope(msgspec.Struct):
    """The owner of a workspace's artifacts. Without a saved session they are temporary."""

    get_session_log: Callable[[], SessionTree] | None = None
    parent_workspace: Workspace | None = None  # a subagent uses its parent's


def is_artifact_id(path: str) -> bool:
    return path.startswith("artifact-") and re.fullmatch(ARTIFACT_ID_PATTERN, path) is not None


def get_store(workspace: Workspace) -> ArtifactStore:
    owner_workspace = workspace.artifact_scope.parent_workspace or workspace
    log = (
        owner_workspace.artifact_scope.get_session_log
        and owner_workspace.artifact_scope.get_session_log()
    )
    get_limits = partial(
        merge_stricter_limits, owner_workspace.project, "artifacts", ArtifactLimits
    )
    if log and log.path:
        return ArtifactStore(
            get_artifacts_directory(), get_manifest_path(log.path), get_limits, log.leaf_id
        )
    root = owner_workspace.processes.ensure_scratch_directory()
    return ArtifactStore(root, get_manifest_path(root / "session"), get_limits)


async def save_artifact(workspace: Workspace, chunks: Iterable[bytes], kind: str) -> str:
    """Store `chunks` with registered secrets redacted, and return the artifact id."""
    try:
        store = get_store(workspace)
        return await trio.to_thread.run_sync(store.put, chunks, kind, workspace.call_id or None)
    except OSError as error:
        message = f"The artifact cannot be written: {error.strerror}."
        raise TravisError(ErrorCode.ARTIFACT_UNAVAILABLE, message) from None
