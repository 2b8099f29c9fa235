"""The eval packages, episodes and batch results that a release stored keep their ids and scores."""

import json
import sys

import pytest
from releases.harness import assert_subset

# A fingerprint includes the version of Travis, so a batch runs again under a new version.
# This runs `trvs` with the version in argv[1], to test everything else that resuming depends on.
RUN_TRVS_AS_VERSION = """
import sys
from importlib.metadata import entry_points

import travis

travis.__version__ = sys.argv.pop(1)
sys.exit(entry_points(group="console_scripts")["trvs"].load()())
"""


def assert_episode_verifies(installation, path, episode_id):
    # The stored tasks are our own, and --no-sandbox lets them replay without bubblewrap.
    report = installation.run_trvs_json("verify-episode", path, "--no-sandbox")
    assert (report["outcome"], report["episode_id"]) == ("closed", episode_id)


@pytest.mark.parametrize(("profile", "suffix"), [("strict", ".tar.zst"), ("classic", ".zip")])
def test_package_keeps_its_ids(installation, manifest, profile, suffix):
    expected = {key: manifest["evals"]["packages"][profile][key] for key in ("env_id", "bundle_id")}
    assert_subset(expected, installation.run_trvs_json("verify-bundle", profile))
    assert_subset(expected, installation.run_trvs_json("verify-bundle", profile + suffix))
    assert_subset(
        expected, installation.run_trvs_json("pack", f"{profile}-environment", "repacked")
    )


@pytest.mark.parametrize("profile", ["strict", "classic"])
def test_saved_episode_verifies(installation, manifest, profile):
    episode_id = manifest["evals"]["episodes"][profile]["episode_id"]
    assert_episode_verifies(installation, f"{profile}-episodes/{episode_id}", episode_id)


def test_batch_episodes_verify(installation):
    archives = list((installation.evals / "results/episodes").iterdir())
    assert len(archives) == 2
    for archive in archives:
        assert_episode_verifies(installation, archive, archive.name.removesuffix(".tar.zst"))


def test_report_gives_the_stored_figures(installation, manifest):
    report = installation.run_trvs_json("report", "results", "--html", "report.html")
    assert_subset(manifest["evals"]["report"], report)
    assert "return min(max(value, low), high)" in (installation.evals / "report.html").read_text()


def test_resumed_batch_runs_only_new_episodes(installation, manifest):
    invocation_log = installation.root / "invocations.log"
    invocation_log.write_text("")
    argv = [sys.executable, "-c", RUN_TRVS_AS_VERSION, manifest["version"], "batch", "--json"]
    argv += manifest["evals"]["batch_arguments"]

    output = installation.run_process(*argv, "--repeat", 2, cwd=installation.evals)
    assert invocation_log.read_text() == ""
    assert_subset(manifest["evals"]["report"], json.loads(output)["statistics"])

    output = installation.run_process(*argv, "--repeat", 3, cwd=installation.evals)
    assert sorted(invocation_log.read_text().split()) == ["correct", "wrong"]
    standings = json.loads(output)["statistics"]["standings"]
    actual = {row["candidate_key"]: (row["episodes"], row["solved"]) for row in standings}
    assert actual == {"correct": (3, 3), "wrong": (3, 0)}
