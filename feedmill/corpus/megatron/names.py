"""The names of an output's files, and the keys by which MindSpeed's trainers find post-training datasets."""

import re

from feedmill.core import storage
from feedmill.core.publish.outputs import Output
from feedmill.core.reading.listing import glob, is_hidden
from feedmill.core.reading.own_files import OwnFiles

IGNORED = -100
"""The label of a token that is not trained."""
PART_HASH_LETTERS = 20
PART_NAME = rf".+-[0-9a-f]{{{PART_HASH_LETTERS}}}"
SUFFIXES = (".bin", ".idx")
PACKS_SUFFIX, PARTS_SUFFIX = ".packs.jsonl", "_parts"
PER_SPLIT_SUFFIX, DATA_PATH_SUFFIX = ".blend.json", ".blend.txt"
MASK = "attention_mask"
RL_PROMPTS = tuple(f"{kind}AlpacaStyleInstructionHandler" for kind in ("R1", "Math17k", "PPO"))
"""The handlers whose labels are bare answers, which do not line up with the ids."""
SUPERVISED_KEYS = ["input_ids", MASK, "labels"]
PREFERENCE_KEYS = ["chosen_input_ids", "chosen_labels", "rejected_input_ids", "rejected_labels"]
LABELS_OF = {"input_ids": "labels", "chosen_input_ids": "chosen_labels", "rejected_input_ids": "rejected_labels"}

OWN_FILES = OwnFiles(
    by_path=r"/tokenizer/[0-9a-f]{32}/.+$|_(document|sentence)(-[0-9a-f]{20})?\.(bin|idx)$",
    candidate=r"\.(packs|blend)\b[^/]*$",
    start=rb'\{\s*"train": \[\s*"[-+.e\d]+",\s*"(/|s3://)|[-+.e\d]+ (/|s3://)\S+_(document|sentence)'
    rb"|\[\d+(, \d+)*(\]\n|,? ?\Z)",
)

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


class DatasetsOutput(Output):
    pointers = ((".idx", "/state.json"), (PER_SPLIT_SUFFIX, DATA_PATH_SUFFIX, "/dataset_dict.json"))
    lasting_folders = (PARTS_SUFFIX,)


def find_datasets(location: str) -> list[str]:
    """The prefixes of the datasets that a prefix, file, folder or pattern means, sorted by code point."""
    files = storage.stat_many(location + suffix for suffix in ("", *SUFFIXES)).values()
    uris = [file.uri for file in files if file.uri.endswith(SUFFIXES)]
    if not uris:
        matches = (file for suffix in ("", *SUFFIXES) for file in glob(location + suffix))
        listed = storage.list_folder(location).files or matches
        uris = [file.uri for file in listed if file.uri.endswith(SUFFIXES) and not is_hidden(file.uri)]
    return sorted({uri.rpartition(".")[0] for uri in uris})
