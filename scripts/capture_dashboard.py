"""Make docs/dashboard.svg: the installed dashboard in a tmux pane, over real workers.

The model is scripted. The workers, worktrees, checks, signatures and metrics are real.

  .venv/bin/python scripts/capture_dashboard.py
"""

import html
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import urwid
from mock_environment import MODEL_CHOICE, create_temporary_home

from support import make_repo, wait_until
from support.terminal import open_tmux_pane
from travis.ui.demo import sample_project
from travis.ui.demo.mock_model_server import MockToolCall, reply_by_topic, reply_in_order
from travis.workers import api

COLUMNS, ROWS = 124, 34
CELL_WIDTH, LINE_HEIGHT, MARGIN = 8.43, 18, 14
TEST_COMMAND = "python3 -m unittest"
FILES = sample_project.FILES | {
    "search.py": "def search(books, word):\n    return [b for b in books if word in b]\n",
    "soak.py": "import time\n\nwhile True:\n    sum(range(200_000))\n    time.sleep(0.05)\n",
}
PAGER_SOURCE = FILES["pager.py"]
PLAN = [
    {"name": "index", "prompt": "Search by an index, not by a scan."},
    {"name": "export", "prompt": "Export the shelf as CSV."},
    {"name": "isbn", "prompt": "Validate each ISBN.", "checks": "python3 isbn.py"},
    {"name": "release-notes", "prompt": "Write the notes.", "after": ["index", "export", "isbn"]},
]
STANDALONE_TASKS = [
    {"name": "pager", "prompt": "Fix the page count.", "checks": f"{TEST_COMMAND} test_pager"},
    {"name": "slug", "prompt": "Make the slug test pass.", "checks": f"{TEST_COMMAND} test_slug"},
    {"name": "sort-order", "prompt": "Sort the shelf by author."},
]


def build_write_call(path: str, content: str) -> MockToolCall:
    return MockToolCall("write", path=path, content=content)


SCRIPT = reply_by_topic(
    {
        "page count": reply_in_order(
            build_write_call("pager.py", PAGER_SOURCE.replace("// per_page", "// per_page + 1")),
            MockToolCall("report", summary="Fixed. All tests pass."),
            [
                "I never ran the tests. Ten items in fives make two pages, so it must round up.",
                build_write_call(
                    "pager.py", PAGER_SOURCE.replace("items // per_page", "-(-items // per_page)")
                ),
            ],
            MockToolCall("report", summary="The count now rounds up."),
        ),
        "slug test": reply_in_order(
            build_write_call(
                "test_slug.py", FILES["test_slug.py"].replace("the-left-hand", "The--Left-Hand")
            ),
            MockToolCall("report", summary="The slug test passes."),
        ),
        "by author": reply_in_order(
            MockToolCall("read", path="README.md"),
            MockToolCall(
                "ask", question="Does Le Guin sort under L or under G?", choices=["L", "G"]
            ),
            MockToolCall("report", summary="Sorted."),
        ),
        "an index": reply_in_order(
            MockToolCall("read", path="search.py"),
            [
                "Each query scans every title, so I will map words to books once.",
                build_write_call(
                    "search.py", "def search(index, word):\n    return index.get(word, [])\n"
                ),
            ],
            MockToolCall("bash", command="python3 soak.py --books 50000"),
        ),
        "as CSV": reply_in_order(
            build_write_call("export.py", "import csv\n"),
            MockToolCall("bash", command="python3 soak.py --export"),
        ),
        "each ISBN": reply_in_order(
            build_write_call("isbn.py", "def valid(isbn):\n    return len(isbn) in (10, 13)\n"),
            MockToolCall("report", summary="Both lengths are accepted."),
        ),
    }
)


@contextmanager
def create_populated_repository() -> Iterator[Path]:
    """Yield a repository that has tasks in every state."""
    with create_temporary_home(SCRIPT, max_workers=8) as (store, home):
        repo = make_repo(home / "shelf", FILES)

        def start_run(tasks: list[dict], objective: str | None = None) -> str:
            run_options = api.RunOptions(
                working_directory=repo, choice=MODEL_CHOICE, objective=objective
            )
            return api.start_run(store, list(map(api.parse_task_spec, tasks)), run_options).id

        for run_id in [start_run([task]) for task in STANDALONE_TASKS]:
            api.wait_for_run(store, run_id)
        plan_run_id = start_run(PLAN, "release.toml")
        wait_until(lambda: api.wait_for_run(store, plan_run_id, 0).tasks[2].verdict, 300)
        yield repo


def render_svg(
    ansi_text: str,
    columns: int,
    default_background: str = "#10141a",
    default_foreground: str = "#d5dbe3",
) -> str:
    """`ansi_text` is what `tmux capture-pane -e` prints."""
    urwid.set_encoding("utf-8")
    canvas = urwid.ANSIText(ansi_text.removesuffix("\n"), wrap="clip").render((columns,))
    elements = []
    for row_index, row in enumerate(canvas.content()):
        x, y = MARGIN, MARGIN + row_index * LINE_HEIGHT
        for style, _, data in row:
            text, (foreground, background, bold) = (
                data.decode(),
                resolve_style(style, default_foreground, default_background),
            )
            if background != default_background:
                size = f'width="{measure_text_width(text) + 0.4:.1f}" height="{LINE_HEIGHT}"'
                elements.append(f'<rect x="{x:.1f}" y="{y}" {size} fill="{background}"/>')
            # Position each text span explicitly, so that alignment does not depend on the font.
            for text_match in re.finditer(r"\S+( \S+)*", text):
                position = (
                    f'x="{x + measure_text_width(text[: text_match.start()]):.1f}" y="{y + 13}"'
                )
                style_attributes = f'fill="{foreground}"'
                if bold:
                    style_attributes += ' font-weight="bold"'
                span = f'textLength="{measure_text_width(text_match[0]):.1f}"'
                content = html.escape(text_match[0])
                elements.append(f"<text {position} {span} {style_attributes}>{content}</text>")
            x += measure_text_width(text)
    height = canvas.rows() * LINE_HEIGHT + 2 * MARGIN
    size = f'width="{columns * CELL_WIDTH + 2 * MARGIN:.0f}" height="{height}"'
    font = 'font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="14"'
    opening_tag = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
    return "\n".join(
        [opening_tag, f'<rect {size} rx="8" fill="{default_background}"/>', *elements, "</svg>\n"]
    )


def measure_text_width(text: str) -> float:
    return urwid.calc_width(text, 0, len(text)) * CELL_WIDTH


def resolve_style(
    style: urwid.AttrSpec | None, default_foreground: str, default_background: str
) -> tuple[str, str, bool]:
    if style is None:
        return default_foreground, default_background, False
    values = style.get_rgb_values()
    foreground, background = (
        default if rgb[0] is None else f"#{bytes(rgb).hex()}"
        for rgb, default in ((values[:3], default_foreground), (values[3:], default_background))
    )
    return (
        (background, foreground, style.bold)
        if style.standout
        else (foreground, background, style.bold)
    )


def main() -> None:
    output_path = Path(__file__).resolve().parents[1] / "docs" / "dashboard.svg"
    # With this TERM a shaded row is written to its end, and so tmux captures all of it.
    env = {"TERM": "screen-256color", "COLORTERM": "truecolor"}
    options = {"columns": COLUMNS, "rows": ROWS, "env": env}
    with (
        create_populated_repository() as repo,
        open_tmux_pane("travis234", "dashboard", "pager", cwd=repo, **options) as pane,
    ):
        pane.wait_for("soak.py --books", "soak.py --export", "CPU")
        pane.press("2")
        pane.wait_for("verified: ")
        pane.wait_until_absent("new  $")  # until each task is old enough to have an age
        output_path.write_text(render_svg(pane.capture(colors=True), COLUMNS), encoding="utf-8")
    print(f"Wrote {output_path}")


if __name__ == "__main__":
    main()
