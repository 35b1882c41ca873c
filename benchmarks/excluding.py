"""What `exclude` costs with 10 MB of evaluation text, and whether it finds ten texts that are planted in a corpus."""

import json
import random
import shutil
import sys
from collections import defaultdict

from measure import FEEDMILL, Cost, measure, parse_corpus_and_runs, print_table, workplace

TOKENIZER, EVALUATION_BYTES, PLANTED = "openai-community/gpt2", 10**7, 10
WORDS = ["mill", "wheel", "grain", "river", "stone", "flour", "sluice", "barley", "turns", "under", "beside", "slowly"]


def made_up_texts(rng: random.Random) -> list[str]:
    """In English and Chinese by turns, short and long, and unlike anything in a real corpus."""
    texts, size_bytes = [], 0
    while size_bytes < EVALUATION_BYTES:
        count, is_chinese = rng.choice([12, 20, 100, 300]), len(texts) % 2
        hanzi = (chr(rng.randrange(0x4E00, 0x5E00)) for _ in range(count // 2))
        texts.append("".join(hanzi) if is_chinese else " ".join(rng.choices(WORDS, k=count)).capitalize() + "?")
        size_bytes += len(texts[-1].encode())
    return texts


def main() -> None:
    arguments, rng = parse_corpus_and_runs(__doc__), random.Random(1)
    texts, lines = made_up_texts(rng), arguments.corpus.read_bytes().splitlines()
    places = sorted(rng.sample(range(len(lines)), PLANTED))
    for at, planted in zip(places, texts, strict=False):
        text = json.loads(lines[at])["text"]
        lines[at] = json.dumps({"text": f"{text[: len(text) // 2]} {planted}\n{text[len(text) // 2 :]}"}).encode()
    costs: dict[str, list[Cost]] = defaultdict(list)
    with workplace() as folder:
        (corpus := folder / "corpus.jsonl").write_bytes(b"\n".join(lines))
        (sets := folder / "sets.jsonl").write_text("".join(json.dumps({"question": text}) + "\n" for text in texts))
        command = [*FEEDMILL, "tokenize", f"input={corpus}", f"output_prefix={folder}/out/c"]
        for name, more in [("without", []), ("with exclude", [f"exclude={sets}"])] * arguments.runs:
            shutil.rmtree(folder / "out", ignore_errors=True)
            costs[name].append(measure([*command, f"tokenizer_model={TOKENIZER}", *more]))
        rejects = (folder / "out/c.rejects.jsonl").read_text().splitlines()
        if [json.loads(reject)["line"] - 1 for reject in rejects] != places:
            sys.exit("The excluded documents are not the planted ones.")
    print_table(costs, {"with exclude": "without"})


if __name__ == "__main__":
    main()
