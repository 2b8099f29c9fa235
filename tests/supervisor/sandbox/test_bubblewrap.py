import os
import socket
import subprocess

import pytest

from support import write_files
from travis.supervisor.sandbox import bubblewrap, toolchain
from travis.supervisor.sandbox.bubblewrap import SYSTEM_PATHS, SandboxPolicy

needs_bubblewrap = pytest.mark.skipif(
    bool(bubblewrap.get_unavailable_reason()), reason="no usable bubblewrap"
)


def run_in_sandbox(policy, script):
    argv = bubblewrap.build_sandbox_argv(policy, ["sh", "-c", script], "/")
    return subprocess.run(argv, capture_output=True, text=True).stdout.split()


@needs_bubblewrap
def test_only_named_paths_exist_and_only_writable_ones_change(tmp_path):
    write_files(tmp_path, {"read/a": "1\n", "write/a": "2\n", "other/a": "3\n"})
    policy = SandboxPolicy((*SYSTEM_PATHS, f"{tmp_path}/read"), ((f"{tmp_path}/write", "/work"),))
    script = f"cat {tmp_path}/*/a /work/a; echo x | tee {tmp_path}/read/a /work/a > /dev/null"
    assert run_in_sandbox(policy, script) == ["1", "2"]
    assert [(tmp_path / name / "a").read_text() for name in ("read", "write")] == ["1\n", "x\n"]


@needs_bubblewrap
def test_hidden_path_is_masked_under_every_name_unless_a_deeper_rule_opens_it(tmp_path):
    write_files(
        tmp_path / "real", {"open": "1\n", "key": "2\n", "hidden/a": "3\n", "hidden/b": "4\n"}
    )
    (tmp_path / "alias").symlink_to("real")
    readable_paths = (*SYSTEM_PATHS, f"{tmp_path}/alias", f"{tmp_path}/alias/hidden/b")
    policy = SandboxPolicy(
        readable_paths, hidden_paths=(f"{tmp_path}/real/key", f"{tmp_path}/real/hidden")
    )
    assert run_in_sandbox(policy, f"cd {tmp_path}/alias; cat open key hidden/a hidden/b") == [
        "1",
        "4",
    ]


@needs_bubblewrap
def test_readable_root_has_no_capabilities_or_service_sockets():
    script = "ls -A /run; ls -A /tmp; grep CapEff /proc/self/status"
    assert run_in_sandbox(SandboxPolicy(("/",)), script) == ["CapEff:", "0" * 16]


@needs_bubblewrap
def test_writes_to_an_overlay_are_discarded(tmp_path):
    if not bubblewrap.has_overlays():
        pytest.skip("this bubblewrap has no overlays")
    write_files(tmp_path, {"a": "1\n"})
    policy = SandboxPolicy(overlay_mounts=((str(tmp_path), "/overlay"),))
    assert run_in_sandbox(policy, "echo 2 >> /overlay/a; cat /overlay/a") == ["1", "2"]
    assert (tmp_path / "a").read_text() == "1\n"


@needs_bubblewrap
@pytest.mark.parametrize("network", [False, True])
def test_network_is_disabled_by_default(network):
    with socket.create_server(("127.0.0.1", 0)) as server:
        call = f"__import__('socket').create_connection(('127.0.0.1', {server.getsockname()[1]}))"
        policy = SandboxPolicy(toolchain.find_toolchain_paths(os.environ), network=network)
        output = run_in_sandbox(policy, f'python -Sc "print(1); {call}; print(2)"')
    assert output == (["1", "2"] if network else ["1"])


@needs_bubblewrap
def test_toolchain_is_visible_without_its_home_directory_or_project(tmp_path):
    tool = '#!/bin/sh\ncat "$(dirname "$(readlink -f "$0")")/../lib/data"\n'
    private = ["home/notes", "home/.local/share/keys", "home/.cargo/credentials.toml", "repo/src"]
    files = {
        "home/.local/share/apps/t/bin/tool": tool,
        "home/.local/share/apps/t/lib/data": "ran\n",
    }
    directories = ["home/bin", "home/.local/bin", "home/.cargo/bin", "repo/bin"]
    write_files(tmp_path, {**files, **dict.fromkeys([*private, "repo/.git/HEAD"], "private\n")})
    for directory in directories:
        (tmp_path / directory).mkdir()
    (tmp_path / "home/.local/share/apps/t/bin/tool").chmod(0o755)
    (tmp_path / "home/.local/bin/tool").symlink_to("../share/apps/t/bin/tool")
    env = {"HOME": f"{tmp_path}/home", "PATH": ":".join(f"{tmp_path}/{f}" for f in directories)}
    script = f"cd {tmp_path}; home/.local/bin/tool; cat {' '.join(private)}"
    assert run_in_sandbox(SandboxPolicy(toolchain.find_toolchain_paths(env)), script) == ["ran"]


def test_unavailable_reason_describes_missing_or_broken_bubblewrap(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "install the package bubblewrap" in bubblewrap.get_unavailable_reason()
    write_files(tmp_path, {"bwrap": "#!/bin/sh\necho no namespaces >&2; exit 1"})
    (tmp_path / "bwrap").chmod(0o755)
    assert "no namespaces" in bubblewrap.get_unavailable_reason()
