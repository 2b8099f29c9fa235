import os
from functools import partial

import trio
from msgspec.structs import replace

from support import run_git
from support.gate import make_gate_config
from support.handoffs import make_calc_project
from travis.supervisor.process_tags import add_owner_tag
from travis.workers.config import OrchestrationSettings
from travis.workers.gate.baseline import run_baseline


async def test_summary_names_failed_tests_and_checks_that_cannot_start(tmp_path):
    repo = make_calc_project(tmp_path)
    gate_config = make_gate_config(repo, "pytest -q", "true", "no-such-program")
    summary = await run_baseline(gate_config, run_git(repo, "rev-parse", "HEAD"))
    assert [(failure.command, failure.tests) for failure in summary.failures] == [
        ("pytest -q", ["test_calc.py::test_add"]),
        ("no-such-program", []),
    ]
    assert [result.exit_code for result in summary.failed_results] == [1, 127]
    assert not gate_config.scratch_directory.exists()


async def test_failed_setup_is_reported(tmp_path):
    repo = make_calc_project(tmp_path)
    gate_config = make_gate_config(repo, "true", settings=OrchestrationSettings(setup="exit 3"))
    summary = await run_baseline(gate_config, run_git(repo, "rev-parse", "HEAD"))
    assert "exited 3" in summary.setup_error


async def test_runs_are_shared_until_the_environment_changes(tmp_path):
    repo, log_path = make_calc_project(tmp_path), tmp_path / "runs.log"
    base, cache_directory = run_git(repo, "rev-parse", "HEAD"), tmp_path / "cache"
    env = {"PATH": f"{tmp_path}/venv/bin:{os.defpath}"}
    (site_packages := tmp_path / "venv/lib/python3/site-packages").mkdir(parents=True)
    gate_config = make_gate_config(
        repo, f"echo >>'{log_path}'; false", cache_directory=cache_directory, env=env
    )

    async def count_runs(**overrides):
        assert (await run_baseline(replace(gate_config, **overrides), base)).failures
        return len(log_path.read_text())

    async with trio.open_nursery() as nursery:
        for tag in ("a", "b"):
            overrides = {"scratch_directory": tmp_path / tag, "env": add_owner_tag(env, tag)}
            nursery.start_soon(partial(count_runs, **overrides))
    assert await count_runs() == 1
    assert await count_runs(env=env | {"MODE": "strict"}) == 2
    (site_packages / "new_package").mkdir()
    assert await count_runs() == 3
    for path in cache_directory.glob("*.json"):
        path.write_text("{")
    assert await count_runs() == 4
