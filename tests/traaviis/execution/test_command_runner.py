import subprocess
import sys

import pytest

from support import is_running, wait_until

_PARENT_SCRIPT = """
import os, sys, trio
from travis.supervisor import process
from travis.traaviis.execution.command_runner import CommandSpec, execute_command

async def die(*args, **options):
    while not os.path.exists(sys.argv[2]):
        await trio.sleep(0.01)
    os._exit(9)

if sys.argv[3] == "as it starts":
    start = trio.lowlevel.open_process
    async def start_and_die(*args, **options):
        await start(*args, **options)
        await die()
    trio.lowlevel.open_process = start_and_die
process.stream_until_exit = die
trio.run(execute_command, CommandSpec(["/bin/sh", "-c", sys.argv[1]], "/", {}, {}, None), len)
"""


@pytest.mark.parametrize(
    ("wrapper", "kill_time"), [("", "as it starts"), ("env -i", "later"), ("setsid -w", "later")]
)
def test_command_is_killed_with_its_parent(tmp_path, wrapper, kill_time):
    pid_file = tmp_path / "pid"
    write_pid = f"echo $$ > {pid_file}~; mv {pid_file}~ {pid_file}"
    script = f"exec {wrapper} /bin/sh -c '{write_pid}; exec sleep 200'"
    assert (
        subprocess.run(
            [sys.executable, "-c", _PARENT_SCRIPT, script, pid_file, kill_time]
        ).returncode
        == 9
    )
    wait_until(lambda: not is_running(pid_file.read_text()))
