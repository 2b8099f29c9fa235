"""Read HTML from stdin and print its text, with the URL after each link."""

import re
import sys
from html.parser import HTMLParser

_HIDDEN_TAGS = ("script", "style", "svg", "template")
_BLOCK_TAG_PATTERN = r"p|div|br|li|tr|pre|h[1-6]|dt|dd|title|section|article|blockquote"


class PageTextParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.chunks: list[str] = []
        self._hidden_depth = self._pre_depth = 0
        self._link_url = ""

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._track_tag(tag, 1)
        if tag == "a":
            self._link_url = dict(attrs).get("href") or ""

    def handle_endtag(self, tag: str) -> None:
        self._track_tag(tag, -1)
        if tag == "a" and self._link_url and not self._link_url.startswith("#"):
            self.handle_data(f" <{self._link_url}>")

    def handle_data(self, data: str) -> None:
        if not self._hidden_depth:
            self.chunks.append(data if self._pre_depth else re.sub(r"\s+", " ", data))

    def _track_tag(self, tag: str, depth_change: int) -> None:
        if tag in _HIDDEN_TAGS:
            self._hidden_depth = max(0, self._hidden_depth + depth_change)
        if tag == "pre":
            self._pre_depth = max(0, self._pre_depth + depth_change)
        if re.fullmatch(_BLOCK_TAG_PATTERN, tag):
            self.chunks.append("\n")
        elif tag in ("td", "th"):
            self.chunks.append(" ")


if __name__ == "__main__":
    page = PageTextParser()
    page.feed(sys.stdin.buffer.read().decode(errors="replace"))
    page.close()
    print("\n".join(line.rstrip() for line in "".join(page.chunks).split("\n") if line.strip()))
