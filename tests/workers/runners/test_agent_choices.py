"""Which server and options a fallback's name selects."""

import pytest

from travis.callbacks import ignore
from travis.mailbox.records import Budget, LaunchConfig
from travis.settings import load_project
from travis.workers.runners.agent_choices import resolve_fallbacks

LOCAL_SERVER = {"baseUrl": "http://127.0.0.1:9/v1"}
OPENROUTER = {"provider": "openrouter"}


@pytest.mark.parametrize(
    ("server_options", "name", "expected_options"),
    [
        (LOCAL_SERVER, "qwen3:8b", LOCAL_SERVER),
        (LOCAL_SERVER, "anthropic/claude-sonnet-4-5", {}),
        # Without a key for OpenAI, the prefix is part of an OpenRouter id.
        (OPENROUTER, "openai/gpt-5", OPENROUTER),
    ],
)
def test_fallback_stays_on_the_server_unless_it_names_another_provider(
    tmp_path, monkeypatch, server_options, name, expected_options
):
    for variable in ("ANTHROPIC_API_KEY", "OPENROUTER_API_KEY"):
        monkeypatch.setenv(variable, "placeholder")
    launch = LaunchConfig(
        repository=str(tmp_path), choice=server_options | {"model": "first", "offline": True}
    )
    (fallback,) = resolve_fallbacks(launch, [name], load_project(tmp_path), Budget(), ignore)
    assert fallback.agent == "travis"
    assert fallback.choice == expected_options | {"model": name, "offline": True}
