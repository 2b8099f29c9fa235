"""Score an external candidate: one submitted to a server, or an author's edits in the REPL."""

from collections.abc import Mapping
from typing import NamedTuple

import trio

from travis.traaviis.kernel import Episode, score
from travis.traaviis.profiles.classic.patch_normalizer import normalize_patch
from travis.traaviis.profiles.strict import grading
from travis.traaviis.profiles.strict.agent import capture_patch
from travis.traaviis.profiles.strict.command_sandbox import build_sandbox_metadata
from travis.traaviis.profiles.strict.setup_cache import SetupResult
from travis.traaviis.profiles.strict.task_config import parse_task_config
from travis.traaviis.scoring import finding_verifier
from travis.traaviis.sessions import (
    SUBMISSION_RUNNER,
    EpisodeOptions,
    EpisodeSession,
    Submission,
    build_trace,
    find_write_violations,
    open_session,
)
from travis.traaviis.storage.canonical_json import Document, encode_canonical_json
from travis.traaviis.storage.file_trees import write_file
from travis.traaviis.tasks import Task


class SubmittedCandidate(NamedTuple):
    finding: Document
    patch: bytes | None = None
    # An alternative to `patch`: file content by validated path. None deletes the file.
    files: Mapping[str, bytes | None] = frozendict()


async def score_candidate(
    task: Task, candidate: SubmittedCandidate, options: EpisodeOptions
) -> Episode:
    # As in a replay, the code is untrusted, so it is sandboxed even for a classic task.
    async with open_session(task, options, is_replay=True) as session:
        return await score(
            session, await trio.to_thread.run_sync(_build_submission, session, candidate)
        )


def _build_submission(session: EpisodeSession, candidate: SubmittedCandidate) -> Submission:
    patch = (
        _build_patch_from_files(session, candidate.files) if candidate.files else candidate.patch
    )
    sandbox_metadata: Document = {}
    violations: list[str] = []
    if not (patch and patch.strip()):
        patch = None
    elif not session.task.is_strict:
        patch = normalize_patch(patch, session)
    elif not patch.endswith(b"\n"):  # clients may trim the final newline, which git requires
        patch += b"\n"
    if session.task.is_strict:
        task_config = parse_task_config(session.task.document)
        sandbox_metadata = build_sandbox_metadata(task_config, session.options)
        if "." not in (writable_paths := task_config.agent_run_policy.writable_paths):
            violations = find_write_violations(
                list(grading.apply_candidate(session, patch) or ()), writable_paths
            )
    finding = finding_verifier.parse_finding(
        encode_canonical_json({"finding": candidate.finding}), lenient=True
    )
    finding_bytes = encode_canonical_json(candidate.finding)
    trace = build_trace("traaviis.submission-trace.v1", result=finding_bytes, violations=violations)
    return Submission(
        finding, patch, trace, SUBMISSION_RUNNER, sandbox_metadata, violations=violations
    )


def _build_patch_from_files(
    session: EpisodeSession, files: Mapping[str, bytes | None]
) -> bytes | None:
    workspace, modes = session.workspace, session.task.subject.modes
    workspace.reset()
    for path, data in files.items():
        if data is None:
            workspace.delete(path)
        else:
            is_executable = session.task.is_strict and modes.get(path) == "0755"
            write_file(workspace.clear_path(path), [data], "0755" if is_executable else "0644")
    return capture_patch(session, SetupResult())[0]
