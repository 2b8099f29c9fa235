"""OAuth flows: browser with PKCE, and device code. Each returns an auth.json entry."""

import base64
import hashlib
import os
import secrets
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Protocol
from urllib.parse import parse_qsl, urlencode, urlsplit

import trio

from travis.actors.providers.auth import oauth_tokens
from travis.actors.providers.auth.constants import OPENAI_API_URL
from travis.actors.providers.auth.credential_store import get_auth_path, load_credentials
from travis.actors.providers.auth.oauth_tokens import get_number, get_required_string
from travis.actors.providers.message_conversion import JsonObject, omit_none
from travis.error_codes import ErrorCode
from travis.errors import TravisError

OPENROUTER_URL = "https://openrouter.ai"
GITHUB_URL = "https://github.com"
CHATGPT_PORT = 1455
_CHATGPT_PLAN_SCOPE = "chatgpt.tokens.use.direct"
_LOGIN_TIMEOUT_SECONDS = 900


class LoginPrompts(Protocol):
    """The user interface of a login. `ask` and `choose` return None if the user declines."""

    def show(self, text: str) -> None: ...

    def open_url(self, url: str) -> None: ...

    async def ask(self, question: str, *, secret: bool = False) -> str | None:
        """Return the user's answer. The call is cancelled if the browser callback arrives first."""

    async def choose(self, question: str, options: Sequence[str]) -> str | None: ...


async def run_openrouter_browser_flow(prompts: LoginPrompts) -> JsonObject:
    verifier, challenge = _generate_pkce_pair()
    # OpenRouter has no `state` parameter, so an unguessable path authenticates the callback.
    path = f"/{secrets.token_urlsafe(16)}"
    async with _open_callback_listener(0) as (listener, port):
        query = urlencode({"callback_url": f"http://localhost:{port}{path}", **challenge})
        callback_params = await _wait_for_callback(
            prompts, f"{OPENROUTER_URL}/auth?{query}", listener, path, None
        )
    code = get_required_string(callback_params, "code")
    request_body = {"code": code, "code_verifier": verifier, "code_challenge_method": "S256"}
    response = await _post_request(f"{OPENROUTER_URL}/api/v1/auth/keys", json=request_body)
    return {"type": "api_key", "key": get_required_string(response, "key")}


async def run_chatgpt_browser_flow(prompts: LoginPrompts) -> JsonObject:
    """Run OpenAI's sign-in for open-source tools. The first run registers a client for the user."""
    (verifier, challenge), state = _generate_pkce_pair(), secrets.token_urlsafe(16)
    credential = load_credentials().get("openai-codex")
    client_id = credential.client_id if credential else None
    # OpenAI requires an opaque id that is the same for each sign-in from this installation.
    host_digest = hashlib.sha256(os.fsencode(f"{os.uname().nodename} {get_auth_path()}")).digest()
    async with _open_callback_listener(CHATGPT_PORT) as (listener, port):
        redirect_uri = f"http://127.0.0.1:{port}/auth/callback"
        query = challenge | omit_none(
            response_type="code",
            client_id=client_id or "dynamic_agent_client",
            agent_name_hint=None if client_id else "Travis",
            ext_agent_host_id=uuid.UUID(bytes=host_digest[:16], version=4).urn,
            redirect_uri=redirect_uri,
            scope=f"openid profile email offline_access resource.invoke {_CHATGPT_PLAN_SCOPE}",
            resource=OPENAI_API_URL,
            state=state,
            nonce=secrets.token_urlsafe(16),
        )
        url = f"{oauth_tokens.OPENAI_AUTH_URL}/api/accounts/authorize?{urlencode(query)}"
        callback_params = await _wait_for_callback(prompts, url, listener, "/auth/callback", state)
    grant = {
        "code": get_required_string(callback_params, "code"),
        "code_verifier": verifier,
        "redirect_uri": redirect_uri,
    }
    if _CHATGPT_PLAN_SCOPE not in callback_params.get("scope", _CHATGPT_PLAN_SCOPE):
        raise TravisError(
            ErrorCode.LOGIN_FAILED, "Log in again, and let Travis use your ChatGPT plan."
        )
    client_id = client_id or get_required_string(callback_params, "client_id")
    return await trio.to_thread.run_sync(
        partial(
            oauth_tokens.request_chatgpt_tokens, client_id, grant_type="authorization_code", **grant
        )
    )


async def run_github_device_flow(prompts: LoginPrompts) -> JsonObject:
    """Run GitHub's device flow. A third-party program needs its own OAuth app to use Copilot."""
    answer = await prompts.ask("The client id of your GitHub OAuth app, with device flow enabled:")
    if not (client_id := (answer or "").strip()):
        raise TravisError(
            ErrorCode.LOGIN_CANCELLED, "No client id was given, so nothing has changed."
        )
    device_request = {"client_id": client_id, "scope": "read:user"}
    device_response = await _post_request(f"{GITHUB_URL}/login/device/code", data=device_request)
    verification_uri, user_code = (
        get_required_string(device_response, "verification_uri"),
        get_required_string(device_response, "user_code"),
    )
    prompts.show(f"Open {verification_uri} and enter the code {user_code}")
    token_request = {
        "client_id": client_id,
        "device_code": get_required_string(device_response, "device_code"),
        "grant_type": "urn:ietf:params:oauth:grant-type:device_code",
    }
    poll_interval = get_number(device_response, "interval", 5)
    with trio.move_on_after(get_number(device_response, "expires_in", _LOGIN_TIMEOUT_SECONDS)):
        while True:
            await trio.sleep(poll_interval)
            token_response = await _post_request(
                f"{GITHUB_URL}/login/oauth/access_token", data=token_request
            )
            if token_response.get("error") == "slow_down":
                poll_interval = get_number(token_response, "interval", poll_interval + 5)
            elif token_response.get("error") != "authorization_pending":
                return {
                    "type": "api_key",
                    "key": get_required_string(token_response, "access_token"),
                }
    raise TravisError(ErrorCode.LOGIN_FAILED, "The code has expired. Log in again.")


LOGIN_FLOWS: dict[str, dict[str, Callable[[LoginPrompts], Awaitable[JsonObject]]]] = {
    "openrouter": {"browser": run_openrouter_browser_flow},
    "openai-codex": {"browser": run_chatgpt_browser_flow},
    "github-copilot": {"device": run_github_device_flow},
}


async def _post_request(url: str, **options: Any) -> JsonObject:
    send = partial(oauth_tokens.send_auth_request, "POST", url, **options)
    return await trio.to_thread.run_sync(send, abandon_on_cancel=True)


def _generate_pkce_pair() -> tuple[str, dict[str, str]]:
    verifier = secrets.token_urlsafe(48)
    challenge = base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest()).rstrip(b"=")
    return verifier, {"code_challenge": challenge.decode(), "code_challenge_method": "S256"}


@asynccontextmanager
async def _open_callback_listener(
    port: int,
) -> AsyncIterator[tuple[trio.SocketListener | None, int]]:
    """Yield (listener, port). If `port` is in use, the listener is None."""
    host = os.environ.get("TRAVIS234_OAUTH_CALLBACK_HOST") or "127.0.0.1"
    try:
        listeners = await trio.open_tcp_listeners(port, host=host)
    except OSError:
        listeners = []
    try:
        yield (listeners[0], listeners[0].socket.getsockname()[1]) if listeners else (None, port)
    finally:
        for listener in listeners:
            listener.socket.close()


async def _wait_for_callback(
    prompts: LoginPrompts,
    url: str,
    listener: trio.SocketListener | None,
    path: str,
    state: str | None,
) -> JsonObject:
    """Return the query fields of the browser's callback or of a pasted URL, whichever is first."""
    results: list[dict[str, str]] = []

    def parse_callback_url(callback_url: str) -> dict[str, str] | None:
        with suppress(ValueError):
            parts = urlsplit(callback_url)
            fields = dict(parse_qsl(parts.query))
            if parts.path == path and state in (None, fields.get("state")):
                return fields
        return None

    def set_result(fields: dict[str, str]) -> None:
        results.append(fields)
        nursery.cancel_scope.cancel()

    async def handle_browser_request(stream: trio.SocketStream) -> None:
        request_tokens = (await _read_request_head(stream)).split()
        fields = parse_callback_url(request_tokens[1]) if request_tokens[1:] else None
        page = "Travis received the response. You may close this tab." if fields else "Not found."
        head = f"HTTP/1.0 {'200 OK' if fields else '404 Not Found'}\r\ncontent-type: text/plain"
        with suppress(trio.BrokenResourceError):
            await stream.send_all(f"{head}\r\n\r\n{page}".encode())
        if fields:
            set_result(fields)

    async def read_pasted_url() -> None:
        question = "If the browser is on another machine, paste the URL that it is redirected to:"
        while (pasted_url := await prompts.ask(question)) is not None:
            if fields := parse_callback_url(pasted_url.strip()):
                set_result(fields)
                return
            prompts.show("That URL is not from this login.")
        if listener is None:
            set_result({"error": "no URL was pasted"})

    prompts.show(f"Sign in at {url}")
    prompts.open_url(url)
    with trio.move_on_after(_LOGIN_TIMEOUT_SECONDS):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(read_pasted_url)
            if listener:
                nursery.start_soon(trio.serve_listeners, handle_browser_request, [listener])
    return results[0] if results else {"error": "the sign-in timed out"}


async def _read_request_head(stream: trio.SocketStream) -> str:
    head = b""
    with trio.move_on_after(10), suppress(trio.BrokenResourceError):
        async for chunk in stream:
            head += chunk
            if b"\r\n\r\n" in head or len(head) > 2**16:
                break
    return head.decode("latin-1")
