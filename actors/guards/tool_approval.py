"""The `toolPolicy` setting: which tools may run without the user's approval."""

from collections.abc import Awaitable, Callable, Container, Mapping, Sequence
from typing import Any, Literal
lazy import difflib

import msgspec
import trio

from travis.actors.hooks import ToolUse
from travis.actors.tools.base import ALL_EFFECTS, Effect, Tool, ToolError
from travis.actors.tools.edit import EDIT_TOOL, EditArguments
from travis.actors.types.events import Listener, ToolPolicyDecision
from travis.json_depth import JsonDepthError
from travis.redact import redact_registered_secrets
from travis.settings import Project
from travis.text import replace_surrogates, truncate_to_line

# Called with a question and its choices. Returns the user's choice, or None if it is dismissed.
Approver = Callable[[str, Sequence[str]], Awaitable[str | None]]
ALLOW_ONCE, ALLOW_FOR_SESSION = "allow", "allow for this session"
APPROVAL_CHOICES = ALLOW_ONCE, ALLOW_FOR_SESSION, "deny"
_MODES_BY_STRICTNESS = ("disabled", "audit", "enforce")
_MAX_VALUE_LENGTH = 3000
_DENIAL_MESSAGES = {
    "undeclared_effects": "it declares no effects",
    "approval_unavailable": "it needs approval, and this mode cannot ask the user",
    "approval_cancelled": "the user dismissed the question",
    "approval_denied": "the user denied it",
}


class _ToolPolicySettings(msgspec.Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    mode: Literal["disabled", "audit", "enforce"] | None = None
    auto_allow_effects: list[Effect] | None = None


class DescribedTool(Tool, frozen=True, kw_only=True):
    """A tool whose `describe` returns the fields that an approval shows instead of arguments."""

    describe: Callable[[dict[str, Any]], Awaitable[Mapping[str, Any]]]


class ToolPolicy:
    def __init__(
        self,
        project: Project,
        emit: Listener,
        approver: Approver | None,
        exempt_tools: Container[str],
    ) -> None:
        self.grants: set[tuple[str, frozenset[Effect]]] = set()
        self._emit, self._approver, self._exempt_tools = emit, approver, exempt_tools
        self._approval_lock = trio.Lock()
        self.load_settings(project)

    def load_settings(self, project: Project) -> None:
        """Load the policy of `project`. Project settings can only make the user's stricter."""
        user_settings, project_settings = (
            f.get("toolPolicy", _ToolPolicySettings, _ToolPolicySettings())
            for f in (project.user_settings, project.project_settings)
        )
        self.mode = max(
            user_settings.mode or "audit",
            project_settings.mode or "disabled",
            key=_MODES_BY_STRICTNESS.index,
        )
        user_effects = (
            ["read"]
            if user_settings.auto_allow_effects is None
            else user_settings.auto_allow_effects
        )
        project_effects = (
            ALL_EFFECTS
            if project_settings.auto_allow_effects is None
            else project_settings.auto_allow_effects
        )
        self.allowed_effects = set(user_effects) & set(project_effects)

    async def check_tool_call(self, tool_use: ToolUse) -> ToolUse:
        """Handle the `tool_call` hook. This must follow any handler that changes arguments."""
        reason = self._get_reason_code(tool_use.tool)
        if self.mode == "enforce" and reason == "approval_required":
            async with self._approval_lock:  # a session grant also covers the waiting calls
                reason = await self._request_approval(tool_use)
        allow = self.mode != "enforce" or reason not in _DENIAL_MESSAGES
        self._emit_decision(tool_use.tool, allow, reason)
        if not allow:
            cause = f"{_DENIAL_MESSAGES[reason]} ({reason})"
            raise ToolError(
                f"Not run: the user's toolPolicy forbids {tool_use.call.name}: {cause}."
            )
        return tool_use

    def _emit_decision(self, tool: Tool, allow: bool, reason: str) -> None:
        self._emit(ToolPolicyDecision(tool.spec.name, list(tool.effects), self.mode, allow, reason))

    def _get_reason_code(self, tool: Tool) -> str:
        if self.mode == "disabled":
            return "policy_disabled"
        if not tool.effects:
            return "undeclared_effects"
        exempt_effects = {"read"} if tool.spec.name in self._exempt_tools else set()
        if (self.allowed_effects | exempt_effects).issuperset(tool.effects):
            return "auto_allowed"
        is_granted = (tool.spec.name, frozenset(tool.effects)) in self.grants
        return "session_grant" if is_granted else "approval_required"

    async def _request_approval(self, tool_use: ToolUse) -> str:
        if (reason := self._get_reason_code(tool_use.tool)) != "approval_required":
            return reason
        if self._approver is None:
            return "approval_unavailable"
        try:
            answer = await self._approver(await _format_approval_prompt(tool_use), APPROVAL_CHOICES)
        except trio.Cancelled:
            self._emit_decision(tool_use.tool, False, "approval_cancelled")
            raise
        if answer is None:
            return "approval_cancelled"
        selected_choice = " ".join(answer.split()).casefold()
        if selected_choice == ALLOW_FOR_SESSION:
            self.grants.add((tool_use.tool.spec.name, frozenset(tool_use.tool.effects)))
            return "session_grant"
        return "approval_required" if selected_choice == ALLOW_ONCE else "approval_denied"


async def _format_approval_prompt(tool_use: ToolUse) -> str:
    tool, arguments = tool_use.tool, tool_use.call.arguments
    display_fields = (
        await tool.describe(arguments) if isinstance(tool, DescribedTool) else arguments
    )
    display_fields = _describe_edit_as_diff(arguments) if tool is EDIT_TOOL else display_fields
    lines = [f"Allow {tool.spec.name} ({', '.join(tool.effects)})?"]
    for name, value in display_fields.items():
        text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
        text = redact_registered_secrets(replace_surrogates(text))
        if (omitted_count := len(text) - _MAX_VALUE_LENGTH) > 0:
            text = f"{text[:_MAX_VALUE_LENGTH]}\n[{omitted_count:,} more characters are not shown.]"
        lines.append(f"{truncate_to_line(str(name), 40)}: {text}".replace("\n", "\n  "))
    return "\n".join(lines)


def _describe_edit_as_diff(arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        edit = msgspec.convert(EditArguments.normalize_arguments(arguments), EditArguments)
    except msgspec.MsgspecError, JsonDepthError:
        return arguments
    lines: list[str] = []
    for replacement in edit.edits:
        old_lines, new_lines = replacement.old_text.split("\n"), replacement.new_text.split("\n")
        if lines:
            lines.append("⋮")
        diff_lines = list(difflib.unified_diff(old_lines, new_lines, n=len(old_lines)))
        lines += diff_lines[3:]  # without the file and hunk headers
    return {"path": edit.path, "diff": "\n".join(["", *lines])}
