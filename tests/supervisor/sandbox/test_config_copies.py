import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import run_git, write_files
from travis.supervisor.sandbox.config_copies import (
    sanitize_git_config,
    sanitize_settings,
    sanitize_xml,
)

SECRET_LINES = [
    "//registry.invalid/:_authToken=SECRET",
    "//registry.invalid:8080/npm/:_password = SECRET",
    "_auth=SECRET",
    '    npmAuthToken: "SECRET"',
    "npmAuthIdent: me:SECRET",
    '"//registry.invalid/:_authToken" "SECRET"',
    "index-url = https://me:SECRET@pypi.invalid/simple",
    'registry = { url = "https://r.invalid", token = "SECRET" }',
    "systemProp.http.proxyPassword=SECRET",
    'BUNDLE_GEMS__EXAMPLE__COM: "me:SECRET"',
    'user = "me:SECRET"',
    'header = "Authorization: Bearer SECRET"',
    "export OPENAI_API_KEY=SECRET",
    "set -gx GITHUB_TOKEN SECRET",
]
SETTING_LINES = [
    "registry=https://registry.invalid/",
    "@scope:registry=https://registry.invalid/@scope/",
    "always-auth=true",
    "[global]",
    "nodeLinker: node-modules",
    'BUNDLE_BUILD__PG: "--with-pg-config=/usr/bin/pg_config"',
    'export PATH="$HOME/bin:$PATH"',
    "",
]


@given(st.lists(st.sampled_from(SECRET_LINES + SETTING_LINES)))
def test_settings_keep_their_order_and_lose_every_secret(lines):
    sanitized_text = sanitize_settings("".join(f"{line}\n" for line in lines))
    assert "SECRET" not in sanitized_text
    assert [line for line in sanitized_text.splitlines() if line in SETTING_LINES] == [
        line for line in lines if line in SETTING_LINES
    ]


@given(st.text('ab []"=\\\n\r#;'))
def test_text_without_credentials_is_unchanged(text):
    assert sanitize_git_config(text) == sanitize_settings(text) == sanitize_xml(text) == text


@pytest.mark.parametrize(
    "section",
    [
        '[url "git@example.invalid:"]\n\tinsteadOf = https://example.invalid/',
        '[url "ssh://git@example.invalid/"] insteadOf = https://example.invalid/',
        '[credential "https://example.invalid"]\n\thelper = "!echo \\\npassword=SECRET"',
        '[http "https://example.invalid/"] extraheader = AUTHORIZATION: basic SECRET',
        "[commit]\n\tgpgsign",
        "[github]\n\ttoken = SECRET",
    ],
)
def test_git_config_stays_valid_without_the_section(tmp_path, section):
    text = f'[user]\n\tname = Me\n{section}\n[url "https://mirror.invalid/"]\n\tinsteadOf = m:\n'
    write_files(tmp_path, {"config": sanitize_git_config(text)})
    assert run_git(tmp_path, "config", "--file", "config", "--list").split() == [
        "user.name=Me",
        "url.https://mirror.invalid/.insteadof=m:",
    ]


def test_maven_settings_keep_the_server_without_its_password():
    text = "<server><id>a</id><password>\nSECRET</password></server>"
    assert sanitize_xml(text) == "<server><id>a</id></server>"
