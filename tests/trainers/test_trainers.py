"""Real trainers on our output. Each has an environment of its own, which `make test-trainers` sets up."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from support.chat import chat
from support.corpus import SMOL, folder_of, some_texts, tokenize
from support.files import put

pytestmark = pytest.mark.trainers


def write(name, **settings):
    put("in.jsonl", [{"messages": chat(f"Question {at}", text)} for at, text in enumerate(some_texts(12))])
    return tokenize(handler_name="ChatHandler", tokenizer=SMOL, output_prefix=f"out/{name}", **settings)


def figures_of(trainer):
    python = Path(os.environ["TRAINERS"], trainer, "bin/python")
    command = [python, Path(__file__).with_name("train.py"), trainer, "out", folder_of(SMOL)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1])


def test_trl_trains_on_parquet_and_a_packed_batch_has_the_loss_of_its_samples_alone():
    write("plain", output_format="parquet"), write("packed", output_format="parquet", pack=True, seq_length=512)
    plain, packed = figures_of("trl").values()
    assert packed["rows"] < plain["rows"] == 12
    assert packed["losses"][0] == pytest.approx(plain["losses"][0], rel=1e-5)
    assert all(each["losses"][-1] < 0.9 * each["losses"][0] for each in (plain, packed))


def test_llama_factory_loads_the_datasets_form():
    train, valid = write("saved", output_format="datasets", valid_fraction=0.3).tables
    columns = ["input_ids", "attention_mask", "labels"]
    assert figures_of("llamafactory") == {
        "train_dataset": [train.rows, *columns],
        "eval_dataset": [valid.rows, *columns],
    }
