"""Apply random events to the store, and compare it with a small reference model."""

import tempfile
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from travis.errors import TravisError
from travis.mailbox import delivery, transitions
from travis.mailbox.records import (
    Dispatch,
    DispatchKey,
    LaunchConfig,
    Packet,
    Prompt,
    Run,
    Task,
    TaskDefinition,
    TextPayload,
    Worker,
)
from travis.mailbox.signing import Signer
from travis.mailbox.states import LIVE_WORKER_STATES, TERMINAL_DISPATCH_STATES
from travis.mailbox.store import Store
from travis.workers.operations.audit import audit_run

PROMPT_LIMIT = 5
WORKING_STATES = ("accepted", "running")
TASK_STATE_BY_DISPATCH_STATE = {
    None: "pending",
    "queued": "active",
    "accepted": "active",
    "running": "active",
}


class TransitionMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory = tempfile.TemporaryDirectory()
        self.store = store = Store(Path(self.directory.name))
        store.add(Run(id="r", objective="x"))
        self.task = store.add(
            Task(
                id="t",
                run_id="r",
                name="t",
                definition=TaskDefinition(objective="x"),
                prompt_limit=PROMPT_LIMIT,
            )
        )
        store.add(
            Worker(
                id="w",
                run_id="r",
                task_id="t",
                launch=LaunchConfig(repository="/"),
                workspace="/",
                status="ready",
            )
        )
        self.state, self.is_alive, self.prompt_count = None, True, 0
        self.signer, self.stale_signers, self.has_reported = None, [], False
        self.in_turn, self.held_ids, self.unread_ids, self.question = False, [], [], None

    def teardown(self):
        assert (self.store.check_integrity(), audit_run(self.store, "r").problems) == ([], [])
        self.store.close()
        self.directory.cleanup()

    @property
    def dispatch(self):
        return self.store.find_last(Dispatch)

    def try_transition(self, is_allowed, transition, *args):
        """Call `transition`, and assert that it succeeds exactly if the model allows it."""
        try:
            result = transition(self.store, *args)
        except TravisError:
            assert not is_allowed
            return None
        assert is_allowed
        return result or True

    def retire_key(self):
        self.stale_signers += [self.signer] if self.signer else []
        self.signer = None

    def release_held_messages(self):
        self.unread_ids, self.held_ids = sorted(self.unread_ids + self.held_ids), []
        self.in_turn = self.is_alive and self.state in WORKING_STATES

    @rule()
    def queue_dispatch(self):
        is_allowed = (
            self.state in (None, "succeeded", "failed") and self.prompt_count < PROMPT_LIMIT
        )
        if self.try_transition(
            is_allowed, transitions.queue_dispatch, "t", "w", Prompt(prompt="go")
        ):
            self.state, self.prompt_count, self.has_reported = (
                "queued",
                self.prompt_count + 1,
                False,
            )
            self.retire_key()

    @precondition(lambda self: self.state and not self.signer)
    @rule()
    def accept_dispatch(self):
        signer, generation = Signer(), self.store.get(Worker, "w").generation
        key = DispatchKey(
            id=signer.public_key,
            dispatch_id=self.dispatch.id,
            worker_id="w",
            generation=generation,
            capability_hash="",
        )
        is_allowed = self.is_alive and self.state in (
            "queued",
            *WORKING_STATES,
            "awaiting_coordinator",
        )
        if self.try_transition(is_allowed, transitions.accept_dispatch, key):
            self.signer, self.state = signer, "accepted" if self.state == "queued" else self.state
            self.in_turn |= self.state in WORKING_STATES

    @precondition(lambda self: self.signer)
    @rule(kind=st.sampled_from(["status", "question", "succeeded", "failed"]))
    def post_message(self, kind):
        is_open = self.state in (*WORKING_STATES, "awaiting_coordinator")
        if kind in ("status", "question"):
            message = delivery.build_message(
                self.task, self.dispatch, "worker", kind, TextPayload(text="x")
            )
            is_allowed = is_open if kind == "status" else self.state in WORKING_STATES
        else:
            message = transitions.build_packet_message(
                self.task, self.dispatch, Packet(outcome=kind, summary="x")
            )
            is_allowed = (is_open or self.state == "abandoned") and not self.has_reported
        if not self.try_transition(is_allowed, transitions.sign_and_post, self.signer, message):
            return
        (self.held_ids if self.in_turn and kind != "status" else self.unread_ids).append(message.id)
        if kind == "question":
            self.state, self.question = "awaiting_coordinator", message.id
        elif kind != "status":
            self.state, self.has_reported = kind if is_open else self.state, True

    @precondition(lambda self: self.stale_signers)
    @rule()
    def post_with_stale_key(self):
        message = delivery.build_message(
            self.task, self.dispatch, "worker", "status", TextPayload(text="x")
        )
        self.try_transition(False, transitions.sign_and_post, self.stale_signers[-1], message)

    @rule()
    def end_turn(self):
        transitions.end_turn(self.store, "w")
        self.release_held_messages()

    @precondition(lambda self: self.question)
    @rule()
    def answer_question(self):
        is_allowed = self.state == "awaiting_coordinator" and self.prompt_count < PROMPT_LIMIT
        if self.try_transition(
            is_allowed, transitions.answer_question, self.question, Prompt(prompt="yes")
        ):
            self.state, self.prompt_count, self.in_turn = (
                "running",
                self.prompt_count + 1,
                self.is_alive,
            )
            self.unread_ids, self.held_ids = (
                [id for id in ids if id != self.question]
                for ids in (self.unread_ids, self.held_ids)
            )

    @precondition(lambda self: self.unread_ids)
    @rule()
    def acknowledge_message(self):
        delivery.acknowledge_message(self.store, self.unread_ids.pop())

    @precondition(lambda self: self.state and self.prompt_count > 1)
    @rule(event=st.sampled_from(["cancel", "abandon"]))
    def close_dispatch(self, event):
        is_allowed = self.state not in TERMINAL_DISPATCH_STATES and (event, self.state) != (
            "abandon",
            "abandoned",
        )
        if self.try_transition(is_allowed, transitions.close_dispatch, self.dispatch.id, event):
            self.state = "cancelled" if event == "cancel" else "abandoned"
            if event == "cancel":
                self.is_alive = False
                self.release_held_messages()

    @rule()
    def lose_or_restart_worker(self):
        worker = self.store.get(Worker, "w")
        self.is_alive = not self.is_alive
        if self.is_alive:
            worker = transitions.apply_event(
                self.store, worker, "start", generation=worker.generation + 1
            )
            transitions.apply_event(self.store, worker, "ready")
            self.retire_key()
        else:
            transitions.mark_worker_lost(self.store, worker)
            self.release_held_messages()

    @invariant()
    def assert_store_matches_model(self):
        task, worker, dispatch = (
            self.store.get(Task, "t"),
            self.store.get(Worker, "w"),
            self.dispatch,
        )
        assert (dispatch and dispatch.status) == self.state
        assert bool(dispatch and dispatch.settled_at) == (self.state in TERMINAL_DISPATCH_STATES)
        assert (task.status, task.prompt_count) == (
            TASK_STATE_BY_DISPATCH_STATE.get(self.state, self.state),
            self.prompt_count,
        )
        assert (worker.status in LIVE_WORKER_STATES, worker.in_turn) == (
            self.is_alive,
            self.in_turn,
        )
        assert {
            message.id for message in delivery.list_unread_messages(self.store, "r", held_by=None)
        } == set(self.unread_ids)
        assert len(delivery.list_unread_messages(self.store, "r")) == len(
            self.unread_ids + self.held_ids
        )


TestTransitions = TransitionMachine.TestCase
TestTransitions.settings = settings(max_examples=30, stateful_step_count=60)
