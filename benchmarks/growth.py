"""How `feedmill tokenize` grows with its input, its files and its workers, beside gigatoken."""

import shutil
import sys
from collections import defaultdict
from pathlib import Path

from measure import FEEDMILL, HERE, Cost, check_same, measure, medians, parse_corpus_and_runs, print_table, workplace

TOKENIZER, LARGE_COPIES, FILE_COUNTS = "openai-community/gpt2", 10, (2000, 20_000)


def main() -> None:
    arguments = parse_corpus_and_runs(__doc__)
    costs: dict[str, list[Cost]] = defaultdict(list)
    with workplace() as folder:
        ours, theirs, large, text = (
            folder / "ours",
            folder / "their.bin",
            folder / "large.jsonl",
            arguments.corpus.read_bytes(),
        )
        with large.open("wb") as file:
            file.writelines([text] * LARGE_COPIES)
        for count in FILE_COUNTS:
            (folder / str(count)).mkdir()
            for number, line in enumerate(text.splitlines(keepends=True)[:count]):
                (folder / f"{count}/{number:05}.jsonl").write_bytes(line)

        def tokenize(source: Path, *more: str) -> Cost:
            shutil.rmtree(ours, ignore_errors=True)
            keys = [f"input={source}", f"output_prefix={ours}/c", f"tokenizer_model={TOKENIZER}", *more]
            return measure([*FEEDMILL, "tokenize", *keys])

        tokenize(arguments.corpus)  # downloads the tokenizer and warms the server
        for _ in range(arguments.runs):
            for size, source in (("the corpus", arguments.corpus), ("ten times it", large)):
                peer = [sys.executable, HERE / "gigatoken_peer.py", source, theirs, TOKENIZER]
                costs[f"gigatoken, {size}"].append(measure(peer))
                costs[f"feedmill, {size}"].append(tokenize(source))
                check_same(ours.glob("*.bin"), [theirs])
            costs["feedmill, ten times it, one worker"].append(tokenize(large, "workers=1"))
        costs["feedmill, the corpus, reference engine *"].append(tokenize(arguments.corpus, "engine=reference"))
        costs["The same with one worker *"].append(tokenize(arguments.corpus, "engine=reference", "workers=1"))
        for count in FILE_COUNTS:
            costs[f"feedmill, {count:,} files of one document *"].append(tokenize(folder / str(count)))
    baselines = {f"feedmill, {size}": f"gigatoken, {size}" for size in ("the corpus", "ten times it")}
    baselines["feedmill, ten times it, one worker"] = "feedmill, ten times it"
    baselines["The same with one worker *"] = "feedmill, the corpus, reference engine *"
    print_table(costs, baselines)
    for tool in ("gigatoken", "feedmill"):
        small, big = (medians(costs[f"{tool}, {size}"]).wall_seconds for size in ("the corpus", "ten times it"))
        print(f"\n{tool}: {(big - small) / (len(text) * (LARGE_COPIES - 1) / 10**9):.3g} s for each further GB", end="")
    print()


if __name__ == "__main__":
    main()
