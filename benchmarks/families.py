"""`feedmill tokenize` with today's tokenizers: beside gigatoken, or beside its own reference engine."""

import argparse
import shutil
import sys
from collections import defaultdict
from pathlib import Path

import orjson
from measure import FEEDMILL, HERE, Cost, check_same, measure, print_table, workplace

GPT2 = "openai-community/gpt2"
BYTE_LEVEL, SENTENCEPIECE = ("gpt2", "qwen3", "llama3_1", "deepseek_v3", "gptoss"), ("llama2", "gemma3")


def write_inputs(corpus: Path, folder: Path) -> dict[str, Path]:
    inputs = {"the corpus": corpus, "ten times the corpus": folder / "ten.jsonl", "its lines": folder / "lines.jsonl"}
    with inputs["ten times the corpus"].open("wb") as file:
        file.writelines([corpus.read_bytes()] * 10)
    with corpus.open("rb") as documents, inputs["its lines"].open("wb") as file:
        lines = (line for document in documents for line in orjson.loads(document)["text"].split("\n") if line)
        file.writelines(orjson.dumps({"text": line}) + b"\n" for line in lines)
    return inputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("tokenizers", type=Path, help=f"holds the folders {', '.join(BYTE_LEVEL[1:] + SENTENCEPIECE)}")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    costs: dict[str, list[Cost]] = defaultdict(list)
    baselines = {}
    with workplace() as folder:
        inputs, ours, theirs = write_inputs(arguments.corpus, folder), folder / "ours", folder / "theirs"

        def tokenize(output: Path, source: Path, tokenizer: object, *more: str) -> Cost:
            shutil.rmtree(output, ignore_errors=True)
            keys = [f"input={source}", f"output_prefix={output}/c", f"tokenizer_model={tokenizer}", *more]
            return measure([*FEEDMILL, "tokenize", *keys, "tokenizer_hf_no_include_special_tokens=true"])

        trials = [(name, "ten times the corpus") for name in BYTE_LEVEL] + [("qwen3", "its lines")]
        for name, size in trials + [(name, "the corpus") for name in SENTENCEPIECE]:
            tokenizer = GPT2 if name == "gpt2" else arguments.tokenizers / name
            peer = f"{'engine=reference' if name in SENTENCEPIECE else 'gigatoken'}, {name}, {size}"
            baselines[own := f"feedmill, {name}, {size}"] = peer
            tokenize(ours, HERE.parent / "examples/text/corpus.jsonl", tokenizer)  # describes the tokenizer, once
            for _ in range(arguments.runs):
                if name in SENTENCEPIECE:
                    costs[peer].append(tokenize(theirs, inputs[size], tokenizer, "engine=reference"))
                else:
                    shutil.rmtree(theirs, ignore_errors=True), theirs.mkdir()
                    command = [sys.executable, HERE / "gigatoken_peer.py", inputs[size], theirs / "c.bin", tokenizer]
                    costs[peer].append(measure(command))
                costs[own].append(tokenize(ours, inputs[size], tokenizer))
            check_same(ours.glob("*.bin"), theirs.glob("*.bin"))
    print_table(costs, baselines)


if __name__ == "__main__":
    main()
