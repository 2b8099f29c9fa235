"""The session actor's operations: changes that must not overlap with a turn."""

from contextlib import ExitStack

from travis.actors.core import session_requests as requests
from travis.actors.core.session_state import HistoryCompactor, SessionState, load_history
from travis.actors.hooks import SessionChange
from travis.actors.sessions.entries import build_history, parse_entry_message
from travis.actors.types.events import SessionSwitched
from travis.actors.types.messages import UserMessage, extract_text


async def run_operation(
    request: requests.OperationRequest, state: SessionState, compactor: HistoryCompactor
) -> object:
    match request:
        case requests.Reconfigure(change):
            apply_model_change(change, state)
            await state.log.sync_in_thread()
        case requests.Compact(focus, deep):
            return await compactor.compact(focus, deep)
        case requests.SwitchSession():
            await _switch_session(request, state)
        case requests.NavigateTree():
            return await _navigate_tree(request, state, compactor)
        case requests.RunExclusive(operation):
            return await operation()
    return None


def apply_model_change(change: requests.ModelChange, state: SessionState) -> None:
    match change:
        case requests.SetModel(route, cycled):
            state.model_selection.set_model(state.log, route, cycled)
        case requests.SetThinking(level):
            state.model_selection.set_thinking(state.log, level)
        case requests.SetParams(overrides):
            state.model_selection.set_params(state.log, overrides)


async def _switch_session(request: requests.SwitchSession, state: SessionState) -> None:
    await state.hooks.session_change(
        SessionChange(request.reason, request.target, position=request.position)
    )
    with ExitStack() as close_on_error:
        log = close_on_error.enter_context(request.open_log())
        history = load_history(log)
        state.model_selection.restore(log)
        close_on_error.pop_all()
    state.log.close()
    state.log, state.history = log, history
    state.emit(SessionSwitched(request.reason, log.id))


async def _navigate_tree(
    request: requests.NavigateTree, state: SessionState, compactor: HistoryCompactor
) -> str:
    log = state.log
    entry = log.find_entry(request.target)
    message = parse_entry_message(entry)
    if isinstance(message, UserMessage):
        leaf_id, prompt_text = entry.get("parentId"), extract_text(message.content)
    else:
        leaf_id, prompt_text = entry["id"], ""
    target_branch = log.get_branch_to(leaf_id)
    build_history(target_branch)  # raises for a corrupt branch before anything changes
    shared_ids = {branch_entry["id"] for branch_entry in target_branch}
    abandoned_messages = [
        history_message
        for entry_id, history_message in zip(state.history.entry_ids, state.messages, strict=True)
        if entry_id not in shared_ids
    ]
    change = await state.hooks.session_change(
        SessionChange("tree", entry["id"], None, request.focus, request.summarise)
    )
    summary = change.summary
    if request.summarise and abandoned_messages and not summary:
        summary = await compactor.summarise_branch(abandoned_messages, change.focus)
    # The leaf is the last entry of the file, so only a new entry makes the move persistent.
    if summary:
        log.append("branch_summary", fromId=leaf_id or "root", summary=summary, parentId=leaf_id)
    elif leaf_id != log.leaf_id:
        log.append("custom", customType="moved", parentId=leaf_id)
    state.reload_history()
    state.model_selection.restore(log)
    await log.sync_in_thread()
    state.emit(SessionSwitched("tree", log.id))
    return prompt_text
