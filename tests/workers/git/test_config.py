"""The git configuration that a worker gets."""

import os
import subprocess

from hypothesis import given, settings
from hypothesis import strategies as st

from support import make_repo, run_git
from travis.workers.git.config import block_pushes, format_private_config, read_config_entries

config_text = st.text(st.sampled_from("aB '\"\\#;=.\t]$"), min_size=1, max_size=8)


@settings(max_examples=20)
@given(config_text, config_text)
def test_copied_settings_keep_their_names_and_values(tmp_path_factory, subsection, value):
    repo = make_repo(tmp_path_factory.mktemp("repo"), {"file": ""})
    key = f"filter.{subsection}.clean"
    run_git(repo, "config", key, value + "\nline")
    (repo / "copy").write_bytes(format_private_config(read_config_entries(repo)))
    output = subprocess.check_output(["git", "config", "--file", repo / "copy", key], text=True)
    assert output == value + "\nline\n"


def test_credentials_and_hook_settings_are_not_copied(tmp_path):
    repo = make_repo(tmp_path / "repo", {"file": ""})
    run_git(repo, "remote", "add", "origin", "https://user:hunter2@example.invalid/a.git")
    run_git(repo, "config", "remote.origin.pushurl", "https://user:hunter2@example.invalid/b.git")
    run_git(repo, "config", "http.extraheader", "Authorization: Basic hunter2")
    run_git(repo, "config", "core.hooksPath", "hunter2")
    config = format_private_config(read_config_entries(repo)).decode()
    assert "https://example.invalid/a.git" in config
    assert "hunter2" not in config + str(block_pushes({}, repo))


def test_pushes_between_temporary_repositories_still_work(tmp_path):
    project, source = (make_repo(tmp_path / name, {"file": ""}) for name in ("project", "source"))
    run_git(tmp_path, "init", "--quiet", "--bare", tmp_path / "target")
    env = block_pushes(os.environ, project)
    exit_codes = [
        subprocess.run(["git", "push", "-q", url, "main:copy"], cwd=source, env=env).returncode
        for url in (tmp_path / "target", project)
    ]
    assert exit_codes == [0, 128]
