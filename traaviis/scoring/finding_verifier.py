"""Parse an agent's finding, and verify its citations."""

import os
from codecs import BOM_UTF8
from collections.abc import Collection
from pathlib import Path

from travis.json_depth import JsonDepthError
from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.sessions import Verdict
from travis.traaviis.storage.canonical_json import Document, parse_json
from travis.traaviis.storage.content_ids import add_content_id
from travis.traaviis.storage.file_hashing import normalize_line_endings, split_lines
from travis.traaviis.storage.safe_paths import require_regular_file
from travis.traaviis.storage.snapshots import VerifiedFiles
from travis.traaviis.tasks import Task

FINDING_SIGNALS = ("citations", "finding_completeness")
_MAX_RESULT_BYTES = 8 * 2**20
# Stored format: part of the prompt.
FINDING_FORMAT = (
    '{"finding": {"summary": "...", "citations": '
    '[{"path": "...", "start_line": 1, "end_line": 1, "quote": "those whole lines, unedited"}]}}'
)


def is_finding_scored(task: Task) -> bool:
    return not set(FINDING_SIGNALS).isdisjoint(task.signals)


def read_agent_file(directory: Path, path: str, max_bytes: int, code: str) -> bytes:
    """Return the content of `path` in `directory`, or b"" if it is not a readable regular file."""
    try:
        file = require_regular_file(directory, path, code)
    except Refusal:
        return b""
    if file.stat().st_size > max_bytes:
        raise Refusal(code, f"The agent's {path} is over the limit of {max_bytes >> 20} MiB.")
    return file.read_bytes() if os.access(file, os.R_OK) else b""


def read_result_file(directory: Path, path: str) -> bytes:
    return read_agent_file(directory, path, _MAX_RESULT_BYTES, RefusalCode.RESULT_TOO_LARGE)


def parse_finding(result: bytes, *, lenient: bool) -> Document:
    """Return the finding in `result`. If `lenient`, invalid JSON is an empty finding."""
    try:
        # TRAAVIIS treats a byte order mark as invalid JSON, and classic scores must match.
        value = {} if lenient and result.startswith(BOM_UTF8) else parse_json(result or b"{}")
    except JsonDepthError as error:
        raise Refusal(
            RefusalCode.RESULT_TOO_DEEP, f"The agent's result is invalid: {error}."
        ) from None
    except ValueError as error:
        if not lenient:
            raise Refusal(
                RefusalCode.RESULT_MALFORMED, f"The agent's result is not JSON: {error}."
            ) from None
        value = {}
    raw_finding = value.get("finding") if isinstance(value, dict) else None
    raw_finding = raw_finding if isinstance(raw_finding, dict) else {}
    citations = raw_finding.get("citations")
    claim = {
        "statement": raw_finding.get("summary", ""),
        "citations": citations if isinstance(citations, list) else [],
    }
    return add_content_id("finding", {"finding_version": "residency.finding.v1", "claims": [claim]})


def verify_finding(
    finding: Document, subject: VerifiedFiles, implemented_signals: Collection[str], *, strict: bool
) -> dict[str, Verdict]:
    failure_reasons = {
        name: get_failure_reason(finding, subject, name, strict)
        for name in FINDING_SIGNALS
        if name in implemented_signals
    }
    # TRAAVIIS's evidence has no "reason" field.
    return {
        name: Verdict(
            "fail" if failure_reason else "pass",
            {"reason": failure_reason} if failure_reason and strict else {},
        )
        for name, failure_reason in failure_reasons.items()
    }


def get_failure_reason(
    finding: Document, subject: VerifiedFiles, signal: str, strict: bool
) -> str | None:
    """Return why `finding` fails `signal`, or None.

    Stored format: the returned text is hashed into the episode id.
    """
    (claim,) = finding["claims"]
    if not (citations := dict(enumerate(claim["citations"], 1))):
        return "there is no citation"
    for number, citation in citations.items():
        if not (isinstance(citation, dict) and _is_well_formed(citation, strict)):
            return f"citation {number} needs a path, a quote, and its lines as integers from 1"
    if signal != "citations":
        has_summary = isinstance(claim["statement"], str) and claim["statement"].strip()
        return None if has_summary else "there is no summary"
    path, lines = None, []
    for number, citation in sorted(citations.items(), key=lambda item: item[1]["path"]):
        if citation["path"] != path:
            if (data := subject.read(path := citation["path"])) is None:
                return f"citation {number} names no file of the subject"
            lines = split_lines(normalize_line_endings(data))
        quote = citation["quote"].encode()
        cited_text = b"\n".join(lines[citation["start_line"] - 1 : citation["end_line"]])
        if citation["end_line"] > len(lines) or cited_text != (
            normalize_line_endings(quote) if strict else quote
        ):
            return f"citation {number} is not a quotation of those whole lines"
    return None


def _is_well_formed(citation: Document, strict: bool) -> bool:
    path, start, end, quote = map(citation.get, ("path", "start_line", "end_line", "quote"))
    if not (isinstance(start, int) and isinstance(end, int) and 1 <= start <= end):
        return False
    if not (isinstance(path, str) and path and isinstance(quote, str)):
        return False
    return not strict or (bool(quote.strip()) and type(start) is type(end) is int)
