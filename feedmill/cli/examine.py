"""`feedmill inspect` and `feedmill verify`: plain calls that read an output and change nothing."""

from dataclasses import dataclass

from feedmill import storage
from feedmill.cli import terminal
from feedmill.cli.options import Parser
from feedmill.corpus.indexed import DamagedDatasetError
from feedmill.corpus.inspection import Decode, Inspection, dataset_problem, inspect_dataset, load_decoder
from feedmill.corpus.merge import SUFFIXES, find_datasets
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


def verify(words: list[str]) -> ExitStatus:
    parser = Parser("verify", "Check each index against its data, and each manifest against its files.")
    parser.add_argument("path", help=PATH_HELP)
    arguments = parser.parse_args(words)
    target = find_target(arguments.path)
    listed = [(output, file) for output, manifest in target.manifests.items() for file in manifest.outputs]
    found = [*map(dataset_problem, target.datasets), *(file.problem(output.folder) for output, file in listed)]
    problems = target.problems + [problem for problem in found if problem]
    if arguments.json:
        manifests = [output.manifest_uri for output in target.manifests]
        status = "damaged" if problems else "ok"
        terminal.print_json(
            {"status": status, "problems": problems, "datasets": target.datasets, "manifests": manifests}
        )
    elif problems:
        terminal.say(*problems)
    else:
        hashed = (
            f"{terminal.count(len(listed), 'file')} as the manifest says" if listed else "no manifest to check against"
        )
        terminal.say(f"OK: {terminal.count(len(target.datasets), 'dataset')} whole, {hashed}.")
    return ExitStatus.CHECK_FAILED if problems else ExitStatus.DONE


def _decoder_from_manifest(target: Target, prefix: str) -> Decode | None:
    for output, manifest in target.manifests.items():
        tokenizer = getattr(manifest, "tokenizer", None)
        if tokenizer and any(output.uri(file.path) == f"{prefix}.idx" for file in manifest.outputs):
            try:
                return load_decoder(tokenizer["name"])
            except FeedmillError as error:
                terminal.tell(f"Warning: samples are shown as ids. {error}")
    return None


def _describe(dataset: Inspection) -> list[str]:
    most = max(dataset.histogram.values(), default=1)
    lines = [
        dataset.name,
        f"  {terminal.count(dataset.documents, 'document')} ({dataset.empty_documents:,} empty), "
        f"{terminal.count(dataset.sequences, 'sequence')}, {terminal.count(dataset.tokens, 'token')}, {dataset.dtype}",
        "  sequence lengths: " + ", ".join(f"{name} {value:,.12g}" for name, value in dataset.lengths.items()),
        *(
            f"  {span:>17} {number:>12,} {'#' * -(-BAR_WIDTH * number // most)}"
            for span, number in dataset.histogram.items()
        ),
    ]
    for sample in dataset.samples:
        shown = sample.ids if sample.text is None else repr(sample.text)
        more = " ..." if sample.length > len(sample.ids) else ""
        lines.append(f"  sequence {sample.sequence} ({terminal.count(sample.length, 'token')}): {shown}{more}")
    return lines


def inspect(words: list[str]) -> ExitStatus:
    parser = Parser("inspect", "Show a dataset's counts, dtype, sequence lengths and first samples.")
    parser.add_argument("path", help=PATH_HELP)
    parser.add_argument("--samples", type=int, default=3, metavar="N", help="how many sequences to show (default: 3)")
    parser.add_argument("--tokenizer", help="decode with this tokenizer (default: the one that the manifest names)")
    arguments = parser.parse_args(words)
    target = find_target(arguments.path)
    if target.problems:
        raise DamagedDatasetError(target.problems[0])
    inspections = []
    for prefix in target.datasets:
        decode = None
        if arguments.samples:
            decode = (
                load_decoder(arguments.tokenizer) if arguments.tokenizer else _decoder_from_manifest(target, prefix)
            )
        inspections.append(inspect_dataset(prefix, arguments.samples, decode))
    if arguments.json:
        terminal.print_json({"status": "ok", "datasets": [dataset.model_dump() for dataset in inspections]})
    else:
        terminal.say("\n\n".join("\n".join(_describe(dataset)) for dataset in inspections))
    return ExitStatus.DONE
