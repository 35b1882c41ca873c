"""Running `tokenize` without Prefect, and reading and writing datasets without feedmill."""

import functools
import json
import os
import random
import struct
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, models
from tokenizers.pre_tokenizers import ByteLevel

from feedmill.core import storage
from feedmill.corpus.config import TokenizeConfig
from feedmill.jobs import JOBS
from support.files import put
from support.inline import run_inline, run_job

GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
T5 = "google-t5/t5-small"
BERT = "google-bert/bert-base-uncased"
XLMR = "FacebookAI/xlm-roberta-base"
EOS = 50256
DTYPE_CODES = {4: "<i4", 8: "<u2"}
SENTENCE = "the mill grinds grain 2024 into flour, Müller 水车 磨坊 мельница 🙂 and\nthen\t  rests. it's"
WORDS = SENTENCE.split(" ")


@functools.cache
def folder_of(name):
    """Naming the downloaded folder saves a request to the hub in every test."""
    return snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.model"], ignore_patterns=["*/*"])


@functools.cache
def small_tokenizer():
    """Bytes as tokens. It loads at once, for tests that run many times."""
    pipeline = Tokenizer(models.BPE({byte: at for at, byte in enumerate(sorted(ByteLevel.alphabet()))}, []))
    pipeline.pre_tokenizer = ByteLevel(add_prefix_space=False)
    return save_tokenizer(Path(os.environ["XDG_CACHE_HOME"], "small-tokenizer"), pipeline)


@functools.cache
def reference(name=GPT2):
    return Tokenizer.from_file(f"{folder_of(name)}/tokenizer.json")


def ids_of(text, name=GPT2, special=False):
    return reference(name).encode(text, add_special_tokens=special).ids


def some_texts(count, seed=0):
    rng = random.Random(seed)
    return [f"{number} " + " ".join(rng.choices(WORDS, k=rng.randint(1, 30))) for number in range(count)]


def config_of(**settings):
    defaults = {"input": "in.jsonl", "output_prefix": "out/c", "workers": 1}
    if "sources" in settings:
        del defaults["input"]
    if "tokenizer_model" not in settings and "tokenizer_name_or_path" not in settings:
        defaults["tokenizer_name_or_path"] = folder_of(settings.pop("tokenizer", GPT2))
    return TokenizeConfig.parse(defaults | settings)


def tokenize(**settings):
    return run_inline(JOBS["tokenize"].flow(), config_of(**settings))


def merge(**settings):
    return run_job("merge", **{"output_prefix": "out/all"} | settings)


def dataset_files(folder="out"):
    files = storage.list_folder(storage.absolute(str(folder))).files
    return {storage.name(f.uri): storage.read_bytes(f.uri) for f in files if f.uri.endswith((".bin", ".idx"))}


def read_documents(prefix="out/c_text_document"):
    """Each document as a list of sequences."""
    index, data = (storage.read_bytes(storage.absolute(f"{prefix}{suffix}")) for suffix in (".idx", ".bin"))
    magic, version, code, count, boundaries = struct.unpack_from("<9sQBQQ", index)
    assert (magic, version, len(index)) == (b"MMIDIDX\0\0", 1, 34 + 12 * count + 8 * boundaries)
    numbers = struct.unpack_from(f"<{count}i{count}q{boundaries}q", index, 34)
    lengths, starts, ends = numbers[:count], numbers[count : 2 * count], numbers[2 * count :]
    sequences = [np.frombuffer(data, DTYPE_CODES[code], n, at).tolist() for n, at in zip(lengths, starts, strict=True)]
    return [sequences[start:end] for start, end in pairwise(ends)]


def read_key(key, prefix="out/c"):
    """The sequences of one key of a post-training output."""
    return [sequence for document in read_documents(f"{prefix}_packed_{key}_document") for sequence in document]


def read_texts(prefix="out/c_text_document", name=GPT2):
    documents = read_documents(prefix)
    return ["".join(reference(name).decode(ids, skip_special_tokens=False) for ids in each) for each in documents]


def read_rejects(prefix="out/c"):
    return [json.loads(line) for line in storage.read_bytes(storage.absolute(f"{prefix}.rejects.jsonl")).splitlines()]


def index_bytes(lengths, sizes, code=4, modes=b""):
    starts = [0, *accumulate(length * np.dtype(DTYPE_CODES[code]).itemsize for length in lengths)][:-1]
    layout = f"<9sQBQQ{len(lengths)}i{len(lengths)}q{len(sizes) + 1}q"
    head = (b"MMIDIDX\0\0", 1, code, len(lengths), len(sizes) + 1)
    return struct.pack(layout, *head, *lengths, *starts, 0, *accumulate(sizes)) + modes


def write_dataset(prefix, documents, code=4, modes=b""):
    sequences = [sequence for document in documents for sequence in document]
    put(f"{prefix}.bin", np.array([token for sequence in sequences for token in sequence], DTYPE_CODES[code]).tobytes())
    put(f"{prefix}.idx", index_bytes(list(map(len, sequences)), list(map(len, documents)), code, modes))


def save_tokenizer(folder, pipeline, **config):
    """A tokenizer folder from a `Tokenizer` or its JSON."""
    Path(folder).mkdir(parents=True)
    text = json.dumps(pipeline) if isinstance(pipeline, dict) else pipeline.to_str()
    Path(folder, "tokenizer.json").write_text(text, "utf-8")
    Path(folder, "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"} | config)
    )
    return str(Path(folder).absolute())
