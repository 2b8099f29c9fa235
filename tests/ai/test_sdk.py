"""Test travis.ai under trio and under asyncio."""

import asyncio
import base64
import json
import threading
from contextlib import aclosing

import pytest
import trio

from support.provider_apis import (
    API_KEY,
    build_reply_events,
    encode_events,
    make_error_handler,
    make_reply_handler,
    serve_responses,
)
from travis import ai
from travis.actors.providers.types import ANTHROPIC, CHAT
from travis.ai.types import (
    AssistantMessage,
    Context,
    Cost,
    Model,
    TextContent,
    ToolCall,
    Usage,
    UserMessage,
)

HELLO = Context([UserMessage("hi")], system_prompt="Be brief.")
PNG = base64.b64encode(b"picture").decode()


@pytest.fixture(params=["trio", "asyncio"])
def run(request):
    return trio.run if request.param == "trio" else lambda main: asyncio.run(main())


def test_model_can_be_found_and_streamed(run, server):
    async def main():
        api = models.async_api()
        model = await api.find("mine", "m")
        return [item async for item in api.stream(model, HELLO, temperature=0.5)]

    models, served = (
        ai.create_models(),
        serve_responses(server, make_reply_handler(ANTHROPIC, "Hel", "lo")),
    )
    own = [Model("m", cost=Cost(input=1e6))]
    models.set_provider(
        ai.create_provider(
            id="mine", api=ANTHROPIC, base_url=server.url, api_key=API_KEY, models=own
        )
    )
    *updates, reply = run(main)
    assert "".join(update.delta for update in updates) == "Hello"
    assert (reply.stop_reason, reply.usage.cost.total) == ("stop", 100)
    assert (served[0].headers["x-api-key"], served[0].body["temperature"]) == (API_KEY, 0.5)


def test_closing_stream_closes_connection(run, server):
    def stream_forever(exchange):
        start = encode_events(CHAT, build_reply_events(CHAT, ["Hi"])[:1])
        exchange.send_body(start, content_length=10**6)
        exchange.rfile.read(1)
        closed.set()

    async def main():
        model = Model("m", base_url=server.url)
        async with aclosing(ai.Models().async_api().stream(model, HELLO)) as items:
            await anext(items)

    closed = threading.Event()
    serve_responses(server, stream_forever)
    run(main)
    assert closed.wait(60)


def test_blocking_call_uses_provider_key_and_returns_error_reply(server, monkeypatch):
    monkeypatch.setenv("NVIDIA_API_KEY", API_KEY)
    served = serve_responses(server, make_error_handler(400, "No"))
    reply = ai.Models().complete(Model("m", provider="nvidia", base_url=server.url), HELLO)
    assert (reply.stop_reason, served[0].headers["authorization"]) == ("error", f"Bearer {API_KEY}")
    with pytest.raises(TypeError, match="temprature"):
        ai.Models().complete(Model("m", base_url=server.url), HELLO, temprature=1)


def test_function_provider_streams_and_refreshes_models(run):
    async def generate_reply(model, context, route):
        yield f"{model.id} heard {context.messages[0].content}"
        yield ToolCall("", "ls", {})
        yield AssistantMessage([], usage=Usage(output=3))

    async def fetch_models():
        return [Model("new")]

    async def main():
        [model] = await models.async_api().refresh("fn")
        return await models.async_api().complete(model, HELLO)

    models = ai.Models()
    models.set_provider(ai.Provider(id="fn", api=generate_reply, refresh_models=fetch_models))
    reply = run(main)
    assert (reply.content[0], reply.calls[0].name) == (TextContent("new heard hi"), "ls")
    assert (reply.stop_reason, reply.usage.output) == ("toolUse", 3)


def test_stream_proxy_preserves_order_and_closes_source(run):
    async def generate_events():
        try:
            for number in range(9):
                yield number
        finally:
            seen.append("closed")

    async def double_event(number):
        return number * 2 if number % 2 else None

    async def main():
        async with aclosing(
            ai.stream_proxy(generate_events(), transform=double_event, on_event=seen.append)
        ) as p:
            return [await anext(p) for _ in range(4)]

    seen = []
    assert run(main) == [0, 2, 2, 6]
    assert seen == [0, 2, 2, 6, "closed"]


def serve_images(run, api, url, **options):
    async def main():
        model = ai.ImageModel("painter", "studio", api, url)
        return await ai.generate_images(model, "a cat", ai.ImageGenerationOptions(**options))

    return run(main)


INLINE = {"image_url": {"url": f"data:image/png;base64,{PNG}"}}


@pytest.mark.parametrize(
    ("api", "answer"),
    [
        ("openai-images", {"data": [{"b64_json": PNG}]}),
        ("openrouter-images", {"choices": [{"message": {"images": [INLINE]}}]}),
    ],
)
def test_builtin_image_providers_return_bytes(run, server, api, answer):
    served = serve_responses(
        server, lambda exchange: exchange.send_body(json.dumps(answer).encode())
    )
    assert serve_images(run, api, server.url, api_key=API_KEY) == (
        ai.GeneratedImage("image/png", b"picture"),
    )
    assert served[0].headers["authorization"] == f"Bearer {API_KEY}"
    with pytest.raises(ai.ImageGenerationError, match="max_response_bytes"):
        serve_images(run, api, server.url, max_response_bytes=10)
    serve_responses(server, make_error_handler(401, f"Bad key {API_KEY}"))
    with pytest.raises(ai.ImageGenerationError, match=r"Bad key \[redacted\]"):
        serve_images(run, api, server.url, api_key=API_KEY)


def test_image_provider_can_be_registered_and_removed(run):
    ai.register_image_provider("studio", lambda m, prompt, o: [ai.GeneratedImage("x", url=prompt)])
    assert serve_images(run, "own", "")[0].url == "a cat"
    ai.unregister_image_provider("studio")
    with pytest.raises(ai.ImageGenerationError, match="No image provider"):
        serve_images(run, "own", "")
