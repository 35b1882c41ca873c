"""Layouts, damage, and the parts beside the sparse one."""

import io
import json
import os
import shutil

import numpy as np
import pytest

from feedmill.checkpoints import open_checkpoint
from feedmill.checkpoints.health import TableCheck
from feedmill.core.errors import ConfigError
from support import cli
from support.checkpoints import codes, diff, int64, write_table
from support.files import put


@pytest.mark.parametrize(
    ("path", "data", "code", "verdict"),
    [
        ("key/slice.data", int64(1), "short_data", "incomplete"),
        ("embedding/slice.data", bytes(17), "long_data", "invalid"),
        ("embedding/slice.attribute", int64(2, 2, 2), "bad_attribute", "invalid"),
        ("embedding/slice.attribute", int64(2, 0, 4), "bad_attribute", "invalid"),
        ("embedding/slice.attribute", int64(2, 2), "bad_attribute", "invalid"),
        ("embedding/slice.attribute", int64(2**62, 2**62, 4), "short_data", "incomplete"),
        ("embedding/slice.attribute", int64(1, 4, 4), "row_count", "invalid"),
        ("embedding/slice.attribute", b"", "missing_file", "incomplete"),
        ("embedding/slice_0.data", bytes(8), "unmerged_slices", "incomplete"),
        ("velocity/slice.data", bytes(16), "missing_file", "incomplete"),
    ],
    ids=range(10),
)
def test_damage_is_never_called_equal_and_names_its_file(path, data, code, verdict):
    write_table("test/t", [1, 2])
    put(f"test/t/{path}", data)
    report = diff(golden="test", read_rank_slices=True)
    assert (report["verdict"], codes(report)) == (verdict, [code, code])
    assert f"test/t/{path.partition('/')[0]}" in report["problems"][0]["message"]


def test_nothing_is_never_a_match():
    assert codes(diff()) == ["not_found", "not_found"]
    write_table("test/t", [], embedding=np.zeros((0, 2)))
    assert codes(diff(golden="test")) == codes(diff(golden=None)) == ["nothing_compared"]


def test_any_prefix_and_padded_step_is_found_and_two_hits_are_refused():
    write_table("test/sparse-model.ckpt-00000007/t", [1]), write_table("test/tmp-sparse-model-7/t", [2])
    write_table("golden/7/02dump_model/sparse-x-7/t", [1])
    assert diff(golden="golden/{step}")["verdict"] == "match"
    assert codes(diff("test/sparse-model.ckpt-00000007", None, step=8)) == ["not_found"]
    write_table("test/sparse-other-7/t", [1])
    with pytest.raises(ConfigError, match="Name the checkpoint folder"):
        diff(step=7)


def test_the_2023_layout_is_refused_by_name():
    write_table("test/HashTable/HBM/t", [1])
    assert "2023 layout" in diff(golden=None)["problems"][0]["message"]


@pytest.mark.parametrize("count", [4, 6, 8])
def test_the_pytorch_layout_equals_the_tensorflow_one_where_an_attribute_fits_both(count):
    rows = np.arange(count * 4).reshape(count, 4)
    write_table("golden/t", range(count), embedding=rows)
    write_table("merged/t", range(count), size_first=True, embedding=rows)
    for rank in range(2):
        write_table(f"test/t/rank{rank}", range(count)[rank::2], size_first=True, embedding=rows[rank::2])
    put("test/t/rank0/evict_timestamp/slice_evict_key.data", b"")
    assert diff("merged")["verdict"] == diff()["verdict"] == diff("golden", "test")["verdict"] == "match"
    shutil.copytree("merged/t", "test/t", dirs_exist_ok=True)
    assert diff()["verdict"] == "match"
    shutil.rmtree("test/t/rank0")
    assert diff()["verdict"] == "incomplete"


def test_rank_slices_beside_merged_keys_are_read_in_the_merges_order():
    write_table("golden/t", [10, 2]), write_table("test/t", [10, 2])
    shutil.rmtree("test/t/embedding")
    for rank in (2, 10):
        put(f"test/t/embedding/slice_{rank}.data", np.float32([rank, rank / 2]).tobytes())
    assert diff(read_rank_slices=True)["verdict"] == "match"
    put("test/t/embedding/slice_2.data", bytes(4))
    assert codes(diff(read_rank_slices=True)) == ["short_data"]


def test_a_delta_is_its_base_with_every_delta_laid_over_it():
    write_table("test/sparse-m-1/t", [1, 2, 3], embedding=[[1], [np.nan], [3]])
    write_table("test/delta-sparse-m-2/t", [2, 4], embedding=[[20], [40]])
    write_table("test/delta-sparse-m-3/t", [4, 1], embedding=[[400], [100]])
    write_table("golden/t", [1, 2, 3, 4], embedding=[[100], [20], [3], [400]])
    assert codes(diff(step=3)) == ["missing_file"]
    saves = [("base", 0), ("base", 1), ("delta", 2), ("delta", 3)]
    put("test/model_index.json", json.dumps([{"type": kind, "global_step": step} for kind, step in saves]).encode())
    assert diff(step=3)["verdict"] == diff("golden", "test", step=3)["verdict"] == "match"
    assert diff(golden=None, step=2)["verdict"] == "healthy"
    assert open_checkpoint("test", 2)["t"].lookup([4, 1, 2]).tolist() == [[40], [1], [20]]
    shutil.rmtree("test/delta-sparse-m-2")
    assert codes(diff(step=3)) == ["not_found"]


def test_the_api_and_inspect_show_tables_slots_and_rows(root):
    write_table(f"{root}/dump/sparse-m-1/users", [2**62 + 1, -5], embedding=[[1, 2], [3, 4]], velocity=[[5], [6]])
    table = open_checkpoint(f"{root}/dump")["users"]
    assert (table.keys().tolist(), table.lookup([2**62 + 1], "velocity").tolist()) == ([-5, 2**62 + 1], [[5]])
    with pytest.raises(KeyError):
        table.lookup([2**62])
    assert cli("inspect", f"{root}/dump").out.splitlines()[1:] == [
        "  users: 2 keys",
        "    embedding: float32 [2, 2]",
        "    velocity: float32 [2, 1]",
    ]


def test_a_dump_that_changes_while_it_is_read_gets_no_verdict(monkeypatch):
    write_table("test/t", [1]), write_table("golden/t", [1])
    run = TableCheck.run
    monkeypatch.setattr(TableCheck, "run", lambda *arguments: (write_table("test/late", [1]), run(*arguments))[1])
    assert (diff()["verdict"], codes(diff(step=1))) == ("incomplete", ["changed"])


def write_batch(dump, rank, step, array):
    np.save(out := io.BytesIO(), array)
    put(f"{dump}/01dump_dataset/data_rank_{rank}_batch_{step}_item_ids.npy", out.getvalue())


def write_dump(dump, steps=(1, 2, 10), **task_config):
    info = {"task_config": {"global_rank_size": 2, "precision_dump_step": steps} | task_config}
    put(f"{dump}/dump_info.json", json.dumps(info).encode())
    for rank in range(2):
        put(f"{dump}/03dump_loss/{rank}_rank_loss.json", json.dumps(dict.fromkeys(steps, 0.5)).encode())
        for step in steps:
            write_table(f"{dump}/02dump_model/sparse-model-{step}/t", [1])
            write_batch(dump, rank, step, [[7]])


def test_a_whole_dump_names_the_first_step_and_part_that_diverge():
    write_dump("golden", use_dp=False), write_dump("test", use_dp=True)
    parts = ["sparse", "loss", "batch"]
    assert [step["step"] for step in diff(parts=parts)["steps"]] == [1, 2, 10]
    write_table("test/02dump_model/sparse-model-10/t", [2])
    put("test/03dump_loss/1_rank_loss.json", b'{"1": 0.5, "2": NaN, "10": 0.5}')
    write_batch("test", 1, 2, [[7, 7], [7, 7]])
    report = diff(parts=parts)
    assert (report["first_divergence"], report["passing_config"]) == ({"step": 2, "part": "batch"}, None)
    assert report["steps"][1]["parts"] == {"batch": "mismatch", "sparse": "match", "loss": "mismatch"}
    assert list(report["task_config_differences"]) == ["use_dp"]
    assert "MISMATCH, first in the batches at step 2" in cli("diff", "test", "golden", "parts=[batch,loss]").out
    assert diff(parts=parts, step=2, rank=0)["verdict"] == diff(parts=parts, step=1)["verdict"] == "match"
    assert diff(golden=None, parts=["loss"])["verdict"] == "unhealthy"


def test_a_promised_step_rank_or_part_that_is_absent_is_incomplete():
    write_dump("test")
    assert diff(golden="test", parts=["dense"])["verdict"] == "incomplete"
    os.remove("test/03dump_loss/1_rank_loss.json")
    assert diff(golden="test", parts=["loss"])["verdict"] == "incomplete"
    shutil.rmtree("test/01dump_dataset")
    assert diff(golden="test", parts=["batch"], step=1, rank=0)["verdict"] == "incomplete"
    shutil.rmtree("test/02dump_model/sparse-model-2")
    assert diff(golden="test")["verdict"] == "incomplete"


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_nothing_is_unpickled():
    write_dump("test", steps=[1])
    write_batch("test", 0, 1, np.array([Trap()]))
    shutil.copy(
        "test/01dump_dataset/data_rank_0_batch_1_item_ids.npy", "test/02dump_model/sparse-model-1/t/key-emb.npy"
    )
    assert (diff(golden="test")["verdict"], diff(golden="test")["warnings"]) == ("match", ["stray_file"])
    assert codes(diff(golden="test", parts=["batch"])) == ["bad_file"]
    assert not os.path.exists("unpickled")


def test_dense_strings_and_types_are_compared_exactly(root):
    import tensorflow as tf

    def save(side, text, dtype=tf.bfloat16):
        values = {"note": tf.constant(text), "weights": tf.constant([1, 2], dtype)}
        tf.raw_ops.SaveV2(
            prefix="made/m-1", tensor_names=list(values), shape_and_slices=["", ""], tensors=list(values.values())
        )
        for name in os.listdir("made"):
            with open(f"made/{name}", "rb") as file:
                put(f"{root}/{side}/{name}", file.read())
        return diff(f"{root}/{side}", f"{root}/golden", parts=["dense"])

    assert save("golden", "a")["verdict"] == "match"
    assert save("test", "a\0")["variables"]["note"]["elements_mismatched"] == 1
    assert save("test", "a", tf.float32)["verdict"] == "mismatch"
    put(f"{root}/test/m-1.data-00000-of-00001", b"")
    assert diff(f"{root}/test", f"{root}/golden", parts=["dense"])["verdict"] in ("incomplete", "invalid")


def test_whatever_is_named_elsewhere_must_be_there():
    write_dump("named", steps=[1])
    put("named/dump_info.json", json.dumps({"dump_emb_op_info": {"t": {}, "lost": {}}}).encode())
    (
        write_table("ranks/a/rank0", [1], True),
        write_table("ranks/a/rank1", [2], True),
        write_table("ranks/b/rank0", [1], True),
    )
    write_table("deltas/sparse-m-1/t", [1])
    put("deltas/model_index.json", b'[{"type": "base", "global_step": 1}, {"type": "delta", "global_step": 2}]')
    write_table("linked/t", [1]), os.symlink("gone", "linked/lost")
    write_dump("features", steps=[1])
    shutil.copy(*(f"features/01dump_dataset/data_rank_0_batch_1_{name}.npy" for name in ("item_ids", "label")))
    for dump in ("named", "ranks", "deltas", "linked"):
        assert diff(dump, None)["verdict"] == "incomplete", dump
    assert codes(diff("features", None, parts=["batch"])) == ["missing_file"]


def test_a_loss_is_checked_at_steps_that_have_no_checkpoint():
    for side, loss in (("test", "NaN"), ("golden", "0.4")):
        write_table(f"{side}/02dump_model/sparse-model-1/t", [1])
        put(f"{side}/03dump_loss/0_rank_loss.json", f'{{"1": 0.5, "2": {loss}}}'.encode())
    assert diff(parts=["sparse", "loss"])["first_divergence"] == {"step": 2, "part": "loss"}


def test_drift_needs_an_earlier_step_and_a_padded_golden_step_is_found():
    write_table("test/sparse-m-5/sparse-users", [1]), write_table("golden/sparse-m-00000005/sparse-users", [1])
    report = diff(golden="golden/sparse-m-{step}", previous="test")
    assert (report["verdict"], report["warnings"]) == ("match", ["no_drift"])


def test_the_passing_config_keeps_the_tolerances_that_it_builds_on():
    write_table("test/t", [1], embedding=[[1002, 1e-6]]), write_table("golden/t", [1], embedding=[[1000, 0]])
    assert diff(**diff(tolerances={"t/embedding": {"rtol": 1e-2}})["passing_config"])["verdict"] == "match"


def test_health_names_the_keys_whose_rows_are_not_finite():
    write_table("test/t", [9, 3, 5, 1], embedding=[[np.nan, np.nan], [1, 1], [0, np.inf], [2, 2]])
    assert diff(golden=None)["tables"]["t"]["slots"]["embedding"]["keys_not_finite"] == ["5", "9"]
    assert "keys (2): 5, 9" in cli("diff", "test").out


def test_a_tables_own_folder_is_refused_with_the_folder_to_name():
    write_table("test/t", [1])
    with pytest.raises(ConfigError, match=r"is one table\. Name its checkpoint folder"):
        diff("test/t", None)
