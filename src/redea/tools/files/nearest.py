"""When the text that an edit or a patch quotes is not in the file, shows the model the closest."""

import re
from collections import Counter
from difflib import SequenceMatcher, get_close_matches

from redea.tools.files.text import split_lines

_HINT_LINES = 24
_HINT_WIDTH = 240


def nearest_text_hint(text: str, wanted: str) -> str:
    """Show the model what the file has in place of the text that it could not find."""
    lines, sought = split_lines(text), split_lines(wanted.strip("\n"))
    if sought and all(re.match(r" *\d+\t", line) for line in sought):
        return "Leave out the line numbers that `read` adds."
    start = _best_start([_squeezed(line) for line in lines], [_squeezed(line) for line in sought])
    if start is None:
        return "Nothing in the file is close. Read it again."
    window = lines[start : start + len(sought)]
    if len(sought) == 1:
        return _hint(window, start, 0, sought[0])
    for index, (have, want) in enumerate(zip(window, sought, strict=False)):
        # The text may begin and end in the middle of a line.
        begins = index == 0 and have.endswith(want)
        ends = index == len(sought) - 1 and have.startswith(want)
        if not (have == want or begins or ends):
            return _hint(window, start, index, want)
    return _hint(window, start, 0, None)


def _squeezed(line: str) -> str:
    return "".join(line.split()).lower()


def _best_start(lines: list[str], sought: list[str]) -> int | None:
    """Return the line at which the sought text most likely begins, or None if nothing is close.

    Each line that both texts have votes for a start, with its length as the weight.
    """
    places: dict[str, list[int]] = {line: [] for line in sought if line}
    for number, line in enumerate(lines):
        if line in places and len(places[line]) < 50:
            places[line].append(number)
    votes: Counter[int] = Counter()
    for index, line in enumerate(sought[:200]):
        for number in places.get(line, ()):
            votes[max(0, number - index)] += len(line)
    longest = max(sought, key=len, default="")
    if votes and votes.most_common(1)[0][1] * 3 >= len(longest):
        return votes.most_common(1)[0][0]
    similar = _similar(lines, longest[:_HINT_WIDTH]) if longest else None
    return None if similar is None else max(0, similar - sought.index(longest))


def _similar(lines: list[str], sought: str) -> int | None:
    """Return the index of the line that is most like `sought`, or None if none is close."""
    for number, line in enumerate(lines):
        if sought in line:
            return number
    pieces = {sought[at : at + 3] for at in range(0, len(sought), 2 + len(sought) // 16)}
    heads = [line[:_HINT_WIDTH] for line in lines]
    likely = sorted(set(heads), key=lambda line: (-sum(p in line for p in pieces), line))[:20]
    close = get_close_matches(sought, likely, 1, 0.5)
    return heads.index(close[0]) if close else None


def _hint(window: list[str], start: int, index: int, want: str | None) -> str:
    """Show the file's lines from `start`, and how the one at `index` differs from `want`."""
    first = max(0, index - _HINT_LINES // 2)
    report = ["The nearest text:"]
    for number, line in enumerate(window[first : first + _HINT_LINES], start + first + 1):
        report.append(f"{number}\t{line[:_HINT_WIDTH]}")
    if want is None:
        return "\n".join([*report, "It differs in the line breaks before or after it."])
    have = window[index]
    if len(have) > _HINT_WIDTH or len(want) > _HINT_WIDTH:
        same = SequenceMatcher(None, have[:100_000], want[:2000]).find_longest_match()
        skip = max(0, same.size - _HINT_WIDTH // 2)
        have, want = have[same.a + skip :], want[same.b + skip :]
    report += [
        f"Line {start + index + 1} differs:",
        f"  file:  {_visible(have[:_HINT_WIDTH], want)}",
        f"  yours: {_visible(want[:_HINT_WIDTH], have)}",
    ]
    return "\n".join(report)


def _visible(line: str, other: str) -> str:
    """Quote a line, escaping white space and characters that may only look like the other's."""
    return repr(line) if set(line) <= set(other) else ascii(line)
