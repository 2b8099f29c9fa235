"""The feature for background commands: the `process` and `tmux` tools and session artifacts.

Both tools are disabled until they are needed, which keeps their schemas out of the prompt.
"""

from travis.actors.agent import Agent, AgentConfig
from travis.actors.guards.pending_work import register_pending_work_reminder
from travis.actors.hooks import TurnSetup
from travis.actors.tools.base import ALL_EFFECTS, define_tool
from travis.actors.tools.process import PROCESS_TOOL
from travis.actors.tools.tmux_arguments import TmuxArguments
from travis.actors.types.messages import Message, ToolResultMessage, UserMessage, extract_text
lazy from travis.actors.commands.processes import PROCESS_COMMANDS
lazy from travis.actors.tools.tmux import run_tmux_tool


def register_feature(config: AgentConfig) -> AgentConfig:
    tmux_tool = define_tool(
        "tmux",
        TmuxArguments,
        lambda *call_args: run_tmux_tool(*call_args),
        ALL_EFFECTS,
        is_sequential=True,
    )
    return config.extend_lists(
        tools=[PROCESS_TOOL, tmux_tool],
        disabled_tools=["process", "tmux"],
        attachments=[attach_process_tools],
        commands=[lambda: PROCESS_COMMANDS],
    )


def attach_process_tools(agent: Agent) -> None:
    session_state, processes = agent.session_state, agent.workspace.processes

    def enable_tmux() -> None:
        # tmux must not bypass a disabled `bash` tool, and nobody would stop a worker's sessions.
        if "bash" in session_state.active_tools and not (
            processes.sandbox or session_state.unattended
        ):
            agent.tools.enable(["tmux"])

    def on_background_job() -> None:
        agent.tools.enable(["process"])
        enable_tmux()

    async def enable_tmux_if_used(turn_setup: TurnSetup) -> TurnSetup:
        if any(
            isinstance(m, ToolResultMessage) and m.tool_name == "tmux"
            for m in session_state.messages
        ):
            enable_tmux()
        return turn_setup

    async def enable_tmux_if_mentioned(message: Message) -> Message:
        if isinstance(message, UserMessage) and "tmux" in extract_text(message.content).lower():
            enable_tmux()
        return message

    def get_uncollected_jobs() -> dict[str, str]:
        return {
            id: job.format_summary()
            for id, job in processes.background_jobs.items()
            if not job.result_collected
        }

    agent.workspace.artifact_scope.get_session_log = lambda: session_state.log
    if "process" in agent.tools.registered:
        processes.session_state, processes.on_background_job = session_state, on_background_job
        register_pending_work_reminder(
            agent,
            get_uncollected_jobs,
            "Use `process` to wait for it. It is killed when you stop.",
            unattended=agent.config.unattended,
            has_ui=agent.config.screen.has_ui,
        )
    agent.hooks.turn_setup.append(enable_tmux_if_used)
    agent.hooks.message.append(enable_tmux_if_mentioned)
