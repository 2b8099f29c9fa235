"""From a real handoff to a scored episode."""

import json

from support import make_repo
from support.evals import (
    EPISODE_OPTIONS,
    pack_scaffold,
    read_directory_contents,
    run_script_episode,
)
from support.handoffs import (
    FIX_CALL,
    FIXED_SOURCE,
    PROJECT_FILES,
    REPORT_CALL,
    start_test_run,
    wait_for_task_views,
)
from travis.ui import trvs
from travis.ui.demo.mock_model_server import MockToolCall, reply_in_order
from travis.workers import api

SANDBOX_FLAGS = [] if EPISODE_OPTIONS.sandbox else ["--no-sandbox"]


def test_capture_creates_task_from_verified_handoff(model, tmp_path, home, monkeypatch, capsys):
    test_script = "python3 -B -c 'import calc; assert calc.add(1, 2) == 3'"
    test = MockToolCall("write", path="tests/add.sh", content=test_script)
    model.script = reply_in_order(
        MockToolCall("ask", question="Plus?"), test, REPORT_CALL, FIX_CALL, REPORT_CALL
    )
    repo = make_repo(tmp_path / "repo", {"calc.py": PROJECT_FILES["calc.py"], "tests/0.sh": "true"})
    checks = ["cd tests && [[ -e 0.sh ]]", "for t in tests/*; do sh $t || exit 1; done"]
    store, run = start_test_run(repo, {"checks": checks})
    (view,) = wait_for_task_views(store, run)
    monkeypatch.chdir(repo)
    assert trvs.run_command_line(["capture", "calc"]) == 2
    assert "Only verified work" in capsys.readouterr().err
    api.reply_to_task(store, view.task_id, "Yes.")
    assert wait_for_task_views(store, run)[0].verdict == "verified"

    assert trvs.run_command_line(["capture", *SANDBOX_FLAGS]) == 0
    (env,) = (home / ".travis234/agent/captured").iterdir()
    task = json.loads((env / "task.json").read_bytes())
    assert task["instructions"]["objective"] == "Fix add.\n\nQuestion: Plus?\nAnswer: Yes."
    assert list(read_directory_contents(env / "hidden")) == ["tests/add.sh"]
    package = pack_scaffold(env)
    scripts = (f"echo '{FIXED_SOURCE}' > calc.py", "echo true > tests/add.sh")
    assert [run_script_episode(package, script).receipt["reward"] for script in scripts] == [1, 0]
