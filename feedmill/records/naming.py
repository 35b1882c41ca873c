"""The names of the output files."""

import os
from itertools import pairwise

from feedmill.core import storage
from feedmill.core.reading.compressions import without_compression


def name_files(sources: list[str], part_counts: list[int], is_numbered: bool, suffix: str) -> list[list[str]]:
    """Names that sort as the rows go. Where they can, they are the inputs' own, which a new input does not move."""
    paths = [without_compression(source).removesuffix(suffix) for source in sources]
    shared = len(os.path.commonprefix(paths).rpartition("/")[0]) + 1
    bases = list(map(storage.name, paths))

    def names(stems: list[str]) -> list[list[str]]:
        ending = f".{{:05}}{suffix}" if is_numbered else suffix
        pairs = zip(stems, part_counts, strict=True)
        return [[stem.lstrip(".") + ending.format(part) for part in range(count)] for stem, count in pairs]

    for stems in (bases, [path[shared:].replace("/", "_") for path in paths]):
        if all(one < other for one, other in pairwise(name for of_file in names(stems) for name in of_file)):
            return names(stems)
    digits, part_digits = max(5, len(str(len(bases)))), max(5, len(str(max(part_counts))))
    return [
        [f"{number:0{digits}}.{part:0{part_digits}}.{base}{suffix}" for part in range(count)]
        for number, (base, count) in enumerate(zip(bases, part_counts, strict=True))
    ]
