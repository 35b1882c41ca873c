"""The user's steps, nested fields, `min_tokens` and `exclude`."""

import csv
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedmill.core.errors import ConfigError, InputError
from support import cli
from support.chat import chat, run, trained
from support.corpus import (
    GPT2,
    dataset_files,
    folder_of,
    ids_of,
    read_rejects,
    read_texts,
    reference,
    some_texts,
    tokenize,
)
from support.files import put

STEPS = b"""
def english(record):
    return record if record["lang"] == "en" else None

def shout(record):
    return {"text": record["body"].upper() + "!" * record["times"]}
"""
ROWS = [{"lang": "en", "body": "a", "times": 1}, {"lang": "de", "body": "b"}, {"lang": "en", "body": "c", "times": 2}]
BOTH = ["clean:english", "clean:shout"]


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_steps_change_and_drop_records_and_an_edit_rebuilds(name):
    put("clean.py", STEPS), put("in.jsonl", ROWS), pq.write_table(pa.Table.from_pylist(ROWS), "in.parquet")
    assert tokenize(input=name, steps=BOTH).rows.dropped == {"clean:english": 1}
    assert (read_texts(), read_rejects()[0]["line"]) == (["A!", "C!!"], 2)
    assert tokenize(input=name, steps=BOTH).subsets.reused == 1
    put("clean.py", STEPS.replace(b'"!"', b'"?"'))
    assert (tokenize(input=name, steps=BOTH).subsets.reused, read_texts()) == (0, ["A?", "C??"])


def test_steps_run_in_worker_processes_and_in_preview(prefect):
    put("lib/clean.py", STEPS), put("in.jsonl", ROWS * 20)
    words = ["input=in.jsonl", "output_prefix=out/c", f"tokenizer_model={folder_of(GPT2)}", "max_dropped=1"]
    words += ["steps=[lib/clean.py:english,lib/clean.py:shout]"]
    assert "dropped as clean:english" in cli("preview", *words).out
    assert cli("tokenize", *words, "runner=processes", "workers=2", "subset_mb=0.001").status == 0
    assert read_texts() == ["A!", "C!!"] * 20


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        ("clean:shout", InputError, r"in\.jsonl, line 42: the step clean:shout failed \(KeyError: 'times'\)"),
        ("json:dumps", InputError, "line 1: the step json:dumps returned text, not a record"),
        ("clean:absent", ConfigError, "clean:absent cannot be loaded"),
        ("absent:f", ConfigError, "there is no such module"),
        ("clean", ConfigError, "as module:function"),
    ],
)
def test_a_step_that_fails_is_named_with_its_line(step, error, message):
    put("clean.py", STEPS), put("in.jsonl", ROWS[:1] * 40 + ROWS)
    with pytest.raises(error, match=message):
        tokenize(steps=step, subset_mb=0.0005)


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet", "in.csv"])
def test_a_field_may_be_nested(name):
    rows = [{"meta": {"text": "inner"}, "a.b": "dotted"}]
    put("in.jsonl", rows), pq.write_table(pa.Table.from_pylist(rows), "in.parquet")
    with open("in.csv", "w", newline="") as file:
        csv.writer(file).writerows([["meta", "a.b"], [json.dumps(rows[0]["meta"]), "dotted"]])
    tokenize(input=name, json_keys=["meta.text", "a.b"])
    assert [read_texts(f"out/c_{key}_document") for key in ("meta.text", "a.b")] == [["inner"], ["dotted"]]
    with pytest.raises(InputError, match=r'no field "meta\.txt"'):
        tokenize(input=name, json_keys="meta.txt")


@pytest.mark.parametrize("handler", ["", "GeneralPretrainHandler"])
def test_min_tokens_drops_short_documents(handler):
    put("in.jsonl", ["one", "one two", "", "one two three"])
    report = tokenize(min_tokens=2, append_eod=True, handler_name=handler)
    assert (report.rows.dropped, [each["line"] for each in read_rejects()]) == ({"too_short": 2}, [1, 3])
    assert read_texts() == ["one two<|endoftext|>", "one two three<|endoftext|>"]


LONG = " ".join(f"word{number}" for number in range(40))
SHORT, CHINESE = "Which river flows through the city of Oslo?", "磨坊的水车每天转多少圈？"


def test_exclude_finds_long_runs_and_whole_short_texts_and_nothing_less():
    (
        put("eval/a.jsonl", [{"question": SHORT, "choices": ["Too short to count", LONG]}]),
        put("eval/b.txt", CHINESE.encode()),
    )
    run_of = [reference().decode(ids_of(LONG)[8 : 8 + length]) for length in (32, 31)]
    found = [f"Quiz: {SHORT}\nAnswer", f'"{SHORT}"', f"前文{CHINESE}后文", f"Start.{run_of[0]} End.", LONG]
    kept = [f"Start.{run_of[1]}. End.", SHORT.replace("Oslo", "Rome"), "Too short to count", *run_of[0].split("word12")]
    put("in.jsonl", found + kept)
    report = tokenize(exclude=["eval/a.jsonl", "eval/b.txt"])
    assert (report.rows.dropped, read_texts()) == ({"excluded": 5}, kept)
    assert [each["detail"].rpartition("/")[2] for each in read_rejects()] == ["a.jsonl"] * 2 + ["b.txt"] + [
        "a.jsonl"
    ] * 2
    put("eval/b.txt", kept[1].encode())
    assert tokenize(exclude=["eval/a.jsonl", "eval/b.txt"]).subsets.reused == 0
    assert (found[2] in read_texts(), kept[1] in read_texts()) == (True, False)


def test_exclude_agrees_with_a_plain_search_for_runs():
    rng, tests, documents = random.Random(1), [" ".join(some_texts(8, seed)) for seed in range(5)], some_texts(300, 9)
    for at in range(0, 300, 3):
        start = rng.randrange(200)
        documents[at] += rng.choice(tests)[start : start + rng.randrange(80)]
    put("eval.jsonl", tests), put("in.jsonl", documents)

    def runs(text):
        ids = ids_of(text)
        return {tuple(ids[at : at + 24]) for at in range(len(ids) - 23)}

    known = set().union(*map(runs, tests))
    tokenize(exclude="eval.jsonl", exclude_tokens=24, max_dropped=1, subset_mb=0.01)
    assert read_texts() == [each for each in documents if not runs(each) & known]
    assert 20 < len(read_rejects()) < 200


def test_exclude_and_min_tokens_hold_for_chats():
    put("eval.jsonl", [SHORT])
    report = run(
        [chat(f"Tell me: {SHORT}", "Akerselva"), chat("q", "a"), chat("q", "a " * 30)],
        exclude="eval.jsonl",
        min_tokens=50,
    )
    assert (report.rows.dropped, len(trained())) == ({"excluded": 1, "too_short": 1}, 1)


@pytest.mark.parametrize("name", ["in.csv", "in.jsonl", "in.json"])
def test_a_step_that_changes_nothing_changes_no_sample(name):
    put("same.py", b"def same(record):\n    assert record.get('score', 1.5) == 1.5\n    return record")
    put("in.csv", b"instruction,Input,output\nAdd,2 and 2,four\nEmpty,,\n")
    rows = [b'{"instruction": "Price", "output": %b, "score": 1.50}' % number for number in (b"1.50", b"1e3", b"7")]
    put("in.jsonl", b"\n".join(rows)), put("in.json", b"[%b]" % b",".join(rows))
    settings = {"input": name, "handler_name": "AlpacaStyleInstructionHandler", "prompt_type": "default"}
    plain, stepped = tokenize(output_prefix="plain/c", **settings), tokenize(steps="same:same", **settings)
    assert (stepped.rows, dataset_files()) == (plain.rows, dataset_files("plain"))


def test_an_edit_of_an_installed_step_takes_effect_in_the_same_process(monkeypatch):
    put("site/mill_steps/__init__.py", b"from .words import WORD\ndef f(record): return {'text': WORD}")
    put("site/mill_steps/words.py", b"WORD = 'old'"), put("in.jsonl", ["x"]), monkeypatch.syspath_prepend("site")
    tokenize(steps="mill_steps:f")
    assert read_texts() == ["old"]
    put("site/mill_steps/__init__.py", b"def f(record): return {'text': 'new'}"), tokenize(steps="mill_steps:f")
    assert read_texts() == ["new"]


def test_exclude_reads_every_split_but_train_and_a_table_without_a_header():
    import datasets

    texts = [f"Which river flows through the old city of {city}?" for city in ("Rome", "Oslo", "Bern", "Kyiv", "Riga")]
    splits = zip(("train", "validation", "test"), texts, strict=False)
    datasets.DatasetDict({name: datasets.Dataset.from_dict({"q": [text]}) for name, text in splits}).save_to_disk("set")
    put("quiz.csv", f"{texts[3]},4,4\nShort,{texts[4]},5\n".encode()), put("in.jsonl", texts)
    tokenize(exclude=["set", "quiz.csv"])
    assert read_texts() == texts[:1]
