"""Run several commands in one sandbox, since starting one costs more than most git commands."""

import os
import shlex
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from tempfile import TemporaryFile

from travis.git import Repository, get_inherited_environment


@contextmanager
def share_sandbox(repository: Repository) -> Iterator[Repository]:
    """Yield `repository` with its commands sent to one sandboxed shell. Use it in one thread.

    The shell reads command lines and prints their exit codes. The streams of each command are
    anonymous files, so no output can be mistaken for an exit code.
    """
    if repository.wrap_command is None or repository.run_command:
        yield repository
        return
    with ExitStack() as stack:
        streams = [stack.enter_context(TemporaryFile(buffering=0)) for _ in range(3)]
        stdin_file, stdout_file, stderr_file = streams
        descriptors = [stream.fileno() for stream in streams]
        redirections = "</dev/fd/{} >/dev/fd/{} 2>/dev/fd/{}".format(*descriptors)
        shell = stack.enter_context(
            subprocess.Popen(
                repository.wrap_command(["/bin/sh"]),
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr_file,
                pass_fds=descriptors,
                env=get_inherited_environment(repository),
            )
        )

        def run_command(
            argv: Sequence[str], variables: Mapping[str, str], stdin: bytes
        ) -> subprocess.CompletedProcess[bytes]:
            assert shell.stdin and shell.stdout
            stdin_file.truncate(0)
            os.pwrite(stdin_file.fileno(), stdin, 0)
            assignments = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
            line = f"{' '.join(assignments)} {shlex.join(argv)} {redirections}; echo $?\n"
            with suppress(BrokenPipeError):  # the sandbox did not start, and stderr has the cause
                shell.stdin.write(os.fsencode(line))
            exit_code = 0 if shell.stdout.readline() == b"0\n" else 1
            stdout_file.seek(0)
            stderr_file.seek(0)
            return subprocess.CompletedProcess(
                argv, exit_code, stdout_file.read(), stderr_file.read()
            )

        yield repository._replace(run_command=run_command)
