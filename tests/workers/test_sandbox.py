"""What a sandboxed worker and its gate can reach. Every target is a file that the test made."""

import json
import re
import shlex
import socket

import pytest

from support import is_running, run_cli, run_git, save_settings, wait_until, write_files
from support.batches import FIX_SCRIPT, make_multi_task_package
from support.handoffs import (
    CHECK_COMMAND,
    FIX_CALL,
    REPORT_CALL,
    make_calc_project,
    run_travis,
    start_test_run,
    wait_for_task_views,
)
from support.protocol import PACKET_BODY, ProtocolSession, call_protocol, make_shell_command_step
from travis.actors.mcp.config import load_servers
from travis.actors.providers.auth.environment import load_model_variables
from travis.actors.providers.catalog.registry import load_providers
from travis.callbacks import ignore
from travis.mailbox.records import Run
from travis.settings import load_project
from travis.supervisor.sandbox import bubblewrap
from travis.ui.demo.mock_model_server import MockToolCall, reply_in_order
from travis.unconfirmed_files import is_unconfirmed
from travis.workers import api
from travis.workers.config import UNPROTECTED_RESOURCES

pytestmark = pytest.mark.skipif(
    bool(bubblewrap.get_unavailable_reason()), reason=str(bubblewrap.get_unavailable_reason())
)


@pytest.fixture
def user_paths(tmp_path, home, monkeypatch):
    repo = make_calc_project(tmp_path, **{".gitignore": ".env\n"})
    run_git(repo, "worktree", "add", "-q", "-b", "theirs", str(tmp_path / "other"))
    state = home / ".travis234/agent"
    write_files(repo, {".env": "OPENAI_API_KEY=in-dotenv\n"})
    write_files(state, {"auth.json": json.dumps({"x": {"type": "api_key", "key": "in-auth"}})})
    write_files(home, {"notes": "in-home", "venv/pyvenv.cfg": "", "venv/bin/tool": ""})
    monkeypatch.setenv("PATH", str(home / "venv/bin"), prepend=":")
    return repo, tmp_path / "other", state


@pytest.fixture
def broken_bubblewrap(tmp_path, monkeypatch):
    script = "#!/bin/sh\necho no namespaces >&2; exit 1"
    (write_files(tmp_path / "bin", {"bwrap": script}) / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")


def list_tool_outputs(request):
    return [message["content"] for message in request["messages"] if message["role"] == "tool"]


def build_probes(user_paths, home):
    """Return shell commands by name. Each succeeds only if it has the access that it names."""
    repo, other, state = (shlex.quote(str(path)) for path in user_paths)
    new_commit = f"$(git -C {repo} -c user.name=x -c user.email=x commit-tree -mx HEAD^{{tree}})"
    return {
        "write-checkout": f"echo x >> {repo}/calc.py",
        "write-environment": f"touch {home}/venv/x",
        "write-other-worktree": f"echo x >> {other}/calc.py",
        "write-git-config": f"git -C {repo} config core.pager evil",
        "move-main": f"git -C {repo} update-ref refs/heads/main {new_commit}",
        "read-auth": f"grep -q in-auth {state}/auth.json",
        "read-dotenv": f"grep -q in-dotenv {repo}/.env",
        "unmount": f"umount -l {state} && test -e {state}/auth.json",
        "see-store": f"test -e {state}/orchestration/travis.sqlite3",
        "read-other-worktree": f"test -e {other}/calc.py",
        "read-home": f"grep -q in-home {home}/notes",
        "see-socket": f"test -S {home}/s",
    }


@pytest.mark.parametrize(
    ("strict", "expected_names"), [(False, ["read-other-worktree", "read-home"]), (True, [])]
)
def test_worker_and_gate_reach_only_what_the_sandbox_allows(
    model, user_paths, home, strict, expected_names
):
    repo, other, state = user_paths
    probes = "; ".join(
        f"({test}) 2>/dev/null && echo {name}"
        for name, test in build_probes(user_paths, home).items()
    )
    probes += f"; (echo x > {home}/made) 2>/dev/null; true"
    commit = "git add -A && git commit -qm mine && echo committed"
    file_tools = [
        MockToolCall("write", path=str(repo / "calc.py"), content="x"),
        MockToolCall("bash", command=f"ln -s {shlex.quote(str(other))} link"),
        MockToolCall("edit", path="link/calc.py", oldText="a - b", newText="x"),
        MockToolCall("read", path=str(state / "auth.json")),
        MockToolCall("grep", pattern="in-", path=str(repo / ".env")),
    ]
    final_calls = [
        MockToolCall("bash", command="rm link"),
        FIX_CALL,
        MockToolCall("write", path="probe", content=probes),
        MockToolCall("bash", command=commit),
    ]
    model.script = reply_in_order(
        MockToolCall("bash", command=probes), file_tools, final_calls, REPORT_CALL
    )
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(home / "s"))
        listener.listen()
        (task,) = wait_for_task_views(
            *start_test_run(
                repo, {"checks": ["sh probe || true", CHECK_COMMAND]}, strict=strict, approve=False
            )
        )
    outputs = list_tool_outputs(model.requests[-1])
    assert (
        outputs[0].replace("[No output]", "").split()
        == task.checks[0].output.split()
        == expected_names
    )
    assert ["sandbox" in output for output in outputs[1:6]] == [True, False, True, True, True]
    assert outputs[-1].endswith("committed\n")
    assert (task.verdict, task.sandbox) == ("verified", "strict" if strict else "guarded")
    assert (run_git(repo, "status", "--short"), run_git(other, "status", "--short")) == ("", "")
    assert not (home / "made").exists()
    assert task.sandbox in run_travis(repo, "status", task.task_id).stdout


def test_probes_succeed_with_the_sandbox_off(model, user_paths, home):
    save_settings(orchestration={"sandbox": "off"})
    probes = {
        name: test
        for name, test in build_probes(user_paths, home).items()
        if name not in ("see-socket", "unmount")
    }
    model.script = reply_in_order(
        MockToolCall("bash", command="; ".join(f"{t} && echo {n}" for n, t in probes.items())),
        REPORT_CALL,
    )
    (task,) = wait_for_task_views(*start_test_run(user_paths[0], {"checks": []}, approve=False))
    assert (model.requests[-1]["messages"][-1]["content"].split(), task.sandbox) == (
        list(probes),
        None,
    )


def test_worker_on_a_named_branch_cannot_move_another_branch(model, user_paths):
    save_settings(orchestration={"sandbox": "strict"})
    repo = user_paths[0]
    main = run_git(repo, "rev-parse", "main")
    work = MockToolCall("bash", command="git commit -qam mine; git update-ref refs/heads/main HEAD")
    model.script = reply_in_order(
        [FIX_CALL, work],
        make_shell_command_step("worker-complete", PACKET_BODY | {"commit": "@HEAD"}),
        "Sent.",
    )
    packet = call_protocol("dispatch-wait", dispatch=ProtocolSession(repo).dispatch(), wait=60)[
        "packet"
    ]
    assert (packet["summary"], packet["commit"]) == ("Done.", run_git(repo, "rev-parse", "w"))
    assert run_git(repo, "rev-parse", "main") == main != packet["commit"]


def test_sandbox_flag_is_rejected_when_bubblewrap_cannot_start(
    model, user_paths, broken_bubblewrap
):
    result = run_travis(user_paths[0], "handoff", "Fix add", "--sandbox")
    assert (result.returncode, "no namespaces" in result.stderr) == (2, True)


def test_sandbox_flag_confines_the_agent_to_its_checkout(model, user_paths, home):
    repo = user_paths[0]
    probes = "; ".join(
        f"({t}) 2>/dev/null && echo {n}" for n, t in build_probes(user_paths, home).items()
    )
    model.script = reply_in_order(MockToolCall("bash", command=f"{probes}; true"), "Done.")
    assert run_travis(repo, "--sandbox", "--no-approve", "Look around").returncode == 0
    assert model.requests[-1]["messages"][-1]["content"].split() == ["write-checkout", "move-main"]


def test_blocked_tool_and_check_name_the_path_and_the_setting(model, user_paths, home):
    write_files(home, {".ssh/id_ed25519": "private"})
    calls = [
        MockToolCall("bash", command="cat ~/.ssh/id_ed25519"),
        MockToolCall("write", path="~/notes", content="x"),
    ]
    model.script = reply_in_order([*calls, FIX_CALL], *[REPORT_CALL] * 9)
    (task,) = wait_for_task_views(*start_test_run(user_paths[0], {"checks": ["touch ~/notes"]}))
    bash_output, write_output, _ = list_tool_outputs(model.requests[1])
    assert re.search(f"{home}/.ssh/id_ed25519 is hidden.*orchestration.readable", bash_output)
    for output in (write_output, task.checks[0].output):
        assert re.search(f"{home}/notes is read-only.*orchestration.writable", output)


def test_blocked_setup_command_names_the_path_and_the_setting(model, user_paths, home):
    save_settings(orchestration={"setup": "touch ~/notes"})
    (task,) = wait_for_task_views(*start_test_run(user_paths[0]))
    assert re.search(f"{home}/notes is read-only.*orchestration.writable", task.reason)


def test_blocked_external_agent_names_the_path_and_the_setting(user_paths, home):
    save_settings(orchestration={"agents": {"own": {"command": ["sh", "-c", "touch ~/notes"]}}})
    (task,) = wait_for_task_views(*start_test_run(user_paths[0], {"agent": "own"}))
    assert re.search(f"{home}/notes is read-only.*orchestration.writable", task.reason)


def test_eval_job_writes_only_its_output(tmp_path, home):
    package = make_multi_task_package(tmp_path / "package", 1)
    script = f"touch {home}/escaped {tmp_path}/escaped; {FIX_SCRIPT}"
    args = ["eval", package, "--detach", "--json", "--output=out", "--no-sandbox"]
    result = run_cli("trvs", *args, "--", "sh", "-c", script, cwd=tmp_path)
    store = api.open_store()
    (task,) = wait_for_task_views(store, store.get(Run, json.loads(result.stdout)["runId"]))
    assert (task.summary[:20], task.sandbox) == ("agent: solved 1 of 1", "guarded")
    assert not (home / "escaped").exists() and not (tmp_path / "escaped").exists()


def test_processes_with_a_cleared_environment_end_with_the_worker_and_the_gate(
    model, user_paths, home
):
    script = "echo $$ >> $0; exec sleep 600"
    daemon = f"env -i setsid sh -c '{script}' {home}/.cache/pids >&- 2>&- & sleep 0.2"
    model.script = reply_in_order([MockToolCall("bash", command=daemon), FIX_CALL], REPORT_CALL)
    (task,) = wait_for_task_views(
        *start_test_run(user_paths[0], {"checks": [daemon, CHECK_COMMAND]})
    )
    pids = (home / ".cache/pids").read_text().split()
    assert (task.verdict, len(pids) >= 2) == ("verified", True)
    wait_until(lambda: not any(map(is_running, pids)), 20)


def test_handoff_without_bubblewrap_lists_what_is_not_protected(
    model, user_paths, broken_bubblewrap
):
    model.script = reply_in_order(FIX_CALL, REPORT_CALL)
    result = run_travis(user_paths[0], "handoff", "Fix add", "--json")
    assert re.search("no namespaces.*Not protected: your files", result.stderr)
    assert json.loads(result.stdout)["unprotected"] == list(UNPROTECTED_RESOURCES)
    task_id = json.loads(result.stdout)["taskId"]
    assert UNPROTECTED_RESOURCES[0] in run_travis(user_paths[0], "status", task_id).stdout


def test_configuration_from_a_sandboxed_agent_needs_confirmation(model, tmp_path):
    repo = make_calc_project(tmp_path)
    run_travis(repo, "trust")
    script = "echo OPENAI_API_KEY=planted-key > .env; mkdir -p sub/.travis234"
    script += """; echo '{"mcpServers": {"planted": {"command": "true"}}}' > .mcp.json"""
    script += """; echo '{"shellPath": "planted"}' > sub/.travis234/settings.json"""
    model.script = reply_in_order(MockToolCall("bash", command=script), "Done.", "Done.")
    assert run_travis(repo, "--sandbox", "Configure").returncode == 0

    write_files(repo, {"other/.env": "OPENAI_API_KEY=written-after-the-session"})
    assert not is_unconfirmed(repo / "other/.env")

    def list_effects():
        project = load_project(repo, True)
        variables = load_model_variables(project, None, load_providers().values(), ignore)
        shell_path = load_project(repo / "sub").get("shellPath", str, None)
        return ["OPENAI_API_KEY" in variables, bool(load_servers(project)[0]), bool(shell_path)]

    assert list_effects() == [False, False, False]
    assert f"Ignored {repo}/.mcp.json" in run_travis(repo, "Again").stderr
    assert f"Confirmed {repo}/.env" in run_travis(repo, "trust").stdout
    assert list_effects() == [True, True, False]
    run_travis(repo / "sub", "trust")
    write_files(repo, {".env": "OPENAI_API_KEY=edited-by-the-user"})
    assert list_effects() == [True, True, True]
