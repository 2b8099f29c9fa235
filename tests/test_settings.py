import json

import pytest

from support import save_settings, write_files
from travis import trust
from travis.actors.core.model_actor import RetrySettings
from travis.errors import TravisError
from travis.settings import load_project


def write_project_settings(directory, **values):
    write_files(directory, {".travis234/settings.json": json.dumps(values)})


def test_trusted_project_settings_merge_one_level_and_skip_null(tmp_path):
    save_settings(retry={"maxRetries": 1, "baseDelayMs": 5}, shellPath="user", theme="user")
    write_project_settings(
        tmp_path, retry={"maxRetries": 2, "baseDelayMs": None}, shellPath="own", theme=None
    )
    project = load_project(tmp_path, True)
    assert project.get("retry", RetrySettings, RetrySettings()) == RetrySettings(
        max_retries=2, base_delay_ms=5
    )
    assert [project.get(key, str, "") for key in ("shellPath", "theme")] == ["own", "user"]


def test_untrusted_project_settings_are_not_parsed(tmp_path):
    write_files(tmp_path, {".travis234/settings.json": "{broken"})
    assert load_project(tmp_path).project_settings.values == {}


def test_project_cannot_trust_itself(tmp_path):
    write_project_settings(tmp_path, defaultProjectTrust="always")
    assert not load_project(tmp_path).trusted


@pytest.mark.parametrize(
    ("flag", "saved", "default", "trusted"),
    [
        (None, None, "ask", False),
        (None, None, "always", True),
        (None, False, "always", False),
        (None, True, "never", True),
        (True, False, "never", True),
        (False, True, "always", False),
    ],
)
def test_trust_precedence_is_flag_then_store_then_default(tmp_path, flag, saved, default, trusted):
    save_settings(defaultProjectTrust=default)
    trust.save_decision(tmp_path, saved)
    assert load_project(tmp_path, flag).trusted is trusted


def test_trust_is_inherited_only_from_nearest_real_ancestor(tmp_path):
    for directory, decision in {"a": True, "a/b": False, "a/c": None}.items():
        trust.save_decision(tmp_path / directory, decision)
    write_files(tmp_path, {"a/f": "", "other/f": ""})
    (tmp_path / "a/link").symlink_to(tmp_path / "other")
    directories = ("a/b/x", "a/c", "ab", "a/link")
    assert [
        load_project(tmp_path / f).get_trust_decision(tmp_path / f) for f in directories[:3]
    ] == [
        False,
        True,
        None,
    ]
    assert not load_project(tmp_path / directories[3]).trusted


@pytest.mark.parametrize("name", ["settings.json", "trust.json"])
def test_syntax_error_reports_file_and_line(home, tmp_path, name):
    write_files(home, {f".travis234/agent/{name}": '{\n"a": true\n"b": true}'})
    with pytest.raises(TravisError, match=f"{name}, line 3"):
        load_project(tmp_path)


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("settings.json", {"retry": {"maxRetries": "three"}}, "retry.maxRetries"),
        ("settings.json", {"defaultProjectTrust": "alway"}, "defaultProjectTrust"),
        ("settings.json", {"defaultModel": "a\ud800"}, "ud800' is an unpaired surrogate"),
        ("trust.json", {"/x": "yes"}, "true or false"),
    ],
)
def test_invalid_value_reports_file_and_key(home, tmp_path, name, values, cause):
    write_files(home, {f".travis234/agent/{name}": json.dumps(values)})
    with pytest.raises(TravisError, match=f"{name}.*{cause}"):
        load_project(tmp_path).get("retry", RetrySettings, RetrySettings())


def test_trust_entry_may_have_tilde_or_trailing_slash(home):
    write_files(home, {".travis234/agent/trust.json": json.dumps({"~": True, "~/src/": False})})
    assert (trust.get_saved_decision(home / "a"), trust.get_saved_decision(home / "src/x")) == (
        True,
        False,
    )


@pytest.mark.parametrize("name", [".mcp.json", ".travis234/roles/a", ".agents/skills/a"])
def test_trust_gated_paths_are_detected(tmp_path, name):
    assert trust.find_trust_gated_paths(tmp_path) == []
    assert trust.find_trust_gated_paths(write_files(tmp_path, {name: ""}))


@pytest.mark.parametrize("written", ["3", 3.0])
def test_quoted_or_float_number_is_converted(tmp_path, written):
    save_settings(retry={"maxRetries": written})
    assert load_project(tmp_path).get("retry", RetrySettings, RetrySettings()).max_retries == 3


def test_inaccessible_settings_file_is_an_error(home, tmp_path):
    (home / ".travis234").symlink_to(".travis234")
    with pytest.raises(TravisError, match=r"Cannot read .*settings\.json"):
        load_project(tmp_path)
