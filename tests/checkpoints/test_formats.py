"""The formats of other writers than RecSDK."""

import json
import os
import pickle
import random
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save

from feedmill.checkpoints import open_checkpoint
from feedmill.core.errors import ConfigError
from support import CASES, SHARED, cli
from support.checkpoints import codes, diff, write_table
from support.files import put
from support.inline import run_job

OTHER, TORCH = SHARED / "checkpoints/other", CASES / "checkpoints/torch"
needs_writers = pytest.mark.skipif(not OTHER.is_dir(), reason="these writers' files are not in the repository")
ROWS = np.arange(24, dtype=np.float32).reshape(6, 4)
TYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


def rows_of(table, slot="embedding"):
    return table.lookup(table.keys(), slot).tolist()


def write_dynamic_emb(folder, keys, rows, ranks=2, dtype=None, name="users"):
    stated = {"embedding_dtype": dtype, "optim_state_dtype": dtype, "embedding_dim": 4} if dtype else {}
    put(f"{folder}/{name}_opt_args.json", json.dumps({"opt_type": "adam"} | stated).encode())
    rows = rows.astype(TYPES[dtype or "float32"])
    parts = {"keys": np.int64(keys), "values": rows, "scores": np.int64(keys), "opt_values": np.hstack([rows, rows])}
    for part, rank in ((part, rank) for part in parts for rank in range(ranks)):
        put(f"{folder}/{name}_emb_{part}.rank_{rank}.world_size_{ranks}", parts[part][rank::ranks].tobytes())


@needs_writers
def test_the_real_writers_files_give_their_tables():
    tables, expected = open_checkpoint(str(OTHER / "torchrec")), np.load(OTHER / "torchrec_expected.npz")
    assert {name: rows_of(table) for name, table in tables.items()} == {
        name: expected[name].tolist() for name in expected
    }
    assert {tuple(table.slots) for table in tables.values()} == {("embedding", "momentum1")}
    for folder in ("tfra_files", "tfra_plain", "tfra_plain/ckpt-1"):
        (table,) = open_checkpoint(str(OTHER / folder)).values()
        assert table.lookup([7, -3, 2**40]).tolist() == ROWS[:3].tolist()
    pair = {"user_fs": "t/tables_of_user_plain"}
    assert diff(str(OTHER / "tfra_files"), str(OTHER / "tfra_plain"), tables=pair)["verdict"] == "match"


def test_torchs_chunks_are_joined_whatever_their_type_and_strides(root, monkeypatch):
    monkeypatch.setattr("feedmill.checkpoints.slots.BLOCK_BYTES", 70)
    for path in TORCH.iterdir():
        put(f"{root}/dump/{path.name}", path.read_bytes())
    tables = open_checkpoint(f"{root}/dump")
    assert list(tables) == [
        f"model.{name}.weight" for name in ("bfloat16", "by_column", "by_row", "float16", "transposed")
    ]
    for table in tables.values():
        assert (
            rows_of(table)
            == np.concatenate([block for _, block in table.slots["embedding"].blocks()]).tolist()
            == ROWS.tolist()
        )
    assert rows_of(tables["model.by_row.weight"], "momentum1") == [[row] for row in range(6)]
    assert diff(f"{root}/dump", None)["notes"][0]["message"].endswith("model.bias.")


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_a_pickle_that_names_a_function_is_refused_and_nothing_is_called():
    put("test/.metadata", pickle.dumps(Trap()))
    report = diff(golden=None)
    assert (report["verdict"], os.path.exists("unpickled")) == ("invalid", False)
    assert "mkdir', which is never loaded" in report["problems"][0]["message"]


@pytest.mark.parametrize(
    ("name", "change", "code"),
    [
        (".metadata", None, "missing_file"),
        ("__1_0.distcp", None, "missing_file"),
        ("__0_0.distcp", lambda data: data[:-9], "short_data"),
        (".metadata", lambda data: data.replace(b"__1_0.distcp", b"../_0.distcp"), "bad_file"),
        (".metadata", lambda data: data.replace(b"K\x03K\x04\x86", b"K\x02K\x04\x86"), "bad_file"),
        (".metadata", lambda data: data.replace(b"K\x06K\x04\x86", b"K\x07K\x04\x86", 1), "bad_file"),
    ],
)
def test_a_distributed_checkpoint_must_be_whole(name, change, code):
    path = Path(shutil.copytree(TORCH, "test"), name)
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    assert codes(diff(golden=None)) == [code]


@pytest.mark.parametrize("dtype", [None, *TYPES])
def test_sides_may_differ_in_format_type_and_ranks(dtype):
    write_dynamic_emb("test/model.ec", range(6), ROWS, ranks=4, dtype=dtype)
    write_dynamic_emb("wide/model.ec", range(6)[::-1], ROWS[::-1], ranks=8)
    write_table("golden/user_table", range(6), embedding=ROWS, adam=np.hstack([ROWS, ROWS]))
    put("model.safetensors", save({"emb.weight": ROWS.astype(TYPES[dtype or "float32"]), "dense": ROWS.T.copy()}))
    assert diff(golden="wide")["verdict"] == "match"
    assert diff(tables={"users": "user_table", "users/opt_values": "adam"})["verdict"] == "match"
    assert diff(tables={"users": "user_table"})["tables"]["users"]["slots_only_in_golden"] == ["adam"]
    pairs = {"users": "emb.weight", "*/opt_values": None, "dense": None}
    assert diff(golden="model.safetensors", tables=pairs)["verdict"] == "match"
    with pytest.raises(ConfigError, match="Did you mean user_table"):
        diff(tables={"users": "user_tabel"})


def test_rounding_is_that_of_the_coarser_type():
    put("golden/model.safetensors", save({"w": ROWS / 7}))
    put("test/model.safetensors", save({"w": (ROWS / 7).astype(ml_dtypes.bfloat16)}))
    assert diff(**diff()["passing_config"])["verdict"] == "match"


@pytest.mark.parametrize(
    ("name", "size", "verdict"),
    [
        ("users_emb_keys.rank_1.world_size_2", None, "incomplete"),
        ("users_emb_opt_values.rank_0.world_size_2", None, "incomplete"),
        ("users_emb_values.rank_1.world_size_2", 24, "incomplete"),
        ("users_emb_keys.rank_0.world_size_2", 12, "incomplete"),
        ("users_opt_args.json", 5, "incomplete"),
        ("users_emb_keys.rank_0.world_size_1", 0, "invalid"),
    ],
)
def test_files_without_a_header_must_be_there_for_every_rank(name, size, verdict):
    write_dynamic_emb("test/model.ec", range(6), ROWS)
    (path := Path("test/model.ec", name)).touch()
    path.unlink() if size is None else os.truncate(path, size)
    assert diff(golden=None)["verdict"] == verdict


def test_a_sharded_safetensors_checkpoint_needs_every_shard():
    put("test/model-00001-of-00002.safetensors", save({"a": ROWS}))
    assert codes(diff(golden=None)) == ["missing_file"]
    put("test/model-00002-of-00002.safetensors", (data := save({"b": ROWS}))[:-1])
    assert codes(diff(golden=None)) == ["short_data"]
    put("test/model-00002-of-00002.safetensors", data)
    assert list(diff(golden=None)["tables"]) == ["a", "b"]


def test_a_verdict_says_that_it_leaves_tensors_out_and_names_them_once():
    for side, bias in (("test", np.nan), ("golden", 0)):
        put(f"{side}/model.safetensors", save({"users.weight": ROWS, "bias": np.full(3, bias, np.float32)}))
    outcome = cli("diff", "test", "golden", "tolerances={user.weight: {rtol: 0.1}}")
    assert outcome.out.startswith("MATCH in what was checked, which is not all of the dump")
    assert outcome.err.count("are not checked: bias.") == 1
    assert "Did you mean users.weight?" in outcome.err


def save_tensorflow(prefix):
    import tensorflow as tf

    long, halves = np.arange(40_000, dtype=np.float32).reshape(-1, 2), tf.constant(ROWS, tf.bfloat16)
    tensors = {
        ("sliced", "20000 2 0,9000:-"): long[:9000],
        ("sliced", "20000 2 9000,11000:0,1"): long[9000:, :1],
        ("sliced", "20000 2 9000,11000:1,1"): long[9000:, 1:],
        ("emb/.ATTRIBUTES/VARIABLE_VALUE", ""): halves,
        ("emb/.OPTIMIZER_SLOT/opt/m/.ATTRIBUTES/VARIABLE_VALUE", ""): ROWS * 2,
        ("ids/ids_mht_1of2-keys", ""): np.int32([5]),
        ("ids/ids_mht_1of2-values", ""): ROWS[:1],
        ("ids/ids_mht_2of2-keys", ""): np.int32([-5]),
        ("ids/ids_mht_2of2-values", ""): ROWS[1:2],
    }
    names, slices = zip(*tensors, strict=True)
    tf.raw_ops.SaveV2(prefix=prefix, tensor_names=names, shape_and_slices=slices, tensors=list(tensors.values()))
    return long


def test_tensorflows_own_checkpoint_is_read_by_its_prefix_and_exported():
    long = save_tensorflow("run/ckpt-3")
    for path in ("run", "run/ckpt-3", "run/ckpt-3.index"):
        tables = open_checkpoint(path)
        assert (rows_of(tables["emb"]), rows_of(tables["emb"], "m")) == (ROWS.tolist(), (ROWS * 2).tolist())
        assert tables["ids/ids"].lookup([5, -5]).tolist() == ROWS[:2].tolist()
    assert "embedding: bfloat16 [6, 4]" in cli("inspect", "run").out
    run_job("checkpoint", test="run", output="out", export=True, timeout_seconds=0)
    assert pq.read_table("out/export/sliced.parquet").to_pydict() == {
        "key": list(range(20_000)),
        "embedding": long.tolist(),
    }
    assert sorted(os.listdir("out/export")) == ["emb.parquet", "ids%2Fids.parquet", "sliced.parquet"]


def test_the_dense_part_of_a_prefix_is_found():
    import tensorflow as tf

    tf.raw_ops.SaveV2(prefix="run/model", tensor_names=["w"], shape_and_slices=[""], tensors=[ROWS])
    assert list(diff("run/model", "run/model", parts=["dense"])["variables"]) == ["w"]


def test_numbered_folders_are_steps_and_an_empty_one_is_awaited():
    for step in (5, 20):
        put(f"test/checkpoint-{step}/model.safetensors", save({"w": ROWS * step}))
        write_dynamic_emb(f"golden/{step}/model.ec", range(6), ROWS * 5, name="w")
    for golden in ("golden", "golden/{step}"):
        report = diff(golden=golden, tables={"w/opt_values": None})
        assert ([each["step"] for each in report["steps"]], report["first_beyond_rounding"]["step"]) == ([5, 20], 20)
    os.mkdir("test/checkpoint-30")
    assert (codes(diff(golden=None)), diff("test/checkpoint-5", None)["step"]) == (["not_found"], 5)


def test_no_checkpoint_in_a_folder_is_passed_over_in_silence():
    for folder, rows in (("checkpoint-2", ROWS * np.nan), ("checkpoint-1", ROWS), ("best", ROWS)):
        put(f"test/{folder}/model.safetensors", save({"w": rows}))
    assert (diff(golden=None)["warnings"], diff(golden=None)["step"]) == (["not_compared"], 2)
    put("test/model.safetensors", save({"w": ROWS}))
    assert [diff(golden=None, step=step)["verdict"] for step in (None, 2, 3)] == ["healthy", "unhealthy", "incomplete"]
    assert "not checked: best, checkpoint-1, checkpoint-2" in diff(golden=None)["notes"][0]["message"]
    save_tensorflow("run/ckpt-1"), put("run/ckpt-2.data-00000-of-00001", b"")
    assert diff("run", None)["verdict"] == "incomplete"


@pytest.mark.parametrize("folder", ["test", "test/variables"])
def test_tfras_files_and_the_checkpoint_beside_them_are_one(folder):
    os.makedirs(folder), save_tensorflow(f"{folder}/variables")
    for part, array in (("keys", np.int64([4])), ("values", ROWS[0])):
        put(f"{folder}/TFRADynamicEmbedding/users_mht_1of1_rank0_size1-{part}", array.tobytes())
    assert (set(diff(golden=None)["tables"]), diff(golden=None)["warnings"]) == (
        {"emb", "ids/ids", "sliced", "users"},
        [],
    )


@pytest.mark.parametrize("path", ["test", "test/iter_0000100", "test/iter_0000100/mp_rank_00/model.pt"])
def test_an_unknown_format_is_invalid_with_what_was_found(path):
    put("test/iter_0000100/mp_rank_00/model.pt", b"PK")
    report = diff(path, None)
    message, found = report["problems"][0]["message"], "model.pt is not" if path.endswith(".pt") else "holds model.pt"
    assert (report["verdict"], found in message) == ("invalid", True)
    assert "Files of torch.save are not read" in message


@pytest.mark.parametrize("writer", ["torch", "tensorflow", "safetensors"])
def test_a_damaged_header_gives_a_verdict_and_no_crash(writer):
    if writer == "torch":
        shutil.copytree(TORCH, "test")
    else:
        save_tensorflow("test/m") if writer == "tensorflow" else put("test/m.safetensors", save({"w": ROWS}))
    rng, verdicts = random.Random(0), set()
    for _ in range(150):
        path = rng.choice([path for path in sorted(Path("test").iterdir()) if ".data-" not in path.name])
        data, at = path.read_bytes(), rng.randrange(path.stat().st_size)
        path.write_bytes(data[:at] + rng.randbytes(1) + data[at + 1 :])
        verdicts.add(diff(golden=None)["verdict"])
        path.write_bytes(data)
    assert "invalid" in verdicts
