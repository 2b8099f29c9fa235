import os
import signal
import subprocess

import psutil
import pytest
import trio

from support import is_running, wait_until
from travis.errors import TravisError
from travis.supervisor import process, process_tags


async def run_shell(script, **options):
    output = process.TailBuffer(1000)
    argv = ["bash", "-c", script]
    result = await process.run_process(argv, cwd="/", env=os.environ, stdout=output, **options)
    return result, output


async def test_run_process_returns_merged_output_and_exit_code():
    result, output = await run_shell("echo out; echo err >&2; exit 3")
    assert (result.exit_code, result.timed_out, output.get_text()) == (3, False, "out\nerr\n")


async def test_stdin_is_written_and_stderr_has_its_own_sink():
    stderr = process.TailBuffer(100)
    _, output = await run_shell("cat; echo err >&2", stdin=b"in", stderr=stderr)
    assert (output.get_text(), stderr.get_text()) == ("in", "err\n")


async def test_command_may_ignore_its_stdin():
    result, _ = await run_shell("true", stdin=b"x" * 2**21)
    assert result.exit_code == 0


async def test_tail_buffer_counts_all_output_and_retains_the_tail():
    _, output = await run_shell("head -c 3000000 /dev/zero; printf end")
    assert (output.total_bytes, len(output.get_text()), output.get_text()[-3:]) == (
        3_000_003,
        1000,
        "end",
    )


@pytest.mark.parametrize("launcher", ["", "set -m; "])
async def test_background_child_is_killed_when_the_command_exits(launcher):
    result, output = await run_shell(launcher + "sleep 600 & echo $!")
    assert result.exit_code == 0
    wait_until(lambda: not is_running(output.get_text()))


async def test_timeout_kills_a_pipeline_that_ignores_sigterm():
    result, output = await run_shell("trap '' TERM; yes | cat", timeout=0.5)
    assert (result.timed_out, result.exit_code) == (True, -9)
    assert "y\ny\n" in output.get_text()


async def test_cancellation_kills_the_process():
    chunks = []
    with trio.CancelScope() as scope:
        await process.run_process(
            ["bash", "-c", "echo $$; sleep 600"],
            cwd="/",
            env=os.environ,
            stdout=lambda data: (chunks.append(data), scope.cancel()),
        )
    assert not is_running(chunks[0])


async def test_error_names_a_missing_program():
    with pytest.raises(TravisError, match="Cannot start no-such-program"):
        await process.run_process(["no-such-program"], cwd="/", env={}, stdout=print)


async def test_command_starts_with_default_handling_of_an_ignored_sigint():
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        result, _ = await run_shell("kill -INT $$; exit 0")
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert result.exit_code == -signal.SIGINT


def test_process_with_hidden_environment_is_reaped_with_its_parent_or_session():
    """macOS hides the environment of system programs, as `env -i` does here."""
    owner_tag = process_tags.generate_owner_tag()
    script = "setsid env -i sleep 600 & echo $!; (env -i sleep 600 & echo $!); wait"
    env = process_tags.add_owner_tag(os.environ, owner_tag)
    with (
        subprocess.Popen(["/bin/sleep", "600"], env={}) as unrelated,
        subprocess.Popen(
            ["sh", "-c", script], env=env, stdout=subprocess.PIPE, start_new_session=True
        ) as leader,
    ):
        pids = [int(leader.stdout.readline()) for _ in range(2)]
        wait_until(lambda: all(psutil.Process(pid).name() == "sleep" for pid in pids))
        process_tags.reap_tagged_processes(owner_tag)
        is_unrelated_running = unrelated.poll() is None
        unrelated.kill()
    assert is_unrelated_running
    wait_until(lambda: not any(map(is_running, pids)))
