"""`feedmill tokenize` beside datatrove on a JSON Lines corpus with a `text` field, with GPT-2's tokenizer."""

import argparse
import hashlib
import os
import shutil
import sys
from collections import defaultdict
from pathlib import Path

from measure import FEEDMILL, HERE, Cost, measure, print_table, workplace

from feedmill.workers import usable_cores

TOKENIZER = "openai-community/gpt2"


def split_for_datatrove(corpus: Path, folder: Path, parts: int) -> None:
    """datatrove gives each worker whole files."""
    folder.mkdir()
    with corpus.open("rb") as source:
        for part in range(parts):
            (folder / f"{part:04}.jsonl").write_bytes(
                source.read(corpus.stat().st_size // parts + 1) + source.readline()
            )


def sha256(files: list[Path]) -> str:
    hasher = hashlib.sha256()
    for file in sorted(files):
        hasher.update(file.read_bytes())
    return hasher.hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    corpus, cores = arguments.corpus.absolute(), usable_cores()
    costs: dict[str, list[Cost]] = defaultdict(list)
    with workplace() as folder:
        ours, theirs, tenfold = folder / "ours", folder / "theirs", folder / "tenfold.jsonl"
        split_for_datatrove(corpus, folder / "parts", cores)
        with tenfold.open("wb") as file:
            file.writelines(corpus.read_bytes() for _ in range(10))
        os.sync()

        def tokenize(source: Path, fresh: bool = True) -> Cost:
            if fresh:
                shutil.rmtree(ours, ignore_errors=True)
            flags = ["--input", source, "--output-prefix", ours / "c", "--tokenizer-model", TOKENIZER, "--append-eod"]
            hub_cache = os.environ.get("HF_HOME", "~/.cache/huggingface")
            return measure([*FEEDMILL, "tokenize", *flags], XDG_CACHE_HOME=str(folder / "cache"), HF_HOME=hub_cache)

        tokenize(corpus)  # downloads the tokenizer and warms the server
        for _ in range(arguments.runs):
            shutil.rmtree(theirs, ignore_errors=True)
            peer = [sys.executable, HERE / "datatrove_peer.py", folder / "parts", theirs, cores]
            costs["datatrove"].append(measure(peer))
            costs["feedmill"].append(tokenize(corpus))
            if sha256(list(ours.glob("*.bin"))) != sha256(list(theirs.glob("data/*.bin"))):
                sys.exit("The outputs differ.")
            costs["feedmill, nothing changed"].append(tokenize(corpus, fresh=False))
            shutil.rmtree(folder / "cache")
            costs["feedmill, first use of the tokenizer"].append(tokenize(corpus))
        costs["feedmill, ten times the corpus"].append(tokenize(tenfold))
    print_table(costs, dict.fromkeys(["feedmill", "feedmill, first use of the tokenizer"], "datatrove"))


if __name__ == "__main__":
    main()
