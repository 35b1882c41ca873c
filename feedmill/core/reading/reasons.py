"""Why a record is left out."""

from dataclasses import dataclass

MALFORMED = "malformed"


@dataclass(frozen=True, slots=True)
class Reject:
    reason: str
    detail: str = ""
    fix: str = ""
    """The start of a sentence that says what to change."""


NOT_UTF8 = Reject(MALFORMED, "the text is not valid UTF-8", "Save the file as UTF-8")
EMPTY_ROW = Reject("empty_row", "every cell is empty")


class RejectError(Exception):
    """Leaves out the record that is being handled."""

    def __init__(self, reason: str, detail: str = "", fix: str = "") -> None:
        self.reject = Reject(reason, detail, fix)


def malformed(detail: str, fix: str = "") -> RejectError:
    return RejectError(MALFORMED, detail, fix)
