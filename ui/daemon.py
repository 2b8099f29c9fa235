"""The entry point of the processes that Travis starts for itself: workers and conductors."""

import sys
from functools import partial

from travis.ui.cli.activity_format import format_activity_line
from travis.ui.cli.output import run_and_exit
from travis.workers.daemon_entry import run_daemon


def _run_command() -> int:
    run_daemon(sys.argv[1:], partial(format_activity_line, use_color=True))
    return 0


if __name__ == "__main__":
    run_and_exit("travis234", _run_command)
