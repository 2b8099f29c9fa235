import shutil
import sqlite3
from contextlib import closing

from support.finished_tasks import add_finished_task
from support.handoffs import (
    CHECK_COMMAND,
    FIXED_SOURCE,
    run_travis,
    run_travis_json,
)
from support.record_builders import TaskBuilder
from travis.mailbox import transitions
from travis.mailbox.records import Message, Prompt
from travis.mailbox.signing import Signer
from travis.mailbox.store import Store
from travis.workers import api

TAMPERINGS = {
    "UPDATE messages SET payload = replace(payload, 'Done', 'Perfect')": "was changed",
    "UPDATE messages SET \"commit\" = 'abc' WHERE kind = 'handoff'": "changed after it was signed",
    "DELETE FROM messages WHERE kind = 'question'": "a packet before it is missing",
    "DELETE FROM messages WHERE kind = 'handoff'": "a packet is missing",
    "UPDATE messages SET rowid = 999 WHERE kind = 'question'": "out of order",
    "UPDATE messages SET sender = 'coordinator' WHERE kind = 'handoff'": "a packet is missing",
    "UPDATE messages SET key = :key, signature = :signature": "not signed by the worker",
    "UPDATE dispatches SET chain_head = 'abc'": "other than those stored",
    "UPDATE verdicts SET findings = replace(findings, 'grep', 'true')": "this installation",
    "UPDATE tasks SET definition = replace(definition, 'grep', 'true')": "definition of task_",
    "UPDATE tasks SET verdict = 'unchecked'": "no signed verdict says",
    "UPDATE tasks SET approved_at = 'now'": "no signed verdict says",
}


def test_the_audit_finds_each_kind_of_tampering(store, tmp_path):
    task = TaskBuilder(store, "calc", checks=[CHECK_COMMAND]).work().ask("Plus?")
    transitions.answer_question(store, task.message.id, Prompt(prompt="Yes."))
    run = task.report().end(reason=f"`{CHECK_COMMAND}` passed.").run
    audit = api.audit_run(store, run.id)
    assert (audit.packets, audit.verdicts, audit.problems) == (2, 1, [])
    forged = Signer().sign(store.find_last(Message, kind="handoff"))
    for index, (statement, problem) in enumerate(TAMPERINGS.items()):
        store_directory = tmp_path / str(index)
        store_directory.mkdir()
        shutil.copy(store.directory / "gate.key", store_directory)
        with (
            closing(sqlite3.connect(store.directory / "travis.sqlite3")) as source,
            closing(sqlite3.connect(store_directory / "travis.sqlite3")) as database,
        ):
            source.backup(database)
            database.execute(statement, {"key": forged.key, "signature": forged.signature})
            database.commit()
        assert problem in " ".join(api.audit_run(Store(store_directory), run.id).problems), (
            statement
        )


def test_rerun_reports_whether_the_verdict_is_reproduced(store, orchestrator, repo, tmp_path):
    checks = [CHECK_COMMAND, f"test ! -e {tmp_path}/broken"]
    task = add_finished_task(store, repo, "calc", {"calc.py": FIXED_SOURCE}, checks=checks)
    orchestrator.recheck_task(task.task_id)  # for a verdict from the real gate
    assert run_travis_json(repo, "audit", "--rerun")["reruns"] == 1
    (tmp_path / "broken").touch()
    process_result = run_travis(repo, "audit", "--rerun")
    assert (
        process_result.returncode,
        "was verified, and is now rejected" in process_result.stdout,
    ) == (1, True)
