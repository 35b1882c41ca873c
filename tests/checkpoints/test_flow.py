import io
import os
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from feedmill.checkpoints import readiness
from feedmill.checkpoints.tables import Table
from feedmill.core import storage
from support import cli, settle
from support.checkpoints import codes, table_files, write_table
from support.files import put

TABLES = {"items": [1, 2, 3, 4], "users": [5, 6]}


def check(*more):
    return cli("checkpoint", "test=test", "golden=golden", "output=out", "step=1", "--json", *more)


def write_dump(folder):
    for name, keys in TABLES.items():
        write_table(f"{folder}/sparse-m-1/{name}", keys)
    settle()


def test_a_rerun_is_cached_and_a_changed_table_alone_is_redone(prefect, root):
    write_dump(f"{root}/test"), write_dump(f"{root}/golden")
    where = [f"test={root}/test", f"golden={root}/golden", f"output={root}/out", "ready=now", "export=true"]
    assert check(*where).status == 0
    assert check(*where).json["subsets"] == check(*where, "--dry-run").json["subsets"] == {"total": 6, "reused": 6}
    assert prefect.states("parse_sparse_model", 4) + prefect.states("compare_table", 2) == ["Cached"] * 6
    write_table(f"{root}/test/sparse-m-1/users", [6, 5], embedding=[[6, 3], [5, 0]])
    settle()
    assert check(*where).json["verdict"] == "mismatch"
    assert prefect.states("parse_sparse_model", 4) == ["Cached"] * 3 + ["Completed"]
    assert prefect.states("compare_table", 2) == ["Cached", "Completed"]
    exported = pq.read_table(io.BytesIO(storage.read_bytes(f"{root}/out/export/users.parquet")))
    assert exported.to_pydict() == {"key": [6, 5], "embedding": [[6, 3], [5, 0]]}
    assert check(*where, "atol=9").json["verdict"] == "match"
    assert cli("verify", f"{root}/out").status == 0


def trainers_steps():
    """Two ranks write their slices, one merges them slot by slot, and the dense index comes last."""
    slots = {
        f"test/sparse-m-1/{name}/{slot}": (table_files(keys), slot)
        for name, keys in TABLES.items()
        for slot in ("key", "embedding")
    }
    for rank in range(2):
        for folder, (files, slot) in slots.items():
            data = files[f"{slot}/slice.data"]
            yield put(f"{folder}/slice_{rank}.data", data[rank * len(data) // 2 :][: len(data) // 2])
    for folder, (files, slot) in slots.items():
        yield put(f"{folder}/slice.data", b"")
        for rank in range(2):
            with open(f"{folder}/slice.data", "ab") as merged:
                merged.write(Path(f"{folder}/slice_{rank}.data").read_bytes())
            yield
            yield os.remove(f"{folder}/slice_{rank}.data")
        yield put(f"{folder}/slice.attribute", b"")
        yield put(f"{folder}/slice.attribute", files[f"{slot}/slice.attribute"])
    yield put("test/m-1.index", b"")


def copiers_steps():
    """By the alphabet: the index first, and one table whole before the other is seen."""
    yield put("test/m-1.index", b"")
    settle()
    for name, keys in TABLES.items():
        for path, data in sorted(table_files(keys).items()):
            yield put(f"test/sparse-m-1/{name}/{path}", data)
    yield put("test/_SUCCESS", b"")


@pytest.mark.parametrize("golden", ["golden=golden", "golden=null"])
@pytest.mark.parametrize(
    ("steps", "ready"), [(trainers_steps, "auto"), (copiers_steps, "auto"), (copiers_steps, "marker")]
)
def test_a_dump_that_is_being_written_is_not_read_before_its_last_file(prefect, monkeypatch, steps, ready, golden):
    """One more file operation follows each of the flow's looks at the dump."""
    write_dump("golden")
    writer, finished, look, layer_keys = steps(), [], readiness.take_survey, Table.layer_keys

    def look_then_write(*arguments):
        survey = look(*arguments)
        finished.append(next(writer, "done") == "done")
        return survey

    def read_keys(table):
        assert finished[-1]
        return layer_keys(table)

    monkeypatch.setattr(readiness, "take_survey", look_then_write)
    monkeypatch.setattr(readiness, "LONGEST_POLL_SECONDS", 0.01)
    monkeypatch.setattr(Table, "layer_keys", read_keys)
    outcome = check(golden, f"ready={ready}", "quiet_seconds=60", "timeout_seconds=30")
    assert (outcome.status, list(outcome.json["tables"])) == (0, list(TABLES))
    assert len(finished) > 10


def test_without_a_signal_the_dump_must_be_quiet_or_the_run_is_incomplete(prefect):
    write_dump("golden"), write_dump("test")
    written = time.time()
    assert check("quiet_seconds=2").json["verdict"] == "match"
    assert time.time() - written > 1.9
    outcome = check("ready=marker", "timeout_seconds=0.1")
    assert (outcome.status, codes(outcome.json), outcome.json["tables"]) == (3, ["not_ready"], {})
    assert '"verdict": "incomplete"' in Path("out/checkpoint.manifest.json").read_text()


def test_a_dump_that_is_saved_again_while_it_is_read_is_read_again(prefect, monkeypatch):
    write_dump("golden"), write_dump("test")
    index, saved = Table.index, []

    def save_again(table):
        if not saved:
            saved.append(write_table("test/sparse-m-1/items", [1, 2, 3, 9]))
        return index(table)

    monkeypatch.setattr(Table, "index", save_again)
    assert check("quiet_seconds=0.2").json["tables"]["items"]["keys_only_in_test"] == ["9"]


def test_nothing_is_written_into_a_dump(prefect):
    write_dump("golden"), write_dump("test")
    outcome = check("output=test/report")
    assert (outcome.status, os.listdir("test")) == (2, ["sparse-m-1"])
    assert "never written to" in check("golden=golden/{step}", "output=golden/1/report").err


def test_a_dump_is_not_quiet_while_a_file_that_is_never_read_still_grows(prefect, monkeypatch):
    write_dump("test")
    look = readiness.take_survey

    def write_then_look(*arguments):
        put("test/sparse-m-1/items/key_count_map/slice.data", b"more")
        return look(*arguments)

    monkeypatch.setattr(readiness, "take_survey", write_then_look)
    assert codes(check("golden=null", "quiet_seconds=0.5", "timeout_seconds=1.5").json) == ["not_ready"]
