"""A program that turns a page into Markdown. `parser_process` runs it."""

import sys

import msgspec
from html_to_markdown import ConversionOptions, PreprocessingOptions, convert

from redea.tools.parser_process import give_up_rights

_NOT_CONTENT = ["svg", "button", "nav", "[role=navigation]", "[role=search]"]

if __name__ == "__main__":
    html, url = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=tuple[str, str])
    options = ConversionOptions(
        base_url=url,
        extract_metadata=False,
        compact_tables=True,
        sup_symbol="^",
        sub_symbol="~",
        hidden_content="reachable",  # such as the other tabs of an example
        inline_data_media="alt_text_only",
        exclude_selectors=_NOT_CONTENT,
        # Its own choice would also drop a title in a <header>, and a page that is one large form.
        preprocessing=PreprocessingOptions(remove_navigation=False, remove_forms=False),
    )
    give_up_rights()
    result = convert(html, options)
    parts = [result.content or "", *(f"[{warning.message}]" for warning in result.warnings[:5])]
    sys.stdout.buffer.write(msgspec.msgpack.encode("\n".join(parts)))
