"""Separate the <think> element that local servers leave at the start of a reply's text."""

from typing import Literal

OPENING_TAG, CLOSING_TAG = "<think>", "</think>"
type Segment = tuple[Literal["text", "thinking"], str]


class InlineThinkingParser:
    """A tag may be split across chunks, so text that may be the start of one is buffered."""

    def __init__(self) -> None:
        self._state: Literal["start", "thinking", "closed", "text"] = "start"
        self._buffer = ""

    def feed(self, chunk: str) -> list[Segment]:
        text, self._buffer, segments = self._buffer + chunk, "", list[Segment]()
        if self._state == "start":
            if text.lstrip().startswith(OPENING_TAG):
                self._state, text = "thinking", text.lstrip().removeprefix(OPENING_TAG)
            elif OPENING_TAG.startswith(text.lstrip()):
                self._buffer = text
                return []
        if self._state == "thinking":
            thinking, closing_tag, text = text.partition(CLOSING_TAG)
            if closing_tag:
                self._state = "closed"
            elif (index := thinking.rfind("<")) >= 0 and CLOSING_TAG.startswith(thinking[index:]):
                thinking, self._buffer = thinking[:index], thinking[index:]
            if thinking:
                segments.append(("thinking", thinking))
        if text := text.lstrip() if self._state == "closed" else text:
            self._state = "text"
            segments.append(("text", text))
        return segments

    def flush(self) -> list[Segment]:
        """Return the buffered text, at the end of the reply or before a tool call."""
        text, self._buffer = self._buffer, ""
        if not text:
            return []
        if self._state == "thinking":
            return [("thinking", text)]
        self._state = "text"
        return [("text", text)]
