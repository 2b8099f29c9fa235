"""The commands that inspect, switch, navigate and compact sessions."""

from collections import Counter
from contextlib import suppress

import trio

from travis.actors import navigation
from travis.actors.agent import Agent
from travis.actors.commands.command import (
    Choice,
    Command,
    CommandResult,
    split_first_token,
    unquote_path,
)
from travis.actors.commands.undo import count_restorable_files, restore_branch_files
from travis.actors.providers.catalog.pricing import add_catalog_metadata_async
from travis.actors.sessions.entries import Entry, get_session_name, parse_entry_message
from travis.actors.sessions.index import find_session, list_sessions, read_session_cwd
from travis.actors.sessions.tree_rows import SessionTreeRow, build_tree_rows
from travis.actors.types.messages import AssistantMessage
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.text import format_count


async def _handle_session(agent: Agent, arguments: str) -> CommandResult:
    session_state = agent.session_state
    is_cost_known = (await add_catalog_metadata_async(session_state.route)).model.cost is not None
    budget, log = await agent.compactor.resolve_budget(session_state.route), session_state.log
    replies = [
        m for m in map(parse_entry_message, log.entries.values()) if isinstance(m, AssistantMessage)
    ]
    cost = sum(m.usage.cost.total for m in replies) + sum(
        map(_get_side_request_cost, log.entries.values())
    )
    tokens, entry_counts = (
        agent.compactor.estimate_context_tokens(),
        Counter(entry["type"] for entry in log.get_active_branch()),
    )
    data = {
        "id": log.id,
        "name": get_session_name(log.get_active_branch()),
        "file": log.path and str(log.path),
        "cwd": str(agent.config.cwd),
        "model": session_state.route.model.label,
        "thinking": session_state.route.thinking,
        "messages": len(session_state.messages),
        "compactions": entry_counts["compaction"],
        "tokens": tokens,
        "window": budget.window,
        "compactsAt": budget.trigger_tokens,
        "cost": cost,
        "costKnown": is_cost_known,
    }
    display_fields = {
        key: data[key] for key in ("id", "name", "file", "model", "thinking", "messages")
    }
    display_fields["context"] = (
        f"about {tokens:,} of {budget.window:,} tokens ({tokens / budget.window:.0%}); "
        f"compacts at {budget.trigger_tokens:,}"
    )
    display_fields["cost"] = (
        f"${cost:.4f}" if is_cost_known else f"over ${cost:.4f}" if cost else "price unknown"
    )
    lines = (f"{key:<9} {value}" for key, value in display_fields.items() if value is not None)
    return CommandResult("\n".join(lines), data)


def _get_side_request_cost(entry: Entry) -> float:
    match entry:
        case {"customType": "side_request", "data": {"cost": float(cost)}}:
            return cost
    return 0


async def _handle_name(agent: Agent, name: str) -> CommandResult:
    if name:
        await navigation.rename_session(agent, "" if name == "-" else name)
    current_name = get_session_name(agent.session_state.log.get_active_branch())
    return CommandResult(
        f"The session is named {current_name}." if current_name else "The session has no name.",
        current_name,
    )


async def _handle_label(agent: Agent, arguments: str) -> CommandResult:
    entry_id, text = split_first_token(arguments)
    if not entry_id:
        raise TravisError(ErrorCode.USAGE, "Use /label ID [TEXT]. /tree lists the ids.")
    await navigation.set_entry_label(agent, entry_id, text)
    return CommandResult(f"Labelled {entry_id}." if text else f"Removed the label of {entry_id}.")


def _make_switch_result(
    agent: Agent, action_text: str, draft: str = "", note: str = ""
) -> CommandResult:
    log = agent.session_state.log
    data = {"sessionId": log.id, "sessionFile": log.path and str(log.path)}
    return CommandResult(f"{action_text} session {log.id}.{note}", data, draft=draft)


async def _handle_new(agent: Agent, arguments: str) -> CommandResult:
    await navigation.start_new_session(agent)
    return _make_switch_result(agent, "Started")


async def _handle_resume(agent: Agent, selector: str) -> CommandResult:
    cwd = agent.config.cwd
    if selector in ("", "all"):
        saved_sessions = await trio.to_thread.run_sync(list_sessions, None if selector else cwd)
        choices = [
            Choice(session_info.format_summary(), f"/resume {session_info.path}")
            for session_info in saved_sessions
        ]
        return CommandResult(
            "" if saved_sessions else "There are no saved sessions here.", saved_sessions, choices
        )
    path = await trio.to_thread.run_sync(find_session, unquote_path(selector), cwd)
    original_cwd = read_session_cwd(path)
    await navigation.resume_session(agent, path)
    note = (
        "" if original_cwd == cwd else f" It began in {original_cwd}; the workspace is still {cwd}."
    )
    return _make_switch_result(agent, "Resumed", note=note)


async def _handle_import(agent: Agent, path: str) -> CommandResult:
    if not path:
        raise TravisError(ErrorCode.USAGE, "Name the file: /import PATH.")
    await navigation.import_session(agent, agent.workspace.resolve_path(unquote_path(path)))
    return _make_switch_result(agent, "Imported as")


def _list_visible_rows(agent: Agent) -> list[SessionTreeRow]:
    return [row for row in build_tree_rows(agent.session_state.log) if row.role or row.label]


def _format_row(row: SessionTreeRow) -> str:
    marker, label = "*" if row.in_active_branch else " ", f"[{row.label}] " if row.label else ""
    indent = "  " * min(row.depth, 12)
    return f"{marker} {row.id}  {indent}{label}{row.role or row.type}: {row.summary}"


async def _handle_fork(agent: Agent, arguments: str) -> CommandResult:
    entry_id, position = split_first_token(arguments)
    if entry_id:
        return _make_switch_result(
            agent,
            "Forked into",
            await navigation.fork_session(agent, entry_id, position or "before"),
        )
    prompt_rows = [
        row for row in _list_visible_rows(agent) if row.role == "user" and row.in_active_branch
    ]
    choices = [Choice(_format_row(row), f"/fork {row.id}") for row in prompt_rows]
    return CommandResult(
        "" if prompt_rows else "There is no prompt to fork from.", prompt_rows, choices
    )


async def _handle_clone(agent: Agent, arguments: str) -> CommandResult:
    await navigation.clone_session(agent)
    return _make_switch_result(agent, "Cloned into")


async def _handle_tree(agent: Agent, arguments: str) -> CommandResult:
    entry_id, rest = split_first_token(arguments)
    if not entry_id:
        rows = _list_visible_rows(agent)
        choices = [Choice(_format_row(row), f"/tree {row.id}") for row in rows]
        return CommandResult("" if rows else "The session is empty.", rows, choices)
    if entry_id == "restore" and not rest:
        return await restore_branch_files(agent)
    file_action, summary_arguments = split_first_token(rest)
    if file_action not in ("restore", "keep"):
        file_action, summary_arguments = "", rest
    token, focus = split_first_token(summary_arguments)
    if token not in ("", "summarize", "summarise"):
        raise TravisError(
            ErrorCode.USAGE,
            f"Unknown argument {token!r}. Use /tree ID [restore | keep] [summarize [FOCUS]].",
        )
    file_count = 0 if file_action else await _count_files_to_restore(agent, entry_id)
    file_summary = f"{format_count(file_count, 'file')} had other content at that point."
    if file_count and agent.config.screen.has_ui:
        choices = [
            Choice("Restore the files", f"/tree {entry_id} restore {rest}".strip()),
            Choice("Keep the files as they are", f"/tree {entry_id} keep {rest}".strip()),
        ]
        return CommandResult(file_summary, choices=choices)
    draft = await navigation.navigate_tree(agent, entry_id, bool(token), focus)
    text = f"Moved to just before {entry_id}." if draft else f"Moved to {entry_id}."
    if file_action == "restore":
        restore_result = await restore_branch_files(agent)
        return CommandResult(f"{text}\n{restore_result.text}", restore_result.data, draft=draft)
    if file_count:
        text += f" {file_summary} Run /tree restore to get that content back."
    return CommandResult(text, draft=draft)


async def _count_files_to_restore(agent: Agent, entry_id: str) -> int:
    entry = agent.session_state.log.find_entry(entry_id)
    # Navigation stops just before a prompt, and a prompt entry itself changes no file.
    with suppress(TravisError):  # an unavailable checkpoint store must not prevent the move
        return await count_restorable_files(agent, entry["id"])
    return 0


async def _handle_compact(agent: Agent, arguments: str) -> CommandResult:
    token, rest = split_first_token(arguments)
    deep = token.lower() == "deep"
    result = await agent.compact(rest if deep else arguments, deep)
    return CommandResult(
        " ".join(filter(None, [result.headline, result.token_line, result.note])), result
    )


def _complete_entry_ids(agent: Agent, prefix: str) -> list[str]:
    return [row.id for row in _list_visible_rows(agent)]


def _complete_session_ids(agent: Agent, prefix: str) -> list[str]:
    return [session_info.id for session_info in list_sessions(agent.config.cwd)]


SESSION_COMMANDS: tuple[Command, ...] = (
    Command("session", "", "Show the session, its context use and its cost", _handle_session),
    Command("name", "[NAME | -]", "Show, set or clear the session's name", _handle_name),
    Command("new", "", "Start a new session", _handle_new),
    Command(
        "resume",
        "[ID | PATH | all]",
        "List saved sessions, or open one",
        _handle_resume,
        _complete_session_ids,
    ),
    Command(
        "fork",
        "[ID [at]]",
        "Start a new session from before a prompt",
        _handle_fork,
        _complete_entry_ids,
    ),
    Command("clone", "", "Continue in a copy of the active branch", _handle_clone),
    Command(
        "tree",
        "[ID [restore | keep] [summarize [FOCUS]]]",
        "Show the session tree, or move to an entry and restore its files",
        _handle_tree,
        _complete_entry_ids,
    ),
    Command(
        "label", "ID [TEXT]", "Set or clear an entry's label", _handle_label, _complete_entry_ids
    ),
    Command("import", "PATH", "Continue in a copy of a session file", _handle_import),
    Command(
        "compact",
        "[deep] [FOCUS]",
        "Summarise the older history, or with `deep` all of it",
        _handle_compact,
        lambda agent, prefix: ["deep"],
        aliases=["compress"],
    ),
)
