"""Wait for a run to change, and reconcile its processes while waiting."""

import math
import time
from collections.abc import Callable

from travis.mailbox.records import Run
from travis.mailbox.store import Store
from travis.workers.operations.recovery import reconcile_run
from travis.workers.tasks.views import RunView, build_run_view, is_finished, list_open_questions

_RECONCILE_INTERVAL_SECONDS = 0.45


def wait_until[T](
    store: Store,
    run_id: str,
    timeout_seconds: float,
    condition: Callable[[], T],
    poll_interval: float = 0.5,
) -> T:
    """Call `condition` on each change to the run, and every `poll_interval` seconds.

    Return its first truthy result, or its last result after `timeout_seconds`.
    """
    deadline, last_reconcile_time = time.monotonic() + timeout_seconds, -math.inf
    with store.subscribe(run_id) as subscription:
        while True:
            if time.monotonic() - last_reconcile_time >= _RECONCILE_INTERVAL_SECONDS:
                reconcile_run(store, run_id)
                last_reconcile_time = time.monotonic()
            if (result := condition()) or time.monotonic() >= deadline:
                return result
            subscription.wait(min(poll_interval, deadline - time.monotonic()))


def wait_for_run(store: Store, run_id: str, timeout_seconds: float = math.inf) -> RunView:
    """Return the run's view once it has ended or has a question, or after `timeout_seconds`."""
    run = store.get(Run, run_id)
    wait_until(
        store,
        run_id,
        timeout_seconds,
        lambda: is_finished(store, run) or list_open_questions(store, run_id),
    )
    return build_run_view(store, store.get(Run, run_id))
