"""`feedmill tokenize` beside `datasets.map` on conversations of 2 to 12 paragraphs of a text corpus."""

import argparse
import json
import random
import shutil
import sys
from collections import defaultdict
from pathlib import Path

from instructions import check_equal
from measure import FEEDMILL, HERE, Cost, measure, print_table, workplace

from feedmill.core.work.workers import usable_cores

COUNTS, ROUNDS = (30_000, 300_000), (1, 1, 2, 3, 6)


def write_chats(corpus: Path, target: Path, count: int) -> None:
    texts = (json.loads(line)["text"] for line in corpus.read_bytes().splitlines())
    paragraphs, rng = [each for text in texts for each in text.split("\n\n") if 80 < len(each) < 900], random.Random(1)
    with target.open("w", encoding="utf-8") as file:
        for _ in range(count):
            roles = ["user", "assistant"] * rng.choice(ROUNDS)
            messages = [{"role": role, "content": rng.choice(paragraphs)} for role in roles]
            file.write(json.dumps({"messages": messages}, ensure_ascii=False) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("tokenizer", type=Path, help="Qwen3's folder")
    parser.add_argument("--runs", type=int, default=3, help="of the smaller size; the larger runs once")
    arguments = parser.parse_args()
    costs: dict[str, list[Cost]] = defaultdict(list)
    with workplace() as folder:
        ours, theirs, chats = (folder / name for name in ("ours", "theirs", "chats.jsonl"))
        keys = [f"input={chats}", f"output_prefix={ours}/c", f"tokenizer_model={arguments.tokenizer}"]
        command = [*FEEDMILL, "tokenize", *keys, "handler_name=ChatHandler"]
        peer = [sys.executable, HERE / "chats_peer.py", chats, theirs, usable_cores(), arguments.tokenizer]
        write_chats(arguments.corpus, chats, 10)
        measure(command)  # describes the tokenizer and warms the server
        for count, runs in zip(COUNTS, (arguments.runs, 1), strict=True):
            write_chats(arguments.corpus, chats, count)
            for _ in range(runs):
                shutil.rmtree(ours), shutil.rmtree(theirs, ignore_errors=True)
                costs[f"datasets.map, {count:,}"].append(measure(peer))
                costs[f"feedmill, {count:,}"].append(measure(command))
            check_equal(ours, theirs)
    print_table(costs, {f"feedmill, {count:,}": f"datasets.map, {count:,}" for count in COUNTS})


if __name__ == "__main__":
    main()
