"""Test the request that `doctor --model` makes."""

import json

import pytest

from support import run_cli
from support.provider_apis import (
    ToolCallPart,
    make_error_handler,
    make_reply_handler,
    make_server_route,
    parametrize_apis,
    serve_responses,
)
from travis.actors.core.model_probe import probe_model
from travis.actors.providers.types import CHAT, Rates
from travis.ui.demo.mock_model_server import MockToolCall, reply_in_order

EXPECTED_CALL = MockToolCall("get_code", key="doctor")


@parametrize_apis
async def test_working_model_passes_every_check(model, api):
    requests = serve_responses(
        model,
        make_reply_handler(api, ToolCallPart("aaaaaaaa1", "get_code", {"key": "doctor"})),
        make_reply_handler(api, "It is ", "48151623."),
    )
    results = await probe_model(make_server_route(model, api, cost=Rates(1000, 1000, 1000)))
    assert [result.status for result in results] == ["ok"] * 4 and len(requests) == 2
    assert [result.detail for result in results[2:]] == [
        "20 of 120 prompt tokens came from the cache",
        "$0.2540 for 254 tokens",
    ]


@pytest.mark.parametrize(
    ("steps", "name", "detail"),
    [
        ([make_error_handler(401, "Wrong key")], "request", "HTTP 401: Wrong key"),
        (["I cannot."], "tools", 'It replied: "I cannot."'),
        ([MockToolCall("get_code"), "?"], "tools", "got get_code {}"),
        ([EXPECTED_CALL, make_error_handler(400, "No role tool")], "tools", "No role tool"),
    ],
)
async def test_failure_names_its_cause(model, steps, name, detail):
    model.script = reply_in_order(*steps)
    results = await probe_model(make_server_route(model, CHAT))
    (failure,) = (result for result in results if result.status == "FAIL")
    assert failure.name == name and detail in failure.detail


def test_doctor_sends_requests_only_with_model_option(model, tmp_path):
    model.script = reply_in_order(EXPECTED_CALL, "48151623")
    assert run_cli("travis234", "doctor", cwd=tmp_path).returncode == 0 and not model.requests
    report = json.loads(
        run_cli("travis234", "doctor", "--model", "m", "--json", cwd=tmp_path).stdout
    )
    statuses = {check["name"]: check["status"] for check in report["checks"][-4:]}
    assert statuses == {"streaming": "note", "tools": "ok", "caching": "note", "cost": "note"}
    assert report["ok"] and len(model.requests) == 2
