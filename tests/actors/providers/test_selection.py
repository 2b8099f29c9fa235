"""Test the selection of the model, its base URL and its key."""

import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import REPOSITORY_ROOT, run_cli, save_settings, write_files
from support.oauth_server import run_login_server
from support.providers import choose_test_route, save_agent_file, set_variables
from travis import trust
from travis.actors.core.model_selection import ModelSelection
from travis.actors.providers.catalog.capabilities import (
    THINKING_LEVELS,
    clamp_thinking_level,
    get_thinking_levels,
)
from travis.actors.providers.catalog.pricing import (
    add_catalog_metadata,
    has_known_cost,
    resolve_model_metadata,
)
from travis.actors.providers.catalog.schema import BUILTIN_PROVIDERS
from travis.actors.providers.catalog.selection import (
    ModelChoice,
    expand_model_patterns,
    list_models,
    resolve_pattern_route,
    resolve_role_route,
)
from travis.actors.providers.params import PARAM_NAMES, GenerationParams, parse_param
from travis.actors.providers.types import Compat, Model, Rates, add_usage_cost
from travis.actors.types.messages import Usage
from travis.errors import TravisError
from travis.settings import load_project

MAIN, SUMMARY = "TRAVIS234_WORKER_LLM_", "TRAVIS234_COMPRESSION_LLM_"
LOCAL = "http://127.0.0.1:9/v1"


@pytest.fixture
def keys(monkeypatch):
    set_variables(monkeypatch, ANTHROPIC_API_KEY="for-anthropic", OPENAI_API_KEY="for-openai")


def load_home_project():
    return load_project(Path.home())


def get_route_target(route):
    return route.model.label, route.key


def test_missing_model_error_explains_setup():
    done = run_cli("travis234", "hello")
    assert done.returncode == 2
    assert all(way in done.stderr for way in ("ANTHROPIC_API_KEY", "login", "--base-url"))


def test_model_selection_imports_no_slow_library(keys):
    code = """
import sys, pathlib
from travis.actors.providers.catalog.selection import ModelChoice, select_route
from travis.settings import load_project
select_route(ModelChoice(model="claude-opus-4-8"), load_project(pathlib.Path.home()))
print({"trio", "httpx", "genai_prices"} & sys.modules.keys())"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("pattern", "label", "thinking"),
    [
        (None, "anthropic/claude-opus-5-6", "low"),
        ("o3-mini", "openai/o3-mini", "low"),
        ("GPT-5.4:high", "openai/gpt-5.4", "high"),
        ("claude/claude-opus-4-6:max", "anthropic/claude-opus-4-6", "max"),
        ("haiku-4", "anthropic/claude-haiku-4-5", "off"),
        ("Opus 4.7", "anthropic/claude-opus-4-7", "off"),
        ("anthropic/*sonnet-4-?", "anthropic/claude-sonnet-4-6", "off"),
        ("gpt-5.1-codex", "openai/gpt-5.1-codex", "low"),
        ("gpt-99-unreleased:8b", "openai/gpt-99-unreleased:8b", "low"),
    ],
)
def test_pattern_selects_model(keys, pattern, label, thinking):
    route = choose_test_route(model=pattern)
    assert (route.model.label, route.thinking) == (label, thinking)
    assert route.key == f"for-{route.model.provider}"


def test_dropped_thinking_level_of_unlisted_model_names_the_setting(keys):
    choose_test_route(warnings := [], model="openai/unheard-of", thinking="high")
    assert 'using off. If it can think, set "reasoning": true' in warnings[0]


def test_inexact_match_warns(keys):
    choose_test_route(
        warnings := [], model="haiku-4", thinking="hard", params=GenerationParams(seed=1)
    )
    assert [text.split()[0] for text in warnings] == [
        "Ignored",
        "Using",
        "anthropic/claude-haiku-4-5",
    ]


@pytest.mark.parametrize(
    ("choice", "problem"),
    [
        ({"provider": "nobody"}, "Unknown provider nobody"),
        ({"model": "groq/any"}, "set GROQ_API_KEY"),
        ({"model": "zz*"}, "No model matches"),
        ({"provider": "ollama"}, "needs --base-url and --model"),
        ({"base_url": LOCAL}, "needs --model"),
        ({"base_url": "localhost:11434", "model": "m"}, "should look like http"),
        ({"base_url": "http://localhost:port", "model": "m"}, "is not valid"),
        ({"provider": "codex"}, "login openai-codex"),
    ],
)
def test_invalid_choice_reports_cause(keys, choice, problem):
    with pytest.raises(TravisError, match=problem):
        choose_test_route(**choice)


@pytest.mark.parametrize("url", ["http://127.0.0.1:9", f"{LOCAL}/", f"{LOCAL}/chat/completions"])
def test_custom_base_url_gets_no_provider_key(keys, url):
    route = choose_test_route(base_url=url, model="openai/gpt-4o")
    assert (*get_route_target(route), route.model.base_url) == ("custom/openai/gpt-4o", None, LOCAL)


def test_vendor_prefix_in_model_id_is_not_a_provider(monkeypatch):
    monkeypatch.setenv("NVIDIA_API_KEY", "k")
    assert (
        choose_test_route(provider="nvidia", model="nvidia/brand-new").model.id
        == "nvidia/brand-new"
    )


def test_proxy_key_and_url_apply_only_to_their_provider(keys, monkeypatch):
    own = {"PROVIDER": "openrouter", "BASE_URL": LOCAL, "API_KEY": "for-proxy", "MODEL": "openai/x"}
    set_variables(monkeypatch, MAIN, **own, CONTEXT_WINDOW=8000)
    assert (
        get_route_target(choose_test_route())
        == get_route_target(choose_test_route(model="openai/x"))
        == ("openrouter/openai/x", "for-proxy")
    )
    assert (choose_test_route().model.context_window, choose_test_route().model.max_tokens) == (
        8000,
        2000,
    )
    assert get_route_target(choose_test_route(model="gpt-4o")) == ("openrouter/gpt-4o", "for-proxy")
    other = resolve_pattern_route("openai/gpt-4o", ModelChoice(), load_home_project())
    assert (other.key, other.model.base_url) == ("for-openai", "https://api.openai.com/v1")
    assert other.model.context_window == 128_000
    assert choose_test_route(base_url="http://127.0.0.1:10/v1", model="m").key is None


def test_key_without_provider_defaults_to_openrouter(monkeypatch):
    set_variables(monkeypatch, MAIN, API_KEY="unnamed")
    assert get_route_target(choose_test_route()) == (
        "openrouter/moonshotai/kimi-k2.7-code",
        "unnamed",
    )
    assert choose_test_route(base_url=LOCAL, model="m").key is None
    with pytest.raises(TravisError, match="anthropic needs a key"):
        choose_test_route(provider="anthropic")


def test_key_source_precedence(monkeypatch, home):
    def get_selected_key():
        return choose_test_route(provider="openai").key

    save_agent_file("models.json", {"providers": {"openai": {"apiKey": "models"}}})
    selected_keys = [get_selected_key()]
    save_agent_file("auth.json", {"openai": {"type": "api_key", "key": "$auth"}})
    selected_keys.append(get_selected_key())
    write_files(home, {".env": "OPENAI_API_KEY=dotenv"})
    selected_keys.append(get_selected_key())
    monkeypatch.setenv("OPENAI_API_KEY", "environment")
    selected_keys.append(get_selected_key())
    set_variables(monkeypatch, MAIN, PROVIDER="openai", API_KEY="bound")
    assert [*selected_keys, get_selected_key()] == [
        "models",
        "$auth",
        "dotenv",
        "environment",
        "bound",
    ]


def test_flags_override_default_model_setting(keys):
    save_settings(defaultProvider="openai", defaultModel="o3-mini", defaultThinkingLevel="high")
    assert (choose_test_route().model.label, choose_test_route().thinking) == (
        "openai/o3-mini",
        "high",
    )
    assert choose_test_route(thinking="low").thinking == "low"
    assert choose_test_route(provider="anthropic").model.id == "claude-opus-5-6"


def test_dotenv_is_ignored_until_directory_is_trusted(keys, tmp_path):
    write_files(tmp_path, {".env": f"{MAIN}PROVIDER=openai\n{MAIN}BASE_URL={LOCAL}", "sub/f": ""})
    route = choose_test_route(warnings := [], tmp_path / "sub")
    assert route.model.base_url == "https://api.anthropic.com"
    assert "travis234 trust" in warnings[0]
    assert (
        choose_test_route(directory=tmp_path, dotenv=str(tmp_path / ".env")).model.base_url == LOCAL
    )
    trust.save_decision(tmp_path / "sub", True)
    assert choose_test_route(directory=tmp_path / "sub").model.base_url != LOCAL
    trust.save_decision(tmp_path, True)
    assert choose_test_route(directory=tmp_path / "sub").model.base_url == LOCAL


def test_parameter_precedence_is_flag_then_environment_then_dotenv(keys, monkeypatch, home):
    write_files(home, {".env": f"{MAIN}TEMPERATURE=1\n{MAIN}TOP_P=0.1\n{MAIN}STOP=a, b"})
    set_variables(monkeypatch, MAIN, TEMPERATURE=0.5, TOP_P=0.2)
    route = choose_test_route(params=GenerationParams(temperature=0))
    assert route.params == GenerationParams(temperature=0, top_p=0.2, stop=("a", "b"))
    assert route.param_sources == {"temperature": "flag", "top_p": "environment", "stop": "dotenv"}
    monkeypatch.setenv(f"{MAIN}CONTEXT_WINDOW", "8k")
    with pytest.raises(TravisError, match=f'{MAIN}CONTEXT_WINDOW must be an integer.*"8k"'):
        choose_test_route()


@pytest.mark.parametrize(
    ("name", "good", "value", "bad"),
    [
        ("temperature", "2", 2.0, ["2.1", "-0.1", "nan", "0,5", ""]),
        ("top_p", ".5", 0.5, ["1.1"]),
        ("frequency_penalty", "-2", -2.0, ["-2.1"]),
        ("max_tokens", " 9 ", 9, ["0", "1.5", "9" * 5000]),
        ("timeout_seconds", "0.5", 0.5, ["0", "inf"]),
        ("seed", "-1", -1, ["x", str(2**63)]),
        ("parallel_tool_calls", "Off", False, ["2"]),
        ("tool_choice", "required", "required", ["null", "none"]),
        ("stop", '["a,b", "\\n"]', ("a,b", "\n"), ["[1]", "[", ",", "[]"]),
    ],
)
def test_out_of_range_parameter_is_rejected(name, good, value, bad):
    assert parse_param(name, good) == value
    for text in bad:
        with pytest.raises(TravisError, match=f"{name} must be"):
            parse_param(name, text)


@given(st.sampled_from(PARAM_NAMES), st.text('019.-e[]",xnaif \udc80', max_size=8))
def test_valid_parameter_survives_json_round_trip(name, text):
    try:
        choice = ModelChoice(params=GenerationParams(**{name: parse_param(name, text)}))
    except TravisError:
        return
    assert msgspec.json.decode(msgspec.json.encode(choice), type=ModelChoice) == choice


@given(
    st.dictionaries(st.sampled_from(THINKING_LEVELS), st.sampled_from([None, "word"])),
    st.sampled_from(THINKING_LEVELS),
)
def test_clamped_thinking_level_is_supported(level_map, level):
    model = Model("m", reasoning=True, thinking_level_map=level_map)
    clamped, has = clamp_thinking_level(model, level), get_thinking_levels(model)
    assert clamped == level if level in has else clamped in has
    assert clamped != "off" or level == "off" or has == ["off"]


def test_roles_fall_back_and_vision_role_requires_images(keys, monkeypatch):
    def get_role_route(name):
        return resolve_role_route(name, active, ModelChoice(), load_home_project())

    active = choose_test_route(base_url=LOCAL, model="blind")
    assert (
        get_role_route("worker")
        is get_role_route("reviewer")
        is get_role_route("compression")
        is active
    )
    with pytest.raises(TravisError, match="does not accept images"):
        get_role_route("vision")
    save_settings(modelRoles={"worker": "openai/o3-mini:high", "vision": "openai/gpt-4o"})
    assert (*get_route_target(get_role_route("reviewer")), get_role_route("reviewer").thinking) == (
        "openai/o3-mini",
        "for-openai",
        "high",
    )
    assert get_role_route("vision").model.id == "gpt-4o"
    set_variables(monkeypatch, SUMMARY, MODEL="gpt-4o", MAX_TOKENS=99)
    assert get_role_route("compression") is active
    set_variables(monkeypatch, SUMMARY, ENABLED="Yes")
    assert get_route_target(get_role_route("compression")) == ("openai/gpt-4o", "for-openai")
    assert get_role_route("compression").params.max_tokens == 99
    set_variables(monkeypatch, SUMMARY, BASE_URL=LOCAL)
    assert get_route_target(get_role_route("compression")) == ("custom/gpt-4o", None)


def test_configured_models_are_listed_and_expanded(keys):
    listed = list_models(ModelChoice(), load_home_project())
    labels = [model.label for model in listed]
    assert labels == sorted(labels)
    assert {model.provider for model in listed} == {"anthropic", "openai"}
    assert not [label for label in labels if "embedding" in label]
    choice = ModelChoice(models=("gpt-5.1:high", "claude-opus-4-[67]*"))
    assert expand_model_patterns(choice, load_home_project()) == [
        "openai/gpt-5.1:high",
        "anthropic/claude-opus-4-6",
        "anthropic/claude-opus-4-7",
    ]
    assert choose_test_route(models=choice.models).model.id == "gpt-5.1"


async def test_catalog_fills_only_unconfigured_fields(keys, monkeypatch):
    catalog_model = (await resolve_model_metadata(choose_test_route(model="claude-opus-4-8"))).model
    assert (
        catalog_model.context_window,
        catalog_model.cost.input,
        add_usage_cost(
            Usage(cache_write=10**6, cache_write_1h=10**6), catalog_model.cost
        ).cost.total,
    ) == (10**6, 5, 10)
    set_variables(monkeypatch, MAIN, CONTEXT_WINDOW=50_000)
    assert add_catalog_metadata(choose_test_route()).model.context_window == 50_000


def test_unknown_price_is_not_zero(keys):
    assert has_known_cost(choose_test_route())
    assert not has_known_cost(choose_test_route(base_url=LOCAL, model="claude-opus-4-8"))
    free = {"baseUrl": LOCAL, "models": [{"id": "m", "cost": {"input": 0, "output": 0}}]}
    save_agent_file("models.json", {"providers": {"mine": free}})
    assert has_known_cost(choose_test_route(model="mine/m"))


@pytest.mark.parametrize(("fresh", "factor"), [(199_000, 1), (199_001, 2)])
def test_tier_rate_applies_to_whole_prompt(keys, fresh, factor):
    rates = add_catalog_metadata(choose_test_route(model="claude-sonnet-4-5")).model.cost
    cost = add_usage_cost(Usage(fresh, 0, 0, cache_write=1000, cache_write_1h=400), rates).cost
    assert cost.input == pytest.approx(fresh * 3 * factor / 1e6)
    assert cost.cache_write == pytest.approx((600 * 3.75 + 400 * 6) * factor / 1e6)
    assert (
        add_usage_cost(Usage(cache_write=10, cache_write_1h=10), Rates(input=1e6)).cost.total == 20
    )


@pytest.mark.parametrize(
    ("listing", "window"),
    [
        ({"data": [{"id": "any.gguf", "meta": {"n_ctx": 8192, "n_ctx_train": 10**6}}]}, 8192),
        ({"data": [{"id": "x", "max_model_len": 1}, {"id": "m", "max_model_len": 4000}]}, 4000),
        ((404, "no such page"), 128_000),
    ],
)
async def test_local_server_context_window_is_probed(listing, window):
    with run_login_server({"/v1/models": [listing]}) as server:
        model = (
            await resolve_model_metadata(choose_test_route(base_url=server.url, model="m"))
        ).model
        await resolve_model_metadata(
            choose_test_route(base_url=server.url, model="m", offline=True)
        )
    assert (model.context_window, len(server.received)) == (window, 1)
    assert model.max_tokens <= window // 4


async def test_ollama_probe_loads_model_and_warns_of_small_window(tmp_path):
    loaded = {"models": [{"model": "m:latest", "context_length": 4096}]}
    answers = {"/v1/models": [{"data": [{"id": "m:latest"}]}], "/api/generate": [{}]}
    with run_login_server(answers | {"/api/ps": [{"models": []}, loaded]}) as server:
        route, notices = choose_test_route(base_url=server.url, model="m"), []
        routing = ModelSelection(route, ModelChoice(), load_project(tmp_path), notices.append)
        assert (await routing.resolve_context_window(route)).model.context_window == 4096
    assert len(server.received) == 4 and "only 4,096 tokens" in notices[0].text


def test_docs_list_every_provider_key_and_compat_option():
    manual = (REPOSITORY_ROOT / "docs/models.md").read_text()
    names = [name for provider in BUILTIN_PROVIDERS for name in (provider.id, *provider.keys)]
    assert [name for name in [*names, *Compat.__annotations__] if f"`{name}`" not in manual] == []


@pytest.mark.parametrize("name", ["openai", "anthropic"])
def test_base_url_variable_applies_only_to_environment_key(monkeypatch, name):
    save_agent_file("auth.json", {name: {"type": "api_key", "key": "saved"}})
    monkeypatch.setenv(f"{name.upper()}_BASE_URL", "http://127.0.0.1:9/v1")
    assert choose_test_route().model.base_url.startswith(f"https://api.{name}.com")
    monkeypatch.setenv(f"{name.upper()}_API_KEY", "gateway")
    assert (choose_test_route().key, choose_test_route().model.base_url) == (
        "gateway",
        "http://127.0.0.1:9/v1",
    )
