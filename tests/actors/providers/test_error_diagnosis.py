"""Test the causes that Travis finds for a rejected request: its size, or its model."""

import pytest
from msgspec.structs import replace

from support.oauth_server import run_login_server
from support.provider_apis import (
    API_KEY,
    make_event_handler,
    make_server_route,
    request_completion,
    serve_responses,
)
from support.providers import choose_test_route
from travis.actors.core.model_actor import OVERFLOW_DIAGNOSTICS
from travis.actors.providers.catalog.offered_models import is_model_refusal
from travis.actors.providers.types import CHAT
from travis.actors.types.messages import make_user_message


@pytest.mark.parametrize(
    ("prompt_tokens", "status", "body", "is_overflow"),
    [
        (90_000, 400, "Eingabe zu lang", True),
        (90_000, 422, "bad request", True),
        (90_000, 403, "forbidden", False),
        (90_000, 400, "Could not process image", False),
        (90_000, 400, "Your credit balance is too low", False),
        (30_000, 400, "bad request", False),
        (30_000, 400, "Got 33,012 tokens, limit 32,768", True),
        (30_000, 400, "max_tokens: 40000 > 32000", False),
        (2_000, 400, "Bad token in request req-2048 on 2027-01-09", False),
        (30_000, 400, "", True),
        (100, 400, "", False),
    ],
)
async def test_overflow_is_recognized_by_size(server, prompt_tokens, status, body, is_overflow):
    serve_responses(server, lambda exchange: exchange.send_body(body.encode(), status))
    route = make_server_route(server, CHAT, context_window=100_000)
    reply = await request_completion(route, [make_user_message("word" * prompt_tokens)])
    assert reply.failed and (reply.diagnostics == OVERFLOW_DIAGNOSTICS) == is_overflow


@pytest.mark.parametrize(("prompt_tokens", "is_overflow"), [(1000, True), (500, False)])
async def test_empty_reply_to_a_full_window_is_an_overflow(server, prompt_tokens, is_overflow):
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 0}
    event = {"choices": [{"finish_reason": "length"}], "usage": usage}
    serve_responses(server, make_event_handler(CHAT, [event]))
    reply = await request_completion(make_server_route(server, CHAT, context_window=1000))
    assert (reply.diagnostics == OVERFLOW_DIAGNOSTICS) == is_overflow


@pytest.mark.parametrize(
    ("body", "is_refusal"),
    [
        ('{"type":"not_found_error","message":"model: claude-x"}', True),
        ("The model `gpt-x` does not exist or you do not have access to it.", True),
        ("The model `x` has been decommissioned and is no longer supported.", True),
        ("models/gemini-x is not found for API version v1beta", True),
        ("The 'gpt-x' model is not supported when using Codex with a ChatGPT account.", True),
        ("The provided model identifier is invalid.", True),
        ("Invalid model: devstral-x", True),
        ("model 'qwen' not found", True),
        ("x/y is not a valid model ID", True),
        ("'temperature' is not supported with this model.", False),
        ("This model does not support images.", False),
        ("404 page not found", False),
    ],
)
def test_model_refusal_is_recognized(body, is_refusal):
    assert is_model_refusal(404, body) == is_refusal


@pytest.mark.parametrize(
    ("listing", "expected_text"),
    [
        (
            {"data": [{"id": "gpt-4o"}, {"id": "gpt-6-luna"}, {"id": "text-embedding-9"}]},
            "openai offers gpt-6-luna, gpt-4o. Choose one with --model",
        ),
        ({"data": [{"id": "brand-new"}]}, "openai offers brand-new. "),
        ((500, "down"), "For openai, the catalog has gpt-"),
    ],
)
async def test_refused_default_names_offered_models(monkeypatch, listing, expected_text):
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    refusal = (404, {"error": {"message": "Gone", "code": "model_not_found"}})
    with run_login_server({"/responses": [refusal], "/models": [listing]}) as server:
        route = choose_test_route()
        reply = await request_completion(
            replace(route, model=replace(route.model, base_url=server.url))
        )
    assert expected_text in reply.error_message
    assert server.received[-1] == ("/models", {"bearer": f"Bearer {API_KEY}"})
