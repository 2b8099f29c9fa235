"""The sessions, memory, artifacts and resource packages that a release stored remain usable."""

import json
from pathlib import Path

from releases.harness import assert_subset, make_text_reply, make_tool_call, read_jsonl

ARTIFACT_CONTENT = "".join(f"row {number} of the long output\n" for number in range(1, 4001))


def test_continue_sends_the_active_branch_and_appends_to_the_file(installation, manifest):
    session = manifest["session"]
    original_bytes = Path(session["path"]).read_bytes()
    with (
        installation.serve_model(make_text_reply("NEW-REPLY")) as model,
        installation.open_rpc("-c") as call_method,
    ):
        state = call_method("get_state")
        assert call_method("prompt", text="NEW-PROMPT")["text"] == "NEW-REPLY"
    assert (state["sessionId"], state["messageCount"]) == (session["id"], session["message_count"])

    context = json.dumps(model.requests[0]["messages"])
    markers = ["COMPACTION-SUMMARY", "SHARED-PROMPT", "TOOL-42", "ACTIVE-REPLY", "NEW-PROMPT"]
    offsets = [context.index(marker) for marker in markers]
    assert offsets == sorted(offsets)
    assert "INACTIVE" not in context
    assert "NOTES-CONTENT" not in context  # precedes the compaction
    assert Path(session["path"]).read_bytes().startswith(original_bytes)
    assert "NEW-REPLY" in str(read_jsonl(session["path"])[-1])


def test_new_compaction_keeps_what_the_stored_one_carried(installation, manifest):
    session = manifest["session"]
    replies = map(make_text_reply, ["Padding. " * 400, "NEW-SUMMARY", "NEW-REPLY"])
    with (
        installation.serve_model(*replies) as model,
        installation.open_rpc("--session", session["id"]) as call_method,
    ):
        call_method("prompt", text="NEW-PROMPT")
        assert call_method("compact")["compaction"]["compressed"]
        call_method("prompt", text="LAST-PROMPT")
    assert "COMPACTION-SUMMARY" in json.dumps(model.requests[1])
    for marker in ("NEW-SUMMARY", "FIRST-PROMPT", "notes.txt"):
        assert marker in json.dumps(model.requests[2]["messages"])


def test_export_includes_every_branch_and_the_compacted_messages(installation, manifest):
    output_path = installation.root / "session.html"
    installation.run_travis("--export", manifest["session"]["path"], output_path)
    page = output_path.read_text()
    for marker in ("NOTES-CONTENT", "COMPACTION-SUMMARY", "TOOL-42", "INACTIVE-REPLY"):
        assert marker in page
    assert page.count("ACTIVE-REPLY") > page.count("INACTIVE-REPLY")


def test_memory_recalls_the_facts_of_each_scope(installation):
    calls = [
        make_tool_call("memory", action="recall", query="build"),
        make_tool_call("memory", action="recall", query="fact", scope="global"),
    ]
    with installation.serve_model(*calls) as model:
        installation.run_travis("--mode", "print", "--no-session", "Recall.")
    project_result, global_result = model.get_tool_results()
    assert "PROJECT-FACT" in project_result and "GLOBAL-FACT" not in project_result
    assert "GLOBAL-FACT" in global_result and "PROJECT-FACT" not in global_result


def test_artifact_survives_collection_and_its_session_reads_it(installation, manifest):
    session = manifest["session"]
    usage = installation.run_travis_json("artifacts", "collect")
    assert (usage["objects"], usage["unusedObjects"]) == (1, 0)
    assert installation.run_travis("artifacts", "show", session["artifact_id"]) == ARTIFACT_CONTENT
    with installation.serve_model(make_tool_call("read", path=session["artifact_id"])) as model:
        installation.run_travis("--mode", "print", "--session", session["id"], "Read it.")
    assert "row 1 of the long output\nrow 2 " in model.get_tool_results()[-1]


def test_installed_package_is_listed_loaded_and_removed(installation, manifest):
    packages = installation.run_travis_json("list")
    assert_subset(manifest["resource_packages"], packages)
    with installation.serve_model() as model, installation.open_rpc("--no-session") as call_method:
        call_method("prompt", text="/summarize ARGUMENT")
        call_method("prompt", text="/skill:review")
    assert "TEMPLATE-BODY ARGUMENT" in json.dumps(model.requests[0])
    assert "SKILL-BODY" in json.dumps(model.requests[1])
    installation.run_travis("remove", "review-tools")
    assert not Path(packages[0]["path"]).exists()
