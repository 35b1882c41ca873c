"""`feedmill tokenize` beside datatrove, on a JSON Lines corpus with a `text` field."""

import os
import shutil
import sys
from collections import defaultdict
from pathlib import Path

from measure import FEEDMILL, HERE, Cost, check_same, measure, parse_corpus_and_runs, print_table, workplace

from feedmill.core.work.workers import usable_cores

GPT2, T5 = "openai-community/gpt2", "google-t5/t5-small"
FIRST_USE = "feedmill, GPT-2, the first time that a machine uses it"
T5_SHARE = 8
"""T5 is slow for both, and gets every eighth document."""


def split_for_datatrove(corpus: Path, folder: Path, parts: int) -> None:
    """datatrove gives each worker whole files."""
    folder.mkdir()
    with corpus.open("rb") as source:
        for part in range(parts):
            (folder / f"{part:04}.jsonl").write_bytes(
                source.read(corpus.stat().st_size // parts + 1) + source.readline()
            )


def main() -> None:
    arguments = parse_corpus_and_runs(__doc__)
    corpus, cores = arguments.corpus.absolute(), usable_cores()
    costs: dict[str, list[Cost]] = defaultdict(list)
    with workplace() as folder:
        ours, theirs, sample = folder / "ours", folder / "theirs", folder / "sample.jsonl"
        sample.write_bytes(b"".join(corpus.read_bytes().splitlines(keepends=True)[::T5_SHARE]))

        def tokenize(source: Path, tokenizer: str) -> Cost:
            shutil.rmtree(ours, ignore_errors=True)
            # T5's tokenizer adds its EOS by itself.
            keys = [f"input={source}", f"tokenizer_model={tokenizer}", f"append_eod={tokenizer == GPT2}"]
            caches = {"XDG_CACHE_HOME": f"{folder}/cache", "HF_HOME": os.getenv("HF_HOME", "~/.cache/huggingface")}
            return measure([*FEEDMILL, "tokenize", f"output_prefix={ours}/c", *keys], **caches)

        for name, source, tokenizer, eos in [("GPT-2", corpus, GPT2, "<|endoftext|>"), ("T5", sample, T5, "</s>")]:
            split_for_datatrove(source, folder / name, cores)
            tokenize(sample, tokenizer)  # downloads the tokenizer and warms the server
            for _ in range(arguments.runs):
                shutil.rmtree(theirs, ignore_errors=True)
                peer = [sys.executable, HERE / "datatrove_peer.py", folder / name, theirs, cores, tokenizer, eos]
                costs[f"datatrove, {name}"].append(measure(peer))
                costs[f"feedmill, {name}"].append(tokenize(source, tokenizer))
                check_same(ours.glob("*.bin"), theirs.glob("data/*.bin"))
                if tokenizer == GPT2:
                    shutil.rmtree(folder / "cache")
                    costs[FIRST_USE].append(tokenize(source, tokenizer))
    print_table(costs, {FIRST_USE: "datatrove, GPT-2"} | {f"feedmill, {n}": f"datatrove, {n}" for n in ("GPT-2", "T5")})


if __name__ == "__main__":
    main()
