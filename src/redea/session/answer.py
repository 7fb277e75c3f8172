"""Makes a run's answer when the harness has sent the model on after it had answered.

The model has then given its report already, and what it says last may be only an acknowledgement.
"""

import msgspec
from msgspec import Struct

from redea.session.history import size

# In bytes, which measure what is said more evenly across scripts than characters or words do.
_FEW_WORDS = 20
_ONE_LINE = 100
_REMARK = 1000


class Report(Struct):
    """An answer that the model was sent on from, for a reason other than its wording."""

    text: str
    outdated: bool = False  # files have changed since, or a subagent has answered


def final_answer(report: Report | None, latest: str) -> str:
    """The latest answer, after the report if it is too short to take the report's place."""
    if report is None or not _is_remark_on(report, latest):
        return latest
    if latest.strip() in report.text or _is_json(report.text):  # which a remark would spoil
        return report.text
    return f"{report.text.rstrip()}\n\n{latest.strip()}"


def _is_remark_on(report: Report, latest: str) -> bool:
    if report.text.strip() in latest or _is_json(latest):
        return False
    before, after = size(report.text), size(latest)
    if report.outdated:
        return before > max(_ONE_LINE, 3 * after) and not _is_json(report.text)
    return after < max(_REMARK, before // 2) and (before > _FEW_WORDS or _is_json(report.text))


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
