"""Render inline Markdown: emphasis, code spans and links."""

import re

from markdown_it import MarkdownIt

from travis.ui.terminal.styled_text import Row, Span

_PARSER = MarkdownIt("commonmark", {"html": False}).enable("strikethrough")
_MARKUP_PATTERN = re.compile(r"[*_`\[<\\&~]")
_EMPHASIS_ATTRIBUTES = {"strong_open": "bold", "em_open": "italic"}
_URL_PATTERN = re.compile(r"""(https?://[!#-;=?-~]*[\w/#=])""", re.ASCII)
_CLICKABLE_URL_PATTERN = re.compile(r"(https?|mailto):\S+")


def render_inline(text: str, style: str = "text") -> Row:
    if not _MARKUP_PATTERN.search(text):
        return tuple(_linkify_urls(text, style))
    spans, styles, links = list[Span](), [style], []
    for token in _PARSER.parseInline(text)[0].children or ():
        attributes = styles[-1].partition(" ")[2]
        url = str(token.attrs.get("href") or token.attrs.get("src") or "")
        if token.type in _EMPHASIS_ATTRIBUTES:
            styles.append(f"{styles[-1]} {_EMPHASIS_ATTRIBUTES[token.type]}")
        elif token.type == "s_open":
            styles.append(f"dim {attributes}")
            spans.append(("dim", "~"))
        elif token.type == "link_open":
            links.append((url, len(spans)))
            styles.append(f"{_build_link_style(url)} {attributes}")
        elif token.type == "link_close":
            url, first_span_index = links.pop()
            spans += _render_link_target(url, "".join(text for _, text in spans[first_span_index:]))
        elif token.type == "image":
            spans += [
                (_build_link_style(url), token.content or "image"),
                *_render_link_target(url, ""),
            ]
        elif token.type == "code_inline":
            spans.append((f"mdCode {attributes}", token.content))
        elif links or token.type == "s_close":
            spans.append((styles[-1], "~" if token.type == "s_close" else token.content))
        else:
            spans += _linkify_urls(token.content, styles[-1])
        if token.nesting < 0:
            styles.pop()
    return tuple(span for span in spans if span[1])


def _linkify_urls(text: str, style: str) -> list[Span]:
    """Style bare URLs as hyperlinks, so that they stay clickable when a row wraps."""
    parts = enumerate(_URL_PATTERN.split(text))
    return [
        (_build_link_style(part) if index % 2 else style, part) for index, part in parts if part
    ]


def _build_link_style(url: str) -> str:
    is_clickable = _CLICKABLE_URL_PATTERN.fullmatch(url)
    return f"mdLink underline link={url}" if is_clickable else "mdLink underline"


def _render_link_target(url: str, label: str) -> list[Span]:
    """Show `url` unless it equals `label`, because a model's label may be misleading."""
    display_url = url.removeprefix("mailto:")
    return [("mdLinkUrl", f" ({display_url})")] if display_url not in ("", label) else []
