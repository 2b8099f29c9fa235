"""Describe a task's wait for its provider."""

from travis.mailbox.records import TaskWait
from travis.time_format import format_local_time


def describe_limit(kind: str) -> str:
    """Return a `LimitKind` as a phrase, such as "rate limit"."""
    return kind.replace("_", " ")


def describe_wait(wait: TaskWait) -> str:
    retry_time = format_local_time(wait.retry_at)
    return f"Waiting for {wait.model} ({describe_limit(wait.kind)}). Next try at {retry_time}."
