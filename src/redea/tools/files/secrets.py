"""Keeps a file's secrets intact while the model, which sees only their marks, changes the file."""

import re
from bisect import bisect_left

from redea.redaction.marks import LIKE_A_MARK
from redea.tools.contract import Context, Refused


class FileSecrets:
    """The secrets in one file, which the model knows only by their redaction marks."""

    def __init__(self, ctx: Context, text: str) -> None:
        self._ctx, self._text = ctx, text
        self._spans = ctx.redactor.marks(text)
        self._values = {mark: text[start:end] for start, end, mark in self._spans}

    def restore(self, text: str) -> str:
        """Replace each mark with its secret, but for those that the file has as plain text."""
        return self._ctx.restore(re.sub(LIKE_A_MARK, self._in_this_file, text))

    def cuts(self, offset: int) -> bool:
        """Return whether the offset lies inside a secret."""
        index = bisect_left(self._spans, (offset,))
        return index > 0 and offset < self._spans[index - 1][1]

    def check(self, after: str) -> None:
        """Refuse new content in which something like `[REDACTED]` has replaced a secret.

        If the change puts a secret where it would not be redacted, it is restored from its mark,
        which makes the redactor hide it in more places from here on.
        """
        if self._values:
            shown_before, shown_after = map(self._ctx.redactor.text, (self._text, after))
            for mark, value in self._values.items():
                if shown_after.count(value) > shown_before.count(value):
                    self._ctx.restore(mark)
        pattern = r"(?i)[\[<]redacted[^\]>\n]{0,80}[\]>]?"
        known = set(re.findall(pattern, self._text))
        added = [mark for mark in re.findall(pattern, after) if mark not in known]
        for mark, value in self._values.items() if added else ():
            if after.count(value) < self._text.count(value):
                raise Refused(
                    f"This would put {added[0]} in the place of a real secret. "
                    f"To keep the secret, write its mark exactly: {mark}"
                )

    def _in_this_file(self, found: re.Match[str]) -> str:
        if (mark := found[0]) not in self._text:
            return self._values.get(mark, mark)
        if mark in self._values:
            raise Refused(
                f"{mark} stands for more than one text in this file. "
                "Edit the text around it, leaving the mark itself out."
            )
        return mark.replace("[", "[literal:", 1)
