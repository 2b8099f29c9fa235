"""Test login, logout and token refresh."""

import base64
import hashlib
import json
import subprocess
import sys
from urllib.parse import parse_qsl, urlsplit

import httpx
import pytest
import trio
from msgspec.structs import replace

from support import run_cli
from support.oauth_server import run_login_server
from support.provider_apis import (
    make_error_handler,
    make_reply_handler,
    request_completion,
    serve_responses,
)
from support.providers import choose_test_route, get_agent_file_path, save_agent_file
from travis.actors.providers.auth import oauth_flows, oauth_tokens, request_headers
from travis.actors.providers.auth.login import login, logout
from travis.actors.providers.catalog.registry import register_provider
from travis.actors.providers.types import CHAT, CODEX, RESPONSES, Rates
from travis.errors import TravisError

CLAIMS = json.dumps({"https://api.openai.com/auth": {"chatgpt_account_id": "acct"}})
TOKEN = f"h.{base64.urlsafe_b64encode(CLAIMS.encode()).decode().rstrip('=')}.s"
TOKENS = {"access_token": TOKEN, "refresh_token": "next", "expires_in": 3600}
EXPIRED = {"type": "oauth", "access": "old-token", "refresh": "once", "expires": 1, "extra": "kept"}


class Person:
    """Answers with `reply(question)`, which may be async."""

    def __init__(self, reply=None):
        self.reply, self.messages, self.query = reply, [], {}

    def show(self, text):
        self.messages.append(text)

    def open_url(self, url):
        self.query = dict(parse_qsl(urlsplit(url).query))

    async def ask(self, question, *, secret=False):
        return await self.reply(self)

    async def choose(self, question, options):
        return options[0]


@pytest.fixture
def accounts(monkeypatch):
    with run_login_server(
        {"/oauth/token": [TOKENS], "/api/accounts/oauth/token": [TOKENS]}
    ) as server:
        for module, name in (
            (oauth_tokens, "OPENAI_AUTH_URL"),
            (oauth_tokens, "GITHUB_API_URL"),
            (oauth_flows, "OPENROUTER_URL"),
            (oauth_flows, "GITHUB_URL"),
        ):
            monkeypatch.setattr(module, name, server.url)
        monkeypatch.setattr(oauth_flows, "CHATGPT_PORT", 0)
        yield server


def read_saved_credentials():
    return json.loads(get_agent_file_path("auth.json").read_text())


def matches_pkce_challenge(fields, query):
    digest = hashlib.sha256(fields["code_verifier"].encode()).digest()
    return base64.urlsafe_b64encode(digest).decode().rstrip("=") == query["code_challenge"]


def route_at(server, **choice):
    route = choose_test_route(**choice)
    return replace(route, model=replace(route.model, base_url=server.url, cost=Rates()))


def test_piped_key_is_saved_with_private_mode_and_removed_by_logout():
    save_agent_file("auth.json", {"other": {"type": "api_key", "key": "k", "note": "kept"}})
    done = run_cli("travis234", "login", "or", stdin="sk-or-Secret0123456789\r\n")
    assert (done.returncode, choose_test_route().key) == (0, "sk-or-Secret0123456789")
    assert "Secret" not in done.stdout + done.stderr
    assert get_agent_file_path("auth.json").stat().st_mode & 0o777 == 0o600
    done = run_cli("travis234", "logout", "or", env={"OPENROUTER_API_KEY": "k"})
    assert "OPENROUTER_API_KEY is set" in done.stdout
    assert read_saved_credentials() == {"other": {"type": "api_key", "key": "k", "note": "kept"}}


@pytest.mark.parametrize("answer", [None, " ", "two words"])
async def test_empty_or_invalid_key_is_not_saved(answer):
    async def answer_prompt(person):
        return answer

    with pytest.raises(TravisError):
        await login(Person(answer_prompt), "groq")
    assert await logout(Person()) == "No login is saved."


async def test_login_prompts_for_extra_provider_variables():
    async def answer_prompt(person):
        return answers.pop(0)

    answers = ["k", "account7"]
    await login(Person(answer_prompt), "cloudflare-workers-ai")
    assert "/accounts/account7/" in choose_test_route().model.base_url


async def test_openrouter_exchanges_code_for_key_and_ignores_other_requests(accounts):
    async def open_in_browser(person):
        back = person.query["callback_url"].replace("localhost", "127.0.0.1")
        async with httpx.AsyncClient(verify=False) as browser:
            assert (await browser.get(f"{back}x?code=wrong")).status_code == 404
            await browser.get(f"{back}?code=right")
        await trio.sleep_forever()

    accounts.responses["/api/v1/auth/keys"] = [{"key": "minted"}]
    await login(person := Person(open_in_browser), "openrouter")
    [(_, fields)] = accounts.received
    assert (
        fields["code"],
        matches_pkce_challenge(fields, person.query),
        choose_test_route().key,
    ) == (
        "right",
        True,
        "minted",
    )


async def paste_return(person):
    state = person.query["state"] if person.messages[1:] else "stale"
    return f"{person.query['redirect_uri']}?code=for-{state}&state={state}&client_id=issued\n"


async def test_chatgpt_accepts_pasted_url_only_with_matching_state(accounts):
    await login(person := Person(paste_return), "codex")
    [(_, fields)] = accounts.received
    assert (fields["code"], matches_pkce_challenge(fields, person.query)) == (
        f"for-{person.query['state']}",
        True,
    )


async def test_chatgpt_registers_client_once_and_refreshes_with_it(accounts):
    for person in (people := [Person(paste_return), Person(paste_return)]):
        await login(person, "codex")
    assert [person.query["client_id"] for person in people] == ["dynamic_agent_client", "issued"]
    assert len({person.query["ext_agent_host_id"] for person in people}) == 1
    save_agent_file(
        "auth.json", {"openai-codex": read_saved_credentials()["openai-codex"] | {"expires": 1}}
    )
    assert (
        await request_headers.refresh_route_token(choose_test_route())
    ).model.base_url == "https://api.openai.com/v1"
    auth_requests = [(path, fields["client_id"]) for path, fields in accounts.received]
    assert auth_requests == [("/api/accounts/oauth/token", "issued")] * 3


async def test_chatgpt_plan_uses_public_api_with_tools_as_input(accounts, server):
    await login(Person(paste_return), "codex")
    served = serve_responses(server, make_reply_handler(CODEX, "Hi"))
    await request_completion(route_at(server))
    [(path, headers, body)] = served
    assert (path, headers["authorization"]) == ("/v1/responses", f"Bearer {TOKEN}")
    assert "tools" not in body and body["input"][0]["tools"][0]["name"] == "read"


async def test_travis234_codex_login_still_works(accounts, server):
    save_agent_file("auth.json", {"openai-codex": EXPIRED})
    served = serve_responses(server, make_reply_handler(CODEX, "Hi"))
    await request_completion(route_at(server))
    [(path, headers, _)] = served
    assert (path, headers["chatgpt-account-id"]) == ("/v1/codex/responses", "acct")


async def test_travis234_copilot_login_still_works(accounts):
    token = "tid=1;proxy-ep=proxy.business.githubcopilot.com"
    accounts.responses["/copilot_internal/v2/token"] = [{"token": token}]
    save_agent_file("auth.json", {"github-copilot": EXPIRED})
    route = await request_headers.refresh_route_token(choose_test_route())
    assert (route.key, route.model.base_url) == (token, "https://api.business.githubcopilot.com")


@pytest.mark.parametrize("last", [{"access_token": "gho_x"}, {"error": "access_denied"}])
async def test_github_device_flow_polls_until_user_decides(accounts, server, last):
    async def answer_prompt(person):
        return "my-app"

    waits = [{"error": "authorization_pending"}, {"error": "slow_down", "interval": 0}]
    accounts.responses |= {
        "/login/device/code": [
            {"device_code": "d", "user_code": "U", "verification_uri": "there", "interval": 0}
        ],
        "/login/oauth/access_token": [*waits, last],
    }
    if "error" in last:
        with pytest.raises(TravisError, match="access_denied"):
            await login(Person(answer_prompt), "copilot")
        assert not get_agent_file_path("auth.json").exists()
    else:
        await login(Person(answer_prompt), "copilot")
        served = serve_responses(server, make_reply_handler(RESPONSES, "Hi"))
        await request_completion(route_at(server))
        assert served[0].headers["authorization"] == "Bearer gho_x"
        assert "copilot-integration-id" not in served[0].headers
    assert {fields["client_id"] for _, fields in accounts.received} == {"my-app"}


def test_only_one_process_refreshes_expired_token(accounts):
    save_agent_file("auth.json", {"openai-codex": EXPIRED})
    accounts.responses["/oauth/token"] = [TOKENS, (400, {"error": "refresh_token_reused"})]
    code = f"""
from travis.actors.providers.auth import oauth_tokens
oauth_tokens.OPENAI_AUTH_URL = {accounts.url!r}
print(flush=True); input()
print(oauth_tokens.get_valid_token("openai-codex", False, None)[0])"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    workers = [subprocess.Popen([sys.executable, "-c", code], **pipes) for _ in range(3)]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        worker.stdin.write(b"\n")
    assert [worker.communicate()[0].decode().strip() for worker in workers] == [TOKEN] * 3
    assert [fields["refresh_token"] for _, fields in accounts.received] == ["once"]
    assert (
        read_saved_credentials()["openai-codex"]["refresh"],
        read_saved_credentials()["openai-codex"]["extra"],
    ) == (
        "next",
        "kept",
    )


async def test_rejected_token_is_refreshed_once(accounts, server):
    save_agent_file("auth.json", {"openai-codex": EXPIRED | {"expires": 10**14}})
    served = serve_responses(
        server, make_error_handler(401, "Revoked"), make_reply_handler(CODEX, "Hi")
    )
    assert not (await request_completion(route_at(server))).failed
    assert [s.headers["authorization"] for s in served] == ["Bearer old-token", f"Bearer {TOKEN}"]


@pytest.mark.parametrize(
    ("provider", "offline", "advice", "auth_requests"),
    [
        ("openai-codex", False, "invalid_grant. Run `travis234 login openai-codex`", 1),
        ("openai-codex", True, "without --offline", 0),
        ("anthropic", False, "login anthropic", 0),
    ],
)
async def test_failed_refresh_keeps_login_and_reports_cause(
    accounts, server, provider, offline, advice, auth_requests
):
    save_agent_file("auth.json", {provider: EXPIRED})
    accounts.responses["/oauth/token"] = [(400, {"error": "invalid_grant"})]
    reply = await request_completion(route_at(server, offline=offline))
    assert advice in reply.error_message
    assert (read_saved_credentials(), len(accounts.received), server.requests) == (
        {provider: EXPIRED},
        auth_requests,
        [],
    )


async def test_extension_provides_login(server):
    async def refresh_token(entry):
        return {"access": entry["refresh"] + "-renewed", "expires": 10**14}

    own = {"login": lambda prompts: EXPIRED, "refreshToken": refresh_token}
    own["getApiKey"] = lambda entry: entry["access"].upper()
    register_provider("ext", {"baseUrl": server.url, "models": [{"id": "m"}], "oauth": own})
    await login(Person(), "ext")
    served = serve_responses(server, make_reply_handler(CHAT, "Hi"))
    await request_completion(choose_test_route())
    assert served[0].headers["authorization"] == "Bearer ONCE-RENEWED"
