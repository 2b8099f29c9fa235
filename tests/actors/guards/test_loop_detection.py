import pytest
import trio

from travis.actors.guards.loop_detection import LoopDetector
from travis.actors.types.messages import (
    AssistantMessage,
    Text,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)


async def count_allowed_rounds(
    command=lambda n: "ls", output=lambda n: "a", seconds=0, steered=False
):
    hook = LoopDetector()
    for n in range(30):
        call = ToolCall(str(n), "bash", {"command": command(n)})
        if (await hook(AssistantMessage([call], "api", "provider", "model"))).failed:
            return n
        await trio.sleep(seconds)
        await hook(ToolResultMessage(call.id, "bash", [Text(output(n))]))
        if steered and n == 8:
            await hook(UserMessage("Try once more."))
    return 30


@pytest.mark.parametrize(
    ("options", "expected_count"),
    [
        ({}, 10),
        ({"command": str}, 30),
        ({"output": str}, 30),
        ({"seconds": 2}, 30),
        ({"steered": True}, 19),
    ],
)
async def test_only_fast_identical_rounds_count_as_loop(autojump_clock, options, expected_count):
    assert await count_allowed_rounds(**options) == expected_count
