"""Build tasks in any state through `transitions`, with real signatures and no process."""

from msgspec.structs import replace

from travis.mailbox import delivery, transitions
from travis.mailbox.records import (
    Dispatch,
    DispatchKey,
    GateFindings,
    LaunchConfig,
    Packet,
    Prompt,
    Run,
    Task,
    TaskDefinition,
    TextPayload,
    Worker,
    generate_id,
)
from travis.mailbox.signing import Signer
from travis.workers.tasks import verdicts


def add_run(store, objective="Do it.", repository="/repo", **fields):
    return store.add(
        Run(id=generate_id("run"), objective=objective, repository=repository, **fields)
    )


class TaskBuilder:
    """Create a task and apply its worker's transitions. Each method returns `self`."""

    def __init__(self, store, name, run=None, after=(), agent="travis", checks=(), **fields):
        self.store, self.run = store, run or add_run(store)
        definition = TaskDefinition(
            objective=f"Work on {name}.",
            dependencies=[other.id for other in after],
            checks=list(checks),
        )
        launch = LaunchConfig(repository=self.run.repository, agent=agent, workspace_mode="folder")
        self.id = generate_id("task")
        task = Task(id=self.id, run_id=self.run.id, name=name, definition=definition, launch=launch)
        self.task = store.add(replace(task, **fields))

    def work(self):
        store, self._signer = self.store, Signer()
        self.worker = store.add(
            Worker(
                id=generate_id("worker"),
                run_id=self.run.id,
                task_id=self.id,
                launch=self.task.launch,
                workspace="/absent",
                status="ready",
                model="local/scripted",
            )
        )
        self.dispatch = transitions.queue_dispatch(
            store, self.id, self.worker.id, Prompt(prompt="Go.")
        )
        holder = {"dispatch_id": self.dispatch.id, "worker_id": self.worker.id, "generation": 1}
        transitions.accept_dispatch(
            store, DispatchKey(id=self._signer.public_key, capability_hash="", **holder)
        )
        return self

    def ask(self, text, kind="question", choices=()):
        note = TextPayload(text=text, choices=list(choices))
        return self._post(delivery.build_message(self.task, self.dispatch, "worker", kind, note))

    def report(self, summary="Done.", outcome="succeeded", **fields):
        packet = Packet(outcome=outcome, summary=summary, **fields)
        message = transitions.build_packet_message(self.task, self.dispatch, packet)
        return self._post(replace(message, commit=packet.commit))

    def end(self, status="verified", reason="The gate says so.", **findings):
        if not self.store.find_last(Dispatch, task_id=self.id):
            self.work().report()
        verdicts.finalize_task(
            self.store, self.id, GateFindings(status=status, reason=reason, **findings)
        )
        transitions.stop_worker(self.store, self.worker.id)
        return self

    def _post(self, message):
        self.message = transitions.sign_and_post(self.store, self._signer, message)
        transitions.end_turn(self.store, self.worker.id)
        return self
