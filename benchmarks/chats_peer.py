"""Conversations through `datasets.map` and `apply_chat_template`, which makes no labels.

`python chats_peer.py IN OUT WORKERS TOKENIZER` leaves its result in the Arrow cache under OUT.
"""

import sys

from datasets import load_dataset
from transformers import AutoTokenizer

if __name__ == "__main__":
    source, output, workers, name = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(name)

    def encode(row: dict[str, list[dict[str, str]]]) -> dict[str, list[int]]:
        return {"input_ids": tokenizer.apply_chat_template(row["messages"], return_dict=False)}

    rows = load_dataset("json", data_files=source, split="train", cache_dir=output)
    rows.map(encode, num_proc=int(workers), remove_columns=rows.column_names, cache_file_name=f"{output}/rows.arrow")
