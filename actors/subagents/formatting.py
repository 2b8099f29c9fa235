"""Formats a subagent's result as text, for the model and for the user."""

import msgspec

from travis.actors.subagents.records import SubagentRecord
from travis.text import format_count, format_name_list


def format_report(record: SubagentRecord, max_length: int) -> str:
    usage = record.usage
    cost = f", ${usage.cost:.4f}" if usage.cost else ""
    call_count_text = format_count(record.tool_trace_count, "tool call")
    usage_text = f"{call_count_text}, {format_count(usage.total_tokens, 'token')}"
    lines = [f"{record.task_id} ({record.role}): {record.status}. {usage_text}{cost}."]
    lines.append(_format_section(record, "errors"))
    if record.files_changed:
        lines.append(f"Files changed: {format_name_list(record.files_changed, 30)}")
    if record.artifacts:
        lines.append(f"Artifacts: {', '.join(record.artifacts)}")
    if record.summary and record.status != "completed":
        lines.append("Its last message, which is not a final result:")
    lines.append(format_section_page(record, "summary", 0, max_length))
    if record.structured_output is not None:
        lines.append(format_section_page(record, "findings", 0, max_length))
    return "\n".join(filter(None, lines))


def format_section_page(record: SubagentRecord, section: str, offset: int, max_length: int) -> str:
    text, end = _format_section(record, section), offset + max_length
    truncation_note = (
        f'\n[Cut. expand_subagent_result has more, at section "{section}" and offset {end}.]'
    )
    return text[offset:end] + (truncation_note if len(text) > end else "")


def _format_section(record: SubagentRecord, name: str) -> str:
    output = record.structured_output
    sections = {
        "errors": "\n".join([*record.errors, *record.validation_errors]),
        "files": "\n".join([*record.files_changed, *record.artifacts]),
        "final_response": record.final_response,
        "tool_trace": "\n".join(record.tool_trace),
    }
    if name == "all":
        return "\n\n".join(f"## {title}\n{text}" for title, text in sections.items() if text)
    if name == "findings" and output is not None:
        return msgspec.json.encode(output).decode()
    return sections.get(name, record.summary)
