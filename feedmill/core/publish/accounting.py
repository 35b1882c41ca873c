"""The last check before publishing: the new files must hold what the receipts say."""

from feedmill.core.errors import AccountingError
from feedmill.core.report.manifest import Counts, Report, add_counts


def check_accounts(report: Report, owed: Counts) -> None:
    """`owed` comes from the receipts, and the report's `file_counts` from writing the files."""
    rows, held = report.rows, add_counts(report.file_counts.values())
    if rows.read != rows.written + (dropped := sum(rows.dropped.values())):
        raise AccountingError(
            f"{report.folder}: {rows.read:,} rows were read, but {rows.written:,} written and {dropped:,} dropped."
        )
    for what in sorted(owed.keys() | held):
        if held.get(what, 0) != owed.get(what, 0):
            raise AccountingError(
                f"{report.folder}: the new files hold {held.get(what, 0):,} {what}, "
                f"but the receipts count {owed.get(what, 0):,}."
            )
