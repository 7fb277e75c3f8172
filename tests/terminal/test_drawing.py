import random

import pytest

from redea.session.events import ApprovalRequested
from redea.terminal import blocks
from redea.terminal.composer import ranked
from redea.terminal.diffs import diff_rows
from redea.terminal.markup import Highlighter, Markdown, render
from redea.terminal.rows import as_ansi

DOCUMENT = """## Title

Some **bold**, `code` and a [link](https://example.org), with snake_case_name and <b>.

1. First item, which is long enough to need a second row
   - [x] nested

> quoted

| Name | N |
|---|--:|
| a | 10 |

```python
x = '# **not** Markdown'
```
"""


def texts(rows):
    return [row.plain.rstrip() for row in rows]


def streamed(source, width, sizes):
    markdown, rows, tallest, at = Markdown(), [], 0, 0
    while at < len(source):
        rows += markdown.feed(source[at : (at := at + sizes())], width)
        tallest = max(tallest, len(markdown.tail(width)))
    return rows + markdown.close(width), tallest


def test_markdown():
    assert texts(render(DOCUMENT, 50)) == [
        "Title",
        "",
        "Some bold, code and a link (https://example.org),",
        "with snake_case_name and <b>.",
        "",
        "1. First item, which is long enough to need a",
        "   second row",
        "   ☑ nested",
        "",
        "▎ quoted",
        "",
        "Name    N",
        "─────────",
        "a      10",
        "",
        "  x = '# **not** Markdown'",
    ]


def test_how_a_reply_is_cut_into_deltas_makes_no_difference():
    chance = random.Random(1)
    source = DOCUMENT.replace("\n", "\r\n") + "- " + "word **two words** `a b` " * 60
    whole = as_ansi(render(source + "\n", 50), colour=True)
    rows, _ = streamed(source, 50, lambda: chance.randint(1, 30))
    assert as_ansi(rows, colour=True) == whole


@pytest.mark.parametrize(
    "source",
    ["word " * 2000, "字" * 5000, "```\n" + "x" * 9000, "` " + "y " * 4000, "| a | b |\n" * 150],
    ids=["paragraph", "wide", "code", "unclosed", "table"],
)
def test_the_tail_stays_short_and_nothing_is_lost(source):
    rows, tallest = streamed(source, 80, lambda: 200)
    assert tallest <= 32 and max(row.cell_len for row in rows) <= 80
    assert [*filter(str.isalpha, "".join(texts(rows)))] == [*filter(str.isalpha, source)]


def test_any_text_can_be_drawn_at_any_width():
    chance = random.Random(2)
    pieces = [*"*_`~[]()|#>-\\\n\n\n \t字\x1b\r\x9b:", "```", "&#27;", "1. ", "word", "|-|"]
    for _ in range(300):
        source = "".join(chance.choices(pieces, k=40))
        rows, _ = streamed(source, chance.choice([8, 30]), lambda: 7)
        assert not set("\x1b\r\x9b\n\t") & set("".join(texts(rows)))


def test_a_string_stays_a_string_over_several_lines():
    colours = Highlighter("python")
    lines = [colours.line(line) for line in ('x = """', "def inside():", '"""', "def outside():")]
    assert {span.style for span in lines[1].spans} == {"green"}
    assert "magenta" in {span.style for span in lines[3].spans}


def test_a_removed_line_is_not_taken_for_a_header():
    patch = "--- a/q.sql\n+++ b/q.sql\n@@ -7,2 +7,2 @@\n--- old\n+++ new\n same\n"
    assert texts(diff_rows(patch, 80)) == ["q.sql", "   7 - -- old", "   7 + ++ new", "   8   same"]


def test_a_request_shows_all_of_a_command_that_looks_like_a_diff():
    command = "--- x; rm a\n+++ y\nindex 1; rm b"
    rows = blocks.request(ApprovalRequested("c", "bash", "bash …", "", preview=command), 80)
    assert texts(rows)[1:] == [f"  │ {line}" for line in command.split("\n")]


def test_completions_prefer_the_start_of_a_name():
    names = dict.fromkeys(["docs/sparse.md", "src/parser.py", "setup.py"], "")
    assert ranked("pars", names) == ["src/parser.py", "docs/sparse.md"]
    assert ranked("srpy", names) == ["src/parser.py"]
    assert ranked("[^\\", names) == []
