"""The agent: its configuration, its supervisor tree, and the handle that callers hold.

agent
├─ reaper      kills leftover processes; stops last
├─ processes   one actor for each running command
├─ tools       a pool of eight
├─ model
├─ session     owns the log, the queues and the running turn
└─ …           `AgentConfig.attachments`
"""

from __future__ import annotations  # or msgspec would load the lazy imports in field annotations

import os
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any, Protocol, cast

import msgspec
import trio

from travis.actors.compaction.compactor import CompactionResult, CompactionSettings, Compactor
from travis.actors.core import session_requests as requests
from travis.actors.core.model_actor import RetrySettings, create_model_actor
from travis.actors.core.model_gateway import ModelGateway, ModelMiddleware
from travis.actors.core.model_selection import ModelSelection
from travis.actors.core.session_actor import ActivityTracker, create_session_actor
from travis.actors.core.session_state import SessionState, SessionStateView
from travis.actors.core.tool_pool import ToolRequest, create_tool_pool
from travis.actors.core.tool_registry import ToolRegistry
from travis.actors.guards.tool_approval import Approver, ToolPolicy
from travis.actors.hooks import Hooks
from travis.actors.processes.manager import ProcessManager
from travis.actors.prompts.resources import ResourceLoader, ResourceSources
from travis.actors.prompts.system_prompt import build_system_prompt
from travis.actors.providers.auth.environment import strip_credentials
from travis.actors.providers.catalog.selection import ModelChoice
from travis.actors.providers.types import Route
from travis.actors.sessions.entries import Entry
from travis.actors.sessions.log import SessionLog, open_session_log
from travis.actors.tools.base import Tool, Workspace
from travis.actors.tools.bash import BASH_TOOL
from travis.actors.tools.edit import EDIT_TOOL, WRITE_TOOL
from travis.actors.tools.image_resize import resize_message_images
from travis.actors.tools.read import READ_TOOL
from travis.actors.tools.search import FIND_TOOL, GREP_TOOL, LS_TOOL
from travis.actors.types.events import (
    ActorCrashed,
    Event,
    Listener,
    MessageUpdate,
    Notice,
    SessionSwitched,
    SideRequest,
)
from travis.actors.types.messages import AssistantMessage, Message
from travis.actors.types.ui_interface import Screen
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.mailbox.actor_mailbox import Future, Mailbox, Request
from travis.redact import process_redactor, redact_all_secrets, register_project_secrets
from travis.settings import Project, load_project
from travis.supervisor.process_tags import generate_owner_tag
from travis.supervisor.restart_policy import RestartPolicy
from travis.supervisor.tree import ChildSpec, CrashReport, Supervisor, run_supervisor
lazy from travis.actors.providers.auth.oauth_flows import LoginPrompts
lazy from travis.supervisor.sandbox.workspace import WorkspaceSandbox

BUILT_IN_TOOLS = (READ_TOOL, WRITE_TOOL, EDIT_TOOL, BASH_TOOL, GREP_TOOL, FIND_TOOL, LS_TOOL)
# The session's handlers wait for nothing but the disk, so only a stalled machine takes this long.
_ASK_TIMEOUT_SECONDS = 600


class LoadedExtensions(Protocol):
    """The part of `ExtensionManager` that code below `travis.actors.extensions` uses."""

    @property
    def paths(self) -> Sequence[Path]: ...

    def iter_registrations(self, kind: str, name: str | None = None) -> Iterator[Any]: ...


def _allow_any_tool(name: str) -> bool:
    return True


class AgentConfig(msgspec.Struct, frozen=True, kw_only=True):
    cwd: Path
    project: Project  # for a worker, the user's checkout and not the worktree that it can write
    route: Route
    session_path: Path | None = None
    choice: ModelChoice = ModelChoice()  # a model named here overrides a resumed session's
    instructions: str = ""  # appended to the system prompt
    sources: ResourceSources = ResourceSources()
    flags: Mapping[str, object] = {}  # command-line options, for features that a flag enables
    screen: Screen = Screen()
    unattended: bool = False  # no user is present to retry or to collect results
    max_wait_seconds: float = 0  # for a rate limit or an outage; with 0, it gets the usual retries

    tools: Sequence[Tool] = BUILT_IN_TOOLS
    disabled_tools: Sequence[str] = ()  # registered, but not sent to the model until enabled
    flag_enabled_tools: Sequence[str] = ()  # added by their own flag, so --no-tools keeps them
    is_tool_allowed: Callable[[str], bool] = _allow_any_tool  # filters tools registered later
    approver: Approver | None = None  # defaults to `screen.select` if there is a UI
    always_allowed: Sequence[str] = ()  # tools whose `read` effect needs no approval
    env: Mapping[str, str] = os.environ  # for tools, which get it without credentials
    owner_tag: str = msgspec.field(default_factory=generate_owner_tag)  # tags child processes
    sandbox: WorkspaceSandbox | None = None

    # Each is called with the new agent. A returned child starts after the session actor.
    attachments: Sequence[Callable[[Agent], ChildSpec | None]] = ()
    hooks: Sequence[Callable[[Hooks], object]] = ()  # each adds handlers, after the attachments
    model_middleware: Sequence[ModelMiddleware] = ()
    # Each returns `Command` objects, and is called when the command registry is first used.
    commands: Sequence[Callable[[], Iterable[Any]]] = ()
    extensions: LoadedExtensions | None = None  # preloaded, to parse the command line

    def extend_lists(self, **additions: Sequence[object]) -> AgentConfig:
        """Return a copy with each item of `additions` appended to the field of that name."""
        extended_lists = {name: [*getattr(self, name), *items] for name, items in additions.items()}
        return msgspec.structs.replace(self, **extended_lists)


class Agent:
    """The handle to a running agent.

    `session_state` is a read-only view. Every method that changes the session sends a message
    from `travis.actors.core.session_requests` to the session actor.
    """

    def __init__(self, config: AgentConfig, log: SessionLog) -> None:
        self.config, project = config, config.project
        register_project_secrets(config.cwd)
        process_redactor.add_variables(config.env, public_text=str(config.cwd))
        self._startup_events: list[Event] = []
        self._listeners: list[Listener] = [self._startup_events.append]
        self._delta_listeners: list[Listener] = []
        self._components: dict[object, Any] = {}
        self._activity = ActivityTracker()
        self._session_mailbox: Mailbox[requests.SessionRequest] = Mailbox("session")
        self.tool_mailbox: Mailbox[ToolRequest] = Mailbox("tool")
        self.hooks = Hooks()
        self.tools = ToolRegistry(config.tools, config.disabled_tools)
        self.extensions = config.extensions
        self.login_prompts: LoginPrompts | None = None  # set by a UI that supports /login
        self.discovered_resources: Mapping[str, Sequence[Path]] = {
            "skills": [],
            "prompts": [],
            "themes": [],
        }
        self.exit_requested = trio.Event()
        self._system_prompt = ""
        self._model = ModelGateway(self.hooks, config.model_middleware, config.unattended)
        state = SessionState(
            log=log,
            model_selection=ModelSelection(config.route, config.choice, project, self.emit),
            hooks=self.hooks,
            tools=self.tools,
            model=self._model,
            tool_mailbox=self.tool_mailbox,
            get_system_prompt=lambda: self._system_prompt,
            emit=self.emit,
        )
        self._state = state
        self.session_state = SessionStateView(state, config.unattended)
        self.compactor = Compactor(
            state, project.get("compaction", CompactionSettings, CompactionSettings())
        )
        approver = config.approver or (config.screen.select if config.screen.has_ui else None)
        self.policy = ToolPolicy(project, self.emit, approver, config.always_allowed)
        self.hooks.tool_call.append(self.policy.check_tool_call)
        retry_settings = project.get("retry", RetrySettings, RetrySettings())
        self.load_resources()
        state.reload_history()
        state.model_selection.restore(log, is_startup=True)
        processes = ProcessManager(strip_credentials(config.env), config.owner_tag, config.sandbox)
        self.workspace = Workspace(config.cwd, project, processes)
        children = [
            *processes.get_child_specs(),
            create_tool_pool(self.tool_mailbox, self.workspace, self._report_crash).as_child(),
            create_model_actor(
                self._model.mailbox, retry_settings, self.emit, config.max_wait_seconds
            ),
            create_session_actor(self._session_mailbox, state, self.compactor, self._activity),
            *filter(None, (attach(self) for attach in config.attachments)),
        ]
        for add_hooks in config.hooks:
            add_hooks(self.hooks)
        self._listeners = self._listeners[1:]  # stop collecting startup events
        self.tree = Supervisor("agent", children, RestartPolicy(intensity=10), self._report_crash)

    def get_component[T](self, factory: Callable[[Agent], T]) -> T:
        """Return this agent's single `factory(agent)`, creating it on first use.

        Higher layers keep per-agent state this way, such as `CommandRegistry`.
        """
        if factory not in self._components:
            self._components[factory] = factory(self)
        return cast(T, self._components[factory])

    def load_resources(self) -> None:
        """Discover skills and templates, and rebuild the system prompt from the files on disk."""
        config = self.config
        resources = ResourceLoader(
            config.project,
            config.sources,
            lambda text: self.emit(Notice(text)),
            self.discovered_resources,
        )
        skills = resources.skills.values() if "read" in self.tools.active else ()
        self._system_prompt = build_system_prompt(
            config.cwd, config.project, skills, config.instructions
        )
        self.resources = resources

    async def reload(self) -> None:
        """Reload the trust decision, settings, extensions and resources."""

        async def reload_resources() -> None:
            project = self.config.project
            # First, so that an invalid policy raises before anything has changed.
            self.policy.load_settings(load_project(project.directory, project.trust_override))
            project.reload()
            self.load_resources()
            await self.hooks.reload(None)

        await self.run_operation(reload_resources)

    def subscribe(self, listener: Listener, include_deltas: bool = True) -> Callable[[], None]:
        """Call `listener` with the startup events and every later event.

        Return a function that unsubscribes it.
        """
        self._listeners = [*self._listeners, listener]
        if include_deltas:
            self._delta_listeners = [*self._delta_listeners, listener]
        for event in self._startup_events:
            listener(event)

        def unsubscribe() -> None:
            self._listeners = [other for other in self._listeners if other is not listener]
            self._delta_listeners = [
                other for other in self._delta_listeners if other is not listener
            ]

        return unsubscribe

    def emit(self, event: Event) -> None:
        if isinstance(event, SessionSwitched) and event.reason != "tree":
            self.policy.grants.clear()
        listeners = self._delta_listeners if isinstance(event, MessageUpdate) else self._listeners
        for listener in listeners:
            listener(event)

    async def ask[R](self, request: Request[R]) -> R:
        """Send `request` to the session actor and return its response."""
        return await self._session_mailbox.ask(request, _ASK_TIMEOUT_SECONDS)

    def post[R](self, request: Request[R]) -> Future[R]:
        """Enqueue `request` for the session actor from synchronous code, such as a listener."""
        return self._session_mailbox.post(request)

    async def ask_and_wait[R](self, request: Request[Future[R]]) -> R:
        """Start the operation `request` and return its result."""
        return await (await self.ask(request)).wait()

    async def send(
        self, messages: Sequence[Message], if_busy: requests.IfBusy = "refuse"
    ) -> Future[AssistantMessage]:
        """Start a turn or join the running one, and return the future of its last reply.

        If the running turn fails or is aborted, `messages` are still saved for the next turn.
        """
        with self.hold_activity():
            messages = [
                await resize_message_images(message, self.config.project) for message in messages
            ]
            return await self.ask(requests.Prompt(messages, if_busy))

    async def prompt(self, *messages: Message) -> AssistantMessage:
        return await (await self.send(messages)).wait()

    async def resume_turn(self) -> AssistantMessage:
        """Request a reply with no new message, as after a failure or an abort."""
        valid_messages = (
            message
            for message in reversed(self.session_state.messages)
            if not (isinstance(message, AssistantMessage) and message.failed)
        )
        last_message = next(valid_messages, None)
        if last_message is None or (
            isinstance(last_message, AssistantMessage) and not last_message.calls
        ):
            raise TravisError(
                ErrorCode.INVALID_REQUEST, "There is no unfinished turn to continue. Send a prompt."
            )
        return await self.prompt()

    async def steer(self, message: Message, is_follow_up: bool = False) -> bool:
        """Queue `message` for the running turn. Return False if the session is idle."""
        return await self.ask(requests.Steer(message, is_follow_up))

    async def append_message(self, message: Message) -> None:
        """Add a message that needs no reply. A running turn saves it between its steps."""
        await self.ask(requests.AppendMessage(message))

    async def append_entry(self, entry_type: str, *, sync: bool = False, **fields: Any) -> Entry:
        """Append an entry that the model does not see. With `sync`, wait until it is on disk."""
        return await self.ask(requests.AppendEntry(entry_type, fields, sync))

    async def reconfigure(self, change: requests.ModelChange) -> None:
        """Change the model, thinking level or parameters. Raise `busy_session` during a turn."""
        await self.ask_and_wait(requests.Reconfigure(change))

    async def compact(self, focus: str | None = None, deep: bool = False) -> CompactionResult:
        return cast(CompactionResult, await self.ask_and_wait(requests.Compact(focus, deep)))

    async def run_operation[T](self, operation: Callable[[], Awaitable[T]]) -> T:
        """Run `operation` while no turn runs. Raise `busy_session` if one does.

        `abort` cancels it.
        """
        return cast(T, await self.ask_and_wait(requests.RunExclusive(operation)))

    async def send_side_request(
        self, purpose: str, route: Route, system_prompt: str, text: str
    ) -> AssistantMessage:
        """Return the model's reply to `text`, which stays out of the history."""
        return await self._model.send_side_request(
            purpose, route, system_prompt, text, self.record_side_request
        )

    def record_side_request(self, event: SideRequest) -> None:
        """Add the cost of a request outside the history to the session."""
        self.post(requests.RecordSideRequest(event))

    async def abort(self) -> bool:
        """Abort the running turn or operation. Return whether there was one."""
        return await self.ask(requests.Abort())

    @property
    def is_busy(self) -> bool:
        """Whether a turn or an operation is running."""
        return self._activity.is_busy

    @property
    def is_turn_running(self) -> bool:
        return self._activity.is_turn_running

    async def abort_and_wait(self) -> None:
        """Abort the running turn or operation, and wait until it has ended."""
        while await self.abort() and self.is_busy:
            await self._activity.wait_for_release()

    async def wait_until_not_busy(self) -> None:
        """Wait until no turn or operation runs, ignoring `hold_activity` blocks."""
        while self.is_busy:
            await self._activity.wait_for_release()

    def hold_activity(self) -> AbstractContextManager[None]:
        """Return a context that blocks `wait_until_idle`, for work that may start a turn."""
        return self._activity.hold()

    async def wait_until_idle(self) -> AssistantMessage | None:
        """Wait until nothing runs or holds the activity. Return the last turn's reply, if any."""
        await self._activity.wait_until_idle()
        return await reply.wait() if (reply := self._activity.last_reply) else None

    def close(self) -> None:
        """Close the session log. Call this after `tree` has stopped."""
        self._state.log.close()

    def _report_crash(self, crash: CrashReport) -> None:
        self.emit(ActorCrashed(crash.child_id, redact_all_secrets(repr(crash.error))))


@contextmanager
def build_agent(config: AgentConfig) -> Iterator[Agent]:
    """Yield an agent with its session open. The caller runs `agent.tree`."""
    with open_session_log(config.session_path, config.cwd) as log:
        agent = Agent(config, log)
        try:
            yield agent
        finally:
            agent.close()


@asynccontextmanager
async def open_agent(config: AgentConfig) -> AsyncIterator[Agent]:
    """Yield a running agent."""
    with build_agent(config) as agent:
        async with run_supervisor(agent.tree):
            yield agent
