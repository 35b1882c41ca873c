"""Instruction rows through `datasets.map`, with a transformers call for each row's prompt and answer.

`python datasets_peer.py IN OUT WORKERS TOKENIZER` leaves its result in the Arrow cache under OUT.
"""

import sys

from datasets import load_dataset
from transformers import AutoTokenizer

if __name__ == "__main__":
    source, output, workers, name = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(name)

    def encode(row: dict[str, str]) -> dict[str, list[int]]:
        prompt, answer = tokenizer([f"Human: {row['instruction']}\nAssistant:", row["output"]])["input_ids"]
        answer.append(tokenizer.eos_token_id)
        mask = [1] * (len(prompt) + len(answer))
        return {"input_ids": prompt + answer, "attention_mask": mask, "labels": [-100] * len(prompt) + answer}

    rows = load_dataset("json", data_files=source, split="train", cache_dir=output)
    rows.map(encode, num_proc=int(workers), remove_columns=rows.column_names, cache_file_name=f"{output}/rows.arrow")
