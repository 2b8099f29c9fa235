"""`land --pr` and `run --pr`, and the views of a pull request."""

import pytest
import trio
from mcp import Client

from support import run_git, save_settings, wait_until, write_files
from support.finished_tasks import add_finished_task
from support.handoffs import REPORT_CALL, run_travis, run_travis_json
from support.processes import list_test_processes
from travis.ui.dashboard import task_table
from travis.ui.demo.mock_model_server import MockToolCall, reply_by_topic, reply_in_order
from travis.ui.servers.orchestration_mcp import create_orchestration_server
from travis.workers import api
from travis.workers.tasks.queries import has_conductor

PLAN = """
[[task]]
name = "code"
prompt = "Write the code."
issue = 7

[[task]]
name = "docs"
prompt = "Write the docs."
issue = 7
after = ["code"]
"""


async def call_mcp_tools(repo, task_id):
    """Return (the result of `status`, that of `reply`, every tool's argument names)."""
    options = api.RunOptions(working_directory=repo)
    server = await trio.to_thread.run_sync(create_orchestration_server, options)
    async with Client(server) as client:
        tools = (await client.list_tools()).tools
        return (
            await client.call_tool("status", {"id": task_id}),
            await client.call_tool("reply", {"id": task_id, "text": "Change it."}),
            {*tool.input_schema["properties"] for tool in tools},
        )


@pytest.mark.usefixtures("model")
def test_land_pr_reports_refusal_then_opens_one_pull_request(github, repo, home):
    notifications_path = home / "notifications"
    notify_command = f'echo "$TRAVIS234_NOTIFY_EVENT $TRAVIS234_NOTIFY_TEXT" >>{notifications_path}'
    save_settings(orchestration={"notifyCommand": notify_command})
    store, head = api.open_store(), run_git(repo, "rev-parse", "HEAD")
    task = add_finished_task(store, repo, "good", {"a.txt": "1"})
    rejected = add_finished_task(
        store, repo, "bad", {"b.txt": "1"}, run=task.run_id, status="rejected"
    )
    assert "Only accepted work is pushed" in run_travis(repo, "land", "bad", "--pr").stderr
    assert "has no branch absent" in run_travis(repo, "land", "--pr", "--into", "absent").stderr
    hook_path = github.bare / "hooks/pre-receive"
    write_files(github.bare, {"hooks/pre-receive": "#!/bin/sh\necho Pushes are frozen; exit 1"})
    hook_path.chmod(0o755)
    refusal = run_travis(repo, "land", "--pr")
    assert refusal.returncode == 1 and "Pushes are frozen" in refusal.stdout
    hook_path.unlink()
    status_cache = api.Orchestrator(store).create_status_cache(None)
    assert status_cache.refresh().rows[0].needs_attention

    for _ in range(2):
        result = run_travis_json(repo, "land", "--pr")
    (pull_request,) = github.pull_requests
    assert result["skipped"] == [rejected.task_id]
    assert result["tasks"][0]["pullRequest"]["url"] == pull_request["url"]
    assert github.list_pushes(task.branch) == [task.commit]
    assert run_git(repo, "rev-parse", "HEAD") == github.get_tip("main") == head

    assert f"pull_request good: {pull_request['url']} is open." in notifications_path.read_text()
    assert "its pull request is open" in run_travis(repo, "clean", "good", "--discard").stdout

    for process in list_test_processes(home):  # a reboot
        process.kill()
    wait_until(lambda: not has_conductor(store, task.run_id))
    assert "PR #1 open" in run_travis(repo, "status").stdout
    assert has_conductor(store, task.run_id)

    (group,) = status_cache.refresh().groups
    cell = task_table.render_activity_cell(group.rows[0], group, task_table.DashboardData())
    assert cell == (("dim", "PR #1 open, no CI result"),)
    status, reply, argument_names = trio.run(call_mcp_tools, repo, task.task_id)
    assert status.structured_content["pullRequest"]["state"] == "open"
    assert reply.is_error and "only the user can reply" in reply.content[0].text
    assert not {"pr", "pull_request"} & argument_names

    assert "Cancelled good" in run_travis(repo, "cancel", "good").stdout
    api.Orchestrator(store).wait_for_conductor_exit(task.run_id)
    assert "PR #1 unwatched" in run_travis(repo, "status").stdout


def test_run_pr_opens_pull_request_for_each_task(github, model, repo):
    github.add_issue(7, "Title", "Body.")
    model.script = reply_by_topic(
        {
            f"Write the {name}.": reply_in_order(
                MockToolCall("write", path=f"{name}.txt", content=name), REPORT_CALL
            )
            for name in ("code", "docs")
        }
    )
    write_files(repo.parent, {"plan.toml": PLAN})
    run = run_travis_json(repo, "run", repo.parent / "plan.toml", "--pr")
    assert [task["pullRequest"]["number"] for task in run["tasks"]] == [1, 2] and not run["active"]
    first, second = github.pull_requests
    assert "Part of #7" in first["body"] and "Fixes" not in first["body"] + second["body"]
    assert "includes the changes of #1" in second["body"] and second["baseRefName"] == "main"
