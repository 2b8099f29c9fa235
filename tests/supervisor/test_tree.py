import math

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st
from trio.testing import wait_all_tasks_blocked

from travis.errors import TravisError
from travis.mailbox.actor_mailbox import Mailbox
from travis.supervisor.restart_policy import RestartPolicy, plan_restart
from travis.supervisor.tree import (
    BRUTAL_KILL,
    ChildSpec,
    Shutdown,
    Supervisor,
    make_actor_spec,
    run_supervisor,
)


class ScriptedChildren:
    """Children that exit on request, and a log of their starts (+a) and stops (-a)."""

    def __init__(self):
        self.log, self.exit_channels, self.failing_start_counts = [], {}, {}

    def make_child(self, name, restart="permanent", start_time=0, stop_time=0, **options):
        async def run_child(child_context):
            await trio.sleep(start_time)
            if self.failing_start_counts.get(name):
                self.failing_start_counts[name] -= 1
                raise RuntimeError(f"{name} cannot start")
            self.exit_channels[name], exit_receiver = trio.open_memory_channel(1)
            self.log.append(f"+{name}")
            child_context.mark_ready()
            try:
                error = await exit_receiver.receive()
            except trio.Cancelled:
                with child_context.get_cleanup_scope() as cleanup_scope:
                    await trio.sleep(stop_time)
                self.log.append(f"{'x' if cleanup_scope.cancelled_caught else '-'}{name}")
                raise
            if error:
                raise error

        return ChildSpec(name, run_child, restart, **options)

    def run_tree(self, strategy="one_for_one", intensity=9, **restart_types):
        children = [
            self.make_child(name, restart_type) for name, restart_type in restart_types.items()
        ]
        return run_supervisor(Supervisor("root", children, RestartPolicy(strategy, intensity)))

    async def exit_child(self, name, error=None):
        """End a child, and return what happened next."""
        self.log.clear()
        await self.exit_channels[name].send(error)
        await wait_all_tasks_blocked()
        return " ".join(self.log)

    async def crash_child(self, name):
        return await self.exit_child(name, RuntimeError("boom"))


@pytest.fixture
def scripted():
    return ScriptedChildren()


ABC = dict.fromkeys("abc", "permanent")


async def test_children_start_in_order_each_ready_before_the_next(autojump_clock, scripted):
    children = [scripted.make_child("a", start_time=3), scripted.make_child("b", start_time=1)]
    async with run_supervisor(Supervisor("root", children)):
        assert (scripted.log, trio.current_time()) == (["+a", "+b"], 4)


async def test_failed_first_start_stops_the_rest_in_reverse_with_no_retry(autojump_clock, scripted):
    scripted.failing_start_counts["c"] = 1
    with pytest.raises(RuntimeError, match="c cannot start"):
        async with scripted.run_tree(**ABC, d="permanent"):
            pass
    assert scripted.log == ["+a", "+b", "-b", "-a"]


async def test_duplicate_id_is_an_error(autojump_clock, scripted):
    with pytest.raises(ValueError, match="two children with id a"):
        Supervisor("root", [scripted.make_child("a"), scripted.make_child("a")])
    async with scripted.run_tree(a="permanent") as root:
        with pytest.raises(TravisError, match="already has a"):
            await root.add(scripted.make_child("a"))


@pytest.mark.parametrize(
    ("restart_type", "after_normal", "after_shutdown", "after_crash"),
    [("permanent", "+a", "+a", "+a"), ("transient", "", "", "+a"), ("temporary", "", "", "")],
)
async def test_restart_types(
    autojump_clock, scripted, restart_type, after_normal, after_shutdown, after_crash
):
    exits = [(None, after_normal), (Shutdown(), after_shutdown), (OSError(), after_crash)]
    for error, expected in exits:
        async with scripted.run_tree(a=restart_type) as root:
            assert await scripted.exit_child("a", error) == expected
            assert ("a" in root) == (restart_type != "temporary")


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [("one_for_one", "+b"), ("rest_for_one", "-c +b +c"), ("one_for_all", "-c -a +a +b +c")],
)
async def test_strategies_stop_in_reverse_and_start_in_order(
    autojump_clock, scripted, strategy, expected
):
    async with scripted.run_tree(strategy, **ABC):
        assert await scripted.crash_child("b") == expected


async def test_strategy_applies_only_when_the_child_is_to_be_restarted(autojump_clock, scripted):
    async with scripted.run_tree("one_for_all", a="permanent", b="temporary", c="transient"):
        assert await scripted.crash_child("b") == ""
        assert await scripted.exit_child("c") == ""


async def test_group_restart_drops_temporaries_and_restarts_finished_transients(
    autojump_clock, scripted
):
    async with scripted.run_tree(
        "one_for_all", a="permanent", b="temporary", c="transient"
    ) as root:
        await scripted.exit_child("c")
        assert await scripted.crash_child("a") == "-b +a +c"
        assert "b" not in root


async def test_simple_one_for_one_restarts_singly_and_stops_all_at_once(autojump_clock, scripted):
    async with run_supervisor(
        Supervisor("pool", policy=RestartPolicy("simple_one_for_one"))
    ) as pool:
        for name in "abc":
            await pool.add(scripted.make_child(name, stop_time=2))
        assert await scripted.crash_child("b") == "+b"
    assert (sorted(scripted.log[1:]), trio.current_time()) == (["-a", "-b", "-c"], 2)


async def test_more_than_intensity_restarts_shared_by_all_children_stop_the_tree(
    autojump_clock, scripted
):
    with pytest.raises(TravisError, match=r"b keeps failing.*boom"):
        async with scripted.run_tree(intensity=1, **ABC):
            assert await scripted.crash_child("a") == "+a"
            await scripted.crash_child("b")
    assert scripted.log == ["-c", "-a"]


async def test_restart_exactly_one_period_old_still_counts(autojump_clock, scripted):
    with pytest.raises(TravisError):
        async with scripted.run_tree(intensity=1, a="permanent"):
            await scripted.crash_child("a")
            await trio.sleep(5)
            await scripted.crash_child("a")


async def test_the_window_slides_so_infrequent_crashes_never_stop_the_tree(
    autojump_clock, scripted
):
    async with scripted.run_tree(intensity=1, a="permanent") as root:
        for _ in range(600):
            await scripted.crash_child("a")
            await trio.sleep(6)
        assert root.snapshot()[0].restarts == 600


async def test_group_restart_and_the_stops_it_orders_count_once(autojump_clock, scripted):
    async with scripted.run_tree("one_for_all", intensity=1, **ABC):
        assert await scripted.crash_child("a") == "-c -b +a +b +c"


async def test_failed_restart_is_retried_and_counts_again(autojump_clock, scripted):
    async with scripted.run_tree("rest_for_one", intensity=3, **ABC):
        scripted.failing_start_counts["b"] = 2
        assert await scripted.crash_child("b") == "-c +b +c"
    with pytest.raises(TravisError, match="cannot start"):
        async with scripted.run_tree(intensity=2, **ABC):
            scripted.failing_start_counts["b"] = 2
            await scripted.crash_child("b")


async def test_requests_that_are_waiting_precede_the_retry(autojump_clock, scripted):
    children = [scripted.make_child("a", start_time=1)]
    async with run_supervisor(Supervisor("root", children, RestartPolicy(intensity=5))) as root:
        scripted.failing_start_counts["a"] = 1
        await scripted.crash_child("a")
        await root.add(scripted.make_child("b"))
        await trio.sleep(5)
        assert scripted.log == ["+b", "+a"]


@pytest.mark.parametrize(("restart_type", "expected"), [("permanent", "+a"), ("transient", "")])
async def test_supervisor_that_shuts_down_is_restarted_only_if_permanent(
    autojump_clock, scripted, restart_type, expected
):
    inner = Supervisor("inner", [scripted.make_child("a")], RestartPolicy(intensity=0))
    async with run_supervisor(Supervisor("root", [inner.as_child(restart_type)])):
        assert await scripted.crash_child("a") == expected


async def test_children_added_at_run_time_are_dropped_when_their_supervisor_restarts(
    autojump_clock, scripted
):
    inner = Supervisor("inner", [scripted.make_child("a")], RestartPolicy(intensity=0))
    async with run_supervisor(Supervisor("root", [inner.as_child()])):
        await inner.add(scripted.make_child("extra"))
        assert await scripted.crash_child("a") == "-extra +a"
        assert "extra" not in inner


async def test_shutdown_is_in_reverse_one_at_a_time_and_kills_after_five_seconds(
    autojump_clock, scripted
):
    children = [scripted.make_child("a", stop_time=1), scripted.make_child("b", stop_time=math.inf)]
    async with run_supervisor(Supervisor("root", children)):
        scripted.log.clear()
    assert (scripted.log, trio.current_time()) == (["xb", "-a"], 6)


async def test_brutal_kill_skips_the_cleanup(autojump_clock, scripted):
    async with run_supervisor(
        Supervisor("root", [scripted.make_child("a", stop_time=1, shutdown_timeout=BRUTAL_KILL)])
    ):
        pass
    assert (scripted.log, trio.current_time()) == (["+a", "xa"], 0)


async def test_supervisor_has_unlimited_time_to_stop(autojump_clock, scripted):
    inner = Supervisor("inner", [scripted.make_child(name, stop_time=4) for name in "abc"])
    async with run_supervisor(Supervisor("root", [inner.as_child()])):
        scripted.log.clear()
    assert (scripted.log, trio.current_time()) == (["-c", "-b", "-a"], 12)


async def test_cancelling_the_block_still_stops_children_in_order(autojump_clock, scripted):
    with trio.move_on_after(1):
        async with scripted.run_tree(**ABC):
            await trio.sleep_forever()
    assert scripted.log[3:] == ["-c", "-b", "-a"]


async def test_snapshot_shows_restarts_and_depths_and_a_crash_names_the_last_message(
    autojump_clock, scripted
):
    async def handle_message(seconds):
        await trio.sleep(1 / seconds)

    mailbox, crashes = Mailbox("a", 8), []
    inner = Supervisor(
        "inner", [make_actor_spec("a", mailbox, handle_message)], on_crash=crashes.append
    )
    async with run_supervisor(Supervisor("root", [inner.as_child()])) as root:
        for message in (0, 1, 1, 1):
            await mailbox.tell(message)
        await wait_all_tasks_blocked()
        (node,) = root.snapshot()[0].children
    assert (node.id, node.running, node.restarts, node.mailbox_depth) == ("a", True, 1, 2)
    assert [(c.child_id, type(c.error), c.last_message) for c in crashes] == [
        ("a", ZeroDivisionError, 0)
    ]


@given(
    st.sampled_from(["one_for_one", "rest_for_one", "one_for_all"]),
    st.lists(st.sampled_from(["permanent", "transient", "temporary"]), min_size=1, max_size=6),
    st.data(),
)
def test_stopped_children_restart_in_order_unless_temporary(strategy, restart_types, data):
    children = {str(number): restart_type for number, restart_type in enumerate(restart_types)}
    exited = data.draw(st.sampled_from(list(children)))
    _, steps = plan_restart(RestartPolicy(strategy), children, [], exited, "abnormal", 0)
    stops, starts = ([s.child_id for s in steps if s.action == a] for a in ("stop", "start"))
    assert stops == sorted(stops, reverse=True)
    assert starts == sorted(c for c in [*stops, exited] if children[c] != "temporary")
