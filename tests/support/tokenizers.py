"""Texts on which tokenizers disagree, and tokenizers to try them on."""

import fcntl
import functools
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

from support import CASES, SHARED
from support.corpus import read_documents, some_texts, tokenize
from support.files import put


def read_cases(name):
    return [json.loads(line) for line in (CASES / "tokenizers" / name).read_bytes().splitlines()]


HARD = {
    row["id"]: row["text"] if "text" in row else "".join(part * times for part, times in row["parts"])
    for row in read_cases("hard_texts.jsonl")
}
SHORT_HARD = [text for text in HARD.values() if len(text) <= 12_000]


def random_unicode(count, seed=7):
    rng = random.Random(seed)
    ranges = [(0, 0x80), (0x20, 0x7F), (0x80, 0x900), (0x2000, 0x3100), (0x4E00, 0xD800), (0x10000, 0x20000)]
    pieces = [" ", "  ", "\n", "\r\n", "\t", "'s", "'LL", "123", "45678", "e\u0301", "<|endoftext|>", "<|im_end|>"]

    def piece():
        return rng.choice(pieces) if rng.random() < 0.4 else chr(rng.randrange(*rng.choice(ranges)))

    return ["".join(piece() for _ in range(rng.randint(1, 40))) for _ in range(count)]


def encode(texts, **settings):
    """With the sample check off, which would stop a run before a test could see its wrong ids."""
    put("in.jsonl", texts)
    shutil.rmtree(Path(settings.get("output_prefix", "out/c")).parent, ignore_errors=True)
    report = tokenize(**{"check_share": 0} | settings)
    return [document[0] if document else [] for document in read_documents()], report


def code_points(ranges):
    """Each where its class decides the split: in and around words, numbers, contractions and line ends."""
    points = [chr(point) for span in ranges for point in span if not 0xD800 <= point < 0xE000]
    return ["".join(f"a{c}'s {c}1{c}.\n" for c in points[at : at + 8]) for at in range(0, len(points), 8)]


def train(patterns, normalizer=None, behavior="isolated", **options):
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.normalizer = normalizer
    splits = [pre_tokenizers.Split(Regex(each), behavior, invert=behavior == "removed") for each in patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1500, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(SHORT_HARD + some_texts(200) + random_unicode(500, seed=1), trainer)
    tokenizer.add_special_tokens(["<s>", "<|endoftext|>", "<|im_end|>"])
    return tokenizer


@functools.cache
def real_models():
    """A folder with `tokenizers/NAME/` and `templates/NAME.jinja` of real models, which keep their makers' licences."""
    script, folder = SHARED.parent / "tools/get_real_models.py", Path(os.environ["HF_HOME"]).expanduser() / "feedmill"
    if not script.exists():
        pytest.skip("real models' tokenizers and templates are not part of the repository")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if subprocess.run([sys.executable, script, folder], capture_output=True).returncode:
            pytest.skip("real models' tokenizers and templates cannot be fetched here")
    return folder


def real_tokenizer(name):
    return str(real_models() / "tokenizers" / name)
