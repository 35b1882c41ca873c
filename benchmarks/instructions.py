"""`feedmill tokenize` beside `datasets.map` on instruction rows cut from a text corpus, and packing on its own."""

import json
import shutil
import sys
import time
from collections import defaultdict
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute
from measure import FEEDMILL, HERE, Cost, measure, parse_corpus_and_runs, print_table, workplace

from feedmill.core.work.workers import usable_cores
from feedmill.corpus.megatron.packing import Packs

TOKENIZER = "openai-community/gpt2"
PROMPT_SHARE = 1 / 3


def write_rows(corpus: Path, target: Path, count: int, characters: int) -> None:
    texts = [json.loads(line)["text"] for line in corpus.read_bytes().splitlines()]
    pieces = (text[start : start + characters] for text in cycle(texts) for start in range(0, len(text), characters))
    with target.open("w", encoding="utf-8") as file:
        for piece in islice(pieces, count):
            cut = int(len(piece) * PROMPT_SHARE)
            file.write(json.dumps({"instruction": piece[:cut], "output": piece[cut:]}, ensure_ascii=False) + "\n")


def check_equal(ours: Path, theirs: Path) -> None:
    table = pa.concat_tables(pa.ipc.open_stream(file).read_all() for file in sorted(theirs.glob("rows*.arrow")))
    for key in table.column_names:
        right = pa.compute.list_flatten(table[key]).to_numpy()
        if not np.array_equal(np.fromfile(ours / f"c_packed_{key}_document.bin", "<i4"), right):
            sys.exit(f"The outputs differ in {key}.")


def main() -> None:
    arguments = parse_corpus_and_runs(__doc__)
    costs: dict[str, list[Cost]] = defaultdict(list)
    with workplace() as folder:
        ours, theirs, rows, short_rows = (folder / name for name in ("ours", "theirs", "rows.jsonl", "short.jsonl"))
        write_rows(arguments.corpus, rows, 200_000, characters=800)
        write_rows(arguments.corpus, short_rows, 1_000_000, characters=130)

        def tokenize(source: Path, *more: str, fresh: bool = True) -> Cost:
            if fresh:
                shutil.rmtree(ours, ignore_errors=True)
            settings = ["handler_name=AlpacaStyleInstructionHandler", "prompt_type=default", *more]
            paths = [f"input={source}", f"output_prefix={ours}/c", f"tokenizer_name_or_path={TOKENIZER}"]
            return measure([*FEEDMILL, "tokenize", *paths, *settings])

        tokenize(rows)  # downloads the tokenizer and warms the server
        for _ in range(arguments.runs):
            shutil.rmtree(theirs, ignore_errors=True)
            peer = [sys.executable, HERE / "datasets_peer.py", rows, theirs, usable_cores(), TOKENIZER]
            costs["datasets.map"].append(measure(peer))
            costs["feedmill"].append(tokenize(rows))
            check_equal(ours, theirs)
        costs["feedmill, a million short rows"].append(tokenize(short_rows, "seq_length=2048"))
        costs["then packing them"].append(tokenize(short_rows, "seq_length=2048", "pack=true", fresh=False))
    print_table(costs, {"feedmill": "datasets.map"})

    lengths, start = np.random.default_rng(0).integers(1, 4096, 10**6), time.perf_counter()
    Packs.plan(lengths, np.arange(1, len(lengths) + 1), 4096, 1)
    print(f"\nChoosing the packs for a million lengths up to 4,095: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
