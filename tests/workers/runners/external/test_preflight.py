"""The launches that are rejected before a run is created, and the keys that an agent gets."""

import os

import pytest

from support import commit_files, fake_external_agents, save_settings, write_files
from support.handoffs import make_calc_project
from travis.actors.external import presets
from travis.errors import TravisError
from travis.mailbox.records import Budget, LaunchConfig
from travis.settings import load_project
from travis.workers import api
from travis.workers.operations.handoff import build_run_records
from travis.workers.runners.external.preflight import resolve_external_agent

KEYS = ("ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN", "OPENAI_API_KEY", "CODEX_API_KEY")
KEYS += ("GEMINI_API_KEY", "AWS_SECRET_ACCESS_KEY")


@pytest.fixture
def repo(tmp_path, monkeypatch):
    for program in ("claude", "codex", "gemini", "pi", "mine"):
        fake_external_agents.install_fake_agent(monkeypatch, program)
    return make_calc_project(tmp_path)


def collect_warnings(repo, agent, model=None, task_budget=None, **run_options):
    task_fields = {
        "name": "a",
        "prompt": "Go.",
        "agent": agent,
        "model": model,
        "budget": task_budget,
    }
    warnings = []
    build_run_records(
        [api.parse_task_spec(task_fields)],
        api.RunOptions(working_directory=repo, **run_options),
        warnings.append,
    )
    return " ".join(warnings)


def configure_custom_agent(*command):
    save_settings(orchestration={"agents": {"mine": {"command": command}}})


@pytest.mark.parametrize(
    ("agent", "run_options", "cause"),
    [
        ("cloud", {}, "no agent cloud. Choose from travis, claude, codex"),
        ("codex", {"budget": Budget(usd=1)}, "cost of codex is unknown"),
        ("gemini", {"task_budget": 1}, "cost of gemini is unknown"),
        ("gemini-acp", {"budget": Budget(usd=1)}, "Limit time instead"),
        ("mine", {"budget": Budget(tokens=9)}, "tokens of mine are unknown"),
        ("mine", {"model": "m"}, "--model cannot reach it"),
        ("pi", {"model": "--api-key"}, "not a valid model name"),
        ("codex", {"choice": {"baseUrl": "http://127.0.0.1/v1"}}, "does not take --base-url"),
        ("claude", {"choice": {"provider": "bedrock"}}, "does not take --provider"),
    ],
)
def test_unsupported_option_is_rejected(repo, agent, run_options, cause):
    configure_custom_agent("mine")
    with pytest.raises(TravisError, match=cause):
        collect_warnings(repo, agent, **run_options)


def test_enforceable_limits_are_accepted_with_a_warning_if_imprecise(repo):
    configure_custom_agent("mine")
    assert collect_warnings(repo, "mine", budget=Budget(seconds=5)) == ""
    assert collect_warnings(repo, "claude", budget=Budget(usd=1, tokens=9)) == ""
    assert "one prompt can pass the limit" in collect_warnings(
        repo, "codex", budget=Budget(tokens=9)
    )
    assert "thinking" in collect_warnings(repo, "codex", choice={"thinking": "high"})


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["no-such-agent"], "needs the program no-such-agent"),
        (["./calc.py"], "cannot be run"),
        (["sh", "-c", "mine '{prompt}'"], "must be a whole argument"),
        (["mine", "-m", "{model}"], "no value for {model}. Give --model"),
    ],
)
def test_invalid_command_is_rejected(repo, command, cause):
    configure_custom_agent(*command)
    with pytest.raises(TravisError, match=cause):
        collect_warnings(repo, "mine")


def test_agent_settings_of_an_untrusted_project_are_rejected(repo, tmp_path):
    configured_repo = make_calc_project(tmp_path / "other", **{".claude/settings.json": "{}"})
    with pytest.raises(TravisError, match=r"\.claude/settings.json.*travis234 trust"):
        collect_warnings(configured_repo, "claude")
    assert (
        collect_warnings(configured_repo, "claude", approve=True)
        == collect_warnings(configured_repo, "codex")
        == ""
    )


def test_agent_settings_are_found_through_symlinks_and_letter_case(repo):
    (repo / ".gemini").symlink_to("elsewhere")
    commit_files(repo, {".Pi/Extensions/a.ts": "", ".claude/commands/a.md": ""})
    for agent, file in {"gemini": r"\.gemini", "pi": r"\.Pi/Extensions/a.ts"}.items():
        with pytest.raises(TravisError, match=file):
            collect_warnings(repo, agent)
    assert collect_warnings(repo, "claude") == ""


def test_enforced_tool_policy_rejects_external_agents(repo):
    save_settings(toolPolicy={"mode": "enforce"})
    with pytest.raises(TravisError, match="cannot enforce it on codex"):
        collect_warnings(repo, "codex")


def get_key_names(repo, agent, **choice):
    resolved_agent = resolve_external_agent(
        LaunchConfig(repository=str(repo), agent=agent, choice=choice), load_project(repo)
    )
    return {
        name
        for name in presets.build_environment(os.environ, resolved_agent.key_variables)
        if name in KEYS
    }


def test_agent_gets_only_its_own_providers_keys(repo, monkeypatch):
    for name in KEYS:
        monkeypatch.setenv(name, "key")
    assert get_key_names(repo, "claude") == {"ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN"}
    assert get_key_names(repo, "codex") == {"OPENAI_API_KEY", "CODEX_API_KEY"}
    assert get_key_names(repo, "pi", model="google/gemini") == {"GEMINI_API_KEY"}
    assert get_key_names(repo, "pi", provider="openai", model="gpt") == {"OPENAI_API_KEY"}
    assert get_key_names(repo, "pi", model="local/m") == get_key_names(repo, "pi") == set()
    assert "gets none of your provider keys" in collect_warnings(repo, "pi")
    monkeypatch.setenv("TRAVIS234_TOOL_ENV_PASSTHROUGH", "CODEX_API_KEY, GEMINI_API_KEY")
    assert get_key_names(repo, "pi") == {"CODEX_API_KEY", "GEMINI_API_KEY"}


def test_multi_provider_agent_gets_the_only_key_from_a_dotenv(repo, home):
    write_files(home, {"keys.env": "OPENAI_API_KEY=key\n"})
    assert get_key_names(repo, "pi", dotenv=str(home / "keys.env")) == {"OPENAI_API_KEY"}


def test_codex_gets_the_openai_key_unless_it_has_a_stored_login(repo, home, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    assert get_key_names(repo, "codex") == {"OPENAI_API_KEY", "CODEX_API_KEY"}
    write_files(home, {".codex/auth.json": "{}"})
    assert get_key_names(repo, "codex") == {"OPENAI_API_KEY"}


def test_setting_with_a_preset_name_replaces_only_its_command(repo):
    save_settings(orchestration={"agents": {"codex": {"command": ["mine", "exec", "--json"]}}})
    preset = resolve_external_agent(
        LaunchConfig(repository=str(repo), agent="codex"), load_project(repo)
    ).preset
    argv = presets.build_command_line(preset, model="m", session="s")
    assert argv[0].endswith("/mine") and preset.format == "codex"
    assert argv[1:] == ["exec", "--json", "--model=m", "resume", "s", "-"]


def test_missing_pi_error_names_its_current_package(tmp_path, monkeypatch):
    repo = make_calc_project(tmp_path)
    directories = [d for d in os.get_exec_path() if not os.path.exists(os.path.join(d, "pi"))]
    monkeypatch.setenv("PATH", os.pathsep.join(directories))
    with pytest.raises(TravisError, match="npm install -g @earendil-works/pi-coding-agent"):
        collect_warnings(repo, "pi")
