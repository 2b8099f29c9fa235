"""The process that runs one `pack` or `eval` job inside the worker's sandbox.

It reads a `JobRequest` from stdin, and writes one `JobEvent` on each line of stdout.
"""

import sys
from contextlib import suppress
from pathlib import Path

import msgspec
import trio
from msgspec.structs import replace

from travis.errors import TravisError, unwrap_exception_group
from travis.mailbox.records import BudgetUsage, Packet
from travis.workers.runners import job_messages as messages
from travis.workers.runners.job_messages import truncate_packet_items
lazy from travis.traaviis.batches import formatting
lazy from travis.traaviis.batches.spec import BatchSpec
lazy from travis.traaviis.pack import pack
lazy from travis.workers.batches.scheduler import run_batch


def _send_event(event: messages.JobEvent) -> None:
    # The leading newline ends any partial line that a library printed.
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(event) + b"\n")
    sys.stdout.buffer.flush()


def _run_pack(request: messages.PackRequest) -> Packet:
    report = pack(Path(request.source), Path(request.destination))
    ids = [report["env_id"], report["bundle_id"]]
    return Packet(
        outcome="succeeded",
        summary=f"Packed {ids[0]} as {ids[1]}.",
        evidence=truncate_packet_items([*ids, *(task["task_id"] for task in report["tasks"])]),
    )


async def _run_eval(request: messages.EvalRequest) -> Packet:
    batch_spec = msgspec.json.decode(request.batch_spec_json, type=BatchSpec)
    log_throttle = formatting.ProgressThrottle(max_reports=100, min_interval_seconds=5)
    message_throttle = formatting.ProgressThrottle(max_reports=10)
    reported_spend = BudgetUsage()

    def report_progress(progress: formatting.BatchProgress) -> None:
        nonlocal reported_spend
        spend = progress.current_run_spend
        tokens, usd = spend.tokens - reported_spend.tokens, spend.usd - reported_spend.usd
        # The worker's budget tracker counts the seconds.
        _send_event(messages.UsageEvent(replace(spend, seconds=0, tokens=tokens, usd=usd)))
        reported_spend = spend
        if log_throttle.should_report(progress):
            _send_event(messages.LogEvent(formatting.format_batch_progress(progress)))
        if message_throttle.should_report(progress):
            _send_event(messages.StatusEvent(formatting.format_batch_progress(progress)))

    batch_result = await run_batch(
        batch_spec, lambda text: _send_event(messages.LogEvent(text)), report_progress
    )
    statistics = batch_result.statistics
    summaries = [
        f"{candidate.candidate_key}: {formatting.format_candidate_summary(candidate)}"
        for candidate in statistics.standings
    ]
    return Packet(
        outcome="failed" if batch_result.stop_reason else "succeeded",
        summary=" ".join(filter(None, [batch_result.stop_reason, *summaries[:20]])),
        evidence=truncate_packet_items(
            [
                *map(formatting.format_comparison, statistics.differences[:50]),
                *formatting.format_error_counts(batch_result.error_counts),
                *(environment["env_id"] for environment in batch_result.plan.environments[:10]),
            ]
        ),
        artifacts=truncate_packet_items([str(Path(str(batch_spec.output)).absolute())]),
        blockers=[batch_result.stop_reason] if batch_result.stop_reason else [],
        recommended_next_action=f"trvs report {batch_spec.output}",
    )


def _run_job() -> None:
    request = msgspec.json.Decoder(messages.JobRequest).decode(sys.stdin.buffer.read())
    try:
        if isinstance(request, messages.PackRequest):
            packet = _run_pack(request)
        else:
            packet = trio.run(_run_eval, request)
    except* (TravisError, OSError) as error_group:
        packet = messages.build_failure_packet(unwrap_exception_group(error_group))
    _send_event(messages.ResultEvent(packet))


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):  # the worker cancelled the job
        _run_job()
