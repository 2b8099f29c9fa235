import re

from support import REPOSITORY_ROOT, run_cli
from travis.ui.chat import commands
from travis.ui.chat.line_mode import LineModeScreen

PAGE = (REPOSITORY_ROOT / "docs/chat.md").read_text()


def parse_table(heading):
    section = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    rows = re.findall(r"(?m)^\| (.+?) \| (.+) \|$", section)[1:]
    return {
        name.strip("`").replace("\\|", "|"): description.replace("`", "")
        for name, description in rows
    }


def test_docs_match_chat_keys_and_commands(tmp_path):
    expected_commands = {
        f"/{c.name} {c.usage}".strip(): c.summary
        for c in commands.build_screen_commands(LineModeScreen(tmp_path))
    }
    assert parse_table("Commands") == expected_commands
    assert parse_table("Keys") == commands.KEY_BINDING_HELP


def test_every_help_command_is_documented(model, tmp_path):
    output = run_cli("travis234", "--mode", "interactive", cwd=tmp_path, stdin="/help").stdout
    names = re.findall(r"(?m)^(/(?!skill:)[\w-]+)", output)
    manual = "".join(page.read_text() for page in REPOSITORY_ROOT.glob("docs/*.md"))
    assert {"/theme", "/model"} < set(names)
    assert [name for name in names if not re.search(rf"(?m)(^|`){name}\b", manual)] == []
