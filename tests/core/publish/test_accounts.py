"""Each test plants a fault that loses or doubles data. The run must end as our fault, and publish nothing."""

import dataclasses
from pathlib import Path
from unittest.mock import Mock

import pytest

from feedmill.checkpoints import publish as checkpoint_publishing
from feedmill.core.errors import ExitStatus, FeedmillError
from feedmill.core.work.receipts import Stage
from feedmill.corpus.assemble import Assembly
from feedmill.corpus.megatron import indexed, packing
from feedmill.corpus.merging import publish
from feedmill.corpus.mixes import blend
from feedmill.records import plan as records_plan
from feedmill.serving import event_table
from feedmill.tasklogs import database
from support import corpus, records, serving, tasklogs
from support.checkpoints import write_table
from support.files import put
from support.histories import contents
from support.inline import run_job

ROWS = [{"instruction": f"q{number}", "output": "a"} for number in range(9)]


def tokenize(**settings):
    put("in.jsonl", corpus.some_texts(30))
    return corpus.tokenize(subset_mb=0.001, part_mb=0.001, **settings)


def pack(**settings):
    put("in.jsonl", ROWS)
    return corpus.tokenize(handler_name="AlpacaStyleInstructionHandler", pack=True, seq_length=12, **settings)


def join(**settings):
    corpus.write_dataset("in/a", [[[1]]]), corpus.write_dataset("in/b", [[[2]], [[3]]])
    return corpus.merge(input="in", **settings)


def encode(**settings):
    records.table("train.csv", "city", *"abcde")
    return records.records({"city": "categorical"}, rows_per_file=2, **settings)


def match(**settings):
    tasklogs.capture(tasklogs.story("S1 E2 S3 E4 S5"))
    return tasklogs.tasklogs(**settings)


def load(**settings):
    Path("in").exists() or serving.profile(serving.call("a"))
    return serving.serving(**settings)


def export(**settings):
    write_table("in/sparse-model-1/users", [1, 2, 3])
    return run_job("checkpoint", test="in", output="out", ready="now", export=True, **settings)


def without_last(function):
    return lambda *arguments, **keywords: list(function(*arguments, **keywords))[:-1]


def with_last_dataset_twice(function):
    def join(plan, *arguments):
        return function(
            dataclasses.replace(plan, groups={"all": plan.groups["all"] + plan.groups["all"][-1:]}), *arguments
        )

    return join


def without_a_key(function):
    def write_export(table, write):
        short = Mock(wraps=table, slots=table.slots, files=table.files, stored_rows=table.stored_rows)
        short.live_rows.return_value = table.live_rows() & (table.stored_keys() != 3)
        return function(short, write)

    return write_export


FAULTS = {
    "a block of tokens": (tokenize, {}, Stage, "read_all", without_last, "cannot hold its"),
    "a subset": (
        tokenize,
        {},
        Assembly,
        "__init__",
        lambda f: lambda s, p, done, *a: f(s, p, done[1:], *a),
        "documents",
    ),
    "a part": (
        tokenize,
        {"merge": False},
        blend.Blend,
        "_arguments",
        lambda f: lambda *a: f(*a)[2:],
        "documents of train",
    ),
    "a pack": (pack, {}, packing, "_pack_group", without_last, "sequences of packed"),
    "an index": (join, {}, indexed.IndexBuilder, "add_index", lambda f: lambda *a: (f(*a), f(*a)), "cannot hold its"),
    "a dataset": (join, {}, publish, "_join", with_last_dataset_twice, "5 documents of all, but the receipts count 3"),
    "a file of records": (encode, {}, records_plan, "cut_into", without_last, "4 train rows, but the receipts count 5"),
    "a task": (match, {}, database, "_unmatched", without_last, "0 unmatched records, but the receipts count 1"),
    "an event": (
        load,
        {},
        event_table,
        "_table",
        lambda f: lambda *a: f(*a).slice(1),
        "3 events, but the receipts count 4",
    ),
    "a key": (export, {}, checkpoint_publishing, "write_export", without_a_key, "2 keys, but the receipts count 3"),
}


@pytest.mark.parametrize("lost", FAULTS)
def test_files_that_differ_from_the_receipts_are_not_published(lost, monkeypatch):
    run, settings, owner, name, spoil, message = FAULTS[lost]
    run(**settings)
    before = {path: data for path, data in contents("out").items() if path.parts[0] != ".feedmill"}
    monkeypatch.setattr(owner, name, spoil(getattr(owner, name)))
    with pytest.raises(FeedmillError, match=f"{message}.*Nothing was published") as raised:
        run(force=True, **settings)
    assert raised.value.exit_status == ExitStatus.OUR_FAULT
    assert before.items() <= contents("out").items()
