"""Install the SQLite guard in the Python processes that a test starts, such as workers."""

import os
import sys

_PROGRAM_NAMES = ("travis.ui.daemon", "travis234", "trvs", "orchestrate.py")

if any(os.path.basename(argument) in _PROGRAM_NAMES for argument in sys.orig_argv[:4]):
    from sqlite_guard import install_guard

    install_guard()
