"""An agent's tools, and which of them are enabled."""

from collections.abc import Iterable

from travis.actors.tools.base import Tool


class ToolRegistry:
    """Configuration that features change and that the session reads before each model request."""

    def __init__(self, tools: Iterable[Tool], disabled_names: Iterable[str] = ()) -> None:
        self.registered = {tool.spec.name: tool for tool in tools}
        self._disabled_names = set(disabled_names)
        self._turn_overrides: dict[str, bool] = {}

    @property
    def active(self) -> dict[str, Tool]:
        """The tools that are sent to the model, by name."""
        return {
            name: tool
            for name, tool in self.registered.items()
            if self._turn_overrides.get(name, name not in self._disabled_names)
        }

    def enable(self, names: Iterable[str]) -> None:
        self._disabled_names.difference_update(names)

    def disable(self, names: Iterable[str]) -> None:
        self._disabled_names.update(names)

    def set_active(self, names: Iterable[str]) -> None:
        """Enable the tools in `names` and disable all others."""
        self._disabled_names = self.registered.keys() - names
        self.clear_turn_overrides()

    def override_for_turn(self, enabled_by_name: dict[str, bool]) -> None:
        """Enable or disable tools until the running turn ends."""
        self._turn_overrides |= enabled_by_name

    def clear_turn_overrides(self) -> None:
        self._turn_overrides = {}
