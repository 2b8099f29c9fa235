"""The files and the plan of the demo project, and the mock model's script."""

import shlex
import sys

from travis.ui.demo.mock_model_server import MockToolCall, reply_by_topic, reply_in_order

FILES = {
    ".gitignore": "__pycache__/\n",
    "README.md": "# Shelf\n\nSmall helpers for listing books.\n",
    "pager.py": '''def page_count(items, per_page):
    """How many pages it takes to show this many items."""
    return items // per_page
''',
    "slug.py": '''def slug(title):
    """A title as part of a URL."""
    return title.replace(" ", "-")
''',
    "test_pager.py": """import unittest

from pager import page_count


class PageCount(unittest.TestCase):
    def test_a_partial_page_counts(self):
        self.assertEqual(page_count(11, 5), 3)

    def test_full_pages_need_no_extra(self):
        self.assertEqual(page_count(10, 5), 2)
""",
    "test_slug.py": """import unittest

from slug import slug


class Slug(unittest.TestCase):
    def test_is_lower_case_with_single_hyphens(self):
        self.assertEqual(slug("The  Left Hand"), "the-left-hand")
""",
}

_TEST_COMMAND = f"{shlex.quote(sys.executable)} -m unittest"
PLAN: list[dict[str, object]] = [
    {
        "name": "pager",
        "prompt": "Fix the page count.",
        "owns": "pager.py",
        "checks": f"{_TEST_COMMAND} test_pager",
    },
    {
        "name": "slug",
        "prompt": "Fix the slugs.",
        "owns": "slug.py",
        "checks": f"{_TEST_COMMAND} test_slug",
    },
    {
        "name": "readme",
        "prompt": "Describe both helpers.",
        "owns": "README.md",
        "after": ["pager", "slug"],
        "checks": "grep -q page_count README.md",
    },
]


def _build_edit_call(path: str, old_text: str, new_text: str) -> MockToolCall:
    return MockToolCall("edit", path=path, edits=[{"oldText": old_text, "newText": new_text}])


SCRIPT = reply_by_topic(
    {
        # A prompt also lists recent commit titles, which have no period.
        "Fix the page count.": reply_in_order(
            MockToolCall("read", path="pager.py"),
            [
                "It drops the last page, so I will add one.",
                _build_edit_call("pager.py", "// per_page", "// per_page + 1"),
            ],
            MockToolCall("report", summary="Fixed. All tests pass."),
            [
                "I never ran the tests. Ten items in fives make two pages, so it must round up.",
                _build_edit_call("pager.py", "items // per_page + 1", "-(-items // per_page)"),
            ],
            MockToolCall("bash", command=f"{_TEST_COMMAND} test_pager"),
            MockToolCall("report", summary="The count now rounds up."),
        ),
        "Fix the slugs.": reply_in_order(
            MockToolCall("read", path="slug.py"),
            _build_edit_call(
                "slug.py", 'title.replace(" ", "-")', '"-".join(title.lower().split())'
            ),
            MockToolCall("bash", command=f"{_TEST_COMMAND} test_slug"),
            MockToolCall("report", summary="Slugs are lower case, with single hyphens."),
        ),
        "Describe both helpers.": reply_in_order(
            _build_edit_call(
                "README.md", "books.\n", "books: `page_count` rounds up, and `slug` makes URLs.\n"
            ),
            MockToolCall("report", summary="The README names both helpers."),
        ),
    }
)
