import json
import subprocess

import pytest
import trio

from support import make_repo, run_cli, run_git, save_settings, wait_until, write_files
from support.agents import (
    BLOCKING_BASH_CALL,
    open_test_agent,
    read_jsonl,
    record_events,
    submit_lines,
)
from support.terminal import open_tmux_pane
from travis.actors.agent import AgentConfig, open_agent
from travis.actors.checkpoints.recorder import attach_checkpoint_recorder
from travis.actors.checkpoints.repository import PrivateRepository
from travis.actors.providers.catalog.selection import ModelChoice, select_route
from travis.actors.types.events import Notice
from travis.actors.types.messages import make_user_message
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.files import is_locked
from travis.paths import get_agent_directory
from travis.settings import load_project
from travis.ui.demo.mock_model_server import MockToolCall, reply_in_order


@pytest.fixture
def workspace(tmp_path):
    return make_repo(tmp_path / "project", {"a.txt": "0\n", ".gitignore": "*.local\n"})


@pytest.fixture
async def agent(model, workspace):
    async with open_recording_agent(workspace) as agent:
        yield agent


@pytest.fixture
def git_calls(monkeypatch):
    """The subcommand of each git call on a checkpoint store."""
    calls, run_store_git = [], PrivateRepository.run_git

    def record_call(repository, *args, **options):
        calls.append(args[0])
        return run_store_git(repository, *args, **options)

    monkeypatch.setattr(PrivateRepository, "run_git", record_call)
    return calls


def open_recording_agent(directory):
    return open_test_agent(directory, attachments=[attach_checkpoint_recorder])


def make_bash_call(command):
    return MockToolCall("bash", command=command)


def make_write_call(path, content):
    return MockToolCall("write", path=str(path), content=content)


def set_replies(model, *replies):
    """Make the model return `replies` in order, whatever the history contains."""
    remaining_replies = iter([*replies, "Done."])
    model.script = lambda request: next(remaining_replies)


async def run_turn(agent, model, *calls, prompt="Edit"):
    set_replies(model, *calls)
    await submit_lines(agent, prompt)


async def assert_error_code(agent, line, code):
    with pytest.raises(TravisError) as error:
        await submit_lines(agent, line)
    assert error.value.code == code


def test_chat_undo_restores_overwritten_untracked_file_and_discarded_edit(model, workspace):
    user_files = {"notes.txt": "untracked notes\n", "a.txt": "uncommitted edit\n"}
    write_files(workspace, user_files)
    model.script = reply_in_order(
        make_write_call("notes.txt", "overwritten\n"),
        make_bash_call("git checkout -- a.txt"),
        "Finished.",
    )
    with open_tmux_pane("travis234", cwd=workspace) as pane:
        pane.wait_for("scripted")
        pane.type("Clean up\r")
        pane.wait_for("Finished.")
        assert [(workspace / name).read_text() for name in user_files] == ["overwritten\n", "0\n"]
        pane.type("/undo\r")
        pane.wait_for("2 files restored")
    assert {name: (workspace / name).read_text() for name in user_files} == user_files


def test_commands_work_after_restart_in_print_json_and_rpc_modes(model, workspace):
    def run_travis(*args, stdin=""):
        result = run_cli("travis234", *args, cwd=workspace, stdin=stdin)
        assert result.returncode == 0, result.stderr
        return result.stdout

    set_replies(model, make_bash_call("echo 1 > a.txt"))
    run_travis("Edit")
    assert "-0\n+1\n" in run_travis("-c", "/diff")
    assert run_travis("-c", "/undo") == (
        'Undid the turn "Edit": 1 file restored.\n  modified  a.txt\n'
    )
    assert (workspace / "a.txt").read_text() == "0\n"
    result_frame = json.loads(run_travis("-c", "--mode", "json", "/redo").splitlines()[-1])
    assert result_frame["text"].startswith("Redid")
    assert (workspace / "a.txt").read_text() == "1\n"
    request = json.dumps({"id": 1, "method": "command", "params": {"text": "/undo"}})
    response = json.loads(run_travis("-c", "--mode", "rpc", stdin=request + "\n").splitlines()[-1])
    assert response["result"]["data"]["turns"][0]["files"] == [
        {"path": "a.txt", "status": "modified"}
    ]
    assert len(model.requests) == 2
    [session_path] = (get_agent_directory() / "sessions").rglob("*.jsonl")
    header, *entries = read_jsonl(session_path)
    assert header["version"] == 3
    assert {e["type"] for e in entries if "customType" in e} == {"custom", "custom_message"}


def test_killed_turn_is_undone_without_later_user_edits(model, workspace):
    set_replies(model, make_bash_call("echo 1 > a.txt; echo 1 > b.txt"), BLOCKING_BASH_CALL)
    with subprocess.Popen(["travis234", "Edit"], cwd=workspace, stdin=subprocess.DEVNULL) as child:
        wait_until(lambda: len(list(workspace.iterdir())) == 5)
        child.kill()
    [activity_path] = get_agent_directory().glob("checkpoints/*/activity/*")
    wait_until(lambda: not is_locked(activity_path))

    def edit_as_user():
        write_files(workspace, {"b.txt": "user", "c.txt": "user"})
        return (workspace / "b.txt").stat().st_ctime_ns > activity_path.stat().st_mtime_ns

    wait_until(edit_as_user)
    assert "2 conflicts" in run_cli("travis234", "-c", "/undo", cwd=workspace).stdout
    assert [path.read_text() for path in sorted(workspace.glob("*.txt"))] == ["0\n", "user", "user"]


async def test_aborted_turn_is_undone(agent, model, workspace):
    set_replies(model, make_bash_call("echo 1 > a.txt"), BLOCKING_BASH_CALL)
    await agent.send([make_user_message("Edit")])
    await trio.to_thread.run_sync(wait_until, lambda: len(list(workspace.iterdir())) == 4)
    await assert_error_code(agent, "/undo", ErrorCode.BUSY_SESSION)
    await agent.abort_and_wait()
    await submit_lines(agent, "/undo")
    assert run_git(workspace, "status", "--porcelain") == ""


async def test_undo_and_redo_step_through_turns_that_changed_files(agent, model, workspace):
    for command in ("echo 1 > a.txt", "true", "echo 2 > a.txt", "echo 3 > a.txt"):
        await run_turn(agent, model, make_bash_call(command))
    patch = (await submit_lines(agent, "/diff all")).data["patch"]
    assert "-0\n+3\n" in patch
    for line, expected in [("/undo", 2), ("/undo 5", 0), ("/redo", 1), ("/redo 2", 3)]:
        await submit_lines(agent, line)
        assert (workspace / "a.txt").read_text() == f"{expected}\n"
    await assert_error_code(agent, "/redo", ErrorCode.NOT_FOUND)


async def test_new_change_discards_redo_history(agent, model, workspace):
    await run_turn(agent, model, make_bash_call("touch first"))
    await submit_lines(agent, "/undo")
    await run_turn(agent, model, make_bash_call("touch second"))
    await submit_lines(agent, "/undo", "/redo 5")
    assert run_git(workspace, "status", "--porcelain") == "?? second"


async def test_model_receives_restored_paths_and_conflicts(agent, model, workspace):
    await run_turn(agent, model, make_bash_call("echo 1 | tee a.txt b.txt"))
    write_files(workspace, {"b.txt": "user"})
    await submit_lines(agent, "/undo")
    await run_turn(agent, model)
    request_text = json.dumps(model.requests[-1]["messages"][-2:])
    for expected in ("/undo", "modified  a.txt", "conflict  b.txt"):
        assert expected in request_text


async def test_force_retries_conflicts_of_last_undone_turn(agent, model, workspace):
    await run_turn(agent, model, make_bash_call("touch first"))
    set_replies(model, make_bash_call("echo 1 > a.txt"))
    next_reply = model.script

    def edit_during_reply(request):
        if (workspace / "a.txt").read_text() == "1\n":
            subprocess.run("sleep 0.05; touch user.txt", shell=True, cwd=workspace, check=True)
        return next_reply(request)

    model.script = edit_during_reply
    assert "/undo force" in (await submit_lines(agent, "Edit", "/undo")).text
    assert (workspace / "user.txt").exists()
    await submit_lines(agent, "/undo force")
    assert run_git(workspace, "status", "--porcelain") == "?? first"


async def test_ignored_files_named_by_write_and_edit_are_covered(agent, model, workspace, tmp_path):
    write_files(workspace, {"old.local": "key=1"})
    (workspace / "old.local").chmod(0o600)
    await run_turn(
        agent,
        model,
        MockToolCall("edit", path="old.local", edits=[{"oldText": "1", "newText": "2"}]),
        make_bash_call("rm old.local"),
        make_write_call("new.local", "x"),
        make_write_call(tmp_path / "external", "x"),
        make_write_call("nul\0", "x"),
    )
    [report] = (await submit_lines(agent, "/undo")).data["turns"]
    assert [(p.name, p.read_text(), p.stat().st_mode) for p in workspace.glob("*.local")] == [
        ("old.local", "key=1", 0o100600)
    ]
    assert report["skipped"] == [str(tmp_path / "external")]


async def test_tree_offers_to_restore_files_of_each_branch(agent, model, workspace):
    await run_turn(agent, model, make_bash_call("echo 1 > a.txt"))
    prompt_id, first_leaf_id = agent.session_state.entry_ids[0], agent.session_state.log.leaf_id
    assert "/tree restore" in (await submit_lines(agent, f"/tree {prompt_id}")).text
    assert (workspace / "a.txt").read_text() == "1\n"
    await submit_lines(agent, "/tree restore")
    assert (workspace / "a.txt").read_text() == "0\n"
    await run_turn(agent, model, make_bash_call("touch other"))
    await submit_lines(agent, f"/tree {first_leaf_id} restore")
    assert run_git(workspace, "status", "--porcelain") == "M a.txt"


async def test_restore_message_does_not_block_deep_compaction(agent, model):
    await run_turn(agent, model, make_bash_call("seq 2000 | tee a.txt"))
    set_replies(model, "Summary.")
    assert (await submit_lines(agent, "/undo", "/compact deep")).data.compressed


async def test_clone_can_undo_turn_of_its_parent(agent, model, workspace):
    await run_turn(agent, model, make_bash_call("echo 1 > a.txt"))
    await submit_lines(agent, "/clone", "/undo")
    assert (workspace / "a.txt").read_text() == "0\n"


async def test_diff_redacts_secrets_and_truncates_large_patch(agent, model):
    secret = "ghp_" + "a1B2" * 9
    command = f"echo {secret[:9]}''{secret[9:]} > a.txt; seq 100000 > b.txt"
    await run_turn(agent, model, make_bash_call(command))
    result = await submit_lines(agent, "/diff")
    assert result.data["truncated"] and len(result.text) < 300_000
    assert "+++ b/a.txt" in result.text and secret not in result.text


@pytest.mark.parametrize("line", ["/undo 0", "/undo x", "/undo 1 2", "/redo force", "/diff x"])
async def test_invalid_arguments_are_usage_errors(agent, line):
    await assert_error_code(agent, line, ErrorCode.USAGE)


async def test_turn_without_mutating_tool_call_takes_no_checkpoint(agent, model, git_calls):
    await run_turn(agent, model)
    await run_turn(agent, model, MockToolCall("read", path="a.txt"))
    await assert_error_code(agent, "/undo", ErrorCode.NOT_FOUND)
    assert git_calls == []
    assert not (get_agent_directory() / "checkpoints").exists()


async def test_git_call_count_does_not_depend_on_round_count(agent, model, git_calls):
    call_counts = []
    for round_count in (1, 2, 3, 30):
        git_calls.clear()
        calls = [make_write_call(f"{round_count}-{index}", "x") for index in range(round_count)]
        await run_turn(agent, model, *calls)
        call_counts.append(len(git_calls))
    assert call_counts[-2] == call_counts[-1]


async def test_home_directory_is_rejected_with_one_notice(model, home):
    async with open_recording_agent(home) as agent:
        notices = record_events(agent, Notice)
        for name in ("first", "second"):
            await run_turn(agent, model, make_write_call(name, "x"))
    assert ["home directory" in notice.text for notice in notices] == [True]
    assert (home / "second").exists()


async def test_store_failure_does_not_prevent_tool_call(agent, model, workspace):
    write_files(get_agent_directory(), {"checkpoints": "not a directory"})
    notices = record_events(agent, Notice)
    await run_turn(agent, model, make_write_call("a.txt", "1"), make_write_call("a.txt", "2"))
    assert (len(notices), (workspace / "a.txt").read_text()) == (1, "2")


async def test_disabled_setting_takes_no_checkpoint(model, workspace, git_calls):
    save_settings(checkpoints={"enabled": False})
    async with open_recording_agent(workspace) as agent:
        await run_turn(agent, model, make_write_call("a.txt", "1"))
        assert "checkpoints.enabled" in (await submit_lines(agent, "/diff")).text
    assert git_calls == []


async def test_worker_worktree_takes_no_checkpoint(model, workspace, tmp_path, git_calls):
    run_git(workspace, "worktree", "add", "--quiet", tmp_path / "worktree")
    project = load_project(workspace)
    config = AgentConfig(
        cwd=tmp_path / "worktree",
        project=project,
        route=select_route(ModelChoice(), project),
        attachments=[attach_checkpoint_recorder],
    )
    async with open_agent(config) as agent:
        await run_turn(agent, model, make_write_call("a.txt", "1"))
    assert ((tmp_path / "worktree/a.txt").read_text(), git_calls) == ("1", [])
