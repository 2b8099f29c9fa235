"""Read each episode's result, diff, test output and agent output for a report."""

from collections.abc import Iterator
from typing import NamedTuple

from travis.redact import redact_all_secrets
from travis.text import escape_unprintable
from travis.traaviis.batches.result_store import BatchPlan, EpisodeResult, PlannedTask, ResultStore
from travis.traaviis.refusal import Refusal
from travis.traaviis.storage.archives import read_archive_members

_PATCH_PATH = "evidence/candidate.patch"
_TITLES_BY_PATH = {
    _PATCH_PATH: "Diff",
    "evidence/logs/patched.log": "Test output",
    "evidence/logs/baseline.log": "Test output with no candidate",
    "evidence/process/stderr.bin": "The agent's stderr",
    "evidence/process/stdout.bin": "The agent's stdout",
}


class EpisodeEntry(NamedTuple):
    candidate: str
    task: PlannedTask
    repeat: int
    result: EpisodeResult

    @property
    def outcome(self) -> str:
        if self.result.status != "ok":
            return self.result.status.replace("_", " ")
        return "solved" if self.result.solved else "partial" if self.result.reward else "failed"


def iter_entries(
    results: ResultStore, plan: BatchPlan, candidate_key: str | None = None
) -> Iterator[EpisodeEntry]:
    for candidate in (c for c in plan.candidates if candidate_key in (None, c.key)):
        for task in plan.tasks:
            for repeat_number, result in enumerate(
                results.get_repeat_results(plan, candidate, task.id), 1
            ):
                yield EpisodeEntry(candidate.key, task, repeat_number, result)


def read_evidence_texts(
    results: ResultStore, result: EpisodeResult, max_bytes: int
) -> dict[str, str]:
    """Return texts by title, truncated to `max_bytes`: a diff keeps its start, a log its end."""
    if not result.saved:
        return {}
    try:
        files = read_archive_members(
            results.get_archive_path(str(result.episode_id)), _TITLES_BY_PATH
        )
    except (Refusal, OSError) as error:
        return {"The episode cannot be read": escape_unprintable(str(error))}
    return {
        title: _redact_and_truncate(files[path], max_bytes, path == _PATCH_PATH)
        for path, title in _TITLES_BY_PATH.items()
        if files.get(path)
    }


def _redact_and_truncate(data: bytes, max_bytes: int, keep_start: bool) -> str:
    # Redact before the final truncation, which could split a secret so that no pattern matches it.
    padded_slice = data[: max_bytes + 4096] if keep_start else data[-max_bytes - 4096 :]
    text = escape_unprintable(redact_all_secrets(padded_slice.decode(errors="replace")))
    if len(data) <= max_bytes:
        return text
    note = f"[Truncated from {len(data):,} bytes. `trvs export` writes the complete text.]"
    return f"{text[:max_bytes]}\n{note}" if keep_start else f"{note}\n{text[-max_bytes:]}"
