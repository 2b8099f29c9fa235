"""The `guarded` sandbox, run for real. Every target is a file or socket that the test created."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from support import is_running, make_repo, run_git, wait_until, write_files
from travis.actors.external.presets import PRESETS
from travis.errors import TravisError
from travis.supervisor import process
from travis.supervisor.sandbox import bubblewrap
from travis.supervisor.sandbox.agent_state import add_agent_state
from travis.supervisor.sandbox.builder import build_workspace_sandbox

pytestmark = pytest.mark.skipif(
    bool(bubblewrap.get_unavailable_reason()), reason="no usable bubblewrap"
)


@pytest.fixture
def project(tmp_path):
    return make_repo(tmp_path / "project", {"a": "1\n"})


@pytest.fixture
def workspace(tmp_path):
    return write_files(tmp_path / "workspace", {"a": "1\n"})


@pytest.fixture
def build_sandbox(project, workspace, tmp_path):
    def build(level="guarded", **options):
        return build_workspace_sandbox(
            workspace,
            level,
            project=project,
            private_directory=tmp_path / "private",
            env=os.environ,
            **options,
        )

    return build


@pytest.fixture
def run_script(workspace):
    def run(sandbox, script):
        argv = sandbox.wrap_command(["bash", "-c", script], workspace)
        return subprocess.run(
            argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ).stdout

    return run


def test_only_the_workspace_and_temporary_directories_are_writable(
    build_sandbox, run_script, home, project
):
    write_files(home, {"other-project/a": "kept"})
    directories = f". /tmp /var/tmp ~/.cache ~ ~/other-project {project} /etc /run"
    script = f"for d in {directories}; do [ -w $d ] && echo $d; done; rm -r ~/other-project 2>&-"
    assert run_script(build_sandbox(), script).split() == [
        ".",
        "/tmp",
        "/var/tmp",
        f"{home}/.cache",
    ]
    assert (home / "other-project/a").read_text() == "kept"


def test_tmp_is_private_and_outlasts_a_command(build_sandbox, run_script, tmp_path):
    name, sandbox = f"/tmp/{os.urandom(8).hex()}", build_sandbox()
    run_script(sandbox, f"echo first > {name}")
    assert run_script(sandbox, f"cat {name}") == "first\n"
    assert not os.path.exists(name)
    assert sandbox.check_access(Path(name), writing=False).read_text() == "first\n"


def test_paths_under_tmp_that_a_command_names_stay_readable(build_sandbox, run_script):
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        write_files(directory, {"my tools/check.sh": "echo named", "unnamed/a": "unnamed"})
        command = f"sh '{directory}/my tools/check.sh'"
        script = f"{command}; cat {directory}/unnamed/a 2>&-"
        assert run_script(build_sandbox(commands=[command]), script) == "named\n"


def test_named_file_in_a_writable_directory_stays_writable(build_sandbox, run_script, tmp_path):
    directory = write_files(tmp_path / "shared", {"log": "1\n"})
    command = f"echo 2 >> {directory}/log"
    run_script(build_sandbox(writable=[str(directory)], commands=[command]), command)
    assert (directory / "log").read_text() == "1\n2\n"


def test_credential_stores_are_unreadable(build_sandbox, run_script, home, project, monkeypatch):
    names = [".ssh/id_ed25519", ".aws/credentials", ".netrc", ".config/gh/hosts.yml"]
    names += ["xdg/gh/hosts.yml", "kube/a", "kube/b", "docker/config.json", ".bash_history"]
    names += [".cache/huggingface/token", ".codex/auth.json", ".claude.json", ".mozilla/key4.db"]
    write_files(home, dict.fromkeys(names, "secret\n") | {"notes": "public\n"})
    write_files(project, {".env.local": "secret\n", ".env.example": "example\n"})
    monkeypatch.setenv("XDG_CONFIG_HOME", f"{home}/xdg")
    monkeypatch.setenv("KUBECONFIG", f"{home}/kube/a:{home}/kube/b")
    monkeypatch.setenv("DOCKER_CONFIG", f"{home}/docker")
    sandbox = build_sandbox()
    script = f"cd; cat {' '.join(names)} notes {project}/.env.* 2>&-"
    assert run_script(sandbox, script).split() == ["public", "example"]
    for name in names:
        with pytest.raises(TravisError, match=f"{home / name} is hidden.*orchestration.readable"):
            sandbox.check_access(home / name, writing=False)


def test_proc_gives_no_access_to_files_of_outside_processes(build_sandbox, run_script, home):
    write_files(home, {".netrc": "secret"})
    # The parent is bubblewrap's own process, which stays outside the sandbox.
    script = f"cat /proc/{{$PPID,{os.getpid()}}}/{{root$HOME/.netrc,environ}} 2>&-; echo done"
    assert run_script(build_sandbox(), script) == "done\n"


def test_file_tools_resolve_a_symlink_in_the_private_tmp(build_sandbox, run_script, home):
    write_files(home, {".ssh/key": "secret"})
    sandbox = build_sandbox()
    run_script(sandbox, "ln -s ~/.ssh /tmp/link")
    with pytest.raises(TravisError, match=f"{home}/.ssh/key is hidden"):
        sandbox.check_access(Path("/tmp/link/key"), writing=False)


def test_listing_omits_the_names_in_a_hidden_directory(build_sandbox, home):
    write_files(home, {".ssh/key": "", "notes": ""})
    assert list(build_sandbox().filter_visible_paths(home, [".ssh/key", "notes"])) == ["notes"]


def test_readable_and_writable_open_only_the_named_path(build_sandbox, run_script, home):
    files = {".ssh/known_hosts": "hosts\n", ".ssh/key": "secret\n", ".aws/a": "aws\n"}
    write_files(home, files | {".npmrc": "_authToken=npm\n"})
    sandbox = build_sandbox(readable=["~/.ssh/known_hosts", "~/.aws", "~/.npmrc"], writable=["~"])
    script = "cd; cat .ssh/* .aws/a .npmrc; touch new; touch .aws/new 2>&-"
    assert run_script(sandbox, script).split() == ["hosts", "aws", "_authToken=npm"]
    assert ((home / "new").exists(), (home / ".aws/new").exists()) == (True, False)


@pytest.mark.parametrize(
    ("name", "readable", "is_reachable"),
    [("agent", [], False), ("agent", ["~/agent"], True), (".s.PGSQL.5432", [], True)],
)
def test_listening_socket_is_masked_unless_allowed(
    build_sandbox, run_script, home, name, readable, is_reachable
):
    sandbox = build_sandbox(readable=readable)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(home / name))
        listener.listen()
        code = f"import socket; socket.socket(1).connect('{home / name}'); print('connected')"
        assert (run_script(sandbox, f'python -Sc "{code}"') == "connected\n") == is_reachable


def test_command_starts_after_a_masked_socket_is_removed(build_sandbox, home, workspace):
    socket_path = home / "run" / "short-lived"
    socket_path.parent.mkdir()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(socket_path))
        listener.listen()
        argv = build_sandbox().wrap_command(["test", "!", "-e", str(socket_path)], workspace)
        assert subprocess.run(argv).returncode == 0
    socket_path.unlink()
    assert subprocess.run(argv).returncode == 0


def test_configuration_appears_without_credentials(build_sandbox, run_script, home, project):
    gitconfig = (
        '[user]\nname = Me\n[url "git@example.invalid:"]\ninsteadOf = https://example.invalid/\n'
    )
    files = {
        ".npmrc": "registry=https://r.invalid/\n//r.invalid/:_authToken=secret\n",
        ".gitconfig": gitconfig + "[include]\npath = extra\n",
        "extra": "[http]\nextraHeader = Authorization: secret\n",
    }
    write_files(home, files)
    run_git(project, "remote", "add", "origin", "https://me:secret@example.invalid/a")
    script = (
        f"cat ~/.npmrc; git config --global --includes -l; git -C {project} ls-remote --get-url"
    )
    assert run_script(build_sandbox(), script).split() == [
        "registry=https://r.invalid/",
        "user.name=Me",
        "include.path=extra",
        "https://example.invalid/a",
    ]
    assert (home / ".npmrc").read_text() == files[".npmrc"]


def test_caches_of_installed_tools_are_created_and_shared(
    build_sandbox, run_script, home, monkeypatch
):
    for program in ("go", "cargo", "pnpm"):
        (write_files(home, {f"bin/{program}": ""}) / "bin" / program).chmod(0o755)
    monkeypatch.setenv("PATH", f"{home}/bin", prepend=":")
    monkeypatch.setenv("CARGO_HOME", f"{home}/cargo")
    monkeypatch.setenv("GOCACHE", f"{home}/go-build")
    paths = ["go/pkg/a", "go-build/a", "cargo/registry/a", "cargo/.package-cache"]
    script = f"cd; echo x | tee {' '.join(paths)} $pnpm_config_store_dir/a cargo/config.toml"
    run_script(build_sandbox(), script)
    assert {(home / path).read_text() for path in [*paths, ".local/share/pnpm/store/a"]} == {"x\n"}
    assert not (home / "cargo/config.toml").exists()


def test_cache_variable_cannot_open_the_home_directory(
    build_sandbox, run_script, home, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    assert "Read-only file system" in run_script(build_sandbox(), "touch ~/new")


def test_nested_bubblewrap_and_terminals_work(build_sandbox, run_script):
    nested = "bwrap --unshare-all --ro-bind / / --dev /dev --proc /proc echo nested"
    script = f"{nested}; python -Sc 'import os; os.openpty(); print(1)'; find /dev -type b"
    assert run_script(build_sandbox(), script).split() == ["nested", "1"]


@pytest.mark.parametrize(
    ("script", "path", "setting"),
    [
        ("echo x > ~/notes", "notes", "writable"),
        ("mkdir ~/'new directory'", "new directory", "writable"),
        ("git config --global a.b c", ".gitconfig", "writable"),
        ("cat ~/.ssh/key", ".ssh/key", "readable"),
        ("cd; cat ~/.netrc", ".netrc", "readable"),
        ("python -Sc \"open('$HOME/.netrc')\"", ".netrc", "readable"),
    ],
)
def test_blocked_command_is_explained(
    build_sandbox, run_script, home, workspace, script, path, setting
):
    write_files(home, dict.fromkeys(["notes", ".ssh/key", ".netrc", ".gitconfig"], ""))
    sandbox = build_sandbox()
    (line,) = sandbox.explain_failure(script, run_script(sandbox, script), workspace).splitlines()
    assert line.startswith(f"[{home / path} is ")
    assert f"`orchestration.{setting}`" in line


@pytest.mark.parametrize("script", ["cat ~/missing", "no-such-program", "cat /etc/passwd; false"])
def test_ordinary_failure_is_not_attributed_to_the_sandbox(
    build_sandbox, run_script, workspace, script
):
    sandbox = build_sandbox()
    assert sandbox.explain_failure(script, run_script(sandbox, script), workspace) == ""


@pytest.mark.parametrize("variables", ["", "A=1"])
async def test_process_with_a_cleared_environment_is_reaped(build_sandbox, workspace, variables):
    daemon = f"env -i {variables} {shutil.which('setsid')} sh -c 'echo $$ > pid; exec sleep 600'"
    script = f"{daemon} & until [ -s pid ]; do sleep 0.01; done"
    argv = build_sandbox().wrap_command(["sh", "-c", script], workspace)
    await process.run_process(argv, cwd=workspace, env=os.environ, stdout=print)
    wait_until(lambda: not is_running((workspace / "pid").read_text()), 5)


def test_later_command_can_signal_an_earlier_server(build_sandbox, run_script):
    sandbox = build_sandbox()
    pid = run_script(sandbox, "sleep 600 >&- 2>&- & echo $!")
    assert run_script(sandbox, f"kill {pid}") == ""
    wait_until(lambda: not is_running(pid), 5)


@pytest.mark.parametrize("level", ["guarded", "strict"])
def test_agent_can_change_only_its_own_login(build_sandbox, run_script, home, tmp_path, level):
    names = [".credentials.json", "settings.json", "skills/a", "projects/transcript"]
    files = {f".claude/{name}": f"{name}\n" for name in names}
    write_files(home, files | {".claude.json": "mcp\n", ".codex/auth.json": "codex\n"})
    sandbox = add_agent_state(
        build_sandbox(level),
        PRESETS["claude"].state_directories,
        "/bin/sh",
        os.environ,
        tmp_path / "state",
    )
    paths = " ".join([*names, ".claude.json", "~/.codex/auth.json", "CLAUDE.md"])
    script = f"cd $CLAUDE_CONFIG_DIR; cat {paths} 2>&-; echo new | tee {paths} >/dev/null 2>&1"
    assert run_script(sandbox, script).split() == [*names[:3], "mcp"]
    expected = files | {".claude/.credentials.json": "new\n", ".claude.json": "mcp\n"}
    assert {name: (home / name).read_text() for name in expected} == expected
    assert not (home / ".claude/CLAUDE.md").exists()
    assert run_script(sandbox, "cat $CLAUDE_CONFIG_DIR/settings.json") == "new\n"


@pytest.mark.parametrize("level", ["guarded", "strict"])
def test_home_directory_can_be_a_symlink(build_sandbox, run_script, tmp_path, monkeypatch, level):
    files = {".gitconfig": "[user]\nname = Me\n", ".ssh/id_ed25519": "key"}
    (tmp_path / "link").symlink_to(write_files(tmp_path / "real-home", files))
    monkeypatch.setenv("HOME", str(tmp_path / "link"))
    script = "cd && git config --global user.name; cat ~/.ssh/id_ed25519 2>&-"
    assert run_script(build_sandbox(level), script).split() == ["Me"]
