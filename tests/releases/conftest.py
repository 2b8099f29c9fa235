"""Each test gets its own copy of each release's golden data. generate.py describes that data."""

import os
import sys
import tempfile
from pathlib import Path

import pytest
from releases.harness import Installation
from releases.restore import restore_release

from support.commands import GUARD_DIRECTORY, build_command_prefix

DATA_DIRECTORIES = sorted(path.parent for path in Path(__file__).parent.glob("*/manifest.json"))


class CurrentInstallation(Installation):
    """This checkout, whose commands can run in the tests' command server."""

    def build_argv(self, program, *arguments):
        return [*build_command_prefix(Path(program), self.environment), *arguments]


@pytest.fixture
def installation():
    # A root this short keeps Travis's sockets inside it, so they are removed with it.
    with tempfile.TemporaryDirectory(prefix="travis-", dir="/tmp") as root:
        bin_directory = Path(sys.executable).parent
        search_path = f"{bin_directory}{os.pathsep}{os.environ['PATH']}"
        installation = CurrentInstallation(Path(root).resolve(), bin_directory, search_path)
        installation.environment["PYTHONPATH"] = GUARD_DIRECTORY
        yield installation
        installation.kill_processes()


@pytest.fixture(autouse=True, params=DATA_DIRECTORIES, ids=lambda path: path.name)
def manifest(request, installation):
    return restore_release(request.param, installation)
