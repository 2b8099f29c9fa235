"""Log in to and out of providers. Each function returns the message to show to the user."""

import os
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import trio

from travis.actors.providers.async_adapters import call_maybe_async
from travis.actors.providers.auth.credential_store import (
    edit_credentials,
    get_auth_path,
    parse_credential,
)
from travis.actors.providers.auth.oauth_flows import LOGIN_FLOWS, LoginPrompts
from travis.actors.providers.catalog.registry import find_provider, load_providers, require_provider
from travis.actors.providers.catalog.schema import Provider
from travis.actors.providers.message_conversion import JsonObject
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import read_json_config

__all__ = ["LoginPrompts", "login", "logout"]
# The variables that some providers need in addition to a key.
_EXTRA_LOGIN_VARIABLES = ("AZURE_OPENAI_BASE_URL", "CLOUDFLARE_ACCOUNT_ID", "CLOUDFLARE_GATEWAY_ID")


async def login(
    prompts: LoginPrompts,
    name: str | None = None,
    method: str | None = None,
    *,
    offline: bool = False,
) -> str:
    providers = load_providers()
    read_json_config(get_auth_path())  # report a corrupt file before the user signs in
    name = name or await _prompt_for_choice(prompts, "Log in to which provider?", sorted(providers))
    provider = require_provider(providers, name)
    methods = _get_login_methods(provider)
    if method is None:
        first_method, *other_methods = methods
        method = (
            await _prompt_for_choice(prompts, "Which login method?", list(methods))
            if other_methods
            else first_method
        )
    if method not in methods:
        raise TravisError(
            ErrorCode.USAGE,
            f"Unknown login method {method!r}. {provider.id} supports: {', '.join(methods)}.",
        )
    if offline and method != "key":
        raise TravisError(ErrorCode.USAGE, "Signing in needs the network. Start without --offline.")
    entry = await methods[method](prompts)
    parse_credential(provider.id, entry)
    await trio.to_thread.run_sync(_save_credential, provider.id, entry)
    validation_note = " It is checked on the first prompt." if method == "key" else ""
    notes = validation_note + _format_override_warning(provider)
    return f"Saved the login for {provider.id} in {get_auth_path()}.{notes}"


async def logout(prompts: LoginPrompts, name: str | None = None) -> str:
    saved_provider_ids = sorted(read_json_config(get_auth_path()))
    if not (name or saved_provider_ids):
        return "No login is saved."
    name = name or await _prompt_for_choice(
        prompts, "Log out of which provider?", saved_provider_ids
    )
    providers = load_providers()
    if name not in saved_provider_ids:
        name = require_provider(providers, name).id
    if name in saved_provider_ids:
        await trio.to_thread.run_sync(_save_credential, name, None)
    message = (
        f"Removed the login for {name}."
        if name in saved_provider_ids
        else f"No login for {name} is saved."
    )
    return message + _format_override_warning(find_provider(providers, name) or Provider())


def _get_login_methods(
    provider: Provider,
) -> dict[str, Callable[[LoginPrompts], Awaitable[JsonObject]]]:
    methods = dict(LOGIN_FLOWS.get(provider.id, {}))
    if sign_in := (provider.oauth or {}).get("login"):

        async def run_extension_login(prompts: LoginPrompts) -> JsonObject:
            return {**await call_maybe_async(sign_in, prompts), "type": "oauth"}

        methods["oauth"] = run_extension_login
    if provider.keys or not methods:
        methods["key"] = partial(_prompt_for_api_key, provider)
    return methods


async def _prompt_for_api_key(provider: Provider, prompts: LoginPrompts) -> JsonObject:
    key = _require_answer(await prompts.ask(f"The key for {provider.id}:", secret=True)).strip(
        "\"'"
    )
    if not (key.isascii() and key.isprintable() and key) or " " in key:
        raise TravisError(
            ErrorCode.USAGE, "Invalid key: it must be printable ASCII without spaces."
        )
    missing_variables = [
        name
        for name in _EXTRA_LOGIN_VARIABLES
        if name in provider.variables and name not in os.environ
    ]
    env = {name: _require_answer(await prompts.ask(f"{name}:")) for name in missing_variables}
    return {"type": "api_key", "key": key} | ({"env": env} if env else {})


async def _prompt_for_choice(prompts: LoginPrompts, question: str, options: Sequence[str]) -> str:
    return _require_answer(await prompts.choose(question, options))


def _require_answer(answer: str | None) -> str:
    if answer and answer.strip():
        return answer.strip()
    raise TravisError(ErrorCode.LOGIN_CANCELLED, "No answer was given, so nothing has changed.")


def _save_credential(name: str, entry: JsonObject | None) -> None:
    with edit_credentials() as entries:
        if entry:
            entries[name] = entry
        else:
            entries.pop(name, None)


def _format_override_warning(provider: Provider) -> str:
    names = [name for name in provider.keys if os.environ.get(name, "").strip()]
    return f" {names[0]} is set, and is used instead." if names else ""
