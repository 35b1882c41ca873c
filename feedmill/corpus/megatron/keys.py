"""The keys of post-training outputs, by which MindSpeed's trainers find them."""

import re

IGNORED = -100
"""The label of a token that is not trained."""
PART_HASH_LETTERS = 20
PART_NAME = rf".+-[0-9a-f]{{{PART_HASH_LETTERS}}}"
SUFFIXES = (".bin", ".idx")
PACKS_SUFFIX = ".packs.jsonl"
MASK = "attention_mask"
SUPERVISED_KEYS = ["input_ids", MASK, "labels"]
PREFERENCE_KEYS = ["chosen_input_ids", "chosen_labels", "rejected_input_ids", "rejected_labels"]
LABELS_OF = {"input_ids": "labels", "chosen_input_ids": "chosen_labels", "rejected_input_ids": "rejected_labels"}

_KEYED_DATASET = re.compile(r"(.*)_packed_([^/]+)_(document|sentence)")


def dataset_name(key: str, is_named_sentence: bool) -> str:
    """What follows the output prefix. It says `packed` whether or not samples are."""
    return f"packed_{key}_{'sentence' if is_named_sentence else 'document'}"


def parse_dataset(prefix: str) -> tuple[str, str] | None:
    """The output prefix and the key, if this is a post-training dataset."""
    parts = _KEYED_DATASET.fullmatch(prefix)
    return (parts[1], parts[2]) if parts else None


def group_by_output(datasets: list[str]) -> list[dict[str, str]]:
    """For each output among these datasets, its datasets by key."""
    outputs: dict[str, dict[str, str]] = {}
    for prefix in datasets:
        if parsed := parse_dataset(prefix):
            outputs.setdefault(parsed[0], {})[parsed[1]] = prefix
    return list(outputs.values())
