"""Write the golden data of a release, using only that release's own commands.

    .venv/bin/python tests/releases/generate.py RELEASE/.venv/bin tests/releases/COMMIT

The tests run on every directory here that holds a manifest.json. Never regenerate or edit the data
of a published release: a test that fails on it shows that users' stored data no longer opens.

    manifest.json   ids, and the JSON that the release itself printed for the data
    NAME.bundle     the objects and refs of repository NAME
    files.tar.zst   all other files, byte for byte, including SQLite databases and git's metadata
                    for linked worktrees

The model is a mock and gate.key is generated for this data, so neither involves a real secret.
"""

import argparse
import json
import re
import shutil
import socket
import sys
import tarfile
from compression import zstd
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from releases.harness import Installation, make_text_reply, make_tool_call, read_jsonl, wait_until

ROOT = Path("/tmp/travis-release")
# Worktrees go under the agent directory for the first, and under .worktrees/ for the second.
REPOSITORIES = {"project": "*.local\n", "nested": "*.local\n.worktrees/\n"}
TOKEN_LIMIT = 50_000
SETTINGS = {
    "orchestration": {"host": "process"},
    "memory": {"enabled": True, "allowedScopes": ["project", "global"]},
}
RESOURCE_PACKAGE = {
    "package.json": '{"name": "review-tools", "version": "1.2.0"}\n',
    "skills/review/SKILL.md": "---\nname: review\ndescription: Review a diff.\n---\nSKILL-BODY\n",
    "prompts/summarize.md": "TEMPLATE-BODY $1\n",
}
# A fingerprint hashes the candidate's program. A script on PATH has the same hash on every machine.
BATCH_AGENT = """#!/bin/sh
echo "$1" >> "$(dirname "$0")/../invocations.log"
echo '{"type": "usage", "tokens": 1200, "usd": 0.25}'
printf 'def clamp(value, low, high):\\n    return %s\\n' "$2" > src/mod.py
"""
CLAMP_EXPRESSION = "min(max(value, low), high)"
CLASSIC_PATCH = "--- a/limit.cfg\n+++ b/limit.cfg\n@@ -1 +1 @@\n-1\n+10\n"


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)


def update_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields, indent=2))


def create_repositories(installation):
    for name, ignore_rules in REPOSITORIES.items():
        write_files(ROOT / name, {".gitignore": ignore_rules, "notes.txt": "NOTES-CONTENT\n"})
        for arguments in [
            ("init", "--initial-branch=main", "--template="),
            ("config", "user.name", "Test"),
            ("config", "user.email", "test@example.invalid"),
            ("add", "--all"),
            ("commit", "--message", "Initial commit"),
        ]:
            installation.run_git(*arguments, cwd=ROOT / name)


def make_write_call(name, content="correct\n", **options):
    return make_tool_call("write", path=f"{name}.txt", content=content, **options)


def make_report_call(name):
    return make_tool_call("report", summary=f"SUMMARY-{name}")


def make_check(name):
    return f"grep -qx correct {name}.txt"


def run_handoff(installation, name, *flags, **options):
    arguments = [f"PROMPT-{name}", "--name", name, "--check", make_check(name), *flags]
    return installation.run_travis_json("handoff", *arguments, **options)


def run_plan(installation, names, *flags, **options):
    """Run a plan in which each of the tasks `names` depends on the previous one."""
    tables = [
        f'[[task]]\nname = "{name}"\nprompt = "PROMPT-{name}"\n'
        f'checks = ["{make_check(name)}"]\nafter = {json.dumps(names[:index][-1:])}\n'
        for index, name in enumerate(names)
    ]
    (ROOT / "plan.toml").write_text("\n".join(tables))
    installation.run_travis_json("run", ROOT / "plan.toml", *flags, **options)


def generate_tasks(installation):
    def serve_tasks(*names):
        calls = (make(name) for name in names for make in (make_write_call, make_report_call))
        return installation.serve_model(*calls)

    with serve_tasks("landed", "verified", "uncommitted", "nested", "first", "second"):
        installation.run_travis("land", run_handoff(installation, "landed")["taskId"])
        run_handoff(installation, "verified")
        run_handoff(installation, "uncommitted", "--no-commit")
        run_handoff(installation, "nested", cwd=ROOT / "nested")
        run_plan(installation, ["first", "second"])
    with installation.serve_model(
        make_write_call("rejected", "wrong\n"), make_report_call("rejected")
    ):
        run_handoff(installation, "rejected", "--rounds", 1, exit_code=1)

    # Usage stays below TOKEN_LIMIT but leaves too little for another request, so only the signed
    # verdict records that the limit stopped the task.
    usage, limit = {"prompt_tokens": TOKEN_LIMIT - 100}, ("--token-limit", TOKEN_LIMIT)
    with installation.serve_model(make_write_call("task-budget", **usage)):
        run_handoff(installation, "task-budget", *limit, exit_code=1)
    with installation.serve_model(make_write_call("run-budget", **usage)):
        run_plan(installation, ["run-budget"], *limit, exit_code=1)

    runs = installation.run_travis_json("status", "--all")["runs"]
    tasks = {task["name"]: task for run in runs for task in run["tasks"]}
    return {
        "tasks": tasks,
        "audits": {
            run["runId"]: installation.run_travis_json("audit", run["runId"]) for run in runs
        },
        "logs": installation.run_travis_json("logs", tasks["verified"]["taskId"]),
    }


def generate_interrupted_task(installation):
    """Kill the worker and its conductor during a tool call, as a reboot would."""
    blocking_call = make_tool_call("bash", command="echo once >> side-effect.txt; sleep 600")
    with installation.serve_model(make_write_call("interrupted"), blocking_call):
        task_id = run_handoff(installation, "interrupted", "--detach")["taskId"]
        wait_until(lambda: any(ROOT.rglob("side-effect.txt")))
        task = installation.run_travis_json("status", task_id)
        installation.kill_processes()
    return {key: task[key] for key in ("runId", "taskId", "sessionId", "branch", "worktree")}


def generate_session(installation):
    """Write one session with tool calls, an artifact, a compaction and an inactive branch."""
    replies = [
        make_tool_call("read", path="notes.txt"),
        make_tool_call("memory", action="retain", content="PROJECT-FACT", tags=["build"]),
        make_tool_call("memory", action="retain", content="GLOBAL-FACT", scope="global"),
        make_tool_call("bash", command="seq -f 'row %g of the long output' 4000"),
        make_text_reply("COMPACTED-REPLY"),
        make_text_reply("Padding. " * 400),
        make_text_reply("COMPACTION-SUMMARY"),
        make_tool_call("bash", command="echo TOOL-$((6 * 7))"),
        make_text_reply("SHARED-REPLY"),
        make_text_reply("INACTIVE-REPLY"),
        make_text_reply("ACTIVE-REPLY"),
    ]
    with installation.serve_model(*replies), installation.open_rpc() as call_method:
        call_method("prompt", text="FIRST-PROMPT")
        call_method("prompt", text="SECOND-PROMPT")
        assert call_method("compact")["compaction"]["compressed"]
        call_method("prompt", text="SHARED-PROMPT")
        call_method("prompt", text="INACTIVE-PROMPT")
        session_id = call_method("get_state")["sessionId"]
        (path,) = installation.agent_directory.rglob(f"*{session_id}.jsonl")
        entry = next(entry for entry in read_jsonl(path) if "INACTIVE-PROMPT" in str(entry))
        call_method("command", text=f"/tree {entry['id']}")
        call_method("prompt", text="ACTIVE-PROMPT")
        message_count = call_method("get_state")["messageCount"]
    (artifact_id,) = set(re.findall(r"artifact-[0-9a-f]+", path.read_text()))
    return {
        "id": session_id,
        "path": str(path),
        "message_count": message_count,
        "artifact_id": artifact_id,
    }


def generate_resource_package(installation):
    source = ROOT / "review-tools"
    write_files(source, RESOURCE_PACKAGE)
    installation.run_travis("install", source)
    shutil.rmtree(source)
    return installation.run_travis_json("list")


def create_classic_environment(directory):
    """Convert the strict template in `directory` to the classic profile."""
    profile = {"substrate_profile": "residency.repository.v1"}
    shutil.rmtree(directory / "hidden")
    shutil.rmtree(directory / "subject")
    write_files(directory, {"subject/limit.cfg": "1\n"})
    update_json(directory / "snapshot_def.json", include=["limit.cfg"])
    update_json(directory / "env.json", **profile)
    update_json(directory / "reward.json", **profile)
    command = {
        "tool": "python3",
        "args": ["-S", "-c", "raise SystemExit(open('limit.cfg').read() != '10\\n')"],
        "baseline": {"allowed_exit_codes": [1]},
    }
    update_json(
        directory / "task.json",
        **profile,
        instructions={"objective": "Set the limit to 10."},
        agent_run_policy={"timeout_seconds": 120},
        test_plan={
            "test_plan_version": "traaviis.test-plan.v2",
            "toolchain_profile": "residency.python-host.v1",
            "commands": [command],
            "run_policy": {"runner_profile": "residency.trusted-local.v1"},
        },
    )


def generate_evals(installation):
    run_trvs_json, evals = installation.run_trvs_json, installation.evals
    evals.mkdir()
    write_files(ROOT, {"bin/batch-agent": BATCH_AGENT})
    (ROOT / "bin/batch-agent").chmod(0o755)
    scripts = {
        "strict": f"sed -i 's/max(value, low)/{CLAMP_EXPRESSION}/' src/mod.py",
        "classic": f"printf %s '{CLASSIC_PATCH}' > candidate.patch; echo '{{}}' > result.json",
    }
    packages, episodes = {}, {}
    for profile, script in scripts.items():
        run_trvs_json("init", "--template", "residency-repair", f"{profile}-environment")
        if profile == "classic":
            create_classic_environment(evals / "classic-environment")
        packages[profile] = run_trvs_json("pack", f"{profile}-environment", profile)
        episodes[profile] = run_trvs_json(
            "eval-one", profile, "--output", f"{profile}-episodes", "--", "/bin/sh", "-c", script
        )
    run_trvs_json("archive-bundle", "strict", "strict.tar.zst")
    run_trvs_json("archive-bundle", "classic", "classic.zip")
    candidates = [
        {"candidate_key": key, "argv": ["batch-agent", key, expression]}
        for key, expression in {"correct": CLAMP_EXPRESSION, "wrong": "value"}.items()
    ]
    candidate_set = {"candidate_set_version": "traaviis.candidate-set.v1", "candidates": candidates}
    (evals / "candidates.json").write_text(json.dumps(candidate_set))
    batch_arguments = ["strict", "all", "--candidates", "candidates.json", "--output", "results"]
    batch_arguments += ["--no-sandbox", "--jobs", "1"]
    run_trvs_json("batch", *batch_arguments, "--repeat", 2)
    return {
        "packages": packages,
        "episodes": episodes,
        "batch_arguments": batch_arguments,
        "report": run_trvs_json("report", "results"),
    }


def filter_member(member):
    """Omit what the bundles hold, and remove the local user's name."""
    parts = Path(member.name).parts
    if len(parts) > 2 and parts[1] == ".git" and parts[2] in ("objects", "refs", "packed-refs"):
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=int(member.mtime), deep=False)


def check_local_paths(installation, manifest_text):
    """Fail if any generated file names this machine or the release's installation."""
    local_names = [installation.bin_directory.parent, Path(sys.base_prefix) / "bin", Path.home()]
    forbidden = [*map(str, local_names), socket.gethostname(), "127.0.0.1"]
    contents = {"manifest.json": manifest_text.encode()}
    for path in filter(Path.is_file, ROOT.rglob("*")):
        data = path.read_bytes()
        contents[path] = zstd.decompress(data) if data.startswith(b"\x28\xb5\x2f\xfd") else data
    matches = [
        (p, name) for p, data in contents.items() for name in forbidden if name.encode() in data
    ]
    assert not matches, f"generated files contain local names: {matches}"


def write_release(installation, manifest, output_directory):
    manifest_text = json.dumps(manifest, indent=1) + "\n"
    check_local_paths(installation, manifest_text)
    output_directory.mkdir()
    (output_directory / "manifest.json").write_text(manifest_text)
    for name in REPOSITORIES:
        bundle = output_directory / f"{name}.bundle"
        installation.run_git("bundle", "create", bundle, "--all", cwd=ROOT / name)
    with tarfile.open(output_directory / "files.tar.zst", "w:zst", level=19) as archive:
        for path in sorted(ROOT.iterdir()):
            archive.add(path, path.name, filter=filter_member)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("bin_directory", type=Path, help="holds the release's travis234 and trvs")
    parser.add_argument("output_directory", type=Path, help="must not exist")
    arguments = parser.parse_args()
    for path in (arguments.output_directory, ROOT):
        if path.exists():
            parser.error(f"{path} already exists")
    installation = Installation(ROOT, arguments.bin_directory.resolve(), "/usr/bin:/bin")
    ROOT.mkdir(mode=0o700)
    try:
        write_files(installation.agent_directory, {"settings.json": json.dumps(SETTINGS)})
        create_repositories(installation)
        manifest = {
            "version": installation.run_travis("--version").split()[-1],
            "root": str(ROOT),
            "session": generate_session(installation),
            "resource_packages": generate_resource_package(installation),
            "evals": generate_evals(installation),
            **generate_tasks(installation),
            "interrupted_task": generate_interrupted_task(installation),
        }
        write_release(installation, manifest, arguments.output_directory.resolve())
    finally:
        installation.kill_processes()
        shutil.rmtree(ROOT)


if __name__ == "__main__":
    main()
