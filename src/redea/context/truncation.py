"""Shortens text for the model, and notices when a server has shortened the prompt by itself."""

from redea.session.history import BYTES_PER_TOKEN, History

_HANDLE_BYTES = 90  # the room for a note on how to get what was cut, without its path


def clip(text: str, budget: int, handle: str = "") -> str:
    """Shorten text to about `budget` bytes: a third from its start and two thirds from its end.

    A note replaces the middle. `handle` is added to it, to say how to get the rest.
    """
    if len(text) * 4 <= budget or len(data := text.encode()) <= budget:
        return text
    head, tail = _ends(data, budget - len(handle))
    return _joined(data, head, tail, handle)


def fit(text: str, budget: int, seq: int, file: str = "") -> str:
    """Clip the text of event `seq`, with a note on where the cut begins and how to get the rest.

    `file` is where the sandbox has all of it, if it does.
    """
    if clip(text, budget) is text:
        return text
    head, tail = _ends(data := text.encode(), budget - _HANDLE_BYTES - len(file))
    handle = f"recall(id={seq}, offset={len(head.decode(errors='ignore'))}) has them"
    if file:
        line = data.count(b"\n", 0, len(head) + 1) + 1
        handle += f", and so does {file} from line {line} on"
    return _joined(data, head, tail, handle)


def _ends(data: bytes, budget: int) -> tuple[bytes, bytes]:
    room = max(budget - 40, 0)
    head, tail = data[: room // 3], data[len(data) - room * 2 // 3 :]
    # End on whole lines, unless that would waste much of the room.
    if (end := head.rfind(b"\n")) > len(head) * 3 // 4:
        head = head[:end]
    if 0 <= (start := tail.find(b"\n")) < len(tail) // 4:
        tail = tail[start + 1 :]
    return head, tail


def _joined(data: bytes, head: bytes, tail: bytes, handle: str) -> str:
    gap = f"{len(data) - len(head) - len(tail):,} bytes cut{f': {handle}' if handle else ''}"
    return f"{head.decode(errors='ignore')}\n[… {gap} …]\n{tail.decode(errors='ignore')}"


def truncation_warning(history: History, reported: int, remedy: str) -> str | None:
    """Return a warning if the server seems to have dropped part of the prompt.

    `reported` is its count of tokens for the history that was just sent. Tokenisers differ too much
    for a low count alone to prove anything. It must also have stopped growing, or sit just under a
    power of two, where servers put their limits.
    """
    weight = history.fixed + history.weight
    sent = weight // BYTES_PER_TOKEN
    if reported < 500 or reported > sent * 0.75:
        return None
    stalled = weight > history.counted_weight + 2000 and reported <= history.counted
    ceiling = 1 << (reported - 1).bit_length()
    if not stalled and not (reported >= ceiling * 0.99 and reported < sent * 0.6):
        return None
    return (
        f"About {sent:,} tokens were sent, but the server counted {reported:,}: it seems to "
        f"truncate the prompt silently. {remedy or 'Raise its context length.'} "
        f"To live within it instead, pass --set context.window={max(reported, 1000)}."
    )
