"""Samples that are split, weighted and shuffled, in every output format."""

import json
import random
from collections import Counter
from itertools import accumulate, pairwise
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from feedmill.core import storage
from feedmill.core.errors import ConfigError, InputError
from support import cli
from support.chat import STRIPS_THOUGHTS, chat
from support.corpus import SMOL, dataset_files, read_key, reference, some_texts, tokenize
from support.files import put

FORMATS = ["megatron", "parquet", "datasets", "bridge"]


def run(**settings):
    template = put("template.jinja", STRIPS_THOUGHTS.encode())
    return tokenize(
        handler_name="ChatHandler", tokenizer=SMOL, chat_template_path=template, work_dir="work", **settings
    )


def put_chats(path, count, seed=0, prompts=40):
    """Prompts repeat, and a conversation with an early thought gives two samples."""
    rng, answers = random.Random(seed), some_texts(count, seed)
    rows = [[f"Q{rng.randrange(prompts)}.", f"{path} {answer}"] for answer in answers]
    rows = [row if rng.random() < 0.7 else [row[0], "<think>t</think>early", "more", row[1]] for row in rows]
    return put(path, [{"messages": chat(*row)} for row in rows])


def cut(values, lengths):
    return [values[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]


def rows_in(kind, prefix, split):
    """Each row as its samples' ids and labels."""
    if kind == "megatron":
        rows = list(zip(*(read_key(key, f"{prefix}_{split}") for key in ("input_ids", "labels")), strict=True))
        packs = Path(f"{prefix}_{split}.packs.jsonl")
        alone = [[len(ids)] for ids, _ in rows]
        lengths = map(json.loads, packs.read_text().splitlines()) if packs.exists() else alone
        rows = [(*row, own) for row, own in zip(rows, lengths, strict=True)]
    elif kind == "datasets":
        import datasets

        rows = []
        for row in datasets.load_from_disk(prefix)["train" if split == "train" else "validation"]:
            starts = [at for at, place in enumerate(row.get("position_ids", [0])) if place == 0]
            assert row["attention_mask"] == [1] * len(row["input_ids"])
            rows.append((row["input_ids"], row["labels"], [b - a for a, b in pairwise([*starts, len(row["labels"])])]))
    else:
        rows = []
        for row in pq.read_table(f"{prefix}_{split}.parquet").to_pylist():
            ids = row["input_ids"]
            if kind == "bridge":
                row["labels"] = [
                    token if flag else -100 for token, flag in zip(ids, [0, *row["loss_mask"]], strict=False)
                ]
                row["seq_lengths"] = [end - start for start, end in pairwise([*row["seq_start_id"], len(ids)])]
                assert len(row["loss_mask"]) == len(ids)
                assert not any(row["loss_mask"][at - 1] for at in row["seq_start_id"])
            rows.append((ids, row["labels"], row.get("seq_lengths", [len(ids)])))
    return [list(zip(cut(ids, lengths), cut(labels, lengths), strict=True)) for ids, labels, lengths in rows]


def texts_in(rows):
    return [reference(SMOL).decode(ids) for row in rows for ids, _ in row]


@pytest.mark.parametrize("seed", range(4))
def test_all_formats_hold_the_same_samples_and_no_prompt_is_on_both_sides(seed):
    rng = random.Random(seed)
    sources = [{"name": name, "input": put_chats(f"{name}.jsonl", 60, seed * 3 + at)} for at, name in enumerate("ab")]
    sources[0]["weight"] = rng.choice([0.5, 1, 2.3])
    settings = {"sources": sources, "valid_fraction": 0.3, "valid_seed": seed, "shuffle": seed > 1, "seed": seed}
    settings |= {"pack": True, "seq_length": 400} if seed % 2 else {}
    held = {}
    for kind in FORMATS:
        report = run(output_format=kind, output_prefix=f"{kind}/c", **settings)
        assert report.subsets.reused == (0 if kind == "megatron" else 2), "another format tokenizes nothing again"
        held[kind] = {split: rows_in(kind, f"{kind}/c", split) for split in ("train", "valid")}
        assert (cli("verify", f"{kind}/c").status, held[kind]) == (0, held["megatron"])
    train, valid = ({text.split(".")[0] for text in texts_in(rows)} for rows in held["parquet"].values())
    assert (bool(train), bool(valid), train & valid) == (True, True, set())
    assert (max(map(len, held["bridge"]["train"])) > 1) == bool(seed % 2)


def test_weights_repeat_and_sample_whole_rows():
    sources = [{"name": "a", "input": put_chats("a", 40), "weight": 2.5}, {"name": "b", "input": put_chats("b", 40, 1)}]
    for source in sources:
        source["input"] = Path(source["input"]).rename(f"{source['input']}.jsonl")
    report = run(sources=sources, output_format="parquet")
    texts = texts_in(rows_in("parquet", "out/c", "train"))
    times = Counter(text for text in texts if "early" not in text or "more" in text)
    assert Counter((">b " in text, count) for text, count in times.items()) == {
        (False, 2): 20,
        (False, 3): 20,
        (True, 1): 40,
    }
    assert sum("more" in text for text in texts) == sum("early" in text and "more" not in text for text in texts)
    assert [source.epochs for source in report.sources] == [2.5, 1]


def test_a_shuffle_depends_on_its_seed_alone_and_covers_packs():
    put_chats("in.jsonl", 200)
    settings = {"shuffle": True, "pack": True, "seq_length": 200}
    first = run(output_prefix="one/c", **settings).outputs
    assert run(output_prefix="two/c", workers=2, subset_mb=0.003, **settings).outputs == first
    assert run(output_prefix="three/c", seed=1, **settings).outputs != first
    longest = [json.loads(line)[0] for line in Path("one/c.packs.jsonl").read_text().splitlines()]
    assert longest != sorted(longest, reverse=True)


def test_one_source_gives_the_files_of_input():
    put_chats("in.jsonl", 30)
    for more in ({}, {"pack": True, "neat_pack": True, "seq_length": 300}):
        run(output_prefix="plain/c", **more), run(sources=[{"name": "a", "input": "in.jsonl"}], **more)
        assert dataset_files() == dataset_files("plain")


def test_a_source_has_its_own_fields_and_may_go_to_validation_alone():
    put("a.jsonl", [{"messages": chat(question, "a")} for question in ("kept", "asked twice")])
    put("b.jsonl", [{"row": {"q": "asked twice", "a": ["b"]}}])
    held_out = {
        "name": "b",
        "input": "b.jsonl",
        "valid_only": True,
        "map_keys": {"prompt": "row.q", "response": "row.a.0"},
    }
    run(sources=[{"name": "a", "input": "a.jsonl"}, held_out], output_format="parquet")
    assert [len(rows_in("parquet", "out/c", split)) for split in ("train", "valid")] == [1, 2]
    held_out["map_keys"]["system"] = "absent"
    with pytest.raises(InputError, match=r'b\.jsonl: no record has the field "absent"'):
        run(sources=[{"name": "a", "input": "a.jsonl"}, held_out])


def test_a_plain_source_has_its_own_field_and_may_go_to_validation_alone():
    put("a.jsonl", ["one", "two"]), put("b.jsonl", [{"meta": {"body": "three"}}])
    held_out = {"name": "b", "input": "b.jsonl", "valid_only": True, "json_keys": "meta.body"}
    report = tokenize(sources=[{"name": "a", "input": "a.jsonl", "weight": 1}, held_out])
    assert [(each.name, each.documents) for each in report.datasets] == [
        ("c_a_train_text_document", 2),
        ("c_b_valid_text_document", 1),
    ]
    assert float(json.loads(Path("out/c.blend.json").read_text())["valid"][0]) == 1


def test_pairs_have_the_columns_of_their_trainers():
    import datasets

    put("in.jsonl", [{"prompt": "q", "chosen": "good", "rejected": "bad"}])
    run(output_prefix="m/c"), run(output_format="parquet"), run(output_format="datasets", output_prefix="d/c")
    (row,), (saved,) = pq.read_table("out/c_train.parquet").to_pylist(), datasets.load_from_disk("d/c")["train"]
    for side in ("chosen", "rejected"):
        assert [row[f"{side}_ids"]] == [saved[f"{side}_input_ids"]] == read_key(f"{side}_input_ids", "m/c")
        assert [row[f"{side}_labels"]] == [saved[f"{side}_labels"]] == read_key(f"{side}_labels", "m/c")
    assert (saved["images"], saved["chosen_attention_mask"][0]) == (None, 1)
    with pytest.raises(ConfigError, match="bridge is for supervised data"):
        run(output_format="bridge")


@pytest.mark.parametrize("kind", FORMATS[1:])
def test_a_table_can_be_inspected_compared_and_replaced(kind, root):
    put("in.jsonl", [{"messages": chat("q", "first")}])
    report, prefix = run(output_format=kind, output_prefix=f"{root}/out/c"), f"{root}/out/c"
    assert report.summarize().lines[-1].startswith(("Load with", "In "))
    assert "⟦<think></think>first<|im_end|>⟧" in cli("inspect", prefix).out
    put("in.jsonl", [{"messages": chat("q", "second")}]), run(output_format=kind, output_prefix="other/c")
    assert "row 0 is the first that differs" in cli("verify", prefix, "--against", "other/c").out
    uri = storage.absolute(f"{root}/out/{report.tables[0].path}")
    run(output_prefix=prefix)
    assert (storage.stat(uri), cli("verify", prefix).status) == (None, 0)


def test_a_held_out_prompt_is_not_trained_on_although_its_own_row_is_too_long():
    put("a.jsonl", [{"messages": chat(question, "a")} for question in ("kept", "secret")])
    rows = [{"messages": chat("secret", "long " * 200)}, {"messages": chat("other", "b")}]
    sources = [{"name": "a", "input": "a.jsonl"}, {"name": "b", "input": put("b.jsonl", rows), "valid_only": True}]
    run(sources=sources, output_format="parquet", seq_length=100)
    assert ["kept" in text for text in texts_in(rows_in("parquet", "out/c", "train"))] == [True]
    put("b.jsonl", rows[:1])
    with pytest.raises(InputError, match=r"b\.jsonl"):
        run(sources=sources, output_format="parquet", seq_length=100)


def test_a_shuffle_spreads_the_repeated_rows_evenly():
    put("in.jsonl", [{"messages": chat(f"Q{at}", "a")} for at in range(600)])
    run(sources=[{"name": "a", "input": "in.jsonl", "weight": 1.5}], output_format="parquet", shuffle=True)
    times = Counter(texts := texts_in(rows_in("parquet", "out/c", "train")))
    assert sum(times[text] == 2 for text in texts[:450]) == pytest.approx(300, abs=40)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"handler_name": "ChatHandler", "output_format": "datasets", "output_prefix": "in"}, "the input folder"),
        ({"handler_name": "AlpacaStyleProcessRewardHandler", "valid_fraction": 0.1}, "share a question"),
    ],
)
def test_settings_that_would_hide_input_or_leak_are_refused(settings, message):
    put("in/a.jsonl", [{"messages": chat("q", "a")}])
    with pytest.raises(ConfigError, match=message):
        tokenize(input="in", **settings)
