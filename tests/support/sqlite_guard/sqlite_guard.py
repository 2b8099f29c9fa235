"""Record each SQLite call that blocks a trio loop, and each subprocess run under a write lock.

A violation is appended to a file in HOME, so that the test sees those of its subprocesses too.
Calls that a test makes itself are allowed.
"""

import functools
import os
import sqlite3
import sys
import threading

VIOLATIONS_FILE_NAME = "sqlite-violations.log"
_TESTS_DIRECTORY = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_COROUTINE_FLAGS = 0x80 | 0x200  # inspect.CO_COROUTINE and CO_ASYNC_GENERATOR; inspect is slow
_thread_state = threading.local()


def _iter_callers():
    frame = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_filename != __file__:
            yield frame


def _is_test_code(frame):
    file_name = frame.f_code.co_filename
    return file_name.startswith(_TESTS_DIRECTORY) or "pytest_trio" in file_name


def _record_violation(description):
    locations = [f"  {frame.f_code.co_filename}:{frame.f_lineno}\n" for frame in _iter_callers()]
    with open(os.path.join(os.environ["HOME"], VIOLATIONS_FILE_NAME), "a") as log_file:
        log_file.write(f"{description}\n{''.join(locations[:12])}")


def _check_trio_task(statement):
    # While another thread is importing trio, the module lacks its attributes.
    lowlevel = getattr(sys.modules.get("trio"), "lowlevel", None)
    if lowlevel and lowlevel.in_trio_task():
        coroutines = (f for f in _iter_callers() if f.f_code.co_flags & _COROUTINE_FLAGS)
        if (coroutine := next(coroutines, None)) and not _is_test_code(coroutine):
            _record_violation(f"SQLite was called in a trio task: {statement[:80]}")


def _watch_subprocesses(connection):
    transaction_helpers = ("contextlib.py", os.path.join("mailbox", "store.py"))
    caller = next(
        f for f in _iter_callers() if not f.f_code.co_filename.endswith(transaction_helpers)
    )
    _thread_state.writer = None if _is_test_code(caller) else connection
    # Not imported here, because some tests check which modules a command loads.
    popen_class = getattr(sys.modules.get("subprocess"), "Popen", None)
    if popen_class is None or hasattr(popen_class.__init__, "__wrapped__"):
        return
    initialize = popen_class.__init__

    @functools.wraps(initialize)
    def check_and_initialize(self, args, *other_args, **options):
        if getattr(_thread_state, "writer", None):
            _record_violation(f"A subprocess was started in a write transaction: {args}")
        initialize(self, args, *other_args, **options)

    popen_class.__init__ = check_and_initialize


class _GuardedConnection(sqlite3.Connection):
    def __init__(self, *args, **options):
        _check_trio_task("connect")
        super().__init__(*args, **options)

    def execute(self, statement, *parameters):
        _check_trio_task(statement)
        cursor = super().execute(statement, *parameters)
        if statement == "BEGIN IMMEDIATE":
            _watch_subprocesses(self)
        elif statement in ("COMMIT", "ROLLBACK"):
            _thread_state.writer = None
        return cursor

    def executemany(self, statement, parameters):
        _check_trio_task(statement)
        return super().executemany(statement, parameters)

    def executescript(self, script):
        _check_trio_task(script)
        return super().executescript(script)

    def __exit__(self, *exception):
        _thread_state.writer = None
        return super().__exit__(*exception)

    def commit(self):
        _thread_state.writer = None
        super().commit()

    def rollback(self):
        _thread_state.writer = None
        super().rollback()


def install_guard():
    """Make `sqlite3.connect` return guarded connections in this process."""
    sqlite3.connect = functools.partial(sqlite3.connect, factory=_GuardedConnection)
