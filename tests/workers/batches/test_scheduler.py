"""Resuming, retries and budgets."""

import json
import os
import shutil
import subprocess

import pytest
import trio

from support import BIN_DIRECTORY, is_running, wait_until, write_files
from support.batches import (
    FIX_EVEN_TASKS_SCRIPT,
    FIX_SCRIPT,
    REPORT_USAGE_SCRIPT,
    count_finished_episodes,
    load_batch_results,
    make_multi_task_package,
    make_shell_candidate,
    run_test_batch,
    strip_report_spend,
    write_candidate_set,
)
from support.evals import get_refusal_code, needs_sandbox
from travis.errors import TravisError
from travis.files import acquire_file_lock
from travis.mailbox.records import Budget
from travis.traaviis.batches.spec import Candidate, EpisodeSettings
from travis.workers.batches import scheduler
from travis.workers.batches.budget import EpisodeUsage
from travis.workers.batches.executors import local

PATCH = "--- a/limit.cfg\n+++ b/limit.cfg\n@@ -1 +1 @@\n-1\n+10\n"


@pytest.fixture(autouse=True)
def disable_backoff(monkeypatch):
    monkeypatch.setattr(scheduler, "INITIAL_BACKOFF_SECONDS", 0)


class StartCounter:
    """Counts the starts of an agent whose script begins with `script_prefix`."""

    def __init__(self, directory):
        self.file = directory / "starts"
        self.script_prefix = f"echo >> {self.file}; "

    def pop_count(self):
        start_count = self.file.stat().st_size if self.file.exists() else 0
        self.file.unlink(missing_ok=True)
        return start_count


def test_rerun_skips_finished_episodes_and_runs_new_repeats(tmp_path):
    package, output_directory, start_counter = (
        make_multi_task_package(tmp_path / "e", 3),
        tmp_path / "out",
        StartCounter(tmp_path),
    )
    agent = make_shell_candidate("a", start_counter.script_prefix + FIX_EVEN_TASKS_SCRIPT)
    first_result = run_test_batch(package, output_directory, agent)
    assert (start_counter.pop_count(), first_result.statistics.get_candidate("a").solved) == (3, 2)
    assert (run_test_batch(package, output_directory, agent).report, start_counter.pop_count()) == (
        first_result.report,
        0,
    )
    assert (
        run_test_batch(package, output_directory, agent, repeat=2)
        .statistics.get_candidate("a")
        .solved,
        start_counter.pop_count(),
    ) == (4, 3)


def test_episode_with_missing_archive_is_rerun(tmp_path):
    package, output_directory, start_counter = (
        make_multi_task_package(tmp_path / "e", 3),
        tmp_path / "out",
        StartCounter(tmp_path),
    )
    run_test_batch(
        package,
        output_directory,
        make_shell_candidate("a", start_counter.script_prefix + FIX_SCRIPT),
    )
    start_counter.pop_count()
    (deleted_archive := next((output_directory / "episodes").iterdir())).unlink()
    run_test_batch(
        package,
        output_directory,
        make_shell_candidate("a", start_counter.script_prefix + FIX_SCRIPT),
    )
    assert (start_counter.pop_count(), deleted_archive.exists()) == (1, True)


@pytest.mark.parametrize("change", ["script", "variable", "home", "key"])
def test_fingerprint_covers_script_variables_and_home_but_not_secrets(
    change, tmp_path, monkeypatch
):
    package, output_directory, start_counter = (
        make_multi_task_package(tmp_path / "e", 1),
        tmp_path / "out",
        StartCounter(tmp_path),
    )
    write_files(
        tmp_path, {"agent.sh": start_counter.script_prefix + FIX_SCRIPT, "home/settings": "1"}
    )
    agent = Candidate(candidate_key="a", argv=("sh", str(tmp_path / "agent.sh")))
    settings = EpisodeSettings(
        sandbox=False, env=("MAX_TOKENS", "MY_KEY"), home=str(tmp_path / "home")
    )
    for name in settings.env:
        monkeypatch.setenv(name, "one" if name == "MY_KEY" else "1")
    run_test_batch(package, output_directory, agent, settings=settings)
    if change in ("script", "home"):
        write_files(
            tmp_path,
            {"agent.sh" if change == "script" else "home/settings": start_counter.script_prefix},
        )
    else:
        monkeypatch.setenv(*(("MAX_TOKENS", "2") if change == "variable" else ("MY_KEY", "two")))
    log_lines = []
    second_result = run_test_batch(
        package, output_directory, agent, settings=settings, log=log_lines.append
    )
    assert start_counter.pop_count() == (1 if change == "key" else 2)
    assert ("a has changed: 1 old result excluded." in log_lines) == (change != "key")
    assert second_result.statistics.get_candidate("a").solved == (change != "script")


def test_fingerprint_covers_sibling_modules_but_not_logs(tmp_path):
    package, agent_directory = make_multi_task_package(tmp_path / "e", 1), tmp_path / "agent"
    write_files(
        agent_directory, {"main.sh": f". {agent_directory}/lib/edit.sh", "lib/edit.sh": FIX_SCRIPT}
    )
    agent = Candidate(candidate_key="a", argv=("sh", str(agent_directory / "main.sh")))
    settings = EpisodeSettings(sandbox=False, show=(str(agent_directory),))
    for edit, solved in (({}, 1), ({"run.log": "1"}, 1), ({"lib/edit.sh": "true"}, 0)):
        write_files(agent_directory, edit)
        log_lines = []
        batch_result = run_test_batch(
            package, agent_directory / "out", agent, settings=settings, log=log_lines.append
        )
        assert batch_result.statistics.get_candidate("a").solved == solved
        assert any("has changed" in line for line in log_lines) == (not solved)


def test_changed_package_excludes_old_results(tmp_path):
    package, output_directory = make_multi_task_package(tmp_path / "e", 2), tmp_path / "out"
    assert (
        run_test_batch(package, output_directory, make_shell_candidate("a", FIX_SCRIPT))
        .statistics.get_candidate("a")
        .solved
        == 2
    )
    for directory in (package, tmp_path / "e"):
        shutil.rmtree(directory)
    make_multi_task_package(tmp_path / "e", 2, command="false")
    statistics = run_test_batch(
        package, output_directory, make_shell_candidate("a", FIX_SCRIPT)
    ).statistics.get_candidate("a")
    assert (statistics.solved, statistics.episodes) == (0, 2)
    assert len(list((output_directory / "trvs-store/shelf/snap").iterdir())) == 1


def test_package_modified_during_run_does_not_affect_episodes(tmp_path):
    package = make_multi_task_package(tmp_path / "e", 3)
    script = f"grep -qx 1 limit.cfg && {FIX_SCRIPT}; echo 7 > {package}/subject/limit.cfg"
    assert (
        run_test_batch(package, None, make_shell_candidate("a", script), kind="eval", jobs=1)
        .statistics.get_candidate("a")
        .solved
        == 3
    )


def test_candidate_modified_during_run_stops_batch(tmp_path):
    script = tmp_path / "agent.sh"
    script.write_text(f"{FIX_SCRIPT}; echo '# more' >> {script}\n")
    agent = Candidate(candidate_key="a", argv=("sh", str(script)))
    with pytest.raises(TravisError) as error_info:
        run_test_batch(make_multi_task_package(tmp_path / "e", 2), tmp_path / "out", agent)
    assert error_info.value.code == "CANDIDATE_CHANGED"
    assert count_finished_episodes(tmp_path / "out") == 0


def test_only_provider_errors_are_retried(tmp_path):
    package, output_directory, start_counter = (
        make_multi_task_package(tmp_path / "e", 1),
        tmp_path / "out",
        StartCounter(tmp_path),
    )
    fail_once = f"{{ touch {tmp_path}/up; exit 75; }}"
    flaky = f"{REPORT_USAGE_SCRIPT}; [ -e {tmp_path}/up ] && {FIX_SCRIPT} || {fail_once}"
    agents = (
        make_shell_candidate("crash", "exit 3"),
        make_shell_candidate("down", start_counter.script_prefix + "exit 75"),
        make_shell_candidate("flaky", flaky),
    )
    batch_result = run_test_batch(package, output_directory, *agents)
    crash, down, recovered = load_batch_results(output_directory)
    assert (crash.status, crash.reward, crash.tries) == ("ok", 0, 1)
    assert (down.status, down.blame, start_counter.pop_count()) == ("error", "provider", 3)
    assert (recovered.solved, recovered.tries, recovered.spend.usd) == (True, 2, 0.5)
    assert batch_result.error_counts == {"the agent's provider was unavailable": 1}
    run_test_batch(package, output_directory, *agents, retries=0)
    assert [result.tries for result in load_batch_results(output_directory)] == [1, 4, 2]


def test_crashed_episodes_count_as_zero_in_mean_reward(tmp_path):
    package = make_multi_task_package(
        tmp_path / "e", 4, ["-S", "-c", "assert open('limit.cfg').read()=='10\\n'"]
    )
    (tmp_path / "fix").write_text(PATCH)
    agent = make_shell_candidate("a", f"grep -q 'Task 0' && cp {tmp_path}/fix candidate.patch")
    for _ in range(2):
        totals = run_test_batch(package, tmp_path / "out", agent, kind="eval").report["totals"]
    assert (totals["reward_mean"], totals["reward_mean_scored"], totals["error"]) == (0.25, 1, 3)
    # The classic profile reports a crash as an error, but the candidate caused it: no retry.
    assert {result.tries for result in load_batch_results(tmp_path / "out")} == {1}


def test_missing_agent_gives_error_without_episode(tmp_path):
    agents = (
        Candidate(candidate_key="a", argv=("no-such-agent",)),
        make_shell_candidate("b", FIX_SCRIPT),
    )
    report = run_test_batch(
        make_multi_task_package(tmp_path / "e", 1), tmp_path / "out", *agents
    ).report
    (entry,) = json.loads((tmp_path / "out/candidates/a/evaluation.json").read_bytes())["episodes"]
    assert (entry["status"], entry["episode_id"], entry["reward"]) == ("error", None, None)
    assert "AGENT_MISSING" in entry["error"]
    assert entry["persistence"]["reason"] == "no_episode"
    assert report["tasks"][0]["refusals"][0]["code"] == "EPISODE_UNAVAILABLE"


def test_budget_applies_across_runs_until_raised(tmp_path):
    package, output_directory, agent = (
        make_multi_task_package(tmp_path / "e", 4),
        tmp_path / "out",
        f"{REPORT_USAGE_SCRIPT}; {FIX_SCRIPT}",
    )
    for _ in range(2):
        stopped_result = run_test_batch(
            package,
            output_directory,
            make_shell_candidate("a", agent),
            jobs=1,
            budget=Budget(usd=0.5),
        )
        statistics = stopped_result.statistics.get_candidate("a")
        assert (statistics.solved, statistics.not_run, statistics.reward_mean) == (2, 2, 0.5)
        assert stopped_result.stop_reason == "The batch reached its limit of $0.5."
    batch_result = run_test_batch(
        package, output_directory, make_shell_candidate("a", agent), budget=Budget(usd=5)
    )
    assert (batch_result.stop_reason, batch_result.statistics.spend.usd) == (None, 1)


@pytest.mark.parametrize("budget", [Budget(usd=1), Budget(tokens=450), Budget(seconds=0.2)])
def test_episode_stopped_by_budget_counts_as_not_run(budget, tmp_path):
    agent = make_shell_candidate(
        "a", f"for n in 1 2 3 4 5; do {REPORT_USAGE_SCRIPT}; done; sleep 200"
    )
    batch_result = run_test_batch(
        make_multi_task_package(tmp_path / "e", 2), tmp_path / "out", agent, jobs=1, budget=budget
    )
    assert batch_result.statistics.get_candidate("a").not_run == 2
    assert (
        "reached its limit" in batch_result.stop_reason and "None" not in batch_result.stop_reason
    )


def test_concurrent_jobs_exceed_budget_by_at_most_one_episode(tmp_path):
    package, agent = (
        make_multi_task_package(tmp_path / "e", 9),
        make_shell_candidate("a", f"{FIX_SCRIPT}; {REPORT_USAGE_SCRIPT}"),
    )
    batch_result = run_test_batch(package, tmp_path / "out", agent, jobs=8, budget=Budget(usd=1.1))
    assert (
        batch_result.statistics.spend.usd,
        batch_result.statistics.get_candidate("a").solved,
    ) == (
        1.25,
        5,
    )


def test_running_episodes_share_remaining_budget(tmp_path):
    # After a cheap first one, three run at once, and none alone uses what is left.
    expensive_script = f"{REPORT_USAGE_SCRIPT}; {REPORT_USAGE_SCRIPT}; sleep 200"
    script = f"{REPORT_USAGE_SCRIPT}; mkdir {tmp_path}/1 || {{ {expensive_script}; }}"
    package, output_directory = make_multi_task_package(tmp_path / "e", 4), tmp_path / "out"
    batch_result = run_test_batch(
        package, output_directory, make_shell_candidate("a", script), jobs=3, budget=Budget(usd=2.3)
    )
    assert (
        batch_result.statistics.spend.usd,
        batch_result.statistics.get_candidate("a").not_run,
    ) == (
        2.5,
        3,
    )


def test_usage_of_interrupted_episode_is_recorded(tmp_path, monkeypatch):
    def interrupt_on_spend(usage, spend):
        usage.spend = spend
        if spend.usd:
            raise KeyboardInterrupt

    monkeypatch.setattr(EpisodeUsage, "update_and_check_budget", interrupt_on_spend)
    agent = make_shell_candidate("a", f"{REPORT_USAGE_SCRIPT}; sleep 200")
    with pytest.raises(BaseExceptionGroup):
        run_test_batch(
            make_multi_task_package(tmp_path / "e", 1),
            tmp_path / "out",
            agent,
            budget=Budget(usd=9),
        )
    assert [(r.status, r.spend.usd) for r in load_batch_results(tmp_path / "out")] == [
        ("not_run", 0.25)
    ]


@pytest.mark.parametrize("budget", [Budget(usd=100), Budget(tokens=10**6)])
def test_unenforceable_budget_stops_batch(budget, tmp_path):
    package = make_multi_task_package(tmp_path / "e", 3)
    batch_result = run_test_batch(
        package, tmp_path / "out", make_shell_candidate("a", FIX_SCRIPT), jobs=1, budget=budget
    )
    assert batch_result.statistics.get_candidate("a").run_count == 1
    assert "cannot be enforced" in batch_result.stop_reason


def test_crash_before_usage_report_does_not_stop_budgeted_batch(tmp_path):
    agents = (
        make_shell_candidate("crash", "exit 3"),
        make_shell_candidate("paid", f"{REPORT_USAGE_SCRIPT}; {FIX_SCRIPT}"),
    )
    package = make_multi_task_package(tmp_path / "e", 2)
    batch_result = run_test_batch(package, tmp_path / "out", *agents, jobs=1, budget=Budget(usd=5))
    assert (
        batch_result.stop_reason,
        batch_result.statistics.get_candidate("crash").spend.cost_known,
    ) == (
        None,
        False,
    )


def test_jobs_run_concurrently(tmp_path):
    (tmp_path / "here").mkdir()
    barrier_script = (
        f"touch {tmp_path}/here/$$; until [ $(ls {tmp_path}/here | wc -l) = 3 ]; do sleep .02; done"
    )
    batch_result = run_test_batch(
        make_multi_task_package(tmp_path / "e", 3),
        tmp_path / "o",
        make_shell_candidate("a", f"{barrier_script}; {FIX_SCRIPT}"),
        jobs=3,
    )
    assert batch_result.statistics.get_candidate("a").solved == 3


def test_packages_in_one_batch_share_stored_subject(tmp_path):
    packages = [
        make_multi_task_package(tmp_path / "a", 1),
        make_multi_task_package(tmp_path / "b", 2, command="false"),
    ]
    batch_result = run_test_batch(
        [*packages, packages[0]], tmp_path / "out", make_shell_candidate("a", FIX_SCRIPT)
    )
    assert (batch_result.statistics.get_candidate("a").solved, batch_result.plan.episode_count) == (
        1,
        3,
    )
    assert (batch_result.report["env_id"], len(batch_result.report["environments"])) == (None, 2)
    assert len(list((tmp_path / "out").rglob("limit.cfg"))) == 1


@needs_sandbox
def test_agent_cannot_read_hidden_tests_in_task_store(tmp_path):
    hidden = {"check.sh": "grep -qx 10 limit.cfg # needle\n"}
    package = make_multi_task_package(tmp_path / "e", 1, command="sh check.sh", hidden=hidden)
    shutil.rmtree(tmp_path / "e")
    agent = make_shell_candidate("a", f"grep -rq needle {tmp_path} || {FIX_SCRIPT}")
    settings = EpisodeSettings(show=(str(tmp_path),))
    assert (
        run_test_batch(package, tmp_path / "out", agent, settings=settings)
        .statistics.get_candidate("a")
        .solved
        == 1
    )


def test_unusable_output_directory_is_rejected(tmp_path):
    package, agent = (
        make_multi_task_package(tmp_path / "e", 1),
        make_shell_candidate("a", FIX_SCRIPT),
    )
    write_files(tmp_path, {"existing/candidates/notes": "keep", "busy/trvs-store/lock": ""})
    assert get_refusal_code(run_test_batch, package, None, agent) == "OUTPUT_REQUIRED"
    assert (
        get_refusal_code(run_test_batch, tmp_path / "e", tmp_path / "new", agent) == "ENV_MISSING"
    )
    assert not (tmp_path / "new").exists()
    assert (
        get_refusal_code(run_test_batch, package, tmp_path / "existing", agent) == "OUTPUT_EXISTS"
    )
    assert get_refusal_code(run_test_batch, package, package / "out", agent) == "OUTPUT_EXISTS"
    with acquire_file_lock(tmp_path / "busy/trvs-store/lock"):
        assert get_refusal_code(run_test_batch, package, tmp_path / "busy", agent) == "OUTPUT_BUSY"
    run_test_batch(package, tmp_path / "existing", agent, kind="eval")
    assert (
        get_refusal_code(run_test_batch, package, tmp_path / "existing", agent) == "OUTPUT_EXISTS"
    )
    assert (tmp_path / "existing/candidates/notes").exists()


def test_classic_task_rejects_environment_variables(tmp_path):
    package = make_multi_task_package(tmp_path / "e", 1, ["-c", "pass"])
    with pytest.raises(TravisError, match="--env") as error_info:
        run_test_batch(
            package, tmp_path / "out", make_shell_candidate("a", FIX_SCRIPT, env=("A=1",))
        )
    assert error_info.value.code == "usage"


def test_killed_batch_resumes_to_same_report_without_orphaned_agents(tmp_path):
    package, output_directory, block_file = (
        make_multi_task_package(tmp_path / "e", 4),
        tmp_path / "out",
        tmp_path / "hold",
    )
    block_script = f"[ ! -e {block_file} ] || {{ echo $$ > {tmp_path}/pid; sleep 200; }}; "
    scripts = {"all": FIX_SCRIPT, "even": block_script + FIX_EVEN_TASKS_SCRIPT}
    uninterrupted_result = run_test_batch(
        package,
        tmp_path / "uninterrupted",
        *(make_shell_candidate(*pair) for pair in scripts.items()),
    )
    argv = [
        BIN_DIRECTORY / "trvs",
        "batch",
        package,
        "all",
        "--no-sandbox",
        "--output",
        output_directory,
        "--jobs=2",
    ]
    argv += ["--candidates", write_candidate_set(tmp_path / "c.json", **scripts)]
    block_file.touch()
    with subprocess.Popen(argv) as child:
        pid = wait_until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
        child.kill()
    wait_until(lambda: not is_running(pid))
    os.remove(block_file)
    for finished_count in (2, 5):
        with subprocess.Popen(argv) as child:
            wait_until(
                lambda finished_count=finished_count: (
                    count_finished_episodes(output_directory) >= finished_count
                )
            )
            child.kill()
    subprocess.run(argv, check=True)
    report = json.loads((output_directory / "batch.json").read_bytes())
    assert strip_report_spend(report) == strip_report_spend(uninterrupted_result.report)


def test_baseline_is_cached_and_rerun_after_each_failure(tmp_path):
    runs = tmp_path / "runs"
    check = f"t = open('limit.cfg').read(); open('{runs}', 'a').write(t); exit(t != '10\\n')"
    package = make_multi_task_package(tmp_path / "e", 3, ["-c", check])
    for value, expected in (("10", ["1", "10", "10", "10"]), ("5", ["1", "5", "5", "1", "5", "1"])):
        runs.write_text("")
        (tmp_path / "p").write_text(PATCH.replace("10", value))
        run_test_batch(
            package,
            tmp_path / value,
            make_shell_candidate("a", f"cat {tmp_path}/p > candidate.patch"),
            jobs=1,
        )
        assert runs.read_text().split() == expected
        assert {r.solved for r in load_batch_results(tmp_path / value)} == {value == "10"}


def test_machine_failure_after_baseline_is_reported_as_error(tmp_path):
    broken = tmp_path / "broken"
    check = (
        f"import os; exit(7 if os.path.exists('{broken}') else open('limit.cfg').read() == '1\\n')"
    )
    package = make_multi_task_package(tmp_path / "e", 2, ["-c", check])
    (tmp_path / "p").write_text(PATCH)
    break_script = f"[ -e {tmp_path}/ran ] && : > {broken}; : > {tmp_path}/ran"
    agent = make_shell_candidate("a", f"{break_script}; cat {tmp_path}/p > candidate.patch")
    run_test_batch(package, tmp_path / "out", agent, jobs=1, retries=0)
    assert [result.status for result in load_batch_results(tmp_path / "out")] == ["ok", "error"]


@pytest.fixture
def enable_process_pool(monkeypatch):
    """Start the pool after the first episode, and hold later ones until it has run an episode."""
    run_episode = local.LocalExecutor.run_episode
    executors_with_used_pool = set()

    async def run_episode_once_pool_is_ready(executor, *args):
        while executor._is_pool_started and executor not in executors_with_used_pool:
            if executor._idle_processes:
                executors_with_used_pool.add(executor)
            else:
                await trio.sleep(0.02)
        return await run_episode(executor, *args)

    monkeypatch.setattr(local.LocalExecutor, "run_episode", run_episode_once_pool_is_ready)
    monkeypatch.setattr(local, "MIN_EPISODES_FOR_PROCESS_POOL", 1)
    monkeypatch.setattr(local, "_SHORT_EPISODE_SECONDS", 1000)
    monkeypatch.setattr(local, "get_cpu_count", lambda: 2)


def _build_pool_action_script(tmp_path, action):
    """Return a script that runs `action` the first time that a pool process starts it."""
    pool_script = f"mkdir {tmp_path}/seen && {{ echo $PPID > {tmp_path}/pool-pid; {action}; }}"
    branch = f"[ $PPID = {os.getpid()} ] || {{ {pool_script}; }}"
    return f"{{ {branch}; }} 2>/dev/null; {FIX_EVEN_TASKS_SCRIPT}"


@pytest.mark.parametrize("action", [":", "kill -9 $PPID"])
def test_process_pool_preserves_results_even_when_killed(
    tmp_path, enable_process_pool, monkeypatch, action
):
    package, agent = (
        make_multi_task_package(tmp_path / "e", 4),
        _build_pool_action_script(tmp_path, action),
    )
    pooled_result = run_test_batch(package, tmp_path / "pooled", make_shell_candidate("a", agent))
    assert not is_running((tmp_path / "pool-pid").read_text())
    monkeypatch.setattr(local, "MIN_EPISODES_FOR_PROCESS_POOL", 100)
    single_process_result = run_test_batch(
        package, tmp_path / "alone", make_shell_candidate("a", agent), jobs=1
    )
    assert strip_report_spend(pooled_result.report) == strip_report_spend(
        single_process_result.report
    )
    assert sum(r.tries for r in load_batch_results(tmp_path / "pooled")) == 4 + (action != ":")
