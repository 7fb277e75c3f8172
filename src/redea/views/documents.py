"""Transcripts as Markdown and as HTML. Nothing that a user, a model or a tool wrote is markup."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from redea.text import fenced, safe
from redea.views.transcript import Tone

_SPEAKERS = {"user_message": "User", "assistant_message": "Assistant"}
_STYLE = """
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }
body { max-width: 56rem; margin: 2rem auto; padding: 0 1rem }
article { display: grid; grid-template-columns: 3.5rem minmax(0, 1fr); margin: .4rem 0 }
article > a { color: GrayText; font-size: .8rem; text-decoration: none }
pre { margin: 0; white-space: pre-wrap; overflow-wrap: anywhere; font-size: .85rem }
.user pre, .plain pre { font: inherit; margin: .4rem 0 }
.user pre { padding: .5rem .8rem; border-radius: .4rem; background: #8882 }
.call { font-weight: 600 } .quiet, summary { color: GrayText }
.warning { color: #b7791f } .bad { color: #e53e3e }
summary { cursor: pointer; font-size: .85rem }
"""
_FOLD_FROM_LINES = 12


class Paragraph(NamedTuple):
    seq: int
    kind: str
    tone: Tone
    text: str


class Chapter(NamedTuple):
    """One session's transcript. A document has the session first, and then its subagents."""

    session: str
    paragraphs: Sequence[Paragraph]


def markdown(chapters: Sequence[Chapter]) -> str:
    parts = []
    for number, chapter in enumerate(chapters):
        parts.append(f"# {'Subagent' if number else 'Session'} `{chapter.session}`")
        rest: list[str] = []
        for paragraph in chapter.paragraphs:
            if speaker := _SPEAKERS.get(paragraph.kind):
                parts += [
                    *_fenced(rest),
                    f"## {speaker} ({paragraph.seq})",
                    *_fenced([paragraph.text]),
                ]
                rest = []
            else:
                rest.append(paragraph.text)
        parts += _fenced(rest)
    return "\n\n".join(parts) + "\n"


def _fenced(texts: list[str]) -> list[str]:
    return [fenced(safe("\n".join(texts)), "text")] if texts else []


def html(chapters: Sequence[Chapter]) -> str:
    parts = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta http-equiv="Content-Security-Policy"'
        " content=\"default-src 'none'; style-src 'unsafe-inline'\">",
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>Session {escape(chapters[0].session)}</title>\n<style>{_STYLE}</style>\n<body>",
    ]
    for number, chapter in enumerate(chapters):
        parts.append(f"<h1>{'Subagent' if number else 'Session'} {escape(chapter.session)}</h1>")
        parts += (
            _article(paragraph, f"e{number}-{paragraph.seq}") for paragraph in chapter.paragraphs
        )
    return "\n".join([*parts, "</body>\n</html>\n"])


def _article(paragraph: Paragraph, anchor: str) -> str:
    body = f"<pre>{escape(safe(paragraph.text))}</pre>"
    if (
        paragraph.kind == "tool_result"
        and (lines := paragraph.text.count("\n") + 1) > _FOLD_FROM_LINES
    ):
        body = f"<details><summary>{lines:,} lines</summary>{body}</details>"
    link = f'<a href="#{anchor}">{paragraph.seq}</a>'
    return f'<article id="{anchor}" class="{paragraph.tone}">{link}{body}</article>'
