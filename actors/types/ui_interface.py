"""The UI that the agent and its extensions use. The base class `Screen` is headless.

The chat subclasses it. Every method is called on the trio thread. Text is never parsed as markup.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol, runtime_checkable

from travis.actors.types.messages import CustomMessage
from travis.callbacks import ignore


@runtime_checkable
class Component(Protocol):
    """A custom widget. If it has `handle_input(data)`, it receives raw terminal input."""

    def render(self, width: int) -> Sequence[str]: ...


Content = str | Sequence[str] | Component | None  # None removes the content
Unregister = Callable[[], None]
# Maps the text before the cursor to replacements for the token being typed.
Completer = Callable[[str], Sequence[str]]
# Maps raw terminal input to the input to process instead; "" discards it.
InputFilter = Callable[[str], str]
Renderer = Callable[[CustomMessage], Content]  # returns None for the default rendering


class Screen:
    has_ui = False

    # Dialogs are queued, and close if their task is cancelled. A dismissed dialog returns None.

    async def select(self, title: str, options: Sequence[str]) -> str | None:
        """Return the selected option. Lines of `title` after the first are shown as details."""
        return None

    async def confirm(self, title: str, message: str = "") -> bool:
        return False

    async def input(self, title: str, placeholder: str = "") -> str | None:
        return None

    async def editor(self, title: str, prefill: str = "") -> str | None:
        return None

    async def custom(self, factory: Callable[[Callable[[object], None]], Component]) -> object:
        """Show `factory(done)` until it calls `done(result)`."""
        return None

    def notify(self, message: str, level: str = "info") -> None:
        """`level` is info, warning or error."""

    def request_redraw(self) -> None:
        """Schedule a redraw."""

    def set_status(self, key: str, text: str | None, working: bool = False) -> None:
        """Show `text` in the footer under `key`, or remove it if `text` is None."""

    def set_working_message(self, message: str | None) -> None:
        """Set the label of the spinner that is shown during a turn."""

    def set_working_visible(self, visible: bool) -> None: ...

    def set_working_indicator(self, frames: Sequence[str] | None) -> None: ...

    def set_hidden_thinking_label(self, label: str | None) -> None: ...

    def set_title(self, title: str) -> None: ...

    def set_widget(self, key: str, content: Content, below: bool = False) -> None:
        """Show `content` above the editor, or under it if `below`."""

    def set_header(self, content: Content) -> None: ...

    def set_footer(self, content: Content) -> None: ...

    def get_editor_text(self) -> str:
        return ""

    def set_editor_text(self, text: str) -> None: ...

    def paste_to_editor(self, text: str) -> None: ...

    def set_theme(self, name: str) -> bool:
        """Apply the theme `name` without saving the choice. Return whether it exists."""
        return False

    def add_autocomplete_provider(self, provider: Completer) -> Unregister:
        return ignore

    def on_terminal_input(self, listener: InputFilter) -> Unregister:
        return ignore

    def register_shortcut(
        self, key: str, handler: Callable[[], Awaitable[object]], description: str = ""
    ) -> Unregister:
        """Bind `key`, such as `ctrl+r`. A key that the editor uses is rejected with a warning."""
        return ignore

    def register_message_renderer(self, custom_type: str, renderer: Renderer) -> Unregister:
        return ignore
