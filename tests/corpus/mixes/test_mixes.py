"""Sources, validation, parts and the blend."""

import datetime
import gzip
import io
import json
import os
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedmill.core import storage
from feedmill.core.errors import ConfigError, InputError
from feedmill.corpus import plan as planning
from feedmill.plans.config import Plan
from feedmill.plans.run_night import run_night
from support import cli, settle
from support.corpus import (
    GPT2,
    config_of,
    dataset_files,
    folder_of,
    ids_of,
    merge,
    read_rejects,
    read_texts,
    some_texts,
    tokenize,
)
from support.files import jsonl, put
from support.plans import write_plan

WEIGHTS = {"web": 6, "code": 3, "books": 1}
TEXTS = {name: some_texts(150, seed) for seed, name in enumerate(WEIGHTS)}


def write_day(day, root="."):
    for name, texts in TEXTS.items():
        put(f"{root}/{name}/day-{day}.jsonl", [*texts[day * 50 : day * 50 + 50], "a duplicate"])
    settle()


def mix(root=".", **settings):
    sources = [{"name": name, "input": f"{root}/{name}", "weight": weight} for name, weight in WEIGHTS.items()]
    return tokenize(**{"sources": sources, "output_prefix": f"{root}/out/c", "valid_fraction": 0.2} | settings)


def blend(prefix="out/c"):
    """By split, each dataset's prefix and weight."""
    splits = json.loads(storage.read_bytes(storage.absolute(f"{prefix}.blend.json")))
    assert (list(splits), splits["test"]) == (["train", "valid", "test"], None)
    return {
        split: dict(zip(words[1::2], map(float, words[::2]), strict=True)) for split, words in splits.items() if words
    }


def texts_of(split, prefix="out/c"):
    return [text for dataset in blend(prefix)[split] for text in read_texts(dataset)]


@pytest.mark.parametrize("is_merged", [True, False])
def test_a_mix_gains_a_day_and_no_document_changes_sides(is_merged, root):
    write_day(1, root)
    mix(root, merge=is_merged, part_mb=0.002)
    before = {split: texts_of(split, f"{root}/out/c") for split in ("train", "valid")}
    parts = storage.list_folder(f"{root}/out/c_parts").files
    write_day(0, root), write_day(2, root)
    report = mix(root, merge=is_merged, part_mb=0.002, token_budget="1e6")
    train, valid = (texts_of(split, f"{root}/out/c") for split in before)
    assert Counter(train + valid) == Counter(
        text for texts in TEXTS.values() for text in [*texts, *["a duplicate"] * 3]
    )
    assert (set(before["train"]) <= set(train), set(before["valid"]) <= set(valid), set(train) & set(valid)) == (
        True,
        True,
        set(),
    )
    assert 0.13 < len(valid) / 459 < 0.27
    assert {(file.uri, file.version, file.changed_ns) for file in parts} <= {
        (file.uri, file.version, file.changed_ns) for file in storage.list_folder(f"{root}/out/c_parts").files
    }
    assert (len(parts) > 12) != is_merged
    for source in report.sources:
        own = {
            path: weight for path, weight in blend(f"{root}/out/c")["train"].items() if f"{source.name}_train" in path
        }
        tokens = [sum(len(ids_of(text)) for text in read_texts(path)) for path in own]
        assert (source.share, source.train_tokens) == (pytest.approx(WEIGHTS[source.name] / 10), sum(tokens))
        assert list(own.values()) == pytest.approx([source.share * each / sum(tokens) for each in tokens])
        assert source.epochs == pytest.approx(source.share * 1e6 / sum(tokens))
    assert cli("verify", f"{root}/out/c").status == 0
    assert storage.read_bytes(f"{root}/out/c.blend.txt").decode().split()[1::2] == list(blend(f"{root}/out/c")["train"])


def test_parts_are_stored_once_and_depend_on_neither_workers_nor_subset_size(prefect):
    write_day(0)
    first = mix(merge=False, part_mb=0.002)
    assert sum(path.stat().st_size for path in Path("out/.feedmill/c/subsets").glob("*.work")) < 20_000
    assert not any(b"MMIDIDX" in path.read_bytes() for path in Path("out/.feedmill/c/subsets").iterdir())
    settings = first.config | {"output_prefix": "other/c", "subset_mb": 0.0001, "workers": 2, "runner": "processes"}
    words = ["tokenize", put("mix.yaml", json.dumps(settings).encode())]
    assert "--per-split-data-args-path" in cli(*words).out
    assert dataset_files("other/c_parts") == dataset_files("out/c_parts")
    assert {each["action"] for each in cli(*words, "--dry-run", "--json").json["plan"]} == {"reuse"}
    assert cli(*words).status == 0
    assert prefect.states("publish_parts", 1) == ["Cached"]


def test_a_changed_damaged_or_removed_file_costs_only_its_part():
    write_day(0), mix(merge=False), write_day(1)
    first = mix(merge=False)
    put("out/c_parts/theirs.bin", b"")
    damaged = next(file for file in first.outputs if "web_train" in file.path)
    Path("out", damaged.path).write_bytes(b"x" * damaged.size_bytes)
    os.utime("code/day-0.jsonl")
    second = mix(merge=False)
    assert (second.subsets.reused, second.outputs, cli("verify", "out/c").status) == (5, first.outputs, 0)
    os.remove("books/day-0.jsonl"), put("code/day-1.jsonl", ["changed"])
    third = mix(merge=False)
    assert third.subsets.model_dump() == {"total": 5, "reused": 4}
    assert {f"c_parts/{name}" for name in os.listdir("out/c_parts")} == {"c_parts/theirs.bin"} | {
        file.path for file in second.outputs + third.outputs if "/" in file.path
    }


def test_a_failed_run_leaves_the_old_blend_and_names_the_line():
    write_day(0), mix(merge=False, part_mb=0.002)
    before = blend()
    put("web/day-1.jsonl", jsonl(TEXTS["web"]) + b"{broken\n")
    with pytest.raises(InputError, match=r"day-1\.jsonl, line 151: broken JSON"):
        mix(merge=False, part_mb=0.002)
    assert (blend(), cli("verify", "out/c").status) == (before, 0)
    assert mix(merge=False, part_mb=0.002, max_malformed=1).subsets.reused > 10
    assert [reject["line"] for reject in read_rejects()] == [151]


def test_new_weights_write_no_merged_dataset_again():
    write_day(0), mix()
    inode = os.stat("out/c_web_train_text_document.bin").st_ino
    report = tokenize(sources=[{"name": name, "input": name} for name in WEIGHTS], valid_fraction=0.2)
    assert (os.stat("out/c_web_train_text_document.bin").st_ino, report.warnings) == (inode, [])
    assert [source.epochs for source in report.sources] == pytest.approx([1, 1, 1])


def test_the_hash_that_chooses_sides_never_changes():
    put("in.jsonl", [*"abcdefgh", {"text": ["a"]}, ""])
    tokenize(valid_fraction="50%")
    assert texts_of("valid") == ["b", "d", "f", "h", ""]
    tokenize(valid_fraction=0.5, handler_name="GeneralPretrainHandler", max_malformed=1, valid_seed=1)
    assert ([reject["line"] for reject in read_rejects()], texts_of("valid") != list("bdfh")) == ([9, 10], True)


def test_a_side_without_a_token_is_left_out_or_refused():
    put("in.jsonl", ["a"])
    assert "fell to validation" in tokenize(valid_fraction=1e-9).warnings[0]
    assert (list(blend()), len(dataset_files())) == (["train"], 2)
    with pytest.raises(InputError, match="no token to train on"):
        tokenize(
            sources=[{"name": "a", "input": "in.jsonl"}, {"name": "b", "input": put("b.jsonl", [""])}], merge=False
        )
    assert "no .blend.txt" in tokenize(merge=False, output_prefix="my data/c").warnings[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sources": [{"name": "a", "input": "x"}], "input": "y"}, "either input or sources"),
        ({"sources": [{"name": "a", "input": "x"}, {"name": "A", "input": "y"}]}, "same name"),
        ({"sources": [{"name": "a", "input": "x", "weight": 1}, {"name": "b", "input": "y"}]}, "every source a weight"),
        ({"sources": [{"name": "a", "input": "x", "wieght": 1}]}, "Did you mean weight"),
        ({"merge": False, "json_keys": ["a", "b"]}, "merge is for plain text with one"),
        ({"merge": False, "handler_name": "ChatHandler"}, "merge is for plain text"),
    ],
)
def test_a_wrong_mix_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        config_of(**settings)


def test_no_parts_dir_is_a_folder_that_an_output_prunes():
    with pytest.raises(ConfigError, match="parts_dir: it ends in _parts"):
        config_of(merge=False, parts_dir="out/other_parts/")


def test_input_in_a_folder_that_is_named_like_parts_is_read():
    put("data/c_parts/0.jsonl", ["a"]), put("data/web/0.jsonl", ["b"])
    for is_merged in (True, False, False):
        assert tokenize(input="data/**", output_prefix="data/c", merge=is_merged).rows.read == 2


def test_a_file_that_is_named_twice_keeps_its_parts():
    put("a.jsonl", some_texts(100)), put("b.jsonl", some_texts(100, 1))
    first, second = (tokenize(input=["a.jsonl", "b.jsonl", "a.jsonl"], merge=False, part_mb=0.005) for _ in range(2))
    assert (second.outputs, second.subsets.reused) == (first.outputs, first.subsets.total)


@pytest.mark.parametrize(("is_merged", "folder"), [(True, "out"), (False, "out/c_parts")])
def test_merge_keeps_the_sides_apart_and_checks_parts_against_their_manifest(is_merged, folder):
    write_day(0), mix(merge=is_merged)
    with pytest.raises(ConfigError, match="is for validation, and would be merged with"):
        merge(input=folder, output_prefix="all/c")
    assert merge(input=f"{folder}/*_train_*", output_prefix="all/c").rows.read == len(texts_of("train"))
    damaged = Path(f"{min(blend()['train'])}.bin")
    damaged.write_bytes(damaged.read_bytes()[::-1])
    assert cli("verify", damaged).status == 1
    with pytest.raises(InputError, match="no longer has the hash in its manifest"):
        merge(input=f"{folder}/*_train_*", output_prefix="all/c")


def test_merge_refuses_the_parts_that_a_failed_run_left():
    write_day(0), mix(merge=False)
    put("web/day-0.jsonl", TEXTS["web"]), put("books/day-1.jsonl", b"broken")
    with pytest.raises(InputError, match="broken JSON"):
        mix(merge=False)
    with pytest.raises(ConfigError, match="is a part that no manifest beside it lists"):
        merge(input="out/c_parts/*_train_*", output_prefix="all/c")


def test_nights_share_their_parts_until_none_needs_them():
    sources = [{"name": "web", "input": "web/day-{date-1..date:%d}.jsonl"}]
    config = {"sources": sources, "merge": False, "part_mb": 0.0005, "tokenizer_model": folder_of(GPT2)}
    plan = Plan.load(write_plan(jobs={"mix": {"job": "tokenize", "config": config}}, keep=2))
    for day in range(1, 6):
        put(f"web/day-0{day}.jsonl", [f"day {day} " * 90])
    for day in range(2, 6):
        night = run_night(plan, datetime.date(2026, 3, day), None, lambda _, own: tokenize(**own.model_dump()))
        assert night.status == "ok"
    kept = [blend(f"out/mix/2026-03-0{day}/mix")["train"] for day in (4, 5)]
    assert {str(path.absolute().with_suffix("")) for path in Path("out/mix/parts").iterdir()} == {*kept[0], *kept[1]}
    assert (len({*kept[0], *kept[1]}), cli("verify", "out/mix/latest").status) == (3, 0)
    os.remove(f"{min(kept[0].keys() - kept[1])}.bin")
    assert cli("verify", "out/mix/2026-03-04").status == 1


def as_parquet(texts):
    pq.write_table(pa.table({"text": texts, "other": texts}), file := io.BytesIO(), row_group_size=500)
    return file.getvalue()


def test_a_dry_run_estimates_tokens_and_sizes():
    texts = some_texts(9000)
    files = {
        "plain.jsonl": jsonl(texts),
        "packed.jsonl.gz": gzip.compress(jsonl(texts)),
        "table.parquet": as_parquet(texts),
    }
    sources = [{"name": name.partition(".")[0], "input": put(name, data)} for name, data in files.items()]
    words = [
        f"sources={json.dumps(sources)}",
        "output_prefix=out/c",
        f"tokenizer_model={folder_of(GPT2)}",
        "subset_mb=0.2",
    ]
    guess = cli("tokenize", *words, "--dry-run", "--json").json["estimate"]
    assert not os.path.exists("out")
    report = tokenize(sources=sources)
    assert guess["tokens_by_source"] == pytest.approx(
        {each.name: each.train_tokens for each in report.sources}, rel=0.05
    )
    assert (
        guess["output_bytes"]
        == guess["work_bytes"]
        == pytest.approx(sum(f.size_bytes for f in report.outputs), rel=0.05)
    )


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_a_first_run_fetches_its_input_once(name, bucket, s3):
    texts = [f"{number} {os.urandom(600).hex()}" for number in range(2000)]
    size_bytes = len(data := as_parquet(texts) if "parquet" in name else jsonl(texts))
    tokenize(
        input=put(f"{bucket}/{name}", data), seq_length=2, on_too_long="truncate", handler_name="GeneralPretrainHandler"
    )
    assert size_bytes <= s3.fetched_bytes(name) < 1.2 * size_bytes


def test_planning_many_files_opens_none_and_makes_few_tasks(monkeypatch):
    from feedmill.flows.running import in_groups

    files = [storage.FileInfo(f"/nowhere/{number:06}.jsonl", 10**8, "1") for number in range(5000)]
    config = config_of(input="/nowhere", merge=False, part_mb=1000)
    plan = planning.plan_tokenizing(
        config, planning.Corpus(files, [], {"": 5000}), planning.find_tokenizer(config).spec
    )
    assert (len(plan.work.subsets), len(plan.parts), len(in_groups(plan.part_units()))) == (10_000, 500, 250)
