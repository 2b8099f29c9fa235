"""`ctx.ui`: thread-safe access to the screen, which isolates errors in extension code."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import trio

from travis.actors.extensions.registry import Extension
from travis.actors.extensions.thread_bridge import truncate_arguments
from travis.actors.extensions.types import to_mapping
from travis.actors.types.ui_interface import Component, Content, Screen, Unregister
from travis.callbacks import ignore

Options = Mapping[str, Any] | None


class PlainTheme:
    """A theme whose methods return their text unstyled, since the screen shows plain text."""

    def __getattr__(self, name: str) -> Callable[..., str]:
        return lambda *args: str(args[-1])


class _TuiHandle:
    def __init__(self, extension: Extension) -> None:
        self._host = extension.host

    def request_render(self, *args: object) -> None:
        with suppress(trio.RunFinishedError):  # a timer may outlast the screen
            self._host.run_on_trio(self._host.agent.config.screen.request_redraw)


def call_ui_callback(extension: Extension, function: Callable[..., Any], *args: object) -> Any:
    """Call `function` on this thread. If it raises, report that once and return None."""
    try:
        return None if extension.is_stale else function(*truncate_arguments(function, *args))
    except (Exception, SystemExit) as error:
        extension.host.emit_notice(extension.format_error("the screen", error), once=True)
        return None


class _ComponentAdapter:
    def __init__(self, extension: Extension, component: Any) -> None:
        self._extension, self._component = extension, component

    def render(self, width: int) -> Sequence[str]:
        lines = call_ui_callback(self._extension, lambda: _to_lines(self._component.render(width)))
        return lines or []

    def handle_input(self, data: str) -> None:
        call_ui_callback(self._extension, getattr(self._component, "handle_input", ignore), data)


def _to_lines(value: Any) -> list[str]:
    return value.splitlines() if isinstance(value, str) else list(map(str, value))


def to_screen_content(extension: Extension, value: Any) -> Content:
    if callable(value) and not isinstance(value, Component):
        value = call_ui_callback(extension, value, _TuiHandle(extension), PlainTheme(), None)
    if value is None:
        return None
    if isinstance(value, Component):
        return _ComponentAdapter(extension, value)
    return _to_lines(value) if isinstance(value, list | tuple) else str(value)


def _to_optional_text(value: object) -> str | None:
    return None if value is None else str(value)


class ExtensionUi:
    theme = PlainTheme()

    def __init__(self, extension: Extension, screen: Screen) -> None:
        self._extension, self._screen = extension, screen

    def _call_screen(self, function: Callable[..., Any], *args: object) -> Any:
        self._extension.require_active()
        bound_call = partial(function, *args)
        return self._extension.host.run_on_trio(bound_call) if self._screen.has_ui else bound_call()

    def _show_dialog(self, dialog: Callable[..., Awaitable[Any]], *args: object) -> Any:
        self._extension.require_active()
        return (
            self._extension.host.await_on_trio(partial(dialog, *args))
            if self._screen.has_ui
            else None
        )

    def _set_until_reload(
        self, setter: Callable[..., Any], *args: object, reset_args: Sequence[object]
    ) -> None:
        """Call `setter` with `args` now, and with `reset_args` on the next reload."""
        self._call_screen(setter, *args)
        self._register_cleanup((setter.__name__, *reset_args), partial(setter, *reset_args))

    def _register_cleanup(self, key: object, undo: Callable[[], object]) -> None:
        if self._screen.has_ui:
            self._extension.host.ui_cleanups[key] = undo

    def _add_listener(self, subscribe: Callable[[Any], Unregister], listener: object) -> Unregister:
        undo = self._call_screen(subscribe, listener)
        self._register_cleanup(listener, undo)

        def unsubscribe() -> None:
            if self._screen.has_ui and not self._extension.is_stale:
                self._call_screen(self._extension.host.ui_cleanups.pop(listener, ignore))

        return unsubscribe

    def notify(self, message: object, level: str = "info") -> None:
        self._call_screen(self._screen.notify, str(message), level)

    def input(self, title: str, placeholder: str | None = None, options: Options = None) -> Any:
        return self._show_dialog(self._screen.input, str(title), str(placeholder or ""))

    def select(self, title: str, options: Sequence[Any], dialog_options: Options = None) -> Any:
        options_by_label = {str(option): option for option in options}
        return options_by_label.get(
            self._show_dialog(self._screen.select, str(title), list(options_by_label))
        )

    def confirm(self, title: str, message: str = "", options: Options = None) -> bool:
        return bool(self._show_dialog(self._screen.confirm, str(title), str(message)))

    def editor(self, title: str, prefill: str | None = None) -> Any:
        return self._show_dialog(self._screen.editor, str(title), str(prefill or ""))

    def custom(self, factory: Callable[..., Any], options: Options = None) -> Any:
        def build(done: Callable[[object], None]) -> Component:
            def finish(result: object = None) -> None:
                self._call_screen(done, result)

            full_args = (_TuiHandle(self._extension), PlainTheme(), None, finish)
            args = (finish,) if len(truncate_arguments(factory, *full_args)) == 1 else full_args
            if (component := call_ui_callback(self._extension, factory, *args)) is None:
                done(None)
            return _ComponentAdapter(self._extension, component)

        return self._show_dialog(self._screen.custom, build)

    def on_terminal_input(self, handler: Callable[..., Any]) -> Unregister:
        def listener(data: str) -> str:
            result = to_mapping(call_ui_callback(self._extension, handler, data))
            return "" if result.get("consume") else str(result.get("data", data))

        return self._add_listener(self._screen.on_terminal_input, listener)

    def add_autocomplete_provider(self, provider: Callable[..., Any]) -> Unregister:
        def complete(text: str) -> list[str]:
            return (
                call_ui_callback(self._extension, lambda: normalize_completions(provider(text)))
                or []
            )

        return self._add_listener(self._screen.add_autocomplete_provider, complete)

    def set_status(self, key: str, text: object = None, options: Options = None) -> None:
        is_working = to_mapping(options).get("state") == "working"
        self._set_until_reload(
            self._screen.set_status,
            key,
            _to_optional_text(text),
            is_working,
            reset_args=(key, None),
        )

    def set_working_message(self, message: object = None) -> None:
        self._set_until_reload(
            self._screen.set_working_message, _to_optional_text(message), reset_args=[None]
        )

    def set_working_visible(self, visible: bool) -> None:
        self._set_until_reload(self._screen.set_working_visible, bool(visible), reset_args=[True])

    def set_working_indicator(self, options: Options = None) -> None:
        frames = to_mapping(options).get("frames")
        self._set_until_reload(
            self._screen.set_working_indicator, frames and _to_lines(frames), reset_args=[None]
        )

    def set_hidden_thinking_label(self, label: object = None) -> None:
        self._set_until_reload(
            self._screen.set_hidden_thinking_label, _to_optional_text(label), reset_args=[None]
        )

    def set_title(self, title: object) -> None:
        self._call_screen(self._screen.set_title, str(title))

    def set_widget(self, key: str, content: object = None, options: Options = None) -> None:
        is_below_editor = to_mapping(options).get("placement") == "belowEditor"
        screen_content = self._convert_content(content)
        self._set_until_reload(
            self._screen.set_widget,
            key,
            screen_content,
            is_below_editor,
            reset_args=(key, None, is_below_editor),
        )

    def set_header(self, factory: object = None) -> None:
        self._set_until_reload(
            self._screen.set_header, self._convert_content(factory), reset_args=[None]
        )

    def set_footer(self, factory: object = None) -> None:
        self._set_until_reload(
            self._screen.set_footer, self._convert_content(factory), reset_args=[None]
        )

    def _convert_content(self, value: object) -> Content:
        return to_screen_content(self._extension, value) if self._screen.has_ui else None

    def get_editor_text(self) -> str:
        return str(self._call_screen(self._screen.get_editor_text))

    def set_editor_text(self, text: object) -> None:
        self._call_screen(self._screen.set_editor_text, str(text))

    def paste_to_editor(self, text: object) -> None:
        self._call_screen(self._screen.paste_to_editor, str(text))

    def set_theme(self, name: str) -> dict[str, object]:
        if self._call_screen(self._screen.set_theme, str(name)):
            return {"success": True}
        error_message = f"There is no theme {name}" if self._screen.has_ui else "UI not available"
        return {"success": False, "error": error_message}

    setTheme, setStatus = set_theme, set_status


def normalize_completions(items: Any) -> list[str]:
    """Return `items` as strings. Each item is a string or a mapping with the key `value`."""
    return [str(to_mapping(item).get("value", item)) for item in items or ()]
