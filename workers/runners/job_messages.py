"""The JSON messages between a `pack` or `eval` worker and the process that runs its job."""

from collections.abc import Sequence

import msgspec

from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.mailbox.records import BudgetUsage, Packet
from travis.text import replace_surrogates, truncate_to_line

_MAX_PACKET_ITEMS = 200


class PackRequest(msgspec.Struct, tag=True):
    source: str
    destination: str


class EvalRequest(msgspec.Struct, tag=True):
    batch_spec_json: str


class LogEvent(msgspec.Struct, tag=True):
    text: str


class StatusEvent(msgspec.Struct, tag=True):
    """Progress that the coordinator receives as a message."""

    text: str


class UsageEvent(msgspec.Struct, tag=True):
    usage: BudgetUsage  # since the previous event


class ResultEvent(msgspec.Struct, tag=True):
    packet: Packet


JobRequest = PackRequest | EvalRequest
JobEvent = LogEvent | StatusEvent | UsageEvent | ResultEvent


def build_failure_packet(error: BaseException) -> Packet:
    if not isinstance(error, TravisError):
        error = TravisError(ErrorCode.JOB_FAILED, str(error))
    details = [f"{key}: {value}" for key, value in getattr(error, "detail", {}).items()]
    summary = truncate_to_line(replace_surrogates(f"[{error.code}] {error}"), 4000)
    return Packet(
        outcome="failed",
        summary=summary,
        blockers=[error.code],
        evidence=truncate_packet_items(details),
    )


def truncate_packet_items(texts: Sequence[str]) -> list[str]:
    """Return `texts`, truncated to the item count and item length that a packet allows."""
    return [truncate_to_line(replace_surrogates(text), 4000) for text in texts[:_MAX_PACKET_ITEMS]]
