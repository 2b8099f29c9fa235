"""The `pack` and `eval` worker types, as real workers."""

import json

from support import allow_sandbox_writes, make_repo, run_cli, wait_until, write_files
from support.batches import FIX_SCRIPT, count_finished_episodes, make_multi_task_package
from support.evals import make_strict_scaffold, read_directory_contents
from support.handoffs import kill_worker, start_test_run, wait_for_task_views
from support.protocol import ProtocolSession
from travis.mailbox.records import Dispatch, Message, Run
from travis.traaviis.bundles import verify_bundle
from travis.traaviis.pack import pack
from travis.ui.demo.mock_model_server import MockToolCall
from travis.workers import api
from travis.workers.operations.audit import audit_message_chain


def start_detached(directory, *args):
    completed = run_cli("trvs", args[0], "--detach", "--json", *args[1:], cwd=directory)
    assert completed.returncode == 0, completed.stderr
    store = api.open_store()
    return store, store.get(Run, json.loads(completed.stdout)["runId"])


def get_signed_payloads(store, kind):
    assert audit_message_chain(store, store.find_last(Dispatch)) == []
    return [message.payload for message in store.find(Message, kind=kind) if message.signature]


def test_detached_pack_reports_its_ids_in_a_signed_packet(tmp_path):
    make_strict_scaffold(tmp_path / "my env", {"a": "1"})
    store, run = start_detached(tmp_path, "pack", "my env", "out")
    assert wait_for_task_views(store, run)[0].accepted
    (packet,), package = get_signed_payloads(store, "handoff"), verify_bundle(tmp_path / "out")
    assert packet["evidence"][:2] == [package["env_id"], package["bundle_id"]]


def test_pack_worker_reports_the_refusal_code_as_a_blocker(tmp_path):
    (make_strict_scaffold(tmp_path / "env", {"a": "1"}) / "subject/a").unlink()
    session = ProtocolSession(tmp_path, worker={"workspaceMode": "folder", "agent": "pack"})
    session.dispatch(prompt="env out")
    assert session.receive_message()["payload"]["blockers"] == ["SUBJECT_DRIFT"]
    assert get_signed_payloads(api.open_store(), "failure")
    assert not (tmp_path / "out").exists()


def test_plan_packs_an_environment_then_evaluates_the_package(tmp_path):
    files = read_directory_contents(make_strict_scaffold(tmp_path / "env", {"limit.cfg": "1\n"}))
    repo = make_repo(tmp_path / "repo", {f"env/{path}": data for path, (data, _) in files.items()})
    batch_spec = {
        "packages": ["package"],
        "candidates": [{"candidate_key": "fix", "argv": ["sh", "-c", FIX_SCRIPT]}],
        "output": str(tmp_path / "out"),
        "settings": {"sandbox": False},
    }
    first = {"name": "p", "agent": "pack", "prompt": "env package", "checks": []}
    second = {
        "name": "e",
        "agent": "eval",
        "prompt": json.dumps(batch_spec),
        "checks": [],
        "after": "p",
    }
    packer, evaluator = wait_for_task_views(*start_test_run(repo, first, second))
    assert packer.summary.startswith("Packed env-"), packer
    assert evaluator.summary.startswith("fix: solved 1 of 1"), evaluator


def test_repeated_pack_reuses_the_identical_package(tmp_path):
    source = make_strict_scaffold(tmp_path / "env", {"a": "1"})
    env_id = pack(source, tmp_path / "out")["env_id"]
    session = ProtocolSession(tmp_path, worker={"workspaceMode": "folder", "agent": "pack"})
    session.dispatch(prompt="env out")
    assert session.receive_message()["payload"]["evidence"][0] == env_id


def test_detached_eval_resumes_after_its_worker_is_killed(tmp_path):
    package, blocked_marker, starts = (
        make_multi_task_package(tmp_path / "e", 3),
        tmp_path / "blocked",
        tmp_path / "starts",
    )
    allow_sandbox_writes(tmp_path)
    block_on_third = f"[ $(wc -c < {starts}) != 3 ] || {{ touch {blocked_marker}; sleep 200; }}"
    print_usage = """echo '{"type": "usage", "usd": 2}'"""
    script = f"echo >> {starts}; {block_on_third}; {print_usage}; {FIX_SCRIPT}"
    options = ["--output=out", "--jobs=1", "--no-sandbox"]
    store, run = start_detached(tmp_path, "eval", package, *options, "--", "sh", "-c", script)
    wait_until(lambda: blocked_marker.exists() and count_finished_episodes(tmp_path / "out") == 2)
    kill_worker(store)
    (view,) = wait_for_task_views(store, run)
    assert view.accepted and view.summary.startswith("agent: solved 3 of 3"), view
    assert starts.stat().st_size == 4
    assert 4 <= view.usage.usd <= 6  # the last episode before the kill may not be flushed
    assert get_signed_payloads(store, "status")[-1]["text"].startswith("3 of 3 episodes")
    assert get_signed_payloads(store, "handoff")[0]["artifacts"] == [str(tmp_path / "out")]


def test_detached_eval_rejects_a_key_on_its_command_line(tmp_path):
    args = ["eval", "p", "--detach", "--output=o", "--env=API_KEY=abc", "--", "true"]
    completed = run_cli("trvs", *args, cwd=tmp_path)
    assert (completed.returncode, "Export API_KEY" in completed.stderr) == (2, True)


def test_eval_worker_rejects_an_output_directory_with_other_files(tmp_path):
    batch_spec = {
        "kind": "eval",
        "packages": [str(make_multi_task_package(tmp_path / "e", 1))],
        "candidates": [{"candidate_key": "a", "argv": ["true"]}],
        "output": str(write_files(tmp_path / "out", {"notes": "kept"})),
    }
    session = ProtocolSession(tmp_path, worker={"workspaceMode": "folder", "agent": "eval"})
    session.dispatch(prompt=json.dumps(batch_spec))
    assert session.receive_message()["payload"]["blockers"] == ["DEST_NOT_EMPTY"]
    assert (tmp_path / "out/notes").read_text() == "kept"


def test_eval_worker_runs_a_model_with_a_key_from_a_dotenv(tmp_path, model, home):
    write_files(home, {".env": "TRAVIS234_WORKER_LLM_API_KEY=key-from-dotenv\n"})
    authorizations = []

    def record_authorization(exchange):
        authorizations.append(exchange.headers["authorization"])
        return MockToolCall("bash", command=FIX_SCRIPT) if len(authorizations) == 1 else "Done."

    model.script = record_authorization
    package, directory = make_multi_task_package(tmp_path / "e", 1), home / "work"
    directory.mkdir()
    store, run = start_detached(directory, "eval", package, "--output=out", "--model=scripted")
    (view,) = wait_for_task_views(store, run)
    assert "solved 1 of 1" in view.summary, view
    assert set(authorizations) == {"Bearer key-from-dotenv"}
