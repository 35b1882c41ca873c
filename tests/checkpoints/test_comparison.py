import itertools
import json
import subprocess
import sys

import fsspec
import numpy as np
import pytest

from feedmill.checkpoints import open_checkpoint
from feedmill.core.errors import ConfigError
from support import cli
from support.checkpoints import codes, diff, table_files, write_table
from support.files import put


def plainly(test, golden, rtol, atol):
    """The slot's facts from two dictionaries of rows."""
    keys = sorted(test.keys() & golden.keys())
    ours, theirs = (np.array([side[key] for key in keys], np.float64) for side in (test, golden))
    is_off, is_finite = ~np.isclose(ours, theirs, rtol, atol), np.isfinite(ours) & np.isfinite(theirs)
    x, y = np.where(is_finite, ours, 0), np.where(is_finite, theirs, 0)
    gaps = np.abs(x - y)
    row, column = np.unravel_index(gaps.argmax(), gaps.shape)
    return {
        "elements_unequal": (ours != theirs).sum(),
        "elements_mismatched": is_off.sum(),
        "keys_mismatched": [str(key) for key, off in zip(keys, is_off.any(axis=1), strict=True) if off],
        "max_abs_diff": gaps.max(),
        "max_abs_at": {"key": str(keys[row]), "column": column, "test": x[row, column], "golden": y[row, column]},
        "max_rel_diff": (gaps[y != 0] / np.abs(y[y != 0])).max(),
        "nan_test": np.isnan(ours).sum(),
        "inf_golden": np.isinf(theirs).sum(),
        "mean_abs_diff": pytest.approx(gaps[is_finite].mean()),
        "l2_distance": pytest.approx(np.linalg.norm(gaps)),
        "cosine": pytest.approx((x * y).sum() / np.linalg.norm(x) / np.linalg.norm(y)),
        "share_within_0.1%": pytest.approx(((gaps < 0.001 * np.abs(y)) | (gaps == 0))[is_finite].mean()),
    }


@pytest.mark.parametrize("seed", range(12))
def test_any_block_size_and_row_order_give_the_plain_comparison(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    dim, keys = int(rng.integers(1, 20)), rng.integers(-(2**63), 2**63, 200).tolist()
    rows = rng.normal(size=(200, dim)).astype(np.float32).round(1)
    rows[rng.random(rows.shape) < 0.01] = np.inf
    changed = rows + (rng.random(rows.shape) < 0.05) * rng.choice(np.float32([0.5, 1e-4, -1e-6, np.nan]), rows.shape)
    sides = {
        "test": dict(zip(keys[5:], changed[5:], strict=True)),
        "golden": dict(zip(keys[:-9], rows[:-9], strict=True)),
    }
    reports = []
    for is_mapped in (True, False, True):
        for side, table in sides.items():
            order = rng.permutation(list(table)).tolist()
            write_table(f"{side}/t", order, embedding=[table[key] for key in order])
        for name in ("comparison.STEP_BYTES", "comparison.WINDOW_BYTES", "slots.BLOCK_BYTES"):
            monkeypatch.setattr(f"feedmill.checkpoints.{name}", int(rng.integers(1, 3000)))
        monkeypatch.setattr("feedmill.checkpoints.comparison._fits_in_memory", lambda _, answer=is_mapped: answer)
        reports.append(json.dumps(diff(rtol=1e-5, workers=len(reports) + 1), allow_nan=False))
    assert reports[0] == reports[1] == reports[2]
    table, expected = json.loads(reports[0])["tables"]["t"], plainly(sides["test"], sides["golden"], 1e-5, 1e-8)
    assert {name: table["slots"]["embedding"][name] for name in expected} == expected
    assert (table["keys_only_in_test"], table["keys_only_in_golden"]) == tuple(
        [*map(str, sorted(odd))] for odd in (keys[-9:], keys[:5])
    )


@pytest.mark.parametrize("seed", range(30))
def test_float32_decides_as_float64_does_also_right_at_the_bounds(seed, monkeypatch):
    monkeypatch.setattr("feedmill.checkpoints.comparison.STEP_BYTES", 600)
    monkeypatch.setattr("feedmill.checkpoints.slots.BLOCK_BYTES", 2000)
    rng = np.random.default_rng(seed)
    scale, keys = 10.0 ** rng.choice([-40, -20, -9, 0, 0, 0, 4, 17]), rng.permutation(300).tolist()
    rtol, atol = rng.choice([0, 1e-10, 1.3e-6, 1e-2, 0.7]), rng.choice([0, 2.0**-20, 1e-5]) * scale
    golden = (rng.normal(size=(300, 8)) * scale * (rng.random((300, 8)) < 0.9)).astype(np.float32)
    moves = [atol + rtol * np.abs(golden), np.full(golden.shape, 1e-6 * scale), rng.normal(size=golden.shape) * scale]
    test = (golden + moves[seed % 3]).astype(np.float32)
    if seed % 3 == 0:
        test = np.nextafter(test, rng.choice(np.float32([-np.inf, np.inf]), test.shape))
    write_table("test/t", keys, embedding=test), write_table("golden/t", keys[::-1], embedding=golden[::-1])
    slot = diff(rtol=rtol, atol=atol)["tables"]["t"]["slots"]["embedding"]
    expected = plainly(*(dict(zip(keys, side, strict=True)) for side in (test, golden)), rtol, atol)
    assert {name: slot[name] for name in expected} == expected
    x, y = test.astype(float), golden.astype(float)
    assert (
        slot["keys_beyond_rounding"] == (~np.isclose(x, y, rtol, atol) & ~np.isclose(x, y, 1.3e-6, 1e-5)).any(1).sum()
    )
    ranked = sorted(zip(-np.abs(x - y).max(axis=1), keys, strict=True))[:5]
    assert [row["key"] for row in slot["worst_rows"]] == [str(key) for _, key in ranked]
    assert sum(slot["histogram"].values()) == slot["elements_unequal"]
    assert diff(rtol=rtol, atol=slot["least_atol"] * (1 + 1e-15))["verdict"] == "match"


def test_the_printed_config_passes_two_good_runs_and_tolerances_stay_with_their_slot():
    write_table("golden/t", [1, 2, 3], embedding=[[1], [2], [3]], moment=[[1], [2], [3]])
    write_table("test/t", [2, 1], embedding=[[2.000001], [1]], moment=[[2], [1.25]])
    printed = cli("diff", "test", "golden").out
    assert "embedding: 1 of 2 elements differ, no more than rounding" in printed
    assert "moment: 1 of 2 elements differ, beyond rounding in 1 of 2 rows" in printed
    assert "would pass" not in printed
    words = ["diff", "test", "golden", "min_key_overlap=0.5", "tolerances={t/moment: {atol: 1}}"]
    put("pass.yaml", cli(*words).out.partition("would pass them:\n")[2].encode())
    assert cli("diff", "test", "golden", "pass.yaml").status == 0
    least = diff()["tables"]["t"]["slots"]["moment"]["least_atol"]
    assert least == pytest.approx(0.25)
    assert diff(min_key_overlap=0, tolerances={"t/moment": {"atol": 1}})["verdict"] == "mismatch"
    assert diff(min_key_overlap=0, tolerances={"t/moment": {"atol": 0.24}, "t": {"atol": 1}})["verdict"] == "mismatch"
    report = diff(min_key_overlap=0, tolerances={"*/moment": {"atol": 1}, "t": {"rtol": 1e-5}, "tt": {"atol": 1}})
    assert (report["verdict"], report["warnings"]) == ("match", ["unused_tolerance"])


def test_lists_are_capped_and_mismatches_point_at_a_rank():
    write_table("golden/t", range(-9, 9), embedding=np.zeros((18, 1)))
    write_table("test/t", range(-9, 9), embedding=[[key % 4 == 3] for key in range(-9, 9)])
    slot = diff(ranks=4, max_keys=2)["tables"]["t"]["slots"]["embedding"]
    assert (slot["keys_mismatched"], slot["keys_mismatched_count"], slot["keys_mismatched_by_rank"]) == (
        ["-9", "-5"],
        5,
        [0, 0, 0, 5],
    )
    assert slot["histogram"] == {"1e0": 5}


@pytest.mark.parametrize(
    ("value", "verdict"), [(4, "healthy"), (np.nan, "unhealthy"), (-np.inf, "unhealthy"), (2e38, "unhealthy")]
)
def test_without_a_golden_side_every_slots_health_is_checked(value, verdict):
    write_table("test/t", [1, 2], embedding=[[3, 4], [0, 0]], velocity=[[1, 1], [1, value]])
    outcome = cli("diff", "test", "--json")
    assert (outcome.json["verdict"], outcome.status) == (verdict, verdict != "healthy")
    assert outcome.json["tables"]["t"]["slots"]["embedding"] == {
        "dim": 2,
        "nan": 0,
        "inf": 0,
        "zero_rows": 1,
        "keys_not_finite": [],
        "keys_not_finite_count": 0,
        "max_magnitude": 4,
        "l2_norm": 5,
        "max_row_norm": 5,
    }


def test_a_huge_value_on_both_sides_matches_with_a_warning():
    write_table("test/t", [1], embedding=[[2e38]])
    assert (diff(golden="test")["verdict"], diff(golden="test")["warnings"]) == ("match", ["huge_value"])


@pytest.mark.parametrize("previous", ["9", "test/sparse-m-9"])
def test_drift_is_reported_and_fails_nothing(previous):
    write_table("test/sparse-m-9/t", [1, 2, 3])
    write_table("test/sparse-m-10/t", [2, 3, 4, 5], embedding=[[2, 1], [3, 9], [0, 0], [0, 0]])
    report = diff("test/sparse-m-10", None, previous=previous)
    assert report["verdict"] == "healthy"
    assert [report["drift"]["tables"]["t"][f"keys_{kind}"] for kind in ("new", "gone", "changed")] == [2, 1, 1]
    assert "t: 2 new keys, 1 gone, 1 changed" in cli("diff", "test", "step=10", f"previous={previous}").out
    assert diff("test", None, step=10, previous="8")["warnings"] == ["no_drift"]


def test_s3_is_read_once_from_start_to_end(bucket, monkeypatch):
    from feedmill.core.storage.s3 import S3Reader

    keys = np.random.default_rng(0).permutation(30_000).tolist()
    write_table(f"{bucket}/test/t", keys), write_table(f"{bucket}/golden/t", sorted(keys))
    monkeypatch.setattr("feedmill.checkpoints.comparison.WINDOW_BYTES", 70_000)
    reads, readinto = {}, S3Reader.readinto

    def noting(self, buffer):
        start, count = self._position, readinto(self, buffer)
        reads.setdefault(self._uri, []).append((start, start + count))
        return count

    monkeypatch.setattr(S3Reader, "readinto", noting)
    assert diff(f"{bucket}/test", f"{bucket}/golden")["verdict"] == "match"
    for side in ("test", "golden"):
        spans = reads[f"{bucket}/{side}/t/embedding/slice.data"]
        assert len(spans) > 2
        assert [start for start, _ in spans] == [0, *(end for _, end in spans[:-1])]


def test_many_small_tables_on_s3_give_the_local_report_with_few_listings(s3, bucket):
    for root in (".", bucket):
        for side, number in itertools.product(("test", "golden"), range(18)):
            write_table(f"{root}/{side}/t{number:02}", [1, 2 + (side == "test" and number == 17)])
    s3.reset()
    remote = diff(f"{bucket}/test", f"{bucket}/golden", workers=2)
    assert (remote["verdict"], remote["tables"]) == ("mismatch", diff()["tables"])
    assert sum("list-type" in request["QUERY_STRING"] for request in s3.requests) < 36


def test_another_scheme_goes_through_the_same_layer():
    write_table("golden/t", [1, 2])
    for path, data in table_files([2, 1]).items():
        fsspec.filesystem("memory").pipe(f"/dumps/sparse-m-1/t/{path}", data)
    assert diff("memory://dumps")["verdict"] == "match"
    assert codes(diff("memory://elsewhere")) == ["not_found"]


def test_diff_imports_neither_prefect_nor_tensorflow():
    write_table("test/t", [1])
    command = [sys.executable, "-X", "importtime", "-m", "feedmill", "diff", "test", "test"]
    imported = {
        line.rpartition("|")[2].strip()
        for line in subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    }
    assert imported & {"numpy", "prefect", "tensorflow"} == {"numpy"}


def test_keys_that_differ_only_in_their_last_bits_are_put_in_order():
    keys = np.random.default_rng(0).permutation([-(2**63), 2**63 - 1, *range(-50, 50), *range(2**62, 2**62 + 50)])
    write_table("test/t", keys, embedding=np.arange(len(keys))[:, None])
    table = open_checkpoint("test")["t"]
    assert table.keys().tolist() == sorted(keys.tolist())
    assert table.lookup(keys).ravel().tolist() == list(range(len(keys)))


def test_a_misspelt_tolerance_cannot_let_a_difference_match():
    write_table("golden/sparse-model-1/users", [1], embedding=[[1.0]])
    write_table("test/sparse-model-1/users", [1], embedding=[[1.25]])
    with pytest.raises(ConfigError, match=r"called user\."):
        diff(atol=0.5, tolerances={"user": {"atol": 0}})
    assert diff(atol=0.5, tolerances={"user": {"atol": 1}})["warnings"] == ["unused_tolerance"]
