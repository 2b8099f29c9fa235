import codecs
import json
import re

import pytest

from support import REPOSITORY_ROOT, write_files
from support.agents import submit_lines
from support.extensions import (
    get_notice_text,
    observations,
    open_agent_with_extensions,
    save_extension,
)
from travis.actors.commands.registry import CommandRegistry
from travis.actors.extensions.feature import is_extension_request
from travis.trust import get_saved_decision, save_decision

NOTE = (
    "from support.extensions import observations\n"
    "def extension(travis):\n    observations.append({})\n"
)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def extension(:", "SyntaxError"),
        ("import absent_module", "No module named 'absent_module' (bad.py, line 1)"),
        ("import sys; sys.exit(3)", "SystemExit"),
        ("x = 1", "no function `extension(travis)`"),
        ("async def extension(t):\n t.register_command('half', {'handler': id})\n 1/0", "line 3"),
        ("def extension(t):\n t.set_session_name('x')", "No session is bound"),
        ("def extension(t):\n t.register_command('a b', {'handler': id})", "cannot be the name"),
        ("def extension(t):\n t.register_tool({'name': 'x'})", "ToolDefinition"),
        ("def extension(t): pass".encode("utf-16"), "is skipped"),
    ],
)
async def test_failed_extension_is_reported_and_unregistered(model, tmp_path, home, source, cause):
    write_files(home, {".travis234/agent/extensions/bad.py": source})
    async with open_agent_with_extensions(tmp_path, "observations.append('good')") as agent:
        assert "half" not in agent.get_component(CommandRegistry).get_all()
    assert (observations, "bad.py is skipped" in get_notice_text(agent)) == (["good"], True)
    assert cause in get_notice_text(agent)


async def test_discovery_loads_each_extension_once(model, tmp_path, home):
    files = {
        "a.py": codecs.BOM_UTF8 + NOTE.format("'é'").replace("\n", "\r\n").encode(),
        "deep/er/b.py": NOTE.format("'b'"),
        "pack/__init__.py": "from .part import NAME\n" + NOTE.format("NAME"),
        "pack/part.py": "NAME = 'pack'",
        "_helper.py": "1/0",
        "ignored.py": "1/0",
        ".gitignore": "ignored.py",
    }
    write_files(home / ".travis234/agent/extensions", files)
    write_files(home, {".travis234/agent/settings.json": '{"extensions": ["extensions/a.py"]}'})
    async with open_agent_with_extensions(tmp_path) as agent:
        assert (observations, get_notice_text(agent)) == (["é", "b", "pack"], "")


async def test_reload_finds_the_first_extension_then_its_edit_then_its_absence(
    model, tmp_path, home
):
    async with open_agent_with_extensions(tmp_path) as agent:
        for version in "ab":
            save_extension(
                "travis.register_command('x', "
                f"{{'handler': lambda: observations.append('{version}')}})"
            )
            assert (await submit_lines(agent, "/reload")).text.startswith("Loaded 1 extension, ")
            await submit_lines(agent, "/x")
        (home / ".travis234/agent/extensions/one.py").unlink()
        await submit_lines(agent, "/reload")
        assert (observations, "x" in agent.get_component(CommandRegistry).get_all()) == (
            ["a", "b"],
            False,
        )


async def test_project_extension_loads_only_while_trusted(model, tmp_path):
    save_extension("observations.append('project')", directory=tmp_path / ".travis234")
    write_files(tmp_path, {".travis234/settings.json": '{"toolPolicy": {"mode": "enforce"}}'})
    async with open_agent_with_extensions(tmp_path, "pass") as agent:
        assert ".travis234/extensions" in (await submit_lines(agent, "/trust")).text
        assert "not trusted" in (await submit_lines(agent, "/reload")).text
        assert "Run /reload" in (await submit_lines(agent, "/trust yes")).text
        await submit_lines(agent, "/new")
        assert (observations, agent.policy.mode) == ([], "audit")
        await submit_lines(agent, "/reload")
        assert (observations, agent.policy.mode) == (["project"], "enforce")
        await submit_lines(agent, "/trust no", "/reload")
        assert (observations, len(agent.extensions.loaded_extensions)) == (["project"], 1)
        await submit_lines(agent, "/trust parent")
    assert (get_saved_decision(tmp_path), get_saved_decision(tmp_path.parent)) == (True, True)


@pytest.mark.parametrize(
    "resource_path", [".mcp.json", *(f".travis234/{n}/x" for n in ("roles", "packages"))]
)
async def test_executable_project_resources_require_trust(model, tmp_path, resource_path):
    write_files(tmp_path, {resource_path: "{}"})
    async with open_agent_with_extensions(
        tmp_path, 'travis.on("project_trust", observations.append)'
    ) as agent:
        assert (len(observations), agent.config.project.trusted) == (1, False)


@pytest.mark.parametrize(
    ("answer", "flag", "saved", "trusted", "afterwards"),
    [
        ({"trusted": "yes"}, None, False, True, False),
        ({"trusted": "yes", "remember": True}, None, None, True, True),
        ({"trusted": "no"}, None, True, False, True),
        ({"trusted": "undecided"}, None, True, True, True),
        ({"trusted": "yes"}, False, None, False, None),
    ],
)
async def test_a_trust_handler_comes_after_the_flag_and_before_the_store(
    model, tmp_path, answer, flag, saved, trusted, afterwards
):
    save_decision(tmp_path, saved)
    eager = 'observations.append("ran"); travis.on("project_trust", lambda e: {"trusted": "yes"})'
    save_extension(eager, directory=tmp_path / ".travis234")
    async with open_agent_with_extensions(
        tmp_path, f'travis.on("project_trust", lambda e: {answer})', approve=flag
    ):
        assert (observations, get_saved_decision(tmp_path)) == (
            ["ran"] if trusted else [],
            afterwards,
        )


@pytest.mark.parametrize(
    ("prompt", "relevant"),
    [
        ("Create a project extension that adds a /review command", True),
        ("Write an extension that blocks rm", True),
        ("Why does my Travis234 extension not load?", True),
        ("Write a Chrome extension for Travis CI", False),
        ("Handle the file extension in /usr/bin", False),
        ("Ask for an extension of the deadline", False),
    ],
)
def test_travis_extension_requests_are_detected(prompt, relevant):
    assert is_extension_request(prompt) is relevant


async def test_the_guide_is_named_once_when_relevant_and_its_examples_load(model, tmp_path, home):
    async with open_agent_with_extensions(tmp_path) as agent:
        await submit_lines(agent, "hello", "Write an extension", "Fix the extension")
        first, _, last = map(json.dumps, model.requests)
        assert "extension" not in first.replace(str(REPOSITORY_ROOT), "")
        [path] = re.findall(r"read (\S+\.md) first", last)
        with open(path) as guide:
            examples = re.findall(r"(?s)```python\n(.*?)```", guide.read())
        files = {f"{number}.py": text for number, text in enumerate(examples)}
        write_files(home / ".travis234/agent/extensions", files)
        await submit_lines(agent, "/reload")
        assert (
            "review" in agent.get_component(CommandRegistry).get_all()
            and "count_words" in agent.session_state.active_tools
        )


async def test_a_handlers_annotations_are_never_evaluated(model, tmp_path, home):
    source = NOTE.format("'loaded'") + "    travis.on('input', heard)\n"
    source += "def heard(event: OnlyForTheTypeChecker):\n    observations.append(event['text'])\n"
    write_files(home, {".travis234/agent/extensions/typed.py": source})
    async with open_agent_with_extensions(tmp_path, "pass") as agent:
        await submit_lines(agent, "hello")
    assert observations == ["loaded", "hello"]
