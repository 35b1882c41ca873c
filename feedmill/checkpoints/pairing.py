"""The key `tables`: giving the golden side's tables and slots the test side's names, and leaving some out."""

from dataclasses import replace
from fnmatch import fnmatchcase
from typing import TypeVar

from feedmill.checkpoints.tables import EMBEDDING, Tables
from feedmill.core.errors import ConfigError

Item = TypeVar("Item")
Pairs = dict[str, str | None]


def _renamed(items: dict[str, Item], names: dict[str, str]) -> dict[str, Item]:
    """`names` has the old name for each new one."""
    for new in names.keys() & items.keys() - set(names.values()):
        raise ConfigError(
            f"tables: the golden side has both {new} and {names[new]}. Remove that pair, or pair {new} too."
        )
    kept = {name: item for name, item in items.items() if name not in names.values()}
    return dict(sorted((kept | {new: items[old] for new, old in names.items()}).items()))


def rename_golden(golden: Tables, pairs: Pairs, used: set[str]) -> Tables:
    """The entries that apply are added to `used`."""
    names = {ours: theirs for ours, theirs in pairs.items() if theirs and theirs in golden}
    golden = _renamed(golden, names)
    used.update(names)
    for name, table in golden.items():
        if table:
            of_slots = {key: theirs for key, theirs in pairs.items() if theirs and theirs in table.slots}
            of_slots = {key: theirs for key, theirs in of_slots.items() if fnmatchcase(name, key.rpartition("/")[0])}
            used.update(of_slots)
            slots = _renamed(table.slots, {key.rpartition("/")[2]: theirs for key, theirs in of_slots.items()})
            if EMBEDDING not in slots:
                raise ConfigError(f"tables: the slot {EMBEDDING} of {name} cannot get another name.")
            golden[name] = replace(table, name=name, slots=slots)
    return golden


def leave_out(tables: Tables, pairs: Pairs, used: set[str]) -> Tables:
    """A table keeps its embedding for as long as it stays itself."""

    def stays(name: str) -> bool:
        used.update(found := [key for key in pairs if pairs[key] is None and (key == name or fnmatchcase(name, key))])
        return not found

    return {
        name: table
        and replace(
            table,
            slots={slot: each for slot, each in table.slots.items() if slot == EMBEDDING or stays(f"{name}/{slot}")},
        )
        for name, table in tables.items()
        if stays(name)
    }
