import difflib
import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import make_repo, write_files
from support.agents import run_tool_calls
from travis.actors.tools.edit import Replacement, apply_spans, build_patch, locate_edits
from travis.actors.tools.read import ReadArguments, read_file
from travis.errors import TravisError
from travis.ui.demo.mock_model_server import MockToolCall


@pytest.fixture
def call_tool(model, tmp_path):
    async def call_tool(tool, **arguments):
        ((text, is_error),) = await run_tool_calls(model, tmp_path, MockToolCall(tool, **arguments))
        return f"ERROR {text}" if is_error else text

    return call_tool


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"a\r\nb\r\nc\r\n", "a\nb", "x\ny\nz", b"x\r\ny\r\nz\r\nc\r\n"),
        (b"a\r\nb\r\n", "a\n", "", b"b\r\n"),
        (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
        (b"a\nb\r\nc\n", "a", "x\ny", b"x\ny\nb\r\nc\n"),
        (b"\xef\xbb\xbffirst\n", "first", "new", b"\xef\xbb\xbfnew\n"),
        (b"\xef\xbb\xbffirst\n", "\ufefffirst", "\ufeffnew", b"\xef\xbb\xbfnew\n"),
        (b"keep  \nif x:  \n  y\n", "if x:\n  y", "z", b"keep  \nz\n"),
        ("ﬁx ﬁle ﬁn\n".encode(), "file", "doc", "ﬁx doc ﬁn\n".encode()),
        ("cafe\u0301 x\n".encode(), "caf\u00e9", "tea", b"tea x\n"),
        (b"if a: \n    x\n", "if a:\n    ", "if b:\n    ", b"if b:\n    x\n"),
        (b"import ossl\nimport os\n", "import os ", "import re", b"import ossl\nimport re\n"),
        (b"a\r\nb\r\n", "a\r", "x\r", b"x\r\nb\r\n"),
        (b"caf\xe9\nold\n", "old", "new", b"caf\xe9\nnew\n"),
    ],
)
async def test_edit_preserves_other_bytes(call_tool, tmp_path, before, old, new, after):
    write_files(tmp_path, {"f": before})
    assert await call_tool("edit", path="f", oldText=old, newText=new) == "Made 1 edit in f."
    assert (tmp_path / "f").read_bytes() == after


@pytest.mark.parametrize(
    ("olds", "reason"),
    [(["one", "six"], "2 is not in"), (["o"], "more than once"), (["one t", "two"], "overlap")],
)
async def test_edits_are_atomic(call_tool, tmp_path, olds, reason):
    write_files(tmp_path, {"f": "one two"})
    edits = [{"oldText": old, "newText": "x"} for old in olds]
    assert reason in await call_tool("edit", path="f", edits=edits)
    assert (tmp_path / "f").read_text() == "one two"


@given(*[st.text("ab \n\té")] * 3, st.booleans())
def test_edit_is_literal_with_lf_and_crlf(head, tail, new, crlf):
    def format_file_text(text):
        return f"top\n{text}".replace("\n", "\r\n" if crlf else "\n")

    edit = Replacement("<\n>", new)
    before = format_file_text(f"{head}<\n>{tail}")
    assert apply_spans(before, locate_edits(before, [edit])) == format_file_text(head + new + tail)


async def test_write_keeps_mode_and_follows_symlink(call_tool, tmp_path):
    write_files(tmp_path, {"real": "old"})
    (tmp_path / "real").chmod(0o755)
    (tmp_path / "link").symlink_to("real")
    await call_tool("write", path="link", content="new")
    assert (tmp_path / "link").is_symlink()
    assert ((tmp_path / "real").read_text(), os.access(tmp_path / "real", os.X_OK)) == ("new", True)


async def test_secret_is_not_overwritten_by_redaction_placeholder(call_tool, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "Key-0123456789-abc")
    write_files(tmp_path, {"conf": "KEY=Key-0123456789-abc\n"})
    assert await call_tool("read", path="conf") == "KEY=[redacted]\n"
    assert "ERROR" in await call_tool("write", path="conf", content="KEY=[redacted]\nMORE=1\n")


@given(st.lists(st.text("ab", max_size=3), min_size=1), st.integers(1, 4))
def test_paged_reads_return_every_line_once(tmp_path_factory, lines, limit):
    path = tmp_path_factory.getbasetemp() / "paged"
    path.write_text("\n".join(lines) + "\n")
    text, offset = "", 1
    while True:
        page = read_file(path, ReadArguments("", offset, limit)).content[0].text
        if not (more := re.search(r"\[Cut.*offset=(\d+)\.\]$", page)):
            break
        text, offset = text + page[: more.start()], int(more[1])
    assert text + page == path.read_text()


async def test_long_line_is_truncated_with_byte_offset_hint(call_tool, tmp_path):
    write_files(tmp_path, {"big.js": "short\n" + "x" * 5_000_000 + "END"})
    read, output = (
        await call_tool("read", path="big.js", offset=2),
        await call_tool("grep", pattern="xxx"),
    )
    assert (len(read) < 52_000, read.endswith("byte_offset=51206.]")) == (True, True)
    assert await call_tool("read", path="big.js", byte_offset=5_000_006) == "END"
    assert (len(output) < 600, "use read for the rest" in output) == (True, True)


def test_only_regular_files_are_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "ring").symlink_to("ring")
    reasons = {"pipe": "not a regular", ".": "a directory", "no": "does not exist", "ring": "links"}
    for name, reason in reasons.items():
        with pytest.raises(TravisError, match=reason):
            read_file(tmp_path / name, ReadArguments(name))


TREE = {
    ".gitignore": "build/\n*.log\n!keep.log\n",
    "src/a.py": "needle = 1\n",
    "src/deep/b.ts": "// Needle\n",
    "src/x.log": "needle\n",
    "src/keep.log": "hay\n",
    "build/out.py": "needle\n",
}


@pytest.mark.parametrize("lay_out", [make_repo, write_files])
async def test_grep_and_find_obey_gitignore_in_and_out_of_a_repository(
    call_tool, tmp_path, lay_out
):
    lay_out(tmp_path, TREE)
    assert await call_tool("grep", pattern=r"ne+dle\b") == "src/a.py:1: needle = 1"
    assert await call_tool("grep", pattern="needle", ignoreCase=True, glob="*.{ts,js}") == (
        "src/deep/b.ts:1: // Needle"
    )
    assert await call_tool("grep", pattern="needle", path="build") == "build/out.py:1: needle"
    assert await call_tool("grep", pattern="needle", path="src/x.log") == "src/x.log:1: needle"
    assert await call_tool("find", pattern="*.{py,log}") == "src/a.py\nsrc/keep.log"
    assert await call_tool("find", pattern="src/**/*.ts") == "src/deep/b.ts"
    assert await call_tool("find", pattern="*.py", path="build") == "out.py"


async def test_searches_report_truncation_and_errors(call_tool, tmp_path):
    write_files(tmp_path, {f"f{n}": "hit\n" * 50 for n in range(5)})
    for text in (await call_tool("grep", pattern="hit", limit=3), await call_tool("ls", limit=3)):
        assert text.splitlines()[3].startswith("[Cut after 3 lines")
    assert "ERROR" in await call_tool("grep", pattern="(")
    assert await call_tool("grep", pattern="(", literal=True) == "No matches."


async def test_non_utf8_file_name_is_listed(call_tool, tmp_path):
    write_files(tmp_path, {os.fsdecode(b"caf\xe9"): ""})
    assert await call_tool("ls") == "caf?"


async def test_edit_preserves_hard_links(call_tool, tmp_path):
    write_files(tmp_path, {"f": "a long line"})
    os.link(tmp_path / "f", tmp_path / "g")
    await call_tool("edit", path="f", oldText=" long line", newText="")
    assert (tmp_path / "g").read_text() == "a"


@pytest.mark.parametrize("rows", [[0], [5, 7], [5, 13], [2, 40, 99]])
def test_edit_patch_equals_full_file_diff(rows):
    text = "".join(f"line {n}.\n" for n in range(100))
    spans = locate_edits(text, [Replacement(f"line {n}.", f"new {n}\nmore {n}") for n in rows])
    sides = text.splitlines(), apply_spans(text, spans).splitlines()
    full_patch = difflib.unified_diff(*sides, "f", "f", lineterm="")
    assert build_patch("f", text, spans).splitlines() == list(full_patch)


def test_long_patch_line_is_truncated():
    text = "a;" * 10**6 + "end"
    assert len(build_patch("f", text, locate_edits(text, [Replacement("end", "")]))) < 5000


@pytest.mark.parametrize("byte_limit", [0, 51_200])
async def test_placeholder_byte_arguments_do_not_change_line_range(call_tool, tmp_path, byte_limit):
    write_files(tmp_path, {"f": "a\nb\n"})
    assert (
        await call_tool("read", path="f", offset=2, byte_offset=0, byte_limit=byte_limit) == "b\n"
    )


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize("owner", [(1234, 1234), (0, 1234)])
async def test_edit_keeps_owner_and_group(call_tool, tmp_path, owner):
    path = write_files(tmp_path, {"f": "old"}) / "f"
    os.chown(path, *owner)
    await call_tool("edit", path="f", oldText="old", newText="new")
    assert (path.read_text(), path.stat().st_uid, path.stat().st_gid) == ("new", *owner)


@pytest.mark.parametrize(("edits", "cause"), [("[" * 5000, "100 deep"), ("[{", "truncated")])
async def test_edits_as_invalid_json_string_are_rejected(call_tool, edits, cause):
    text = await call_tool("edit", path="f", edits=edits)
    assert text.startswith("ERROR Wrong arguments for edit") and cause in text


async def test_read_finds_name_with_look_alike_characters(call_tool, tmp_path):
    screenshot = "Cafe\u0301/Capture d\u2019e\u0301cran 9.41\u202fAM.txt"
    write_files(tmp_path, {screenshot: "pixels", "a\u202fb": "1", "a\u00a0b": "2"})
    assert await call_tool("read", path="Caf\u00e9/Capture d'\u00e9cran 9.41 AM.txt") == "pixels"
    assert "does not exist" in await call_tool("read", path="a b")  # two names match
