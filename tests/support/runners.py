"""Run a command with instrumented test runners."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from support import write_files
from travis.traaviis.verification.runners.instrumentation import instrument_runners
from travis.traaviis.verification.runners.reports import read_test_report


def require_program(name):
    return pytest.mark.skipif(not shutil.which(name), reason=f"{name} is not on PATH")


def run_instrumented(directory, files, command, selection=None, exit_code=None):
    """Write `files` to a project in `directory`, run `command` there, and return its report."""
    project = directory / "my project"
    project.mkdir(exist_ok=True)
    write_files(project, files)
    report_directory = Path(tempfile.mkdtemp(prefix="my reports", dir=directory))
    base_env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    env = instrument_runners(report_directory, project, base_env, selection=selection)
    result = subprocess.run(command, shell=True, cwd=project, env=env)
    assert exit_code in (None, result.returncode)
    return read_test_report(report_directory, project)


def get_results(report):
    """Return the failure kind of each failed test in `report`, and the outcome of each other."""
    return {name: case.failure_kind or case.outcome for name, case in report.test_cases.items()}
