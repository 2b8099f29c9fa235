"""Serve tasks to remote clients, with sessions that each score one submission.

Every protocol uses `TaskService`. Its responses never include hidden tests, the test names of a
test plan, or test output.
"""

import secrets
import traceback
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import trio

from travis.errors import TravisError, unwrap_exception_group
from travis.traaviis.episodes import save_episode
from travis.traaviis.kernel import get_profile
from travis.traaviis.profiles.strict.task_config import GRADING_NOTICE
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.scoring import finding_verifier, rewards
from travis.traaviis.scoring.submissions import SubmittedCandidate, score_candidate
from travis.traaviis.sessions import EpisodeOptions
from travis.traaviis.storage.canonical_json import Document
from travis.traaviis.storage.content_ids import digest_bytes
from travis.traaviis.storage.snapshots import VerifiedFiles
from travis.traaviis.storage.temp_directories import create_scratch_directory
from travis.traaviis.tasks import Task, get_split_tasks, open_package

MAX_SESSIONS = 10_000
SESSION_EXPIRY_SECONDS = 6 * 3600


class HostedTask(NamedTuple):
    task: Task
    env_id: str
    name: str


def load_hosted_tasks(package: Path, name: str, split: str | None) -> dict[str, HostedTask]:
    environment = open_package(package)
    env_id, files = environment.document["env_id"], environment.task_paths
    return {
        task.id: HostedTask(task, env_id, f"{name}/{files[task.id]}" if len(files) > 1 else name)
        for task in get_split_tasks(environment, split)
    }


@dataclass
class _ClientSession:
    task: Task
    start_time: float = field(default_factory=trio.current_time)
    idempotency_key: str | None = None
    is_scoring: bool = False
    result: Document | None = None
    failure: Refusal | None = None


class TaskService:
    def __init__(
        self,
        hosted_tasks: Mapping[str, HostedTask],
        output_directory: Path,
        options: EpisodeOptions,
        jobs: int,
        nursery: trio.Nursery,
    ) -> None:
        self.hosted_tasks = dict(sorted(hosted_tasks.items()))
        self._output_directory = output_directory
        self._options = options
        self._scoring_limiter = trio.CapacityLimiter(jobs)
        self._nursery = nursery
        self._sessions: dict[str, _ClientSession] = {}

    def get_task(self, task_id: str) -> HostedTask:
        if task_id not in self.hosted_tasks:
            raise Refusal(RefusalCode.KERNEL_TASK_UNKNOWN, f"Unknown task id {task_id[:80]!r}.")
        return self.hosted_tasks[task_id]

    def get_subject(self, task_id: str, path: str | None = None) -> VerifiedFiles:
        """Return the subject of `task_id`. Raise `Refusal` if `path` is set and is not in it."""
        subject = self.get_task(task_id).task.subject
        if path is not None and path not in subject.digests:
            raise Refusal(RefusalCode.ORS_NOT_FOUND, "The subject has no such file.")
        return subject

    def describe_task(self, task_id: str, submit_instructions: str) -> Document:
        task, env_id, _ = self.get_task(task_id)
        # Stored format: the prompt is part of the benchmark, so do not reword it.
        parts = [task.objective.strip(), submit_instructions]
        if task.is_strict and "test_plan" in task.document:
            parts.append(f"{GRADING_NOTICE} {task.document['test_plan']['command']}")
        if finding_verifier.is_finding_scored(task):
            parts.append(
                "Also send a finding that cites the unchanged files:\n"
                + finding_verifier.FINDING_FORMAT
            )
        return {
            "task_id": task_id,
            "env_id": env_id,
            "substrate_profile": task.document.get("substrate_profile"),
            "termination": task.document.get("termination"),
            "required_signals": sorted(rewards.get_planned_signals(task.document, "required")),
            "prompt": "\n\n".join(parts) + "\n",
        }

    def start_session(self, task_id: str) -> str:
        task = self.get_task(task_id).task
        if len(self._sessions) >= MAX_SESSIONS:
            self._evict_session()
        session_id = f"session-{secrets.token_hex(16)}"
        self._sessions[session_id] = _ClientSession(task)
        return session_id

    def _evict_session(self) -> None:
        expiry_cutoff = trio.current_time() - SESSION_EXPIRY_SECONDS
        for session_id, client_session in self._sessions.items():
            if client_session.result or (
                client_session.start_time < expiry_cutoff and not client_session.is_scoring
            ):
                del self._sessions[session_id]
                return
        raise Refusal(
            RefusalCode.ORS_SERVER_BUSY, f"{MAX_SESSIONS:,} sessions are open. Close some."
        )

    def close_session(self, session_id: str) -> None:
        if (client_session := self._sessions.get(session_id)) and client_session.is_scoring:
            raise Refusal(
                RefusalCode.KERNEL_SESSION_BUSY, "The session's candidate is being scored."
            )
        self._sessions.pop(session_id, None)

    def require_session(self, session_id: str) -> None:
        if session_id not in self._sessions:
            raise Refusal(
                RefusalCode.ORS_SESSION_UNKNOWN, "There is no such session. Start another."
            )

    async def submit(
        self, session_id: str, candidate: SubmittedCandidate, idempotency_key: str | None
    ) -> Document:
        """Score `candidate`, and return its reward and episode metadata.

        A repeated call with the same `idempotency_key` returns the same result.
        """
        self.require_session(session_id)
        client_session, idempotency_key = (
            self._sessions[session_id],
            idempotency_key and digest_bytes(idempotency_key.encode()),
        )
        if client_session.result:
            if idempotency_key and idempotency_key == client_session.idempotency_key:
                return client_session.result
            raise Refusal(
                RefusalCode.ORS_SESSION_FINISHED, "This session has been scored. Start another."
            )
        if client_session.is_scoring:
            if (
                idempotency_key
                and client_session.idempotency_key
                and idempotency_key != client_session.idempotency_key
            ):
                raise Refusal(
                    RefusalCode.ORS_SESSION_BUSY, "This session is scoring another candidate."
                )
            raise Refusal(RefusalCode.KERNEL_SESSION_STATE, "Scoring is in progress. Retry later.")
        client_session.idempotency_key, client_session.is_scoring, finished_event = (
            idempotency_key,
            True,
            trio.Event(),
        )
        # Use a separate task, so that a client that disconnects can fetch the result later.
        self._nursery.start_soon(self._score_submission, client_session, candidate, finished_event)
        await finished_event.wait()
        if client_session.result is None:
            assert client_session.failure
            raise client_session.failure
        return client_session.result

    async def _score_submission(
        self,
        client_session: _ClientSession,
        candidate: SubmittedCandidate,
        finished_event: trio.Event,
    ) -> None:
        """Score and save `candidate`. On an error, log the cause and leave the session open."""
        failure = Refusal(
            RefusalCode.ORS_SCORING_FAILED, "Scoring failed. The server's log has the cause."
        )
        try:
            async with self._scoring_limiter:
                episode = await score_candidate(client_session.task, candidate, self._options)
                failure = Refusal(
                    RefusalCode.ORS_PUBLISH_FAILED, "The server could not save the episode."
                )
                episode_directory = await trio.to_thread.run_sync(
                    save_episode, episode, self._output_directory
                )
        except Exception as exception:
            is_expected_error = isinstance(
                error := unwrap_exception_group(exception), TravisError | OSError
            )
            cause = [error, *getattr(error, "detail", {}).values()]
            self._options.report_progress(
                "\n".join(map(str, cause)) if is_expected_error else traceback.format_exc()
            )
            client_session.failure = failure
        else:
            receipt = episode.receipt
            attributes = {
                key: receipt[key] for key in ("task_id", "episode_id", "status", "validity")
            }
            metadata = {**attributes, "evidence_member": episode_directory.name}
            client_session.result = {
                "reward": receipt["reward"],
                "finished": True,
                "metadata": metadata,
            }
            name = self.hosted_tasks[client_session.task.id].name
            self._options.report_progress(f"{name}: {format_result_summary(client_session.result)}")
        client_session.is_scoring = False
        finished_event.set()


def format_result_summary(result: Document) -> str:
    attributes = result["metadata"]
    reward = "no reward" if result["reward"] is None else f"reward {result['reward']:g}"
    return f"{reward} ({attributes['status']}), saved as {attributes['episode_id']}"


@asynccontextmanager
async def open_task_service(
    hosted_tasks: Mapping[str, HostedTask],
    output_directory: Path,
    options: EpisodeOptions,
    jobs: int,
) -> AsyncIterator[TaskService]:
    """Yield a `TaskService`. Raise `Refusal` at once if every submission would fail."""
    for task, _, name in hosted_tasks.values():
        if unimplemented_signals := rewards.find_unimplemented_signals(task.document):
            message = f"{name} requires signals that have no verifier."
            raise Refusal(RefusalCode.ORS_NO_EVIDENCE, message, signals=unimplemented_signals)
        if task.is_strict:
            await trio.to_thread.run_sync(get_profile(task).validate_task, task, options)
    try:
        with create_scratch_directory(output_directory):
            pass
    except OSError as error:
        message = f"Cannot save episodes in {output_directory}: {error.strerror}."
        raise Refusal(RefusalCode.ORS_OUTPUT_UNWRITABLE, message) from None
    origins = {str(hosted_task.task.origin.absolute()) for hosted_task in hosted_tasks.values()}
    options = options._replace(
        hidden_paths=(*options.hidden_paths, str(output_directory.absolute()), *sorted(origins))
    )
    async with trio.open_nursery() as nursery:
        yield TaskService(hosted_tasks, output_directory, options, jobs, nursery)
        nursery.cancel_scope.cancel()
