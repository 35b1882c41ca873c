import json
import random
from itertools import accumulate, pairwise

import numpy as np
import pytest

from feedmill.core import storage
from feedmill.corpus.megatron.packing import Packs
from support.corpus import EOS, dataset_files, read_key, tokenize
from support.files import put


def pack_rows(lengths, **settings):
    """Row n is `lengths[n]` tokens long, and its answer is one letter that names it."""
    put("in.jsonl", [{"instruction": " a" * (n - 1), "output": chr(ord("A") + at)} for at, n in enumerate(lengths)])
    return tokenize(handler_name="AlpacaStyleInstructionHandler", pack=True, **settings)


def names():
    return ["".join(chr(label + 33) for label in labels if label != -100) for labels in read_key("labels")]


def pack_plainly(lengths, members, room):
    packs, members = [], list(members)
    while members:
        packs.append([])
        while fitting := [at for at in members if lengths[at] <= room - sum(lengths[each] for each in packs[-1])]:
            packs[-1].append(max(fitting, key=lambda at: (lengths[at], at)))
            members.remove(packs[-1][-1])
    return packs


def test_the_longest_and_latest_row_goes_first_and_one_of_seq_length_is_dropped(root):
    report = pack_rows([3, 5, 3, 4, 10], seq_length=10, work_dir=root)
    assert names() == ["BD", "CA"]
    assert read_key("attention_mask") == [[1] * 10] * 2
    assert read_key("input_ids")[1][6:] == [EOS] * 4
    assert (report.rows.dropped, report.packing.fill_ratio) == ({"too_long": 1}, 0.75)


def test_neat_pack_numbers_the_samples_and_reuses_the_subsets():
    pack_rows([3, 5, 3, 4], seq_length=10)
    assert pack_rows([3, 5, 3, 4], seq_length=10, neat_pack=True).subsets.reused == 1
    assert read_key("attention_mask") == [[1] * 5 + [2] * 4 + [0], [1] * 3 + [2] * 3 + [0] * 4]


@pytest.mark.parametrize(("n_subs", "packs"), [(1, ["EDCA"]), (2, ["A", "DC", "E"]), (6, ["A", "C", "D", "E"])])
def test_n_subs_cuts_groups_in_which_long_rows_count(n_subs, packs):
    pack_rows([2, 30, 2, 2, 2], seq_length=20, n_subs=n_subs)
    assert names() == packs


@pytest.mark.parametrize(("seed", "count", "n_subs"), [(0, 300, 1), (1, 300, 7), (2, 1001, 1001), (3, 50, 3)])
def test_packs_are_those_of_the_plain_rule(seed, count, n_subs):
    rng = random.Random(seed)
    lengths, gap = [rng.randint(1, 39) for _ in range(count)], count // n_subs
    packs = Packs.plan(np.array(lengths), np.arange(1, count + 1), 40, n_subs)
    groups = [range(start, min(start + gap, count)) for start in range(0, count, gap)]
    right = [pack for group in groups for pack in pack_plainly(lengths, group, 39)]
    assert [packs.members[start:end].tolist() for start, end in pairwise([0, *packs.ends])] == right


@pytest.mark.parametrize("seed", range(3))
def test_unpacking_gives_back_every_sample_once_at_any_subset_size(seed, monkeypatch):
    monkeypatch.setattr("feedmill.corpus.megatron.packing.BLOCK_TOKENS", 100)
    rng = random.Random(seed)
    lengths = [rng.randint(2, 40) for _ in range(26)]
    pack_rows(lengths, seq_length=32, neat_pack=True)
    packed, files = [read_key(key) for key in ("input_ids", "labels", "attention_mask")], dataset_files()
    boundaries = map(json.loads, storage.read_bytes(storage.absolute("out/c.packs.jsonl")).splitlines())
    unpacked = []
    for ids, labels, mask, sizes in zip(*packed, boundaries, strict=True):
        assert mask == [n for n, size in enumerate(sizes, 1) for _ in range(size)] + [0] * (32 - sum(sizes))
        unpacked += [(ids[start:end], labels[start:end]) for start, end in pairwise([0, *accumulate(sizes)])]
    pack_rows(lengths, seq_length=32, neat_pack=True, subset_mb=0.0002, workers=2)
    assert dataset_files() == files
    tokenize(handler_name="AlpacaStyleInstructionHandler", seq_length=32)
    assert sorted(unpacked) == sorted(zip(read_key("input_ids"), read_key("labels"), strict=True))
