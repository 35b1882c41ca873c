"""The faults of the replaced tool that no case shows, and what holds for any input."""

import random
import shutil
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import pytest

from feedmill.core.errors import InputError
from support import CASES
from support.tasklogs import (
    DEVICE,
    END,
    START,
    SUBTASK_END,
    SUBTASK_START,
    capture,
    launch,
    numbered,
    pairs,
    read_csv,
    record,
    story,
    tables,
    tasklogs,
    timeline,
)


def test_an_end_never_comes_before_its_start():
    capture(story("S100 E110 E210 S300"))
    tasklogs()
    assert pairs() == [(100, 110)]
    assert [row[2::3] for row in tables()["Unmatched"]["rows"]] == [["end", 210], ["start", 300]]


def test_times_are_exact_on_a_host_that_has_been_up_for_300_days():
    capture(story("S1 E2"), base_ns=(base_ns := 300 * 86400 * 10**9))
    tasklogs()
    assert pairs() == [(base_ns + 1, base_ns + 2)]
    assert read_csv(f"out/{DEVICE}/task_time.csv")[1][5:] == ["0.001", "1805920000000000.001", "1805920000000000.002"]


def test_each_run_of_slices_is_aligned_alone():
    data = b"".join(story("S10 E20 S30 E40 S50 E60 S70 E80"))
    capture({3: data[:150], 5: data[300:]})
    counts = tasklogs().devices[0].counts
    assert pairs() == [(10, 20), (70, 80)]
    assert (counts.records, counts.missing_slices, counts.skipped_bytes) == (5, 1, 22 + 20)


@pytest.mark.parametrize("is_whole_slice", [False, True])
def test_a_pair_across_a_loss_is_flagged(is_whole_slice):
    records = story(" ".join(f"S{at}0 E{at}5" for at in range(1, 13)))
    # Sixteen lost records leave the counter as it would be.
    capture({0: b"".join(records[:3]), 2: b"".join(records[19:])} if is_whole_slice else records[:3] + records[5:])
    report = tasklogs()
    assert (report.devices[0].suspect_pairs, report.devices[0].counts.sequence_gaps) == (1, not is_whole_slice)
    assert [row[3] for row in read_csv(f"out/{DEVICE}/suspect_pairs.csv")[1:]] == [
        "0.085" if is_whole_slice else "0.015"
    ]
    assert "1 pair across a loss" in report.warnings[0]


def test_a_reused_id_gets_the_name_of_the_nearest_launch_even_from_a_torn_host_log():
    launches = [launch(90, name_hash=1), launch(110, name_hash=2), launch(900, name_hash=3), launch(900, name_hash=2)]
    launches += [launch(1000, name_hash=1, device=1), launch(1000, name_hash=1, kind=6)]
    names = {"additional.hash_dic": b"1:a\r\n2:b\r\n3:=c()\r\n", "additional.type_info_dic": b"5000_6:MAINTENANCE"}
    capture(story("S100 E101 S105 E106 S1000 E1001"), host=names | {"compact.task_track": b"".join(launches) + b"torn"})
    tasklogs()
    assert [row[1:3] for row in read_csv(f"out/{DEVICE}/task_time.csv")[1:]] == [["a", "0"], ["b", "0"], ["'=c()", "0"]]
    assert [event["name"] for event in timeline()] == ["a", "b", "=c()"]


def random_records(rng):
    """Few keys and ticks, so that both repeat."""
    functions = [START, END] * 4 + [SUBTASK_START, SUBTASK_END] * 2 + [25]
    fields = [(rng.choice(functions), rng.randrange(60), *rng.choices([1, 2], k=2)) for _ in range(rng.randint(1, 300))]
    records = numbered(record(*each, subtask=rng.random() < 0.2) for each in fields)
    return [bytes(64) if at and rng.random() < 0.03 else each for at, each in enumerate(records)], fields


@pytest.mark.parametrize("seed", range(15))
def test_slices_and_chunks_change_nothing_and_the_counts_add_up(seed, monkeypatch):
    rng = random.Random(seed)
    records, fields = random_records(rng)
    capture(records)
    whole, data = tasklogs(), b"".join(records)

    by_key = defaultdict(list)
    for at, (function, ticks, *key) in enumerate(fields):
        if function in (START, END) and any(records[at]):
            by_key[tuple(key)].append((ticks, at, function))
    neighbours = (pair for each in map(sorted, by_key.values()) for pair in pairwise(each))
    expected = sorted((*first[:2], second[0]) for first, second in neighbours if (first[2], second[2]) == (START, END))
    assert pairs() == [(start, end) for start, _, end in expected]
    rows, counts = {name: len(table["rows"]) for name, table in tables().items()}, whole.devices[0].counts
    accounted = (
        2 * (rows["AcsqTask"] + rows["SubtaskTime"]) + rows["Unmatched"] + counts.other_records + counts.bad_magic
    )
    assert accounted == counts.records == len(records) == whole.rows.written + sum(whole.rows.dropped.values())

    shutil.rmtree("in")
    cuts = [0, *sorted(rng.choices(range(len(data)), k=rng.randint(1, 12))), len(data)]
    capture({at + 7: data[start:end] for at, (start, end) in enumerate(pairwise(cuts))})
    monkeypatch.setattr("feedmill.core.storage.BLOCK_BYTES", rng.randint(20, 700))
    monkeypatch.setattr("feedmill.profiling.text_columns.BATCH_ROWS", rng.randint(1, 9))
    cut = tasklogs(output="other")
    assert (cut.outputs, cut.devices) == (whole.outputs, whole.devices)


def test_blocks_do_not_depend_on_chunks(monkeypatch):
    whole = tasklogs(input=str(CASES / "tasklogs/v6_blocks"))
    monkeypatch.setattr("feedmill.core.storage.BLOCK_BYTES", 64)
    monkeypatch.setattr("feedmill.tasklogs.slices.RECORDS_FOR_ALIGNING", 2)
    assert tasklogs(input=str(CASES / "tasklogs/v6_blocks"), output="other").outputs == whole.outputs


@pytest.mark.parametrize("case", ["basic", "subtasks", "v6_blocks", "v6_fusion", "id_bits_expanded"])
def test_random_and_cut_bytes_give_a_result_or_a_refusal(case):
    rng, outcomes = random.Random(case), set()
    shutil.copytree(CASES / "tasklogs" / case / "PROF_1", "in/PROF_1")
    files = sorted(path for path in Path("in").rglob("*") if path.is_file())
    for _ in range(50):
        path = rng.choice(files + [each for each in files if "slice" in each.name] * 2)
        good, damaged = path.read_bytes(), bytearray(path.read_bytes())
        for _ in range(rng.randint(1, 30)):
            damaged[rng.randrange(len(damaged))] = rng.choice([rng.randrange(256), 0, 255, ord("9")])
        path.write_bytes(rng.choice([damaged, damaged, good[: rng.randrange(len(good))], rng.randbytes(500)]))
        try:
            rows = tasklogs().rows
            outcomes.add(rows.read == rows.written + sum(rows.dropped.values()))
        except InputError as error:
            outcomes.add("refused" if "in/PROF_1" in str(error) else str(error))
        path.write_bytes(good)
    assert outcomes == {True, "refused"}
