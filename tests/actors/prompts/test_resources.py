import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import save_settings, write_files
from support.agents import get_message_texts, open_test_agent, submit_lines
from travis.actors.prompts.resources import ResourceLoader, ResourceSources
from travis.actors.prompts.templates import split_arguments, substitute_arguments
from travis.actors.prompts.user_input import expand_mentions
from travis.errors import TravisError
from travis.settings import load_project

USER = ".travis234/agent"


def make_skill_text(description, extra=""):
    return f"---\ndescription: {description}\n{extra}---\nThe body of {description}.\n"


def load_skill_descriptions(directory, approve=None, **sources):
    warnings = []
    skills = ResourceLoader(
        load_project(directory, approve), ResourceSources(**sources), warnings.append
    ).skills
    return {n: s.description for n, s in skills.items() if "actors" not in s.path.parts}, warnings


def test_trusted_project_skill_overrides_user_skill(home, tmp_path):
    write_files(home, {f"{USER}/skills/lint/SKILL.md": make_skill_text("user")})
    write_files(home, {".agents/skills/home/SKILL.md": make_skill_text("home")})
    write_files(tmp_path, {".travis234/skills/lint/SKILL.md": make_skill_text("project")})
    write_files(tmp_path, {".agents/skills/shared/SKILL.md": make_skill_text("shared")})
    assert load_skill_descriptions(tmp_path)[0] == {"lint": "user", "home": "home"}
    assert load_skill_descriptions(tmp_path, True)[0] == {
        "lint": "project",
        "home": "home",
        "shared": "shared",
    }
    explicit_paths = [tmp_path / ".agents/skills/shared"]
    assert load_skill_descriptions(tmp_path, discover_skills=False, skills=explicit_paths)[0] == {
        "shared": "shared"
    }


def test_the_search_follows_a_linked_skill_and_skips_references_and_ignored_files(home, tmp_path):
    files = ("loose.md", "a/SKILL.md", "a/notes.md", "old/SKILL.md", "node_modules/b/SKILL.md")
    directory = write_files(home / USER / "skills", dict.fromkeys(files, make_skill_text("x")))
    write_files(directory, {".ignore": "old/", "README.md": "About these."})
    (directory / "linked").symlink_to(
        write_files(tmp_path / "kept", {"SKILL.md": make_skill_text("x")})
    )
    assert load_skill_descriptions(tmp_path) == (dict.fromkeys(("a", "linked", "loose"), "x"), [])


@pytest.mark.parametrize(
    "text",
    [
        "---\ndescription: Use when: it fits\n---\n",
        "\ufeff--- \r\ndescription: 'Use when: it fits'  # why\r\n---",
        "\n---\nname: a\ndescription: >\n  Use when:\n  it fits\nallowed-tools: [read]\n---\n",
    ],
)
def test_front_matter_variants_are_parsed(home, tmp_path, text):
    write_files(home, {f"{USER}/skills/a/SKILL.md": text})
    assert load_skill_descriptions(tmp_path) == ({"a": "Use when: it fits"}, [])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("no front matter", "description"),
        (make_skill_text("x", "name: Bad_Name\n"), "lowercase"),
        ("---\nname: a\ndescription: [\n---\n", "line 4"),
        ("---\n- a\n---\n", "key: value"),
    ],
)
def test_invalid_skill_is_skipped_unless_explicitly_requested(home, tmp_path, text, cause):
    path = write_files(home / USER, {"skills/a/SKILL.md": text}) / "skills/a/SKILL.md"
    skills, [warning] = load_skill_descriptions(tmp_path)
    assert (skills, str(path) in warning, cause in warning) == ({}, True, True)
    with pytest.raises(TravisError, match=cause):
        load_skill_descriptions(tmp_path, skills=[path])


async def test_a_skills_body_reaches_the_model_only_when_it_is_called(model, home, tmp_path):
    hidden = make_skill_text("rare work", "disable-model-invocation: true\n")
    write_files(
        home / USER, {"skills/a/SKILL.md": make_skill_text("daily work"), "skills/b.md": hidden}
    )
    async with open_test_agent(tmp_path) as agent:
        await submit_lines(agent, "/skill:b now")
    system = agent.session_state.system_prompt
    assert ("daily work" in system, "The body" in system, "rare" in system) == (True, False, False)
    assert get_message_texts(agent)[0].endswith("The body of rare work.\n</skill>\n\nnow")
    save_settings(enableSkillCommands=False)
    async with open_test_agent(tmp_path) as agent:
        await submit_lines(agent, "/skill:b now")
    assert get_message_texts(agent)[0] == "/skill:b now"


async def test_a_template_written_later_runs_after_a_reload(model, home, tmp_path):
    async with open_test_agent(tmp_path) as agent:
        await submit_lines(agent, "/help")
        template = "---\nargument-hint: [file] [why]\n---\nReview $1 for $2."
        write_files(home / USER, {"prompts/review.md": template})
        visible_skill = await submit_lines(
            agent, "/reload", '/review a.py "slow loops"', "/help review"
        )
    assert get_message_texts(agent)[0] == "Review a.py for slow loops."
    assert visible_skill.data == {"/review [file] [why]": "Review $1 for $2."}


@pytest.mark.parametrize(
    ("body", "typed", "filled"),
    [
        ("$1|$3|$@|$ARGUMENTS", "a 'b c'", "a||a b c|a b c"),
        ("${2:-none}|${1:-none}", "a", "none|a"),
        ("${@:2}|${@:2:1}|${@:9}", "a b c", "b c|b|"),
        ("$1 $2", "'$2' x", "$2 x"),
        ("$2", "don't split isn't", "split"),
        ("$@", 'a "b', 'a "b'),
    ],
)
def test_placeholders_are_filled_in_one_pass(body, typed, filled):
    assert substitute_arguments(body, split_arguments(typed)) == filled


def test_only_mentions_of_existing_files_are_expanded(tmp_path):
    write_files(tmp_path, {"a.py": "A", "my notes": "N", "big": "line\n" * 9000})
    text, _ = expand_mentions(r'@a.py, @"my notes" @property me@a.py \@a.py @big', tmp_path)
    files = f'<file name="{tmp_path}/a.py">\nA\n</file>, <file name="{tmp_path}/my notes">\nN\n'
    assert text.startswith(f"{files}</file> @property me@a.py @a.py <file")
    assert "offset=2001" in text


@given(st.text(st.sampled_from("@ '\"~/.\0\nxé"), max_size=30) | st.just("@" + "x" * 5000))
def test_text_that_names_no_file_is_unchanged(tmp_path, typed):
    assert expand_mentions(typed, tmp_path) == (typed, [])
