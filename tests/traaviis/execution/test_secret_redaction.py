import base64
import json
import textwrap
from urllib.parse import quote

import pytest
import trio

from support.evals import EPISODE_OPTIONS, make_classic_scaffold, pack_scaffold
from travis.redact import Redactor
from travis.traaviis.episodes import episode_files
from travis.traaviis.kernel import run_episode
from travis.traaviis.tasks import open_task

KEY = "made-up/" + "Zx81+?>~" * 12


def wrap_lines(text):
    return "\n".join(textwrap.wrap(text, 60, break_on_hyphens=False))


@pytest.mark.parametrize("prefix", ["", "K", "K="])
@pytest.mark.parametrize(
    "encode",
    [
        lambda data: base64.encodebytes(data).decode(),
        lambda data: json.dumps(base64.encodebytes(data).decode()),
        lambda data: base64.urlsafe_b64encode(data).decode(),
        lambda data: wrap_lines(data.hex()),
        lambda data: data.hex(" ").upper(),
        quote,
        lambda data: quote(data, safe=""),
    ],
)
def test_encoded_key_is_redacted_at_any_offset(encode, prefix):
    redactor = Redactor()
    redactor.add_variables({"API_KEY": KEY})
    printed = encode(f"{prefix}{KEY}\n".encode())
    before, after = redactor.redact_encoded(printed.encode()).split(b"[redacted]")
    assert len(before + after) < 12
    other = encode(KEY.swapcase().encode()).encode()
    assert redactor.redact_encoded(other) == other


def test_classic_episode_contains_no_key(tmp_path):
    task = open_task(pack_scaffold(make_classic_scaffold(tmp_path / "env", {"a": "1\n"})))
    patch = r"printf -- '--- a/a\n+++ b/a\n@@ -1 +1 @@\n-1\n+%s\n' $2 | tee candidate.patch"
    argv = ["sh", "-c", patch, "sh", "--api-key", "SECRET8-not-real"]
    episode = trio.run(run_episode, task, argv, EPISODE_OPTIONS)
    assert not [name for name, data in episode_files(episode).items() if b"SECRET" in data]
    assert episode.receipt["reward"] == 1
