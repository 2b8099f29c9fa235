"""Test the parsing of models.json, auth.json and .env."""

import json
import sys

import pytest

from support import write_files
from support.providers import choose_test_route, save_agent_file
from travis.actors.providers.auth.environment import strip_credentials
from travis.actors.providers.catalog.registry import (
    list_providers,
    register_provider,
    unregister_provider,
)
from travis.errors import TravisError
from travis.redact import redact_registered_secrets

LOCAL = "http://127.0.0.1:9/v1"
SECRET = "S3cret-0123456789"


def save_provider_config(**fields):
    save_agent_file(
        "models.json", {"providers": {"mine": {"baseUrl": LOCAL, "models": [{"id": "m"}]} | fields}}
    )


def test_models_json_accepts_comments_bom_and_crlf():
    text = """\ufeff{ // the "providers"
      "providers": { /* one, for
      now */ "ollama": {"baseUrl": "http://127.0.0.1:9/v1", "name": "a /* b */ c // d",
        "models": [{"id": "m", "contextWindow": "32000", "input": ["text", "image"]}]}}}"""
    save_agent_file("models.json", text.replace("\n", "\r\n"))
    model = choose_test_route().model
    assert (model.label, model.base_url, model.context_window) == ("ollama/m", LOCAL, 32000)
    assert "ollama" in list_providers()


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ('/* a\nb */ {\n"providers": {,}}', r"models.json, line 3, column 15"),
        ('{"mine": {}}', "must hold"),
        ('{"providers": {"mine": {"models": [{"id": "m"}]}}}', 'needs a "baseUrl"'),
        ('{"providers": {"openai": {"baseURL": "x"}}}', 'write "baseUrl"'),
        ('{"providers": {"openai": {"api": "soap"}}}', 'unknown api "soap"'),
        ('{"providers": {"openai": {"models": [{}]}}}', 'needs an "id"'),
        ('{"providers": {"openai": {"models": [{"id": "m", "context_window": 1}]}}}', "write"),
        ('{"providers": {"openai": {"models": [{"id": "m", "maxTokens": 0}]}}}', "maxTokens"),
        ('{"providers": {"openai": {"compat": {"supportsStore": "maybe"}}}}', "supportsStore"),
        ('{"providers": {"xai": {"models": [{"id": "m", "cost": {"input": 1e999}}]}}}', "cost"),
        ('{"providers": {"openai": {"oauth": "yes"}}}', "oauth"),
        ('{"providers": {"openai": []}}', "expected an object"),
    ],
)
def test_invalid_models_json_reports_cause(monkeypatch, content, problem):
    monkeypatch.setenv("OPENAI_API_KEY", "k")
    save_agent_file("models.json", content)
    with pytest.raises(TravisError, match=problem):
        choose_test_route()


def test_builtin_provider_can_be_overridden(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "k")
    amended = {"baseUrl": LOCAL, "modelOverrides": {"gpt-6.2-sol": {"maxTokens": 99}}}
    save_agent_file("models.json", {"providers": {"OpenAI": amended}})
    route = choose_test_route()
    assert (route.model.base_url, route.model.max_tokens, route.model.reasoning) == (
        LOCAL,
        99,
        True,
    )


@pytest.mark.parametrize(
    ("written", "key"),
    [
        ("$MY_KEY", SECRET),
        ("x-${MY_KEY}y", f"x-{SECRET}y"),
        ("$$MY_KEY$!", "$MY_KEY!"),
        ("!echo ' $MY_KEY; done '", "$MY_KEY; done"),
    ],
)
def test_api_key_expands_variable_or_runs_command(monkeypatch, written, key):
    monkeypatch.setenv("MY_KEY", SECRET)
    save_provider_config(apiKey=written, authHeader=True, headers={"X-Also": written})
    route = choose_test_route()
    assert route.key == key
    assert route.model.headers == {"X-Also": key, "authorization": f"Bearer {key}"}


@pytest.mark.parametrize(
    ("written", "problem"),
    [
        ("$UNSET", "needs the variable UNSET"),
        ("!false", "exited with 1"),
        ("!true", "printed nothing"),
        ("!no-such-program", "could not start"),
        (f"!{sys.executable} -Sc 'print(1); print(2)'", "invalid in an HTTP header"),
        ("“curly”", "invalid in an HTTP header"),
    ],
)
def test_unresolvable_api_key_reports_cause(written, problem):
    save_provider_config(apiKey=written)
    with pytest.raises(TravisError, match=problem):
        choose_test_route(provider="mine")


def test_tools_get_only_passed_through_keys():
    save_provider_config(apiKey="$MY_KEY", headers={"X-Token": "${MY_TOKEN}", "X-User": "$USER"})
    names = ["MY_KEY", "MY_TOKEN", "USER", "HF_TOKEN", "GROQ_API_KEY", "AWS_SECRET_ACCESS_KEY"]
    env = dict.fromkeys(names, "x") | {"TRAVIS234_TOOL_ENV_PASSTHROUGH": "A, HF_TOKEN"}
    assert list(strip_credentials(env)) == ["USER", "HF_TOKEN", "TRAVIS234_TOOL_ENV_PASSTHROUGH"]


def test_every_loaded_key_is_redacted(monkeypatch, home):
    secrets = [f"{SECRET}-{n}" for n in range(4)]
    monkeypatch.setenv("GROQ_API_KEY", secrets[0])
    write_files(home, {".env": f"GROQ_API_KEY={secrets[1]}"})
    save_agent_file("auth.json", {"xai": {"type": "api_key", "key": secrets[2]}})
    save_provider_config(apiKey=secrets[3])
    route = choose_test_route(provider="groq")
    assert SECRET not in redact_registered_secrets(" ".join(secrets)) + repr(route)


@pytest.mark.parametrize(
    "line",
    [
        "GROQ_API_KEY=k1",
        '\ufeffexport GROQ_API_KEY = "k1"  # mine\r\n',
        "OTHER='unclosed\nnot a binding\nGROQ_API_KEY=k1 \n",
    ],
)
def test_dotenv_accepts_common_syntax_variants(home, line):
    write_files(home, {".env": line})
    assert choose_test_route().key == "k1"


@pytest.mark.parametrize("line", ["GROQ_API_KEY: k1", "GROQ_API_KEY='k1", "GROQ_API_KEY"])
def test_invalid_model_variable_in_dotenv_reports_line(home, line):
    write_files(home, {".env": f"A=1\n\n{line}\n"})
    with pytest.raises(TravisError, match=r"\.env, line 3"):
        choose_test_route()


@pytest.mark.parametrize(
    "entry", ["sk-bare", {"type": "api_key"}, {"type": "oauth"}, {"type": "key", "key": SECRET}]
)
def test_invalid_auth_entry_error_omits_secret(entry):
    save_agent_file("auth.json", json.dumps({"groq": entry}))
    with pytest.raises(TravisError, match=r'auth\.json: in "groq"') as caught:
        choose_test_route()
    assert SECRET not in str(caught.value)


def test_provider_can_be_registered_for_process():
    register_provider("ext", {"baseUrl": LOCAL, "apiKey": "k", "models": [{"id": "m"}]})
    assert (choose_test_route().model.label, choose_test_route().key) == ("ext/m", "k")
    unregister_provider("ext")
    assert "ext" not in list_providers()
