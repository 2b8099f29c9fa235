"""Run travis234 as the agent of an episode."""

import pytest
import trio

from support.evals import EPISODE_OPTIONS, make_strict_scaffold, pack_scaffold
from travis.traaviis.kernel import run_episode
from travis.traaviis.tasks import open_task
from travis.ui.demo import mock_model_server


def reply_rate_limited(exchange):
    exchange.send_body(b'{"error": {"message": "Come back tomorrow."}}', 429, retry_after="86400")


@pytest.mark.parametrize(
    ("script", "outcome"),
    [
        (
            mock_model_server.reply_in_order(
                mock_model_server.MockToolCall("bash", command="touch done"), "Done."
            ),
            ("ok", 1),
        ),
        (reply_rate_limited, ("error", None)),
    ],
    ids=["working", "outage"],
)
def test_travis234_runs_as_episode_agent(tmp_path, script, outcome):
    # The subject's modules must not shadow the agent's imports.
    task = open_task(
        pack_scaffold(make_strict_scaffold(tmp_path / "env", {"trio.py": "0/0"}, "test -e done"))
    )
    with mock_model_server.serve_mock_model(script) as model:
        argv = ["travis234", "--mode", "print", "--base-url", model.url, "--model", "scripted"]
        episode = trio.run(run_episode, task, argv, EPISODE_OPTIONS)
    assert (episode.receipt["status"], episode.receipt["reward"]) == outcome, episode.submission
    assert "Fix bug." in str(model.requests[0]["messages"])
