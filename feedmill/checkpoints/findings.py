"""What can be wrong with a dump, and the verdict that follows."""

from dataclasses import dataclass, field
from typing import Any, Literal

from feedmill.core.errors import ExitStatus

Verdict = Literal["match", "mismatch", "healthy", "unhealthy", "invalid", "incomplete"]
EXIT_STATUSES: dict[Verdict, ExitStatus] = {
    "match": ExitStatus.DONE,
    "healthy": ExitStatus.DONE,
    "mismatch": ExitStatus.CHECK_FAILED,
    "unhealthy": ExitStatus.CHECK_FAILED,
    "invalid": ExitStatus.REFUSED,
    "incomplete": ExitStatus.TRY_AGAIN,
}
WAITING_MAY_HELP = {"not_found", "unmerged_slices", "missing_file", "short_data", "not_ready", "changed"}

Finding = dict[str, Any]
"""A `code` and a `message`, and where they apply: `side`, `step`, `table`, `slot` and figures."""


class UnreadableError(Exception):
    """It becomes a problem with this code."""

    def __init__(self, code: str, uri: str, why: str) -> None:
        super().__init__(f"{uri}: {why}.")
        self.code, self.uri = code, uri


@dataclass(frozen=True)
class Findings:
    """Collects problems and warnings. `at` gives a view that adds a place to each."""

    problems: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    place: dict[str, Any] = field(default_factory=dict)

    def at(self, **place: Any) -> "Findings":
        return Findings(self.problems, self.warnings, self.place | place)

    def problem(self, code: str, message: str, **facts: Any) -> None:
        self.problems.append({"code": code, **self.place, **facts, "message": message})

    def warn(self, code: str, message: str) -> None:
        self.warnings.append({"code": code, **self.place, "message": message})

    @property
    def may_pass_with_time(self) -> bool:
        return any(problem["code"] in WAITING_MAY_HELP for problem in self.problems)
