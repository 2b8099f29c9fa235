"""The dashboard screen, rendered in process from prepared store records."""

import re
from pathlib import Path

import pytest
import urwid
from hypothesis import example, given, settings
from hypothesis import strategies as st

from support import REPOSITORY_ROOT, commit_files, make_repo, run_git
from support.record_builders import TaskBuilder, add_run
from travis.mailbox.records import BudgetUsage, CheckResult, Mutant, MutationResult, Task
from travis.supervisor.tree import SupervisorNode
from travis.text import escape_unprintable
from travis.ui.dashboard import pages, urwid_canvas
from travis.ui.dashboard.actions import ACTIONS
from travis.ui.dashboard.prompt_panel import PromptPanel
from travis.ui.dashboard.screen import KEY_BINDING_HELP, DashboardScreen
from travis.ui.dashboard.task_table import DashboardData
from travis.ui.terminal import styled_text
from travis.ui.terminal.themes import BUILTIN_THEMES
from travis.workers import api
from travis.workers.operations.status_cache import RunStatusCache
from travis.workers.tasks import activity_log

UNPRINTABLE_TEXT = "漢字 \x1b[2J\x1b]0;owned\x07 e\u0301 👩‍👩‍👧 \u202eright\tto\r\nleft"


class DashboardDriver:
    def __init__(self):
        urwid.set_encoding("utf-8")
        self.store = api.open_store()
        self.status_cache, self.screen = RunStatusCache(self.store, None), DashboardScreen("repo")

    def render(self, keys=(), width=160, height=50):
        screen = self.screen
        screen.set_data(DashboardData(self.status_cache.refresh()))
        screen.render((width, height))
        for key in keys:
            if screen.is_editing_filter:
                screen.handle_filter_key(key)
            else:
                screen.handle_navigation_key(key)
        if screen.page.load_rows and screen.can_load_page:
            content = screen.page.load_rows(
                api.Orchestrator(self.store), screen.selected_entry, screen.page_width
            )
            screen.set_page_content(screen.page, screen.selected_key, content)
        screen.redraw()
        self.canvas = screen.render((width, height))
        return b"\n".join(self.canvas.text).decode()

    def list_titles(self, keys=()):
        self.render(keys)
        return [entry.title for entry in self.screen.entries]

    def find_style(self, text):
        return next(s for row in self.canvas.content() for s, _, t in row if text in t.decode())


@pytest.fixture
def driver():
    return DashboardDriver()


def is_in_order(screen, *texts):
    indices = [screen.index(text) for text in texts]
    return indices == sorted(indices)


def test_tasks_needing_attention_are_listed_first(driver):
    store, plan = driver.store, add_run(driver.store, "plan.toml")
    TaskBuilder(store, "asks", plan).work().ask("Which?")
    TaskBuilder(store, "waits", plan, [TaskBuilder(store, "works", plan).work()])
    TaskBuilder(store, "doubtful").end("needs_review")
    TaskBuilder(store, "broke").end("failed")
    TaskBuilder(store, "fine", spend=BudgetUsage(tokens=1200, usd=1.5)).end(
        diffstat="1 file, 2 insertions(+)"
    )
    assert driver.list_titles() == [
        *("Needs you", "asks", "doubtful", "broke"),
        *("Running", "plan.toml", "works", "waits"),
        *("Recent", "fine"),
    ]
    screen = driver.render()
    assert "3 need you · 1 running · 1 queued · 1 to land" in screen
    assert "$1.50 in 4 runs · 1,200 tokens" in screen
    assert is_in_order(screen, "Which?", "after works", "ready to land · 1 file +2")


def test_unknown_price_is_not_shown_as_zero(driver):
    TaskBuilder(driver.store, "local", spend=BudgetUsage(tokens=9, cost_known=False)).end()
    assert "price unknown in 1 run" in driver.render()
    assert "$0" not in driver.render()


def test_selection_follows_its_task_after_reordering(driver):
    older, newer = (
        TaskBuilder(driver.store, "older").work(),
        TaskBuilder(driver.store, "newer").work(),
    )
    driver.render(["G"])
    newer.end()
    TaskBuilder(driver.store, "asks").work().ask("Which?")
    assert driver.list_titles()[1::2] == ["asks", "older", "newer"]
    assert driver.screen.selected_entry.key == older.id


def test_excess_failures_collapse_but_questions_do_not(driver):
    for number in range(8):
        TaskBuilder(driver.store, f"asks-{number}").work().ask("Which?")
    failed = [TaskBuilder(driver.store, f"bad-{number}").end("failed") for number in range(9)]
    assert driver.list_titles(["G"])[-2:] == ["bad-4", "4 more tasks"]
    applicable_counts = {
        action.name: len(action.get_applicable_rows(driver.screen.selected_entry))
        for action in ACTIONS
    }
    assert {name: n for name, n in applicable_counts.items() if n} == {"acknowledge": 4}
    driver.screen.selected_key = failed[0].id
    assert driver.list_titles()[-1] == "bad-0"


def test_filter_is_case_insensitive_until_cleared(driver):
    TaskBuilder(driver.store, "Pager").end("failed")
    TaskBuilder(driver.store, "pager-two").end()
    assert driver.list_titles("/pAger fail") == ["Needs you", "Pager"]
    assert "Nothing matches pAger failx" in driver.render(["x", "enter"])
    assert len(driver.list_titles(["esc"])) == 4


def test_race_lists_attempts_until_its_verdict(driver):
    race = TaskBuilder(driver.store, "race")
    for number in (1, 2):
        attempt = TaskBuilder(driver.store, f"race/{number}", race.run, parent_id=race.id).work()
        activity_log.append_entry(driver.store, attempt.id, "text", f"Step of {number}")
    assert driver.list_titles() == ["Running", "race", "race/1", "race/2"]
    assert is_in_order(driver.render("2"), "race/1 Step of 1", "race/2 Step of 2")
    assert "1 running" in driver.render()


@pytest.mark.parametrize(
    ("status_text", "bar"), [("Episode 6 of 8", "━" * 6 + "──"), ("0/0 done", "─" * 8)]
)
def test_batch_worker_shows_progress_bar(driver, status_text, bar):
    task = TaskBuilder(driver.store, "scores", agent="eval").work()
    activity_log.append_entry(driver.store, task.id, "status", status_text)
    activity_log.append_entry(driver.store, task.id, "status", "Wrote out/1/2/receipt")
    assert f"{bar} {status_text}" in driver.render()


def test_plan_page_shows_stages_with_dependencies(driver):
    store, run = driver.store, add_run(driver.store)
    base, bad = (
        TaskBuilder(store, "base", run).end(),
        TaskBuilder(store, "bad", run).end("rejected"),
    )
    TaskBuilder(store, "last", run, [TaskBuilder(store, "mid", run, [base, bad])])
    page = driver.render(["7", "enter"])
    assert is_in_order(
        page, "Stage 1", "Stage 2", "blocked", "after base ✓, bad", "Stage 3", "after mid"
    )


def test_transcript_follows_tail_unless_scrolled_back(driver):
    task = TaskBuilder(driver.store, "talks").work()
    for number in range(100):
        activity_log.append_entry(driver.store, task.id, "text", f"line {number}.")
    assert "line 99." in driver.render(["2", "enter"], height=20)
    visible_line = driver.render(["page up"], height=20).split("\n")[3][:30]
    activity_log.append_entry(driver.store, task.id, "text", "the latest")
    assert visible_line in driver.render(height=20)
    assert "the latest" not in driver.render(height=20)
    assert "the latest" in driver.render(["G"], height=20)


def test_long_transcript_shows_truncation_notice(driver):
    task = TaskBuilder(driver.store, "talks").work()
    for _ in range(50):
        activity_log.append_entry(driver.store, task.id, "text", "word " * 1500)
    driver.render(["2", "enter"])
    assert "Earlier entries omitted: travis234 logs" in driver.render(["g"])


def test_diff_lines_are_styled_by_their_role_in_the_hunk(driver, tmp_path):
    repo = make_repo(tmp_path, {"a b.sql": "-- gone\nkept\n"})
    base = run_git(repo, "rev-parse", "HEAD")
    files = {"a b.sql": "kept\n++ came\r\n", "lögo.png": b"\0\1" * 99, "z.txt": "x\n" * 6000}
    task = TaskBuilder(driver.store, "sql", add_run(driver.store, repository=str(repo)), base=base)
    task.end(commit=commit_files(repo, files))
    page = driver.render(["3", "enter"])
    assert is_in_order(page, " a b.sql", "--- gone", "+++ came ", " lögo.png", "binary")
    assert "literal" not in page
    styles = [driver.find_style(text) for text in ("- gone", "kept", "+ came")]
    assert styles == ["toolDiffRemoved" + styled_text.SELECTED, "toolDiffContext", "toolDiffAdded"]
    assert "more lines: travis234 diff" in driver.render(["G"])


def test_check_and_packet_pages_show_output_and_signature_status(driver):
    check = CheckResult(command="make", passed=False, exit_code=2, seconds=1.0, output="no rule\n")
    task = TaskBuilder(driver.store, "builds", checks=["make"]).work().report("It builds.")
    assert is_in_order(driver.render(["4", "enter"]), "Running now", "$ make")
    task.end("rejected", checks=[check])
    assert is_in_order(driver.render(), "FAIL  make", "│ no rule")
    assert driver.render("5").count("✓ signed") == 2
    driver.store.update(task.message, payload=task.message.payload | {"summary": "Forged."})
    assert is_in_order(driver.render(), "FAULT", "✗ BROKEN  handoff", "Forged.")


def test_unproven_work_is_shown_as_unproven_and_ready_to_land(driver):
    TaskBuilder(driver.store, "docs").end("unproven", diffstat="1 file, 2 insertions(+)")
    assert is_in_order(driver.render(), "~ unproven", "ready to land")


def test_overview_shows_the_evidence_of_a_verdict(driver):
    survivor = Mutant(path="pager.py", line=41, description="+ to -")
    hidden_check = CheckResult(command="private", passed=True, exit_code=0, seconds=1.0, output="")
    TaskBuilder(driver.store, "pager").end(
        evidence=["test_last_page"],
        mutation=MutationResult(killed_count=8, survivors=[survivor]),
        hidden_checks=[hidden_check],
    )
    expected_texts = ("pass  private", "test_last_page", "tests catch 8 of 9; not `pager.py:41`")
    assert is_in_order(driver.render(["1", "enter"]), *expected_texts)


def test_supervisor_tree_collapses_identical_pool_members():
    pool = [
        SupervisorNode(f"tool-{n}", True, mailbox_depth=0, mailbox_capacity=64) for n in range(1, 4)
    ]
    pool.append(SupervisorNode("tool-4", False, 2, "ValueError('bad')", 5, 64))
    rendered = pages.render_supervisor_tree([SupervisorNode("tools", True, children=pool)], 80)
    assert [" ".join(styled_text.strip_styles(row).split()) for row in rendered] == [
        "└─ ● tools 0 restarts",
        "├─ ● tool-1…3 0 restarts · mailbox 0/64",
        "└─ ✗ tool-4 2 restarts · mailbox 5/64",
        "ValueError('bad')",
    ]


NAVIGATION_KEYS = st.sampled_from(
    [*"jkgGJK1234567?/x", "enter", "esc", "page down", "page up", "right"]
)


def test_rendering_fills_any_size_with_control_characters_escaped(driver):
    store, run = driver.store, add_run(driver.store, UNPRINTABLE_TEXT, f"/{UNPRINTABLE_TEXT}")
    check = CheckResult(
        command=UNPRINTABLE_TEXT, passed=False, exit_code=1, seconds=1.0, output=UNPRINTABLE_TEXT
    )
    asking_task = (
        TaskBuilder(store, UNPRINTABLE_TEXT, run)
        .work()
        .ask(UNPRINTABLE_TEXT * 20, choices=[UNPRINTABLE_TEXT])
    )
    activity_log.append_entry(store, asking_task.id, "tool", UNPRINTABLE_TEXT)
    TaskBuilder(store, "漢" * 90, run, [asking_task])
    TaskBuilder(store, "bad").work().report(UNPRINTABLE_TEXT).end(
        "failed", UNPRINTABLE_TEXT, checks=[check]
    )
    palette_names = {
        None,
        *(entry[0] for entry in urwid_canvas.build_palette(BUILTIN_THEMES["Neon Oni"])),
    }

    @settings(max_examples=120)
    @given(
        st.lists(NAVIGATION_KEYS, max_size=6),
        st.integers(1, 200),
        st.integers(1, 60),
        st.booleans(),
    )
    def check_drawing(keys, width, height, with_form):
        driver.screen = DashboardScreen(UNPRINTABLE_TEXT)
        if with_form:
            driver.screen.panels.append(
                PromptPanel(UNPRINTABLE_TEXT, UNPRINTABLE_TEXT * 9, print, {"A": "", "B": ""})
            )
            driver.screen.panels[0].paste(UNPRINTABLE_TEXT * 9)
        rendered = driver.render(keys, width, height)
        assert escape_unprintable(rendered) == rendered
        assert [styled_text.measure_text(line) for line in rendered.split("\n")] == [width] * height
        assert {style for row in driver.canvas.content() for style, _, _ in row} <= palette_names

    check_drawing()


@given(st.text("ab 漢\u0301\n", max_size=60), st.integers(2, 12), st.booleans())
def test_wrap_text_preserves_characters_within_width(text, width, break_at_spaces):
    lines = [
        styled_text.strip_styles(row)
        for row in styled_text.wrap_text(text, "text", width, break_at_spaces=break_at_spaces)
    ]
    assert max(map(styled_text.measure_text, lines)) <= width
    assert "".join("".join(lines).split()) == "".join(text.split())


@given(st.lists(st.text("a \u200d\u0301\ufe0f❤👩🇫🇷\u0600\x1b"), max_size=4), st.integers(1, 9))
@example(["aaaaa\u200d🇫", "a\u200d"], 8)
def test_graphemes_across_spans_preserve_row_width(texts, width):
    urwid.set_encoding("utf-8")
    (line,) = urwid_canvas.build_canvas([tuple(("text", text) for text in texts)], width).text
    assert styled_text.measure_text(line.decode()) == width


def test_every_key_is_documented():
    manual = Path(REPOSITORY_ROOT, "docs/dashboard.md").read_text()
    assert [key for key in KEY_BINDING_HELP if f"| `{key}` |" not in manual] == []


def test_discarded_task_is_not_landable(driver):
    task = TaskBuilder(driver.store, "dropped").end(diffstat="1 file, 2 insertions(+)")
    driver.store.update(driver.store.get(Task, task.id), discarded_at=task.task.created_at)
    screen = driver.render()
    assert "to land" not in screen and re.search("dropped .*discarded", screen)


def test_form_continuation_lines_are_aligned(driver):
    driver.screen.panels.append(PromptPanel("New", "", print, {"Task": ""}))
    driver.screen.panels[0].paste("one two three four five six\nseven")
    lines = [line.rstrip() for line in driver.render(width=26, height=30).split("\n")]
    assert lines[-4:-1] == [" Task one two three four", "      five six", "      seven"]
    assert driver.canvas.cursor == (11, 28)
