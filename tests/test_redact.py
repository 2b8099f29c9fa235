import json
import os
from itertools import pairwise
from urllib.parse import quote

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from travis.redact import (
    REDACTED_PLACEHOLDER,
    Redactor,
    redact_all_secrets,
    redact_registered_secrets,
    register_secret,
)

SECRET = "Zq81xKp0aLm27cWw4Tt9"
BODY = "MIIEvQIBADANBgkqhkiG9w0BAQEFAASC"
PEM = f"-----BEGIN PRIVATE KEY-----\n{BODY}\n{BODY}\nQUJD==\n-----END PRIVATE KEY-----"


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("Authorization: Bearer abcdef0123456789", "abcdef0123456789"),
        ("key sk-ant-api03-Abcdefghijkl here", "Abcdefghijkl"),
        ("gho_Abcdefghijklmnop1", "Abcdefghijklmnop1"),
        ('{"api_key": "hunter2hunter2"}', "hunter2"),
        (json.dumps('{"refreshToken":"hunter2hunter2"}'), "hunter2"),
        ("https://me:hunter2@example.invalid/repo", "hunter2"),
        ("eyJhbGciOiJIUzI1.eyJzdWIiOiIxMjM0.SflKxwRJSMeKKF2Q", "SflKxw"),
        (PEM, BODY),
        (PEM, "QUJD"),
        (json.dumps(PEM), BODY),
    ],
)
def test_redact_all_removes_unregistered_secret_shapes(text, secret):
    assert secret not in redact_all_secrets(text)
    assert redact_registered_secrets(text) == text


@pytest.mark.parametrize(
    "text",
    [
        "pip install sk-learn-extra-things",
        "the task-Runner_0123456789",
        "http://localhost:80/a@b",
        "Bearer authentication",
    ],
)
def test_redact_all_keeps_ordinary_text(text):
    assert redact_all_secrets(text) == text


def test_longest_match_is_redacted_and_placeholder_value_is_retained():
    for secret in ("Secret-012345", "Secret-012345-longer", "local-placeholder"):
        register_secret(secret)
    assert (
        redact_registered_secrets("Secret-012345-longer local-placeholder")
        == f"{REDACTED_PLACEHOLDER} local-placeholder"
    )


def make_redactor(**variables):
    redactor = Redactor()
    redactor.add_variables(variables)
    return redactor


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=8))
def test_escaped_secret_is_redacted(special_characters):
    secret = f"Zq81xK{special_characters}p0aLm27c"
    redactor = make_redactor(API_TOKEN=secret)
    for text in (
        secret,
        repr(secret),
        quote(secret),
        json.dumps(secret),
        json.dumps(json.dumps(secret)),
        msgspec.json.encode(secret).decode(),
    ):
        assert redactor.redact(text).strip("\\\"'") == REDACTED_PLACEHOLDER


@given(st.lists(st.integers(0, 80), max_size=8))
def test_secret_split_across_chunks_is_redacted(cut_indexes):
    data = f"é {SECRET}é\n{SECRET}é end".encode()
    bounds = [0, *sorted(cut_indexes), len(data)]
    chunks = [data[start:end] for start, end in pairwise(bounds)]
    output = b"".join(make_redactor(API_TOKEN=f"{SECRET}é").redact_chunks(chunks))
    assert output.decode() == "é [redacted]\n[redacted] end"


@given(st.integers(0, 60), st.integers(0, 60))
def test_excerpt_keeps_at_most_three_characters_of_a_cut_secret(start, end):
    text = f"before {SECRET} - {SECRET} after"
    excerpt = make_redactor(API_TOKEN=SECRET).redact_excerpt(
        text[start:end], cut_start=start > 0, cut_end=end < len(text)
    )
    assert not any(SECRET[index : index + 4] in excerpt for index in range(len(SECRET) - 3))


def test_dictionary_word_is_redacted_only_in_its_context():
    redactor = make_redactor(DB_PASSWORD="postgres", DB_URL="postgres://app:postgres@db/app")
    source = "import postgres\nimage: postgres:16\nconnect(user='postgres')\n"
    assert redactor.redact(source) == source
    assert redactor.redact("DB_PASSWORD=postgres") == "DB_PASSWORD=[redacted]"
    assert redactor.redact("postgres://app:postgres@db/app") == "postgres://app:[redacted]@db/app"


def test_url_password_is_redacted_when_decoded_or_in_a_basic_header():
    redactor = make_redactor(HTTPS_PROXY="http://me:p%40ss1word@proxy:3128")
    text = "p%40ss1word p@ss1word Basic bWU6cEBzczF3b3Jk proxy:3128"
    assert redactor.redact(text) == "[redacted] [redacted] Basic [redacted] proxy:3128"


def test_each_line_of_a_multi_line_key_is_redacted():
    assert (
        make_redactor(SIGNING=PEM).redact(f"key.pem:2: {BODY}\r\n") == "key.pem:2: [redacted]\r\n"
    )


def test_password_that_is_a_directory_name_is_kept_in_paths():
    redactor = Redactor()
    redactor.add_variables({"DB_PASSWORD": "webshop-2024"}, public_text="/home/me/webshop-2024")
    text = "/home/me/webshop-2024/app.py DB_PASSWORD="
    assert redactor.redact(f"{text}webshop-2024") == f"{text}[redacted]"


def test_secret_added_later_is_redacted_in_an_already_checked_text():
    redactor, text = make_redactor(A_TOKEN=BODY), "x" * 2000 + SECRET
    assert redactor.redact(text) == text
    redactor.add_secret(SECRET)
    assert SECRET not in redactor.redact(text)


def test_dotenv_is_read_again_after_a_change(tmp_path):
    redactor, path = Redactor(), tmp_path / ".env"
    path.write_text("APP_NAME=Storefront2024\n")
    redactor.add_dotenv(path)
    path.write_text(f"APP_NAME=Storefront2024\nnot a binding\nexport APP_SECRET='{SECRET}' # a\n")
    redactor.add_dotenv(path)
    assert redactor.redact(f"Storefront2024 {SECRET}") == "Storefront2024 [redacted]"


def test_dotenv_that_is_not_a_text_file_is_skipped(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "binary").write_bytes(f"A_TOKEN={SECRET}\n\0".encode())
    redactor = Redactor()
    for name in ("fifo", "binary", "missing", "."):
        redactor.add_dotenv(tmp_path / name)
    assert redactor.redact(SECRET) == SECRET


def test_nested_value_is_redacted_and_clean_value_is_not_copied():
    class Result(msgspec.Struct, frozen=True):
        details: dict
        count: int = 1

    redactor, clean_result = make_redactor(API_TOKEN=SECRET), Result({"a": ["b"]})
    assert redactor.redact_value(clean_result) is clean_result
    assert redactor.redact_value(Result({"a": [(SECRET,)]})) == Result({"a": [("[redacted]",)]})
