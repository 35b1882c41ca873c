"""`feedmill inspect` and `feedmill verify`: plain calls that read an output and change nothing."""

from dataclasses import dataclass

from feedmill import storage
from feedmill.cli import terminal
from feedmill.cli.options import Parser, whole_number
from feedmill.cli.sequences import print_sequence
from feedmill.corpus.comparison import alignment_problems, differences, labels_line_up
from feedmill.corpus.display import Decode
from feedmill.corpus.indexed import DamagedDatasetError
from feedmill.corpus.inspection import Inspection, dataset_problem, inspect_dataset, load_decoder
from feedmill.corpus.keys import LABELS_OF, MASK, group_by_output
from feedmill.corpus.merge_inputs import SUFFIXES, find_datasets
from feedmill.corpus.settings import RL_PROMPTS
from feedmill.errors import ExitStatus, FeedmillError, InputError
from feedmill.manifest import DamagedRecordError, Report
from feedmill.publishing import MANIFEST_SUFFIX, Output, outputs_in, outputs_near

PATH_HELP = "an output prefix, a manifest, a dataset (its prefix, .bin or .idx), a folder or a pattern"
BAR_WIDTH = 40


@dataclass
class Target:
    """What a path means."""

    datasets: list[str]
    manifests: dict[Output, Report]
    problems: list[str]


def find_target(path: str) -> Target:
    location = storage.absolute(path)
    named = Output.at_prefix(location.removesuffix(MANIFEST_SUFFIX))
    if storage.stat(named.manifest_uri) or storage.stat(named.journal_uri):
        datasets, whole = [], [named]
    else:
        datasets, whole = find_datasets(location), outputs_in(location)
        if not datasets and not whole:
            datasets = find_datasets(f"{location}_*")
    files = [f"{prefix}{suffix}" for prefix in datasets for suffix in SUFFIXES]
    target = Target(datasets, {}, [])
    for output in dict.fromkeys(whole + outputs_near(files)):
        if storage.stat(output.journal_uri):
            target.problems.append(f"{output.prefix} is only half published. Run its job again to finish it.")
            continue
        try:
            manifest = output.read_manifest()
        except DamagedRecordError as error:
            target.problems.append(str(error))
            continue
        if manifest and (output in whole or any(output.uri(file.path) in files for file in manifest.outputs)):
            target.manifests[output] = manifest
            listed = (output.uri(file.path) for file in manifest.outputs if output in whole)
            target.datasets += [uri.removesuffix(".idx") for uri in listed if uri.endswith(".idx")]
    target.datasets = list(dict.fromkeys(target.datasets))
    if not (target.datasets or target.manifests or target.problems):
        raise InputError(f"{location}: there is no dataset or manifest here. Check the path.")
    return target


def _manifest_of(target: Target, prefix: str) -> Report | None:
    listing = (
        m for output, m in target.manifests.items() if any(output.uri(f.path) == f"{prefix}.idx" for f in m.outputs)
    )
    return next(listing, None)


def _has_token_labels(target: Target) -> dict[str, bool]:
    manifests = {prefix: _manifest_of(target, prefix) for prefix in target.datasets}
    handlers = {prefix: manifest.config.get("handler_name") for prefix, manifest in manifests.items() if manifest}
    return {prefix: handler not in RL_PROMPTS for prefix, handler in handlers.items() if handler}


def _find_decoder(target: Target, prefix: str, named: str | None) -> Decode | None:
    if named:
        return load_decoder(named)
    if tokenizer := getattr(_manifest_of(target, prefix), "tokenizer", None):
        try:
            return load_decoder(tokenizer["name"], tokenizer.get("added_tokens", ()))
        except FeedmillError as error:
            terminal.tell(f"Warning: samples are shown as ids. {error}")
    return None


def _damage(target: Target) -> list[str]:
    in_datasets = [problem for problem in map(dataset_problem, target.datasets) if problem]
    in_datasets = in_datasets or list(alignment_problems(target.datasets, _has_token_labels(target)))
    in_files = (file.problem(output.folder) for output, m in target.manifests.items() for file in m.outputs)
    return target.problems + in_datasets + [problem for problem in in_files if problem]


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
    if arguments.against and not problems:
        old = find_target(arguments.against)
        problems = old.problems + [problem for problem in map(dataset_problem, old.datasets) if problem]
        if not problems:
            decode = _find_decoder(target, target.datasets[0], arguments.tokenizer)
            problems, status = list(differences(target.datasets, old.datasets, decode)), "different"
    if arguments.json:
        found = {"datasets": target.datasets, "manifests": [output.manifest_uri for output in target.manifests]}
        terminal.print_json({"status": status if problems else "ok", "problems": problems, **found})
    elif problems:
        terminal.say(*problems)
    else:
        files = sum(len(manifest.outputs) for manifest in target.manifests.values())
        hashed = f"{terminal.count(files, 'file')} as the manifest says" if files else "no manifest to check against"
        same = f", the same as {arguments.against}" if arguments.against else ""
        terminal.say(f"OK: {terminal.count(len(target.datasets), 'dataset')} whole, {hashed}{same}.")
    return ExitStatus.CHECK_FAILED if problems else ExitStatus.DONE


def _print_dataset(dataset: Inspection, is_shown_elsewhere: bool) -> None:
    terminal.say(
        dataset.name,
        f"  {terminal.count(dataset.documents, 'document')} ({dataset.empty_documents:,} empty), "
        f"{terminal.count(dataset.sequences, 'sequence')}, {terminal.count(dataset.tokens, 'token')}, {dataset.dtype}",
    )
    if is_shown_elsewhere:
        return
    terminal.say("  sequence lengths: " + ", ".join(f"{name} {value:,.12g}" for name, value in dataset.lengths.items()))
    for span, number in dataset.histogram.items():
        terminal.say(f"  {span:>17} {number:>12,} {'#' * -(-BAR_WIDTH * number // max(dataset.histogram.values()))}")
    for position, sample in enumerate(dataset.samples):
        print_sequence(f"sequence {position}", sample)


def inspect(words: list[str]) -> ExitStatus:
    parser = _make_parser("inspect", "Show a dataset's counts, dtype, sequence lengths and first samples.")
    parser.add_argument("--samples", type=whole_number, default=3, metavar="N", help="how many to show (default: 3)")
    arguments = parser.parse_args(words)
    target = find_target(arguments.path)
    for problem in filter(None, [*target.problems, *map(dataset_problem, target.datasets)]):
        raise DamagedDatasetError(problem)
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
    if arguments.json:
        terminal.print_json({"status": "ok", "datasets": [dataset.model_dump() for dataset in inspections]})
    else:
        for dataset in inspections:
            _print_dataset(dataset, dataset.name in shown_elsewhere)
    return ExitStatus.DONE
