"""The base class of subagent backends."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from pathlib import Path

import trio

from travis.actors import artifacts
from travis.actors.agent import Agent
from travis.actors.subagents.records import SubagentRecord, SubagentRequest
from travis.actors.subagents.roles import Role
from travis.actors.tools.base import Tool
from travis.actors.tools.read import require_file
from travis.actors.types.events import SideRequest
from travis.error_codes import ErrorCode
from travis.errors import TravisError
from travis.redact import redact_registered_secrets
from travis.text import replace_surrogates
lazy from travis.actors.subagents.output_schema import build_answer_instructions, validate_answer

PromptFunction = Callable[[str], Awaitable[str]]
_MAX_ARTIFACT_FILES = 20
_INSTRUCTIONS_TEMPLATE = """You are a subagent with the role `{name}`. {description}
Another agent gave you this task, and sees only your last message. Nobody can answer a question.
Others may be working in this directory, so change only what the task names, and never commit or \
reset.
End with what you found or changed, how you checked it, and what you could not do."""


class Subagent(ABC):
    def __init__(
        self,
        parent: Agent,
        request: SubagentRequest,
        role: Role,
        tools: list[Tool],
        record: SubagentRecord,
    ) -> None:
        self.parent, self.request, self.role, self.tools = parent, request, role, tools
        self.record = record
        self.prepare()

    @abstractmethod
    def prepare(self) -> None:
        """Raise `TravisError` if this backend cannot run the request."""

    @abstractmethod
    def open_session(self) -> AbstractAsyncContextManager[PromptFunction]:
        """Yield a function that sends a prompt and raises on failure. Exiting stops everything."""

    def steer(self, text: str) -> None:
        raise TravisError(
            ErrorCode.INVALID_REQUEST, f"A {self.record.backend} subagent cannot be steered."
        )

    def build_instructions(self) -> str:
        definition = self.role.definition
        parts = [
            _INSTRUCTIONS_TEMPLATE.format(name=definition.name, description=definition.description)
        ]
        if definition.result_schema is not None:
            parts.append(
                build_answer_instructions(
                    definition.result_schema, definition.artifact_policy != "none"
                )
            )
        return "\n\n".join([*parts, self.role.context_text]).strip()

    def record_usage(self, side_request: SideRequest) -> None:
        self.record.usage.add(side_request.usage)
        self.parent.record_side_request(side_request)

    def record_response(self, text: str) -> None:
        self.record.summary = self.record.final_response = redact_registered_secrets(
            replace_surrogates(text)
        ).strip()

    async def run_task(self) -> None:
        request, definition = self.request, self.role.definition
        context = f"\n\n<context>\n{request.context}\n</context>" if request.context else ""
        async with self.open_session() as send_prompt:
            self.record_response(await send_prompt(request.goal + context))
            declared_paths = (
                []
                if definition.result_schema is None
                else await self._validate_structured_answer(send_prompt)
            )
        for path_text in (
            declared_paths[:_MAX_ARTIFACT_FILES] if definition.artifact_policy != "none" else ()
        ):
            await self._save_artifact(path_text, self._read_file_chunks(path_text))
        if definition.artifact_policy == "declared_and_trace":
            await self._save_artifact(
                "its trace", iter(["\n".join(self.record.tool_trace).encode()])
            )

    async def _validate_structured_answer(self, send_prompt: PromptFunction) -> list[str]:
        """Validate the answer, allowing one retry. Return the artifact paths that it declares."""
        record, schema = self.record, self.role.definition.result_schema
        assert schema is not None
        for can_retry in (True, False):
            answer, record.validation_errors = await trio.to_thread.run_sync(
                validate_answer, record.final_response, schema, abandon_on_cancel=True
            )
            if answer:
                record.summary, record.structured_output = answer.summary, answer.output
                return answer.artifacts or []
            if can_retry:
                error_text = "\n".join(record.validation_errors)
                self.record_response(
                    await send_prompt(f"That answer is invalid. Correct it.\n{error_text}")
                )
        raise TravisError(
            ErrorCode.INVALID_RESULT, "The answer does not match the role's resultSchema."
        )

    def _read_file_chunks(self, path_text: str) -> Iterator[bytes]:
        workspace = self.parent.workspace
        path: Path = workspace.resolve_path(path_text).resolve()
        if not path.is_relative_to(workspace.cwd.resolve()):
            raise TravisError(ErrorCode.INVALID_RESULT, "The path is outside the workspace.")
        require_file(path)
        with path.open("rb") as file:
            yield from iter(lambda: file.read(2**18), b"")

    async def _save_artifact(self, name: str, chunks: Iterator[bytes]) -> None:
        try:
            self.record.artifacts.append(
                await artifacts.save_artifact(self.parent.workspace, chunks, "subagent")
            )
        except TravisError as error:
            self.record.errors.append(f"Not kept as an artifact: {name[:200]}. {error}")
