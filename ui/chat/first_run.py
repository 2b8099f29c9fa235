"""The dialogs shown before the agent starts: session, project trust and first model."""

import argparse
from pathlib import Path

import msgspec
import trio
lazy import httpx

from travis import trust
from travis.actors.agent import Agent
from travis.actors.providers.catalog.registry import load_providers
from travis.actors.providers.catalog.schema import CUSTOM_PROVIDER_ID
from travis.actors.providers.types import ProviderError
from travis.actors.sessions.index import list_sessions
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.json_depth import JsonDepthError, check_json_depth
from travis.paths import format_home_relative_path, get_agent_directory
from travis.settings import update_json_file
from travis.text import format_name_list
from travis.ui.chat import pickers
from travis.ui.chat.base_screen import ChatScreen
from travis.ui.chat.dialogs import MenuOption
from travis.ui.chat.message_rendering import format_failure
lazy from travis.actors.providers.auth.credential_store import edit_credentials, load_credentials
lazy from travis.actors.providers.auth.login import login
lazy from travis.actors.providers.connection_options import create_http_client

_DEFAULT_PROVIDER_NAME = "own"
# Label -> (is trusted, is saved). Esc selects the first.
_TRUST_CHOICES = {
    "Not now": (False, False),
    "Always trust it": (True, True),
    "Trust it this time": (True, False),
    "Never trust it": (False, True),
}


async def pick_session(screen: ChatScreen, cwd: Path) -> Path | None:
    if not (sessions := list_sessions(cwd)):
        raise TravisError(ErrorCode.NOT_FOUND, f"There are no saved sessions in {cwd}.")
    selected_index = await screen.pick_option(
        pickers.SESSION_PICKER_TITLE, pickers.build_session_options(sessions)
    )
    return None if selected_index is None else Path(sessions[selected_index].path)


async def ask_trust(screen: ChatScreen, cwd: Path) -> bool | None:
    """Return the trust decision for this run only, or None if the decision was saved."""
    names = [
        str(path.relative_to(cwd) if path.is_relative_to(cwd) else path)
        for path in trust.find_trust_gated_paths(cwd)
    ]
    risk_warning = "Such files can run code and choose where your requests and keys go."
    display_path = format_home_relative_path(cwd)
    title = f"Trust {display_path}?\nIt has {format_name_list(names)}.\n{risk_warning}"
    is_trusted, should_persist = _TRUST_CHOICES[
        await screen.select(title, list(_TRUST_CHOICES)) or "Not now"
    ]
    if should_persist:
        trust.save_decision(cwd, is_trusted)
    return None if should_persist else is_trusted


async def add_model(screen: ChatScreen, args: argparse.Namespace) -> bool:
    """Ask for a provider or server. Return whether one was configured."""
    providers = [
        provider for provider in load_providers().values() if provider.id != CUSTOM_PROVIDER_ID
    ]
    options = [MenuOption("My own server", "Ollama, llama.cpp, vLLM, a proxy")]
    options += [MenuOption(provider.id, provider.default_model or "") for provider in providers]
    title = "Welcome to Travis. Where should its model come from?\nYou can add more with /login."
    while (selected_index := await screen.pick_option(title, options)) is not None:
        try:
            if selected_index:
                login_message = await login(
                    screen, providers[selected_index - 1].id, offline=args.offline
                )
                screen.notify(
                    login_message.replace(" It is checked on the first prompt.", ""), "success"
                )
            elif not await _add_server(screen, args):
                continue
            return True
        except TravisError as error:
            if error.code != ErrorCode.LOGIN_CANCELLED:
                screen.notify(str(error), "error")
    return False


async def _add_server(screen: ChatScreen, args: argparse.Namespace) -> bool:
    question = "What is the server's URL?\nIt must implement OpenAI's Chat Completions API."
    if not (
        url := (
            await screen.ask(question, placeholder="such as http://localhost:11434/v1") or ""
        ).strip()
    ):
        return False
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/chat/completions")
    if url.count("/") == 2:
        url += "/v1"
    api_key = ""
    while (model_ids := await _fetch_model_ids(url, api_key)) is None:
        question = "The key was rejected. Try again:" if api_key else "API key:"
        if not (api_key := (await screen.ask(question, secret=True) or "").strip()):
            return False
    if len(model_ids) != 1:
        pending_answer = (
            screen.select("Which model?", model_ids) if model_ids else screen.ask("Which model?")
        )
        if not (model_id := (await pending_answer or "").strip()):
            return False
        model_ids = [model_id, *(other_id for other_id in model_ids if other_id != model_id)]
    args.provider, args.model = _save_server(screen, url, model_ids, api_key), model_ids[0]
    return True


def _save_server(screen: ChatScreen, url: str, model_ids: list[str], api_key: str) -> str:
    existing_names = {*load_providers(), *load_credentials()}
    numbered_names = (f"{_DEFAULT_PROVIDER_NAME}-{number}" for number in range(2, 100))
    provider_name = next(
        name for name in (_DEFAULT_PROVIDER_NAME, *numbered_names) if name not in existing_names
    )
    entry = {provider_name: {"baseUrl": url, "models": [{"id": model} for model in model_ids]}}
    path = get_agent_directory() / "models.json"
    try:
        update_json_file(path, lambda document: document.setdefault("providers", {}).update(entry))
    except TravisError:
        entry_json = msgspec.json.encode(
            {provider_name: {"baseUrl": url, "models": [{"id": model_ids[0]}]}}
        ).decode()
        instructions = f'Add {entry_json[1:-1]} to its "providers", and start again.'
        raise TravisError(
            ErrorCode.INVALID_FILE, f"models.json would lose its comments. {instructions}"
        ) from None
    if api_key:
        with edit_credentials() as credentials:
            credentials[provider_name] = {"type": "api_key", "key": api_key}
    screen.notify(
        f'Saved it as the provider "{provider_name}" in {format_home_relative_path(path)}.',
        "success",
    )
    return provider_name


class _ModelEntry(msgspec.Struct):
    id: str


class _ModelListResponse(msgspec.Struct):
    data: list[_ModelEntry] | None


async def _fetch_model_ids(url: str, api_key: str) -> list[str] | None:
    """Return the model ids at `url`, or None if `api_key` is missing or rejected."""
    try:
        models_url = httpx.URL(f"{url}/models")
        if (models_url.port or 0) > 65535:  # the resolver would reduce it modulo 65536
            raise httpx.InvalidURL("the port exceeds 65535")
        with trio.fail_after(10):
            async with create_http_client(models_url) as client:
                headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
                response = await client.get(models_url, headers=headers)
    except (httpx.InvalidURL, httpx.UnsupportedProtocol) as error:
        raise TravisError(
            ErrorCode.USAGE, f"{url} is not a valid URL: {str(error).rstrip('.')}."
        ) from None
    except (httpx.HTTPError, ProviderError, trio.TooSlowError, UnicodeError) as error:
        cause = str(error).rstrip(".") or "no response within 10 s"
        raise TravisError(
            ErrorCode.NO_MODEL, f"Cannot reach {url}: {cause}. Is it running?"
        ) from None
    if response.status_code in (401, 403):
        return None
    try:
        listing = msgspec.json.decode(check_json_depth(response.content), type=_ModelListResponse)
    except msgspec.DecodeError, JsonDepthError:
        return []
    return [model.id for model in listing.data or ()]


async def check_model(screen: ChatScreen, agent: Agent) -> None:
    session_state = agent.session_state
    reply = await agent.send_side_request(
        "check", session_state.route, "Answer in one word.", "Say OK."
    )
    if reply.failed:
        screen.notify(f"{format_failure(reply)} /model chooses another model.", "error")
    else:
        screen.notify(
            f"{session_state.route.model.label} answers. /model chooses another.", "success"
        )
