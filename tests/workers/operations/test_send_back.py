"""Sending back the winner of a race, as `reply` and a pull request's watch do."""

from support.record_builders import TaskBuilder
from travis.mailbox import transitions
from travis.mailbox.records import Dispatch, Task
from travis.workers import api
from travis.workers.conductor import steps
from travis.workers.conductor.scheduler import TaskSnapshot, get_next_step
from travis.workers.operations import control


def test_accepted_loser_does_not_replace_winner_that_was_sent_back():
    store = api.open_store()
    race = TaskBuilder(store, "race")
    winner, _ = (
        TaskBuilder(store, name, race.run, parent_id=race.id).end(status, commit=name)
        for name, status in [("winner", "verified"), ("loser", "unchecked")]
    )
    steps.select_winner(store, TaskSnapshot(race.task), 1)
    control.send_back_task(store, store.get(Task, race.id), "Fix CI.")
    attempts = store.find(Task, parent_id=race.id)
    assert get_next_step(TaskSnapshot(store.get(Task, race.id)), {}, attempts, 0) == "rest"

    transitions.close_dispatch(store, store.find_last(Dispatch, task_id=winner.id).id, "fail")
    winner.end("rejected", commit="fix")
    steps.select_winner(store, TaskSnapshot(race.task), 1)
    view = api.build_task_view(store, store.get(Task, race.id))
    assert (view.verdict, view.commit) == ("rejected", "fix")
