"""The format of artifact ids and manifest file names."""

from __future__ import annotations

from pathlib import Path

ARTIFACT_ID_PATTERN = "artifact-[0-9a-f]{32}"
MANIFEST_SUFFIX = ".artifacts.jsonl"


def get_manifest_path(session_path: Path) -> Path:
    return session_path.with_name(session_path.name + MANIFEST_SUFFIX)
