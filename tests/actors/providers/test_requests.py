"""Test the requests that each provider API module builds."""

import json
import re

import pytest
from msgspec.structs import replace

from support.provider_apis import (
    API_KEY,
    READ_TOOL_SPEC,
    ToolCallPart,
    collect_strings,
    make_reply_handler,
    make_server_route,
    parametrize_apis,
    request_completion,
    serve_responses,
)
from support.providers import choose_test_route, save_agent_file, set_variables
from travis.actors.providers.apis import google
from travis.actors.providers.auth import cloud
from travis.actors.providers.catalog.capabilities import find_unsupported_params
from travis.actors.providers.catalog.schema import BUILTIN_PROVIDERS
from travis.actors.providers.params import GenerationParams
from travis.actors.providers.types import (
    ANTHROPIC,
    AZURE,
    BEDROCK,
    CHAT,
    CODEX,
    GOOGLE,
    MISTRAL,
    RESPONSES,
    VERTEX,
    ModelContext,
    Rates,
    RequestSettings,
)
from travis.actors.types.messages import (
    AssistantMessage,
    Image,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    make_user_message,
)

PICTURE, SCREENSHOT = Image("UElDVFVSRQ==", "image/png"), Image("U0NSRUVO", "image/jpeg")
LONG_ID = "call_1|fc_" + "+/=" * 150
FOREIGN = [
    UserMessage([Text("look"), PICTURE]),
    AssistantMessage(
        [
            Thinking("private thought", "their-signature"),
            Text("Reading.", "their-signature"),
            ToolCall(LONG_ID, "read", {"path": "a"}, "their-signature"),
            ToolCall("functions.read:0", "read", {"path": "b"}),
        ],
        RESPONSES,
        "other",
        "theirs",
    ),
    ToolResultMessage(LONG_ID, "read", [SCREENSHOT]),
    ToolResultMessage("functions.read:0", "read", [], is_error=True),
    AssistantMessage([Thinking("only a thought", "their-signature")], "x", "other", "theirs"),
    make_user_message("go on"),
]
ALL_PARAMS = GenerationParams(0.25, 0.5, 777, 60, 1.5, -1.5, 4242, False, "read", ("END",), "price")


async def capture_request(server, route, messages=None, **options):
    served = serve_responses(server, make_reply_handler(route.model.api, "Done."))
    reply = await request_completion(route, messages, **options)
    assert not reply.failed, reply.error_message
    return served[-1]


def redirect_route(server, route):
    return replace(route, model=replace(route.model, base_url=server.url, cost=Rates()))


def find_values(document, *names):
    if isinstance(document, list):
        return [matches for item in document for matches in find_values(item, *names)]
    if not isinstance(document, dict):
        return []
    own = [document[name] for name in names if name in document]
    return own + find_values(list(document.values()), *names)


@parametrize_apis
async def test_history_from_another_model_is_adapted(server, api):
    body = (await capture_request(server, make_server_route(server, api), FOREIGN)).body
    text = json.dumps(body)
    assert not re.search("private thought|only a thought|their-signature", text)
    assert "Reading." in text
    ids = find_values(body, "id", "call_id", "tool_call_id", "tool_use_id", "toolUseId")
    if api != VERTEX:
        assert ids[:2] == ids[2:] and len(set(ids)) == 2
        assert all(re.fullmatch(r"[A-Za-z0-9]{9}", one) for one in ids)
    assert [] not in find_values(body, "content", "parts")


@parametrize_apis
async def test_images_become_placeholder_for_text_only_model(server, api):
    seeing = json.dumps(
        (await capture_request(server, make_server_route(server, api), FOREIGN)).body
    )
    blind = json.dumps(
        (
            await capture_request(server, make_server_route(server, api, input=["text"]), FOREIGN)
        ).body
    )
    assert [seeing.count(image.data) for image in (PICTURE, SCREENSHOT)] == [1, 1]
    assert [blind.count(text) for text in (PICTURE.data, SCREENSHOT.data, "left out")] == [0, 0, 2]


@pytest.mark.parametrize(
    ("api", "roles"),
    [
        (CHAT, "system user assistant tool tool user user"),
        (MISTRAL, "system user assistant tool tool assistant user user"),
        (ANTHROPIC, "user assistant user"),
        (BEDROCK, "user assistant user"),
        (GOOGLE, "user model user user"),
    ],
)
async def test_tool_results_directly_follow_calls(server, api, roles):
    assert (
        find_values(
            (await capture_request(server, make_server_route(server, api), FOREIGN)).body, "role"
        )
        == roles.split()
    )


@parametrize_apis
@pytest.mark.parametrize("name", ["", "functions.read<|channel|>"])
async def test_invalid_tool_name_is_replaced(server, api, name):
    call = AssistantMessage([ToolCall("aaaaaaaa1", name, {})], api, "test", "m")
    history = [
        make_user_message("hi"),
        call,
        ToolResultMessage("aaaaaaaa1", name, [], is_error=True),
    ]
    body = (await capture_request(server, make_server_route(server, api), history)).body
    assert set(find_values(body, "name")) == {"read", "unknown_tool"}


async def test_claude_error_result_contains_no_image(server):
    history = [*FOREIGN[:2], replace(FOREIGN[2], is_error=True)]
    body = (await capture_request(server, make_server_route(server, ANTHROPIC), history)).body
    assert find_values(body, "is_error") == [False] and "Failed." in collect_strings(body)


async def test_duplicate_call_id_is_renamed(server):
    call = AssistantMessage([ToolCall("call_0", "read", {})], ANTHROPIC, "test", "m")
    history = [make_user_message("hi"), call, ToolResultMessage("call_0", "read", [Text("ok")])] * 2
    body = (await capture_request(server, make_server_route(server, ANTHROPIC), history)).body
    first, its_result, second, other_result = find_values(body, "id", "tool_use_id")
    assert first == its_result != second == other_result


@parametrize_apis
async def test_longer_conversation_keeps_prefix_and_cache_key(server, api):
    def get_request_prefix(body):
        marks = ("ephemeral", "default")
        return [text for text in collect_strings(body[field]) if text not in marks]

    route = make_server_route(server, api, id="claude-x", reasoning=True)
    served = serve_responses(server, make_reply_handler(api, ToolCallPart("aaaaaaaa1", "read", {})))
    reply = await request_completion(route, FOREIGN)
    await request_completion(
        route, [*FOREIGN, reply, ToolResultMessage("aaaaaaaa1", "read", [Text("ok")])]
    )
    before, after = (one.body for one in served)
    field = next(name for name in ("messages", "input", "contents") if name in before)
    assert get_request_prefix(after)[: len(get_request_prefix(before))] == get_request_prefix(
        before
    )
    assert before | {field: None} == after | {field: None}


@pytest.mark.parametrize(
    ("api", "mark", "count"),
    [
        (ANTHROPIC, "cache_control", 3),
        (BEDROCK, "cachePoint", 3),
        (CHAT, "cache_control", 2),
    ],
)
@pytest.mark.parametrize("retention", ["none", "short", "long"])
async def test_claude_cache_ttl_follows_setting(server, api, mark, count, retention):
    compat = {"supportsLongCacheRetention": True, "cacheControlFormat": "anthropic"}
    route = make_server_route(server, api, id="claude-x", reasoning=True, compat=compat)
    route = replace(route, request_settings=RequestSettings(cache_retention=retention))
    marks = find_values((await capture_request(server, route, FOREIGN)).body, mark)
    expected = {"none": [], "short": [None] * count, "long": ["1h"] * count}
    assert [one.get("ttl") for one in marks] == expected[retention]


@parametrize_apis
async def test_each_parameter_is_sent_or_reported_as_unsupported(server, api):
    route = make_server_route(server, api, params=ALL_PARAMS)
    text = json.dumps((await capture_request(server, route)).body)
    signs = {
        "temperature": ": 0.25",
        "top_p": ": 0.5",
        "max_tokens": ": 777",
        "frequency_penalty": ": 1.5",
        "presence_penalty": ": -1.5",
        "seed": ": 4242",
        "parallel_tool_calls": "parallel",
        "tool_choice": "tool_choice|toolChoice|allowedFunctionNames",
        "stop": "END",
        "provider_sort": "price",
    }
    assert [
        name for name, sign in signs.items() if not re.search(sign, text)
    ] == find_unsupported_params(route)


DISABLED = {"type": "disabled"}
ADAPTIVE = {"type": "adaptive", "display": "summarized"}


@pytest.mark.parametrize(
    ("label", "level", "field", "value"),
    [
        ("anthropic/claude-opus-4-8", "xhigh", "output_config", {"effort": "xhigh"}),
        ("anthropic/claude-opus-4-6", "xhigh", "output_config", {"effort": "high"}),
        ("anthropic/claude-opus-5", "minimal", "thinking", ADAPTIVE),
        ("anthropic/claude-opus-4-8", "off", "thinking", DISABLED),
        ("anthropic/claude-sonnet-5", "off", "thinking", DISABLED),
        ("anthropic/claude-opus-5-5", "off", "output_config", {"effort": "low"}),
        ("anthropic/claude-fable-5-2", "off", "output_config", {"effort": "low"}),
        ("anthropic/claude-opus-5-9", "off", "thinking", ADAPTIVE),
        ("anthropic/claude-opus-5-6", "high", "max_tokens", 128_000),
        ("amazon-bedrock/us.anthropic.claude-opus-5", "off", "thinking", DISABLED),
        ("amazon-bedrock/us.anthropic.claude-sonnet-5-5", "off", "thinking", ADAPTIVE),
        ("amazon-bedrock/us.anthropic.claude-opus-5-5", "off", "maxTokens", 128_000),
        ("openrouter/anthropic/claude-opus-5", "off", "reasoning", {"effort": "none"}),
        ("moonshotai/kimi-k2.7-code", "off", "thinking", {"type": "enabled"}),
        ("moonshotai/kimi-k3", "off", "thinking", None),
        ("moonshotai/kimi-k3", "off", "reasoning_effort", "low"),
        ("zai/glm-5.3", "off", "thinking", {"type": "enabled", "clear_thinking": False}),
        ("zai/glm-5.3", "max", "reasoning_effort", "max"),
        ("deepseek/deepseek-flash", "max", "reasoning_effort", "max"),
        ("google/gemini-helium", "xhigh", "thinkingLevel", "XHIGH"),
        ("google/gemini-2.5-pro", "off", "thinkingBudget", 1024),
        ("mistral/mistral-medium-latest", "high", "reasoning_effort", "high"),
        ("xai/grok-4.7", "medium", "reasoning_effort", "medium"),
        ("anthropic/claude-opus-4-20250514", "medium", "budget_tokens", 8192),
        ("amazon-bedrock/us.anthropic.claude-opus-4-6-v1", "max", "effort", "max"),
        ("minimax/MiniMax-M2.7", "off", "thinking", {"type": "disabled"}),
        ("openai/gpt-5.4", "off", "reasoning", {"effort": "none"}),
        ("openai/gpt-5", "off", "effort", "minimal"),
        ("openai/o3-mini", "max", "reasoning", {"effort": "high", "summary": "auto"}),
        ("openai/gpt-4o", "high", "reasoning", None),
        ("google/gemini-3.1-pro-preview", "off", "thinkingLevel", "LOW"),
        ("google/gemini-2.5-flash", "off", "thinkingConfig", {"thinkingBudget": 0}),
        ("google/gemini-2.5-pro", "low", "thinkingBudget", 2048),
        ("openrouter/moonshotai/kimi-k2.6", "high", "reasoning", {"effort": "high"}),
        ("deepseek/deepseek-v4-pro", "off", "thinking", {"type": "disabled"}),
        ("deepseek/deepseek-v4-pro", "low", "reasoning_effort", "high"),
        ("zai/glm-5.1", "low", "thinking", {"type": "enabled", "clear_thinking": False}),
        ("together/moonshotai/Kimi-K2.6", "low", "reasoning", {"enabled": True}),
        ("groq/openai/gpt-oss-120b", "medium", "reasoning_effort", "medium"),
        ("xai/grok-4.20-0309-reasoning", "high", "reasoning_effort", None),
        ("mistral/magistral-medium-latest", "low", "reasoning_effort", "high"),
    ],
)
async def test_thinking_level_uses_provider_format(server, monkeypatch, label, level, field, value):
    provider, _, name = label.partition("/")
    own = {"PROVIDER": provider, "MODEL": name, "API_KEY": API_KEY}
    set_variables(monkeypatch, "TRAVIS234_WORKER_LLM_", **own)
    body = (
        await capture_request(server, redirect_route(server, choose_test_route(thinking=level)))
    ).body
    assert find_values(body, field) == ([] if value is None else [value])


async def test_compat_options_shape_request(server):
    compat = {
        "maxTokensField": "max_completion_tokens",
        "thinkingFormat": "chat-template",
        "chatTemplateKwargs": {"think": {"$var": "thinking.enabled"}, "fixed": 1},
        "supportsDeveloperRole": True,
        "supportsUsageInStreaming": False,
        "requiresToolResultName": True,
        "requiresReasoningContentOnAssistantMessages": True,
        "sendSessionAffinityHeaders": True,
    }
    entry = {"id": "m", "reasoning": True, "maxTokens": 555}
    save_agent_file(
        "models.json",
        {"providers": {"mine": {"baseUrl": server.url, "compat": compat, "models": [entry]}}},
    )
    _, headers, body = await capture_request(server, choose_test_route(thinking="low"), FOREIGN)
    assert (body["max_completion_tokens"], body["messages"][0]["role"]) == (555, "developer")
    assert body["chat_template_kwargs"] == {"think": True, "fixed": 1}
    assert (body["messages"][2]["reasoning_content"], body["messages"][3]["name"]) == ("", "read")
    assert "stream_options" not in body and headers["x-session-affinity"]


@pytest.mark.parametrize("provider", [p for p in BUILTIN_PROVIDERS if p.keys], ids=lambda p: p.id)
async def test_each_provider_receives_only_its_key(server, monkeypatch, provider):
    for name in {name for other in BUILTIN_PROVIDERS for name in other.keys}:
        monkeypatch.setenv(name, "other-key-0123456789")
    set_variables(monkeypatch, **dict.fromkeys(provider.keys, API_KEY))
    set_variables(monkeypatch, CLOUDFLARE_ACCOUNT_ID="a", CLOUDFLARE_GATEWAY_ID="g")
    set_variables(monkeypatch, AZURE_OPENAI_RESOURCE_NAME="r")
    route = choose_test_route(provider=provider.id)
    assert re.fullmatch(r"https://[\w./-]+", route.model.base_url)
    request = await capture_request(server, redirect_route(server, route))
    carriers = [name for name, value in request.headers.items() if API_KEY in value]
    usual = {
        ANTHROPIC: "x-api-key",
        AZURE: "api-key",
        GOOGLE: "x-goog-api-key",
        VERTEX: "x-goog-api-key",
    }.get(route.model.api, "authorization")
    assert carriers == ["cf-aig-authorization" if provider.id == "cloudflare-ai-gateway" else usual]
    assert "other-key" not in f"{request.headers}{request.path}{request.body}"
    assert request.headers["user-agent"].startswith("Travis234/")


@pytest.mark.parametrize(
    ("api", "path"),
    [
        (CHAT, "/v1/chat/completions"),
        (MISTRAL, "/v1/chat/completions"),
        (ANTHROPIC, "/v1/messages"),
        (RESPONSES, "/v1/responses"),
        (CODEX, "/v1/codex/responses"),
        (GOOGLE, "/v1/models/a%2Fb%3A0:streamGenerateContent?alt=sse"),
        (VERTEX, "/v1/publishers/google/models/a%2Fb%3A0:streamGenerateContent?alt=sse"),
        (BEDROCK, "/v1/model/a%2Fb%3A0/converse-stream"),
    ],
)
async def test_each_api_has_expected_path(server, api, path):
    assert (await capture_request(server, make_server_route(server, api, id="a/b:0"))).path == path


@pytest.mark.parametrize(
    ("version", "query"), [("preview", "?api-version=preview"), ("2024-10-21", "")]
)
async def test_azure_request_has_deployment_and_supported_version(
    server, monkeypatch, version, query
):
    own = {"API_KEY": API_KEY, "BASE_URL": server.url.removesuffix("/v1"), "API_VERSION": version}
    set_variables(monkeypatch, "AZURE_OPENAI_", **own, DEPLOYMENT_NAME_MAP="o3=a, gpt-6.2-sol=mine")
    request = await capture_request(server, choose_test_route())
    assert (request.path, request.body["model"]) == (
        f"/openai/v1/responses{query}",
        "mine",
    )


async def test_gemini_gets_placeholder_signature_for_another_models_call(server):
    body = (
        await capture_request(server, make_server_route(server, GOOGLE, id="gemini-3-pro"), FOREIGN)
    ).body
    assert find_values(body, "thoughtSignature") == [google.PLACEHOLDER_SIGNATURE]


@pytest.mark.parametrize("tools", [(READ_TOOL_SPEC,), ()])
async def test_bedrock_request_passes_botocore_validation(server, tools):
    from botocore.session import Session
    from botocore.validate import validate_parameters

    route = make_server_route(server, BEDROCK, id="claude-x", reasoning=True, thinking="low")
    body = (await capture_request(server, route, FOREIGN, tools=tools)).body
    operation = Session().get_service_model("bedrock-runtime").operation_model("ConverseStream")
    validate_parameters(body | {"modelId": "claude-x"}, operation.input_shape)
    assert find_values(body["toolConfig"], "name") == ["read"]


async def test_bedrock_request_is_signed_with_aws_profile(server, monkeypatch, home):
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    cloud._get_aws_session.cache_clear()
    (home / ".aws").mkdir()
    (home / ".aws/credentials").write_text("[work]\naws_access_key_id=ID\naws_secret_access_key=S")
    set_variables(monkeypatch, AWS_PROFILE="work", AWS_REGION="eu-west-1")
    route = choose_test_route(provider="bedrock")
    assert route.model.base_url == "https://bedrock-runtime.eu-west-1.amazonaws.com"
    path, headers, body = await capture_request(server, redirect_route(server, route))
    data = json.dumps(body, separators=(",", ":")).encode()
    signed = {"x-amz-date": headers["x-amz-date"]}
    again = AWSRequest("POST", f"http://{headers['host']}{path}", signed, data)
    again.context["timestamp"] = headers["x-amz-date"]
    signer = SigV4Auth(Credentials("ID", "S"), "bedrock", "eu-west-1")
    text = signer.string_to_sign(again, signer.canonical_request(again))
    assert headers["authorization"].endswith(signer.signature(text, again))

    monkeypatch.setenv("AWS_PROFILE", "absent")
    reply = await request_completion(redirect_route(server, choose_test_route(provider="bedrock")))
    assert "absent" in reply.error_message


async def test_vertex_exchanges_service_account_for_token_once(server, monkeypatch, home):
    from cryptography.hazmat.primitives import serialization as forms
    from cryptography.hazmat.primitives.asymmetric import rsa

    from support.oauth_server import run_login_server

    pem = rsa.generate_private_key(65537, 2048).private_bytes(
        forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption()
    )
    with run_login_server({"/token": [{"access_token": "ya29.t", "expires_in": 3600}]}) as accounts:
        account = {
            "type": "service_account",
            "project_id": "p1",
            "client_email": "a@example.invalid",
        }
        account |= {"private_key": pem.decode(), "token_uri": f"{accounts.url}/token"}
        (home / "account.json").write_text(json.dumps(account))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(home / "account.json"))
        route = redirect_route(server, choose_test_route(provider="vertex"))
        requests = [await capture_request(server, route), await capture_request(server, route)]
    assert [request.headers["authorization"] for request in requests] == ["Bearer ya29.t"] * 2
    assert requests[0].path.startswith("/v1/projects/p1/locations/global/publishers/google/")
    assert len(accounts.received) == 1


@pytest.mark.parametrize(
    ("location", "host"),
    [("global", "aiplatform"), ("eu", "aiplatform.eu.rep"), ("us-east4", "us-east4-aiplatform")],
)
def test_vertex_host_depends_on_location(monkeypatch, location, host):
    monkeypatch.setenv("GOOGLE_CLOUD_LOCATION", location)
    request = google.build_request(choose_test_route(provider="vertex"), ModelContext("", []))
    assert request.url.startswith(f"https://{host}.googleapis.com/v1/projects/")
