"""A program that turns a page into Markdown. `parser_process` runs it."""

import sys

import msgspec
from html_to_markdown import ConversionOptions, PreprocessingOptions, convert

from redea.tools.parser_process import give_up_rights

if __name__ == "__main__":
    html, url = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=tuple[str, str])
    options = ConversionOptions(
        base_url=url,
        extract_metadata=False,
        compact_tables=True,
        exclude_selectors=["svg"],
        preprocessing=PreprocessingOptions(remove_forms=False),  # some pages are one large form
    )
    give_up_rights()
    result = convert(html, options)
    parts = [result.content or "", *(f"[{warning.message}]" for warning in result.warnings[:5])]
    sys.stdout.buffer.write(msgspec.msgpack.encode("\n".join(parts)))
