"""What a run costs when there is next to nothing to do, beside a Prefect flow with one task."""

import shutil
import sys
from collections import defaultdict

from measure import FEEDMILL, HERE, Cost, measure, parse_corpus_and_runs, print_table, workplace

BARE_FLOW = "from prefect import flow, task\n@task\ndef one(): return 1\n@flow\ndef bare(): return one()\nbare()"
EXAMPLES, TOKENIZER = HERE.parent / "examples", "tokenizer_model=openai-community/gpt2"
NO_SERVER = {"PREFECT_API_URL": "", "PREFECT_SERVER_EPHEMERAL_ENABLED": "true"}


def main() -> None:
    arguments = parse_corpus_and_runs(__doc__, runs=5)
    costs: dict[str, list[Cost]] = defaultdict(list)
    with workplace() as folder:
        out, bare = folder / "out", [sys.executable, "-c", BARE_FLOW]
        tiny = {
            "tokenize": [f"input={EXAMPLES}/text/corpus.jsonl", f"output_prefix={out}/c", TOKENIZER],
            "records": [f"recipe={EXAMPLES}/clicks/recipe.yaml", f"train={EXAMPLES}/clicks/train.csv", f"output={out}"],
            "checkpoint": [f"test={EXAMPLES}/checkpoints/test", "ready=now", f"output={out}"],
            "tasklogs": [f"input={EXAMPLES}/tasklogs", f"output={out}"],
            "serving": [f"input={EXAMPLES}/serving", f"output={out}"],
        }
        rerun = [*FEEDMILL, "tokenize", f"input={arguments.corpus}", f"output_prefix={folder}/large/c", TOKENIZER]
        measure(rerun)
        for _ in range(arguments.runs):
            costs["A bare flow"].append(measure(bare))
            for job, keys in tiny.items():
                shutil.rmtree(out, ignore_errors=True)
                costs[f"`{job}` on its example"].append(measure([*FEEDMILL, job, *keys]))
            costs["`tokenize` on the corpus, nothing changed"].append(measure(rerun))
        baselines = dict.fromkeys(list(costs)[1:], "A bare flow")
        for _ in range(arguments.runs):
            shutil.rmtree(out, ignore_errors=True)
            costs["A bare flow, no server"].append(measure(bare, **NO_SERVER))
            costs["`tokenize`, no server"].append(measure([*FEEDMILL, "tokenize", *tiny["tokenize"]], **NO_SERVER))
            costs["`tokenize --help`"].append(measure([*FEEDMILL, "tokenize", "--help"]))
            costs["`inspect` on the corpus's output"].append(measure([*FEEDMILL, "inspect", folder / "large/c"]))
    print_table(costs, baselines | {"`tokenize`, no server": "A bare flow, no server"})


if __name__ == "__main__":
    main()
