"""A config's first rows as the model will see them. This writes nothing."""

from pydantic import Field

from feedmill.core import storage
from feedmill.core.reading.reasons import MALFORMED, Reject, RejectError
from feedmill.core.report.manifest import Result
from feedmill.core.report.summaries import Summary, count
from feedmill.core.settings import Model
from feedmill.corpus.config import PreviewConfig
from feedmill.corpus.handlers.base import UNDECIDED_THOUGHT, UNMAPPED, Handler
from feedmill.corpus.megatron.display import Shown, show
from feedmill.corpus.plan import find_inputs, find_tokenizer, first_rows, settle_chat_data
from feedmill.corpus.readers.rows import Record
from feedmill.corpus.source_handlers import Handlers
from feedmill.corpus.tokenizer.encoder import Encoder
from feedmill.corpus.tokenizer.engines import Reference, load_engines


class PreviewedRow(Model):
    source: str
    line: int
    sequences: list[Shown] = []
    dropped: str | None = None
    detail: str | None = None


class PreviewedRows(Result):
    status: str = "ok"
    rows: list[PreviewedRow]
    warnings: list[str]
    is_packed: bool = Field(exclude=True)

    def summarize(self) -> Summary:
        lines, total, kept = [], len(self.rows), sum(not row.dropped for row in self.rows)
        for row in self.rows:
            dropped = f": dropped as {row.dropped}{f' ({row.detail})' * bool(row.detail)}" * bool(row.dropped)
            lines.append(f"--- {storage.name(row.source)}, line {row.line}{dropped}")
            for sequence in row.sequences:
                lines += sequence.lines(sequence.dataset.removeprefix("packed_").rpartition("_")[0])
        packing = " Rows are shown before packing." * self.is_packed
        return Summary([*lines, f"--- {count(total, 'row')}: {kept:,} kept, {total - kept:,} dropped.{packing}"])


def _show_record(
    record: Record | Reject, handler: Handler, encoder: Encoder, reference: Reference
) -> list[Shown] | Reject:
    if isinstance(record, Reject):
        return record
    try:
        encoded = handler.encode([handler.prepare(record)], encoder)
    except RejectError as error:
        return error.reject
    if encoded.rejects:
        return encoded.rejects[0]
    encoder.counts.update(encoded.counts)
    sequences = {name: documents.sequences.to_lists() for name, documents in encoded.datasets.items()}
    return [
        show(name, ids, sequences[handler.labels_of[name]][at] if name in handler.labels_of else None, reference.decode)
        for name in sequences
        if name not in handler.labels_of.values()
        for at, ids in enumerate(sequences[name])
    ]


def preview(asked: PreviewConfig) -> PreviewedRows:
    inputs, tokenizer = find_inputs(asked), find_tokenizer(asked)
    config = settle_chat_data(asked, inputs)
    handlers = Handlers.make(config, tokenizer.spec, splits=False)
    handler, sources = handlers.for_source(config.mix[0].name), inputs.with_sources()
    own_handlers = ((file, handlers.for_source(name)) for file, name in sources)
    all_rows = ((own, *each) for file, own in own_handlers for each in first_rows(config, [file], own.fields))
    engines = load_engines(tokenizer.spec, wants_fast=False, contents=tokenizer.files)
    encoder, rows = Encoder(tokenizer.spec, engines), list[PreviewedRow]()
    unseen = dict(handler.fields.expected)
    for own, subset, (line, record, _) in all_rows:
        if len(rows) >= asked.rows:
            break
        unseen = {name: key for name, key in unseen.items() if isinstance(record, Reject) or name not in record}
        counted = encoder.counts[reason := asked.reason or ""]
        shown = _show_record(record, own, encoder, engines.reference)
        if reason and encoder.counts[reason] == counted and not (isinstance(shown, Reject) and shown.reason == reason):
            continue
        if isinstance(shown, Reject):
            rows.append(PreviewedRow(source=subset.file.uri, line=line, dropped=shown.reason, detail=shown.detail))
        else:
            rows.append(PreviewedRow(source=subset.file.uri, line=line, sequences=shown))
    warnings = [*inputs.warnings, *tokenizer.spec.warnings(), *handler.warnings(encoder.counts)]
    warnings += [
        f'None of these rows has the field "{name}". If no other has, a run fails: check {key}.'
        for name, key in (unseen.items() if rows else ())
    ]
    if asked.reason and asked.rows and not rows:
        warnings.append(f"No row has the reason {asked.reason}. A report names them in rows.dropped and counts.")
    if not config.max_malformed and any(row.dropped == MALFORMED for row in rows):
        warnings.append("A run fails on a malformed row, unless max_malformed allows it.")
    if any(row.dropped == UNDECIDED_THOUGHT for row in rows):
        warnings.append("A run fails on a thought, until enable_thinking is true, none or false.")
    if any(row.dropped == UNMAPPED for row in rows):
        warnings.append("A run fails on an unmapped field, until map_keys maps it or switches it off.")
    return PreviewedRows(rows=rows, warnings=warnings, is_packed=config.pack)
