"""The installed dashboard command, in a tmux pane."""

import re
import signal
from contextlib import ExitStack

import pytest

from support import is_running, run_git, wait_until
from support.finished_tasks import add_finished_task
from support.handoffs import (
    CHECK_COMMAND,
    FIX_CALL,
    FIXED_SOURCE,
    REPORT_CALL,
    get_only_task_view,
    make_blocking_call,
    make_calc_project,
    run_travis,
    start_test_run,
    wait_until_blocked,
)
from support.record_builders import TaskBuilder, add_run
from support.terminal import open_tmux_pane
from travis.files import acquire_file_lock
from travis.mailbox.records import BudgetUsage, CheckResult, Dispatch, Message, Worker
from travis.ui.demo.mock_model_server import MockToolCall, reply_in_order
from travis.ui.terminal.styled_text import measure_text
from travis.workers import api
from travis.workers.paths import (
    ensure_parent_directory,
    get_conductor_lock_path,
    get_worker_file_path,
)
from travis.workers.tasks import activity_log

COLOUR = re.compile(r"\x1b\[(\d+;)*(3[0-8]|4[0-8]|9[0-7]|10[0-7])[;m]")


def open_dashboard(repo, *args, **options):
    return open_tmux_pane("travis234", "dashboard", *args, cwd=repo, **options)


@pytest.fixture
def repo(tmp_path):
    return make_calc_project(tmp_path)


@pytest.fixture
def create_task(repo):
    """Yield a task factory. The test holds each worker's lock, so the workers appear alive."""
    store = api.open_store()
    with ExitStack() as locks:

        def create_working_task(name, **fields):
            task = TaskBuilder(store, name, add_run(store, repository=str(repo)), **fields)
            with store.write_transaction():
                task.work()
                locks.enter_context(
                    acquire_file_lock(
                        ensure_parent_directory(get_worker_file_path(store, task.worker.id, "lock"))
                    )
                )
            return task

        yield create_working_task


@pytest.mark.parametrize("width", [40, 80, 160])
def test_every_page_renders_at_each_width(repo, create_task, width):
    spend = BudgetUsage(tokens=10, usd=0.25)
    check = CheckResult(command="make", passed=False, exit_code=2, seconds=1.0, output="no rule")
    create_task("fine", spend=spend).report().end()
    bad = create_task("漢字の名前", spend=spend, checks=["make"]).report("It builds.")
    activity_log.append_entry(bad.store, bad.id, "text", "\x1b]2;owned\x07\x1b[2J")
    bad.end("rejected", "A check failed.", checks=[check])
    with open_dashboard(repo, columns=width) as pane:
        screen = pane.wait_for("1 needs you", "$0.50", "✗ rejected", "✓ verified", "q quit")
        assert screen.index("Needs you") < screen.index("漢字の名前") < screen.index("Recent")
        cost_lines = [line.partition("$0.25")[0] for line in screen.split("\n") if "$0.25" in line]
        assert measure_text(cost_lines[0]) == measure_text(cost_lines[1])
        assert ("WORKER" in screen, "NOW" in screen) == (width == 160, width > 40)
        expected_texts = [
            r"\x1b]2;owned\x07\x1b[2J",
            "Nothing has changed",
            "│ no rule",
            "✓ signed",
        ]
        for number, text in enumerate([*expected_texts, "no live worker", "Stage 1"], 2):
            pane.press(number)
            pane.wait_for(text)
        assert pane.get_tmux_variable("pane_title") == "(1) travis234 dashboard"
        pane.press("?", "G")
        pane.wait_for("Quit. Workers")
        pane.press("q", "1")
        create_task("new").ask("Tabs?")
        pane.wait_for("2 need you", "? question")
        pane.resize(200 - width)
        pane.wait_until(lambda now: measure_text(now.split("\n")[0]) == 199 - width)
        pane.press("q")
        assert pane.wait_for_exit() == 0
        assert pane.is_restored()
        assert "Needs you" not in pane.capture()


def test_task_lifecycle_from_handoff_form_to_land(repo, model, tmp_path):
    release_path, ask = (
        tmp_path / "gate",
        MockToolCall("ask", question="Plus?", choices=["aye", "nay"]),
    )
    model.script = reply_in_order(ask, [FIX_CALL, make_blocking_call(release_path)], REPORT_CALL)
    with open_dashboard(repo, columns=120, rows=40) as pane:
        pane.wait_for("Press n to begin")
        pane.type("nMend add\t" + CHECK_COMMAND + "\r")
        pane.wait_for("? question", "mend-add", "r reply")
        assert pane.get_tmux_variable("window_bell_flag") == "1"
        pane.type("r\t\r")
        wait_until_blocked(release_path)
        pane.wait_for("● working", " MB", "processes")
        pane.type("sMind the tests.\r")
        pane.wait_for("mend-add: steered.")
        pane.press("3")
        pane.wait_for("-    return a - b", "+    return a + b")
        pane.press("6")
        pane.wait_for("● agent", "mailbox 0/")
        pane.type("ty")
        pane.wait_until(lambda screen: "$ bash" in screen and "STATE" not in screen)
        pane.press("C-b", "d")
        pane.wait_for("STATE")
        pane.press("p")
        pane.wait_for("will keep running")
        release_path.touch()
        pane.wait_for("✓ verified", "ready to land", "P release")
        pane.type("Py")
        pane.wait_for("Released the worker")
        (repo / "calc.py").write_text("mine")
        pane.type("Ly")
        pane.wait_for("Nothing was changed. Landing would overwrite your uncommitted changes")
        run_git(repo, "checkout", "calc.py")
        pane.type("\rLy")
        pane.wait_for("Landed 1 task on main", "landed")
    assert (repo / "calc.py").read_text() == FIXED_SOURCE
    assert all(text in str(model.requests[-1]) for text in ("Mend add", "aye", "Mind the tests."))


def test_cancelling_a_worker_requires_confirmation(repo, model, tmp_path):
    release_path = tmp_path / "gate"
    model.script = reply_in_order(make_blocking_call(release_path), FIX_CALL, REPORT_CALL)
    store, run = start_test_run(repo)
    with open_dashboard(repo) as killed, open_dashboard(repo) as pane:
        wait_until_blocked(release_path)
        worker = store.find_last(Worker)
        pane.wait_for("● working")
        pane.paste("xy\nq")
        pane.type("xxn?")
        pane.wait_for("Keys")
        killed.wait_for("● working")
        killed.type("x")
        killed.wait_for("Cancel calc?")
        killed.get_program_process().kill()
        assert killed.wait_for_exit() == 137
        assert is_running(worker.pid)
        assert (get_only_task_view(store, run).state, store.find_last(Worker).generation) == (
            "working",
            1,
        )
        pane.type("?xy")
        pane.wait_for("Cancelled calc.", "- cancelled")
        assert not is_running(worker.pid)
        release_path.touch()
        pane.type("uy")
        pane.wait_for("✓ verified")


def test_review_can_be_acknowledged_accepted_or_corrected(repo, create_task):
    changed = {"diffstat": "1 file changed", "commit": "c" * 40, "base": "b" * 40}
    tasks = [create_task(name).report().end("needs_review", **changed) for name in ("c", "b", "a")]
    # Hold the conductor locks, so that these actions start no worker for the fake records.
    with ExitStack() as locks, open_dashboard(repo) as pane:
        for task in tasks:
            locks.enter_context(
                acquire_file_lock(
                    ensure_parent_directory(get_conductor_lock_path(task.store, task.run.id))
                )
            )
        pane.wait_for("3 need you")
        pane.type("a")
        pane.wait_for("2 need you", "Acknowledged a.", "─ b ")
        pane.type("Ay")
        pane.wait_for("1 needs you", "accepted, ready to land")
        pane.type("gc")
        pane.paste("Leave the tests.\nMend the code.")
        pane.wait_for("Mend the code.")
        pane.press("Enter")
        pane.wait_for("c: sent back.", "nothing needs you")
    assert tasks[0].store.find_last(Dispatch).prompt.prompt == "Leave the tests.\nMend the code."


def test_line_comments_are_sent_as_one_correction(repo):
    store = api.open_store()
    files = {"calc.py": FIXED_SOURCE, "z.txt": "".join(f"row {n}\n" for n in range(1, 201))}
    task = add_finished_task(store, repo, "calc", files)
    conductor_lock_path = ensure_parent_directory(get_conductor_lock_path(store, task.run_id))
    with acquire_file_lock(conductor_lock_path), open_dashboard(repo) as pane:
        pane.wait_for("ready to land")
        pane.type("m")
        pane.wait_for("+    return a + b", "m comment")
        pane.type("mDropped\rjmWhy?\rkm")
        pane.wait_for("Comment on calc.py:1", "> Dropped", "└ Why?")
        pane.type("\x7f" * len("Dropped") + "\rG")
        pane.wait_for("+row 200", "c send 1 comment")
        pane.type("mToo many.\rq")
        pane.wait_for("Not sent: 2 comments.", "└ Too many.")
        pane.type("nc\r")
        pane.wait_for("calc: sent back.")
        pane.type("q")
        assert pane.wait_for_exit() == 0
    assert store.find_last(Dispatch).prompt.prompt == (
        "Address each of these comments on your diff.\n\n"
        "calc.py:2 (removed line)\n> -    return a - b\nWhy?\n\n"
        "z.txt:200\n> +row 200\nToo many."
    )


def test_form_input_is_preserved_after_error_or_state_change(repo, create_task):
    task = create_task("moves")
    with open_dashboard(repo) as pane:
        pane.wait_for("● working")
        pane.type("sGo left")
        pane.wait_for("> Go left")
        task.ask("Delete it all?", "approval", ["allow", "deny"])
        pane.wait_for("? question")
        pane.press("Enter")
        pane.wait_for("Not sent", "answers: Delete", "> Go left")
        pane.press("Enter")
        pane.wait_for("Answer with one of: allow, deny.", "> Go left")
        assert task.store.find_last(Message) == task.message
        pane.press("C-c")
        pane.wait_until_absent("Go left")
        pane.press("C-c")
        assert pane.wait_for_exit() == 0
        assert pane.is_restored()


def test_color_follows_theme_and_no_color(repo, create_task):
    create_task("fine").report().end()
    (repo / "t.json").write_text('{"colors": {"success": 201}}')
    with (
        open_dashboard(repo, "--theme", "t.json") as themed,
        open_dashboard(repo, env={"NO_COLOR": "1"}) as plain,
    ):
        themed.wait_for("38;5;201m", "✓ verified", colors=True)
        assert not COLOUR.search(plain.wait_for("✓ verified", "7m", colors=True))
        themed.get_program_process().send_signal(signal.SIGTERM)
        assert themed.wait_for_exit() == 143
        assert themed.is_restored()
        orphan = plain.get_program_process()
    wait_until(lambda: not is_running(orphan.pid))


def test_list_is_printed_once_without_a_terminal(repo, create_task):
    task = create_task("asks").ask("Tabs?")
    TaskBuilder(task.store, "far", add_run(task.store, repository="/elsewhere")).end()
    here, everywhere = (run_travis(repo, "dashboard", *flags).stdout for flags in ([], ["--all"]))
    assert re.search(r"Needs you\n \? question +asks +Work on asks. +Tabs\?", here)
    assert "far" not in here
    assert re.search(r"far +elsewhere", everywhere)
    rejected_process = run_travis(repo, "dashboard", "--theme", "mauve")
    assert (rejected_process.returncode, "Signal Glass" in rejected_process.stderr) == (2, True)
