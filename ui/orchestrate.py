#!/usr/bin/env python3
"""Run `travis234 orchestrate` from any Python 3, by finding the interpreter that has Travis."""

import os
import sys


def main() -> None:
    package_directory = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
    # Either a checkout, or PREFIX/lib/pythonX.Y/site-packages/travis.
    prefixes = [
        os.path.join(package_directory, ".venv"),
        os.path.normpath(package_directory + "/.." * 4),
    ]
    sys.argv[1:1] = ["orchestrate"]
    if os.path.realpath(sys.prefix) in map(os.path.realpath, prefixes):
        sys.path[:] = [
            entry for entry in sys.path if entry != os.path.join(package_directory, "ui")
        ]
        from travis.ui.main import main as travis234

        travis234()
    commands = [[os.path.join(prefix, "bin", "travis234")] for prefix in prefixes]
    if "TRAVIS234_ORCHESTRATION_PYTHON" in os.environ:
        commands.insert(0, [os.environ["TRAVIS234_ORCHESTRATION_PYTHON"], "-Pm", "travis.ui.main"])
    for command in [*commands, ["travis234"]]:
        try:
            os.execvp(command[0], command + sys.argv[1:])
        except OSError:
            continue
    sys.exit("Travis is not installed. In a checkout, run scripts/setup.")


if __name__ == "__main__":
    main()
