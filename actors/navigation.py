"""Switch an agent to another session, or to another entry of its session tree."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

from travis.actors.agent import Agent
from travis.actors.artifacts.naming import get_manifest_path
from travis.actors.core import session_requests
from travis.actors.sessions.entries import Entry, build_history, parse_entry_message
from travis.actors.sessions.log import (
    SessionLog,
    SessionTree,
    generate_session_path,
    open_session_log,
    read_session_log,
)
from travis.actors.types.messages import UserMessage, extract_text
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.redact import redact_registered_secrets
from travis.text import replace_surrogates, truncate_to_line
lazy from travis.actors.artifacts.store import inherit_artifacts


async def _switch_session(
    agent: Agent,
    reason: Literal["new", "resume", "fork"],
    target: str | None,
    open_target_log: Callable[[], SessionLog],
    position: str = "before",
) -> None:
    await agent.ask_and_wait(
        session_requests.SwitchSession(reason, target, open_target_log, position)
    )


def _create_session_log(
    agent: Agent, entries: Iterable[Entry] = (), parent: Path | None = None
) -> SessionLog:
    cwd = agent.config.cwd
    path, entries = agent.session_state.log.path and generate_session_path(cwd), list(entries)
    with ExitStack() as cleanup_stack:
        log = cleanup_stack.enter_context(open_session_log(path, cwd, entries, parent))
        if log.path and parent and get_manifest_path(parent.resolve()).exists():
            inherit_artifacts(parent.resolve(), log.path, entries)
        cleanup_stack.pop_all()
    return log


async def start_new_session(agent: Agent) -> None:
    await _switch_session(agent, "new", None, lambda: _create_session_log(agent))


async def resume_session(agent: Agent, path: Path) -> None:
    if not path.is_file():
        raise TravisError(ErrorCode.NOT_FOUND, f"There is no session file {path}.")
    if path.resolve() != agent.session_state.log.path:
        await _switch_session(
            agent, "resume", str(path), lambda: open_session_log(path, agent.config.cwd)
        )


async def import_session(agent: Agent, path: Path) -> None:
    """Copy every entry of the session file `path` to a new session, and switch to it."""

    def copy_session_log() -> SessionLog:
        source = read_session_log(path)
        build_history(source.get_active_branch())  # raises on a corrupt file before copying
        return _create_session_log(agent, source.entries.values(), path)

    await _switch_session(agent, "resume", str(path), copy_session_log)


async def fork_session(agent: Agent, entry_id: str, position: str = "before") -> str:
    """Switch to a new session with the branch that ends `position` ("before" or "at") `entry_id`.

    Return the text of the excluded prompt, or "" if `position` is "at".
    """
    log = agent.session_state.log
    entry = log.find_entry(entry_id)
    message = parse_entry_message(entry)
    if position == "before" and isinstance(message, UserMessage):
        leaf_id, draft = entry.get("parentId"), extract_text(message.content)
    elif position == "at":
        leaf_id, draft = entry["id"], ""
    else:
        raise TravisError(
            ErrorCode.USAGE, "A fork starts `before` a prompt of yours, or `at` any entry."
        )
    await _switch_session(
        agent,
        "fork",
        entry["id"],
        lambda: _create_session_log(agent, log.copy_branch(leaf_id), log.path),
        position,
    )
    return draft


async def clone_session(agent: Agent) -> None:
    await fork_session(agent, agent.session_state.log.leaf_id or "", "at")


async def navigate_tree(
    agent: Agent, target: str, summarise: bool = False, focus: str | None = None
) -> str:
    """Move to the entry `target`. If it is a prompt, move to its parent and return its text."""
    return await agent.ask_and_wait(session_requests.NavigateTree(target, summarise, focus))


async def rename_session(agent: Agent, name: str) -> None:
    """Set the session's name. Allowed during a turn."""
    await agent.ask(build_rename_request(name))


async def set_entry_label(agent: Agent, entry_id: str, text: str) -> None:
    """Set the label of the entry `entry_id`. Allowed during a turn."""
    await agent.ask(build_label_request(agent.session_state.log, entry_id, text))


def build_rename_request(name: str) -> session_requests.Rename:
    return session_requests.Rename(_sanitize_label(name))


def build_label_request(log: SessionTree, entry_id: str, text: str) -> session_requests.AppendEntry:
    fields = {"targetId": log.find_entry(entry_id)["id"], "label": _sanitize_label(text) or None}
    return session_requests.AppendEntry("label", fields)


def _sanitize_label(text: str) -> str:
    return truncate_to_line(redact_registered_secrets(replace_surrogates(text)), 200)
