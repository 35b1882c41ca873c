"""`feedmill inspect` and `feedmill verify`: plain calls that read an output and change nothing."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from feedmill.checkpoints.inspection import describe_checkpoints
from feedmill.cli import terminal
from feedmill.cli.options import Parser, whole_number
from feedmill.cli.sequences import print_sequence
from feedmill.cli.targets import Target, find_target
from feedmill.core import storage
from feedmill.core.errors import ConfigError, ExitStatus, FeedmillError
from feedmill.core.publish.outputs import Output
from feedmill.core.report.manifest import Report
from feedmill.core.report.summaries import count
from feedmill.core.settings import Model
from feedmill.corpus.megatron.comparison import alignment_problems, differences, labels_line_up
from feedmill.corpus.megatron.display import Decode
from feedmill.corpus.megatron.indexed import DamagedDatasetError
from feedmill.corpus.megatron.inspection import (
    Inspection,
    blend_problems,
    dataset_problem,
    inspect_dataset,
    load_decoder,
    stored_decoder,
)
from feedmill.corpus.megatron.keys import LABELS_OF, MASK, group_by_output
from feedmill.corpus.rules import RL_PROMPTS
from feedmill.jobs import JOBS
from feedmill.records.reading import RecordsInspection, inspect_records, records_problem

PATH_HELP = "an output prefix, a manifest, a dataset (its prefix, .bin or .idx), a TFRecord file, a folder or a pattern"
BAR_WIDTH = 40


def _owner_of(target: Target, prefix: str) -> tuple[Output, Report] | None:
    listing = (
        (output, manifest)
        for output, manifest in target.manifests.items()
        if any(output.uri(file.path) == f"{prefix}.idx" for file in manifest.outputs)
    )
    return next(listing, None)


def _has_token_labels(target: Target) -> dict[str, bool]:
    manifests = {prefix: owner[1] for prefix in target.datasets if (owner := _owner_of(target, prefix))}
    handlers = {prefix: manifest.config.get("handler_name") for prefix, manifest in manifests.items()}
    return {prefix: handler not in RL_PROMPTS for prefix, handler in handlers.items() if handler}


def _find_decoder(target: Target, prefix: str, named: str | None) -> Decode | None:
    if named:
        return load_decoder(named)
    if (owner := _owner_of(target, prefix)) and (tokenizer := getattr(owner[1], "tokenizer", None)):
        with suppress(FeedmillError):  # the work folder may be out of this user's reach
            if stored := stored_decoder(*owner):
                return stored
        try:
            return load_decoder(tokenizer["name"], tokenizer.get("added_tokens", ()))
        except FeedmillError as error:
            terminal.tell(f"Warning: samples are shown as ids. {error}")
    return None


def _damage(target: Target) -> list[str]:
    in_datasets = [problem for problem in map(dataset_problem, target.datasets) if problem]
    in_datasets = in_datasets or list(alignment_problems(target.datasets, _has_token_labels(target)))
    in_files = (file.problem(output.folder) for output, m in target.manifests.items() for file in m.outputs)
    borrowed = (each for manifest in target.manifests.values() for each in manifest.borrowed.items())
    in_borrowed = (file.problem(folder) for folder, files in borrowed for file in files)
    in_records = map(records_problem, target.record_files)
    in_blends = (problem for each in target.manifests.items() for problem in blend_problems(*each))
    problems = target.problems + in_datasets + list(filter(None, (*in_records, *in_files, *in_borrowed)))
    return problems or list(in_blends)


def _make_parser(command: str, description: str) -> Parser:
    parser = Parser(command, description)
    parser.add_argument("path", help=PATH_HELP)
    parser.add_argument("--tokenizer", help="decode with this tokenizer (default: the one that the manifest names)")
    return parser


def verify(words: list[str]) -> ExitStatus:
    parser = _make_parser(
        "verify", "Check indexes against data, keys against each other, and files against the manifest."
    )
    parser.add_argument("--against", metavar="OLD", help="also compare with this output, and show the first difference")
    arguments = parser.parse_args(words)
    target = find_target(arguments.path)
    problems, status = _damage(target), "damaged"
    if arguments.against and not target.datasets:
        raise ConfigError("--against compares Megatron datasets only.")
    if arguments.against and not problems:
        old = find_target(arguments.against)
        problems = old.problems + [problem for problem in map(dataset_problem, old.datasets) if problem]
        if not problems:
            decode = _find_decoder(target, target.datasets[0], arguments.tokenizer)
            problems, status = list(differences(target.datasets, old.datasets, decode)), "different"
    for output, manifest in target.manifests.items():
        if getattr(manifest, "sources", None) and storage.real(manifest.folder) != storage.real(output.folder):
            terminal.tell(
                f"Warning: the blend in {output.folder} sends a trainer to {manifest.folder}, where it was made."
            )
    if arguments.json:
        found = {
            "datasets": target.datasets,
            "record_files": target.record_files,
            "manifests": [output.manifest_uri for output in target.manifests],
        }
        terminal.print_json({"status": status if problems else "ok", "problems": problems, **found})
    elif problems:
        terminal.say(*problems)
    else:
        files = sum(len(manifest.outputs) for manifest in target.manifests.values())
        hashed = f"{count(files, 'file')} as the manifest says" if files else "no manifest to check against"
        same = f", the same as {arguments.against}" if arguments.against else ""
        kinds = {"dataset": len(target.datasets), "TFRecord file": len(target.record_files)}
        whole = " and ".join(count(number, kind) for kind, number in kinds.items() if number)
        terminal.say(f"OK: {whole or 'the report is'} whole, {hashed}{same}.")
    return ExitStatus.CHECK_FAILED if problems else ExitStatus.DONE


def _print_dataset(dataset: Inspection, is_shown_elsewhere: bool) -> None:
    terminal.say(
        dataset.name,
        f"  {count(dataset.documents, 'document')} ({dataset.empty_documents:,} empty), "
        f"{count(dataset.sequences, 'sequence')}, {count(dataset.tokens, 'token')}, {dataset.dtype}",
    )
    if is_shown_elsewhere:
        return
    terminal.say("  sequence lengths: " + ", ".join(f"{name} {value:,.12g}" for name, value in dataset.lengths.items()))
    for span, number in dataset.histogram.items():
        terminal.say(f"  {span:>17} {number:>12,} {'#' * -(-BAR_WIDTH * number // max(dataset.histogram.values()))}")
    for position, sample in enumerate(dataset.samples):
        print_sequence(f"sequence {position}", sample)


def _print_record_file(file: RecordsInspection) -> None:
    compression = "" if file.compression == "none" else f", {file.compression}"
    terminal.say(f"{file.name}: {count(file.records, 'record')}, {terminal.size(file.payload_bytes)}{compression}")
    for number, features in enumerate(file.samples):
        terminal.say(f"  record {number}{': not a tf.train.Example' if features is None else ''}")
        for name, feature in (features or {}).items():
            more = ", ..." if feature.count > len(feature.values) else ""
            terminal.say(f"    {name}: {feature.dtype} x {feature.count:,} [{', '.join(feature.values)}{more}]")


def _print_checkpoints(checkpoints: list[dict[str, Any]], as_json: bool) -> ExitStatus:
    if as_json:
        terminal.print_json({"status": "ok", "checkpoints": checkpoints})
        return ExitStatus.DONE
    for checkpoint in checkpoints:
        terminal.say(checkpoint["folder"], *(f"  {each['code']}: {each['message']}" for each in checkpoint["problems"]))
        for name, table in checkpoint["tables"].items():
            shapes = (f"    {slot}: float32 {shape}" for slot, shape in table["slots"].items())
            terminal.say(f"  {name}: {count(table['keys'], 'key')}", *shapes)
    return ExitStatus.DONE


def _print_reports(manifests: list[Report], as_json: bool) -> ExitStatus:
    if as_json:
        terminal.print_json({"status": "ok", "reports": [each.model_dump(mode="json") for each in manifests]})
    else:
        for manifest in manifests:
            terminal.show(JOBS[manifest.job].summarize(manifest))
    return ExitStatus.DONE


def inspect(words: list[str]) -> ExitStatus:
    parser = _make_parser(
        "inspect", "Show the counts and first samples of datasets or TFRecord files, or the tables of a checkpoint."
    )
    parser.add_argument("--samples", type=whole_number, default=3, metavar="N", help="how many to show (default: 3)")
    arguments = parser.parse_args(words)
    if checkpoints := describe_checkpoints(arguments.path):
        return _print_checkpoints(checkpoints, arguments.json)
    target = find_target(arguments.path)
    for problem in filter(None, [*target.problems, *map(dataset_problem, target.datasets)]):
        raise DamagedDatasetError(problem)
    if not (target.datasets or target.record_files):
        return _print_reports(list(target.manifests.values()), arguments.json)
    stated, outputs = _has_token_labels(target), group_by_output(target.datasets)
    labels_of = {
        keys[ids]: keys[labels]
        for keys in outputs
        for ids, labels in LABELS_OF.items()
        if ids in keys and labels in keys and labels_line_up(keys[labels], stated.get(keys[labels]))
        if not any(alignment_problems([keys[ids], keys[labels]], stated))
    }
    shown_elsewhere = {*labels_of.values(), *(keys[MASK] for keys in outputs if MASK in keys and "input_ids" in keys)}
    inspections = []
    for prefix in target.datasets:
        samples = 0 if prefix in shown_elsewhere else arguments.samples
        is_text = samples and not any(keys.get(MASK) == prefix for keys in outputs)
        decode = _find_decoder(target, prefix, arguments.tokenizer) if is_text else None
        inspections.append(inspect_dataset(prefix, samples, decode, labels_of.get(prefix)))
    # A folder's files are alike, so only its first one shows samples.
    firsts = {storage.parent(uri): uri for uri in reversed(target.record_files)}.values()
    record_files = [inspect_records(uri, arguments.samples * (uri in firsts)) for uri in target.record_files]
    if arguments.json:
        found: dict[str, Sequence[Model]] = {"datasets": inspections, "record_files": record_files}
        terminal.print_json({"status": "ok"} | {kind: [each.model_dump() for each in found[kind]] for kind in found})
        return ExitStatus.DONE
    for dataset in inspections:
        _print_dataset(dataset, dataset.name in shown_elsewhere)
    for file in record_files:
        _print_record_file(file)
    return ExitStatus.DONE
