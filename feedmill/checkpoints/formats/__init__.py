"""One interface to every format's tables. A reader checks the structure from listings and headers, and reads no row."""

from collections.abc import Callable

from feedmill.checkpoints.dumps import Dump, Step
from feedmill.checkpoints.findings import Findings, UnreadableError
from feedmill.checkpoints.formats import distributed, ranked, safetensors, tensorflow
from feedmill.checkpoints.formats.recsdk import RecSdkReader
from feedmill.checkpoints.recognising import Format, Recognised
from feedmill.checkpoints.tables import Table, Tables
from feedmill.core import storage
from feedmill.core.errors import ConfigError, InputError, NotReadyError
from feedmill.core.report.summaries import name_some
from feedmill.core.storage import FileInfo

READERS: dict[Format, Callable[[list[FileInfo], Findings], Tables]] = {
    "DynamicEmb": ranked.read_dynamic_emb,
    "torch.distributed": distributed.read,
    "TFRA": ranked.read_tfra,
    "safetensors": safetensors.read,
    "TensorFlow": tensorflow.read,
}


def _read_other(dump: Dump, place: str, held: Recognised, found: Findings) -> Tables:
    """TFRA keeps the model's other variables in a TensorFlow checkpoint beside its own files."""
    tables, files = READERS[held.format](held.files, found), held.files
    indexes = dump.indexes_in(place) if held.format != "TensorFlow" else []
    if held.format == "TFRA" and len(indexes) == 1:
        files = files + (beside := dump.with_data_files(indexes.pop()))
        tables = tensorflow.read(beside, found) | tables
    folders = (
        uri for uri in dump.list_folder(place).folders if not any(file.uri.startswith(f"{uri}/") for file in files)
    )
    if others := [*filter(dump.is_known_checkpoint, folders), *(file.uri for file in indexes)]:
        names = name_some(list(map(storage.name, others)))
        found.warn("not_compared", f"{place} holds more checkpoints, which are not checked: {names}. Name each itself.")
    return tables


def check_tables(
    dump: Dump,
    step: Step,
    found: Findings,
    reads_slices: bool = False,
    marker: str = "_SUCCESS",
    ranks: int | None = None,
) -> Tables:
    if (place := dump.checkpoint_folder(step)) is None:
        found.problem("not_found", f"{dump.path} has no sparse checkpoint{'' if step is None else f' of step {step}'}.")
        return {}
    if (held := dump.format_at(place)).format == "RecSDK":
        return RecSdkReader(dump, reads_slices, marker, ranks).tables(place, found)
    if held.format == "unknown":
        names = name_some([storage.name(file.uri) for file in held.files])
        what = f"{place} is" if held.files[0].uri == place else f"{place} holds {names}, which is"
        message = f"{what} not one checkpoint in a known format: RecSDK, {', '.join(READERS)}."
        if any(file.uri.endswith((".pt", ".pth", ".bin")) for file in held.files):
            message += " Files of torch.save are not read: save the tensors with safetensors."
        found.problem("unknown_format", message)
        return {}
    try:
        tables = _read_other(dump, place, held, found)
    except UnreadableError as error:
        found.problem(error.code, str(error))
        return {}
    if not tables and not found.problems:
        found.problem(
            "nothing_compared", f"{place} has no table: no tensor with two dimensions and a type that is read."
        )
    return tables


def open_tables(path: str, step: Step) -> dict[str, Table]:
    dump, found = Dump(storage.absolute(path, is_any_scheme=True)), Findings()
    steps = dump.steps(with_others=False) if step is None else [step]
    if len(steps) > 1:
        raise ConfigError(
            f"{dump.path} has the steps {', '.join(map(str, sorted(steps, key=lambda s: s or 0)))}. Choose one."
        )
    tables = check_tables(dump, next(iter(steps), None), found)
    if found.problems:
        raise (NotReadyError if found.may_pass_with_time else InputError)(found.problems[0]["message"])
    return {name: table for name, table in tables.items() if table}
