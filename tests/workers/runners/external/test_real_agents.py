"""Each preset, run for real against a scripted model, where its program is installed."""

import shutil

import pytest

from support import real_external_agents
from support.handoffs import FIXED_SOURCE, make_calc_project, start_test_run, wait_for_task_views
from support.real_external_agents import PLACEHOLDER_API_KEY, STORED_LOGIN_TOKEN
from travis.actors.external.presets import PRESETS
from travis.supervisor.sandbox import bubblewrap
from travis.workers import api

MODELS = {"claude": "sonnet", "gemini": "gemini-2.5-pro", "codex": "m", "pi": "openai/m"}


@pytest.mark.parametrize(
    ("agent", "credential"),
    [
        *((name, "key") for name in PRESETS),
        *((name, "login") for name in ("claude", "codex", "pi")),
    ],
)
def test_real_agent_is_corrected_in_its_session_and_verified(
    agent, credential, model, home, tmp_path, monkeypatch
):
    preset = PRESETS[agent]
    if not shutil.which(preset.command[0]):
        pytest.skip(f"{preset.command[0]} is not on PATH")
    variables = real_external_agents.configure_external_agents(
        model.url, home, credential == "login"
    )
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    model.script = real_external_agents.make_command_per_turn_script(
        "echo '# soon' >> calc.py", f"printf '{FIXED_SOURCE}' >calc.py"
    )
    repo = make_calc_project(tmp_path)
    monkeypatch.setenv("PWD", str(repo))
    model_name = MODELS.get(agent.removesuffix("-acp"), "mock/m")
    store, run = start_test_run(
        repo, {"agent": agent, "model": model_name, "prompt": "/help --fix add"}
    )
    while (task := wait_for_task_views(store, run)[0]).question:
        api.reply_to_task(store, task.task_id, "allow")

    assert (task.verdict, task.prompt_count) == ("verified", 2), task.reason
    assert task.summary == "All done."
    token = STORED_LOGIN_TOKEN if credential == "login" else PLACEHOLDER_API_KEY
    assert all(token in headers for headers in model.script.headers)
    assert task.sandbox == (None if bubblewrap.get_unavailable_reason() else "guarded")
    first, second = model.script.turns
    assert "/help --fix add" in first
    assert "All done." in second and "Your work was not accepted" in second
    assert "a - b" in (repo / "calc.py").read_text()
    if preset.tokens != "never":
        assert task.usage.tokens == 4 * 110
        assert task.usage.cost_known == preset.reports_cost
