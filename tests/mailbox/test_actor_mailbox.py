import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from travis.errors import TravisError
from travis.mailbox.actor_mailbox import ActorDownError, Mailbox, Request
from travis.supervisor.restart_policy import RestartPolicy
from travis.supervisor.tree import Supervisor, make_actor_spec, run_supervisor


class Invert(Request[float], frozen=True):
    number: int
    delay: float = 0


async def invert_number(message):
    await trio.sleep(message.delay)
    if message.number < 0:
        raise TravisError("negative", "no negatives")
    return 1 / message.number


def run_actor(mailbox, handler=invert_number, intensity=5):
    return run_supervisor(
        Supervisor(
            "root", [make_actor_spec("a", mailbox, handler)], RestartPolicy(intensity=intensity)
        )
    )


async def test_ask_returns_the_handlers_result():
    async with run_actor(mailbox := Mailbox("a")):
        assert await mailbox.ask(Invert(4), 1) == 0.25


async def test_messages_are_handled_sequentially_in_order(autojump_clock):
    handled = []

    async def handle_delay(delay):
        await trio.sleep(delay)
        handled.append((delay, trio.current_time()))

    async with run_actor(mailbox := Mailbox("a"), handle_delay):
        for delay in (3, 2, 1):
            await mailbox.tell(delay)
        await trio.sleep(10)
    assert handled == [(3, 3), (2, 5), (1, 6)]


async def test_full_mailbox_blocks_the_sender(autojump_clock):
    mailbox = Mailbox("a", capacity=2)
    with trio.move_on_after(1) as scope:
        for number in range(3):
            await mailbox.tell(number)
    assert scope.cancelled_caught
    assert mailbox.depth == 2


async def test_ask_timeout_cancels_the_handler(autojump_clock):
    async with run_actor(mailbox := Mailbox("a")):
        with pytest.raises(trio.TooSlowError):
            await mailbox.ask(Invert(1, delay=3600), 2)
        assert await mailbox.ask(Invert(2), 1) == 0.5


async def test_travis_error_reaches_the_caller_without_a_restart():
    async with run_actor(mailbox := Mailbox("a"), intensity=0):
        with pytest.raises(TravisError, match="no negatives"):
            await mailbox.ask(Invert(-1), 1)
        assert await mailbox.ask(Invert(1), 1) == 1


async def test_restarted_actor_handles_the_message_after_a_crash():
    async with run_actor(mailbox := Mailbox("a")):
        with pytest.raises(ActorDownError, match="ZeroDivisionError"):
            await mailbox.ask(Invert(0), 1)
        assert await mailbox.ask(Invert(2), 1) == 0.5


async def test_ask_raises_if_the_actor_has_stopped():
    async with run_actor(mailbox := Mailbox("a")):
        pass
    with pytest.raises(ActorDownError, match="not running"):
        await mailbox.ask(Invert(1), 3600)


async def test_close_fails_queued_and_blocked_requests():
    mailbox, failures = Mailbox("a", capacity=1), []

    async def ask_and_record_failure():
        try:
            await mailbox.ask(Invert(1), 3600)
        except ActorDownError as error:
            failures.append(error)

    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(ask_and_record_failure)
        await wait_all_tasks_blocked()
        mailbox.close()
    assert len(failures) == 3
