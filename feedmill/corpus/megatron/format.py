"""Megatron datasets for `inspect` and `verify`."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from feedmill.core import storage
from feedmill.core.errors import FeedmillError
from feedmill.core.examining import FileFormat, Target
from feedmill.core.publish.outputs import Output
from feedmill.core.report.manifest import Report
from feedmill.corpus.megatron import names
from feedmill.corpus.megatron.comparison import alignment_problems, differences, labels_line_up
from feedmill.corpus.megatron.display import Decode
from feedmill.corpus.megatron.indexed import DamagedDatasetError
from feedmill.corpus.megatron.inspection import DatasetInspection, dataset_problem, inspect_dataset
from feedmill.corpus.tokenizer.decoders import load_decoder, stored_decoder


def _owners(target: Target) -> dict[str, tuple[Output, Report]]:
    """By a dataset's prefix."""
    pairs = target.manifests.items()
    return {output.uri(file.path).removesuffix(".idx"): (output, own) for output, own in pairs for file in own.outputs}


def _has_token_labels(target: Target) -> dict[str, bool]:
    handlers = {prefix: manifest.config.get("handler_name") for prefix, (_, manifest) in _owners(target).items()}
    return {prefix: handler not in names.RL_PROMPTS for prefix, handler in handlers.items() if handler}


def find_decoder(target: Target, owner: tuple[Output, Report] | None) -> Decode | None:
    if target.tokenizer:
        return load_decoder(target.tokenizer)
    if owner and (tokenizer := getattr(owner[1], "tokenizer", None)):
        with suppress(FeedmillError):  # the work folder may be out of this user's reach
            if stored := stored_decoder(*owner):
                return stored
        try:
            return load_decoder(tokenizer["name"], tokenizer.get("added_tokens", ()))
        except FeedmillError as error:
            target.warnings.append(f"samples are shown as ids. {error}")
    return None


def _blend_problems(target: Target) -> Iterator[str]:
    """A blend's paths are absolute. After a copy or a move they name other files than those beside it, or none."""
    for output, manifest in target.manifests.items():
        if any(file.path.endswith(names.PER_SPLIT_SUFFIX) for file in manifest.outputs) and storage.real(
            manifest.folder
        ) != storage.real(output.folder):
            said = f"blend in {output.folder} sends a trainer to"
            target.warnings.append(f"the {said} {manifest.folder}, where it was made.")
            problems = (
                file.problem(manifest.folder) for file in manifest.outputs if file.path.endswith(names.SUFFIXES)
            )
            yield from (f"The {said} its old folder. {problem} Run its job again." for problem in problems if problem)


class Datasets(FileFormat):
    key, noun, suffixes = "datasets", "dataset", names.SUFFIXES

    def find(self, location: str) -> list[str]:
        return names.find_datasets(location)

    def among(self, listed: Iterable[str]) -> list[str]:
        return [uri.removesuffix(".idx") for uri in listed if uri.endswith(".idx")]

    def outputs_near(self, items: list[str]) -> list[Output]:
        return names.DatasetsOutput.near([f"{prefix}.idx" for prefix in items])

    def problems(self, items: list[str], target: Target) -> list[str]:
        damaged = list(filter(None, map(dataset_problem, items)))
        return damaged or [*alignment_problems(items, _has_token_labels(target)), *_blend_problems(target)]

    def differences(self, items: list[str], old_items: list[str], target: Target) -> Iterator[str]:
        return differences(items, old_items, find_decoder(target, _owners(target).get(items[0])))

    def inspect(self, items: list[str], target: Target, samples: int) -> tuple[list[DatasetInspection], list[str]]:
        for problem in filter(None, map(dataset_problem, items)):
            raise DamagedDatasetError(problem)
        stated, outputs, owners = _has_token_labels(target), names.group_by_output(items), _owners(target)
        labels_of = {
            keys[ids]: keys[labels]
            for keys in outputs
            for ids, labels in names.LABELS_OF.items()
            if ids in keys and labels in keys and labels_line_up(keys[labels], stated.get(keys[labels]))
            if not any(alignment_problems([keys[ids], keys[labels]], stated))
        }
        elsewhere = {
            *labels_of.values(),
            *(keys[names.MASK] for keys in outputs if names.MASK in keys and "input_ids" in keys),
        }
        found = []
        for prefix in items:
            shown = 0 if prefix in elsewhere else samples
            is_text = shown and not any(keys.get(names.MASK) == prefix for keys in outputs)
            decode = find_decoder(target, owners.get(prefix)) if is_text else None
            found.append(inspect_dataset(prefix, shown, decode, labels_of.get(prefix)))
        return found, [line for dataset in found for line in dataset.lines(is_brief=dataset.name in elsewhere)]
