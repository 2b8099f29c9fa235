"""The environment variables that connect a tool's shell to orchestration."""

import os
import sys
from pathlib import Path

CAPABILITY_VARIABLE = "TRAVIS234_ORCHESTRATION_CAPABILITY"
WORKER_VARIABLE = "TRAVIS234_ORCHESTRATION_WORKER"  # the path of the worker's socket


def build_helper_variables() -> dict[str, str]:
    """Return the variables with which any `python3` can run the protocol's commands."""
    return {
        "TRAVIS234_ORCHESTRATION_HELPER": str(Path(__file__).parents[1] / "ui" / "orchestrate.py"),
        "TRAVIS234_ORCHESTRATION_PYTHON": sys.executable,
    }


def is_inside_worker() -> bool:
    return WORKER_VARIABLE in os.environ
