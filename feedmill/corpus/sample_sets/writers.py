"""The output formats of samples. Each writes the sides, and enters in the accounts what its files then hold."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from feedmill.core import storage
from feedmill.core.publish.staging import Staging
from feedmill.core.report.manifest import add_counts
from feedmill.corpus.config import TokenizeConfig
from feedmill.corpus.handlers.splitting import TRAIN, VALID
from feedmill.corpus.megatron.indexed import DatasetSummary, IndexBuilder, counts_in_files, counts_of
from feedmill.corpus.megatron.names import IGNORED, MASK, PACKS_SUFFIX
from feedmill.corpus.megatron.packing import BLOCK_TOKENS, TOKEN
from feedmill.corpus.report import SampleTable
from feedmill.corpus.sample_sets.arranging import Side
from feedmill.corpus.sample_sets.store import SampleStore

DATASETS_SPLITS = {TRAIN: "train", VALID: "validation"}
ARROW_FILE = "data-00000-of-00001.arrow"


@dataclass
class SampleWriter(ABC):
    config: TokenizeConfig
    store: SampleStore
    staging: Staging
    names: dict[str, str]
    """Of the Megatron datasets, by key."""
    pad_id: Callable[[], int]
    datasets: list[DatasetSummary] = field(default_factory=list)
    tables: list[SampleTable] = field(default_factory=list)

    @abstractmethod
    def write(self, sides: dict[str, Side]) -> None: ...


class MegatronWriter(SampleWriter):
    def _write_data(self, key: str, side: Side, lengths: Any, data: storage.Writer) -> None:
        if key == MASK and side.packs and self.config.neat_pack:
            side.packs.write_numbered_mask(data)
        elif key == MASK:
            for done in range(0, total := int(lengths.sum()), BLOCK_TOKENS):
                data.write(np.ones(min(BLOCK_TOKENS, total - done), TOKEN).data)
        elif side.packs:
            side.packs.write_tokens(self.store.file(key), IGNORED if key == "labels" else self.pad_id(), data)
        else:
            for block in self.store.blocks(side.rows, [key]):
                data.write(block.samples[key].ids.data)

    def _write_dataset(self, name: str, key: str, split: str, side: Side) -> None:
        lengths = self.store.lengths["input_ids" if key == MASK else key][side.rows.ids]
        lengths = np.full(len(side.rows), side.packs.seq_length) if side.packs else lengths
        with self.staging.create(f"{name}.bin") as data:
            self._write_data(key, side, lengths, data)
        with IndexBuilder(TOKEN) as index, self.staging.create(f"{name}.idx") as writer:
            index.add(lengths, np.ones(len(lengths), np.int64))
            index.write_to(writer)
            self.datasets.append(index.summary(name))
        held = counts_in_files(self.datasets[-1], self.staging.files)
        if key != MASK:
            tokens = side.packs.counts()["tokens"] if side.packs else held["tokens"]
            self.staging.counts[f"{name}.idx"] = counts_of(
                f"{split} {key}", {"rows": held["sequences"], "tokens": tokens}
            )

    def write(self, sides: dict[str, Side]) -> None:
        """The names tell the sides apart whenever the settings ask for two."""
        has_sides = self.config.valid_fraction or any(source.valid_only for source in self.config.mix)
        for split, side in sides.items():
            stem = self.staging.output.name + f"_{split}" * bool(has_sides)
            for key, name in self.names.items():
                self._write_dataset(f"{stem}_{name}", key, split, side)
            if side.packs:
                with self.staging.create(stem + PACKS_SUFFIX) as writer:
                    side.packs.write_boundaries(writer)


class TableWriter(SampleWriter):
    def _write_table(self, path: str, split: str, side: Side, open_table: Callable[[Any, Any], Any]) -> None:
        import pyarrow as pa

        from feedmill.corpus.sample_sets import columns

        shapes = {"parquet": columns.for_trl, "datasets": columns.for_llama_factory, "bridge": columns.for_bridge}
        counts, rows, table = dict.fromkeys(self.store.lengths, 0), 0, None
        with self.staging.create(path) as writer:
            for block in self.store.blocks(side.rows):
                batch = pa.record_batch(shapes[self.config.output_format](block, self.config))
                table = table or open_table(pa.PythonFile(storage.Sink(writer.write), "w"), batch.schema)
                table.write_batch(batch)
                rows += batch.num_rows
                counts = {key: count + len(block.samples[key].ids) for key, count in counts.items()}
            assert table
            table.close()
        held = (counts_of(f"{split} {key}", {"rows": rows, "tokens": tokens}) for key, tokens in counts.items())
        self.staging.counts[path] = add_counts(held)
        tokens = sum(count for key, count in counts.items() if key.endswith("input_ids"))
        self.tables.append(SampleTable(path=path, split=split, rows=rows, samples=len(side.rows.ids), tokens=tokens))


class ParquetWriter(TableWriter):
    def write(self, sides: dict[str, Side]) -> None:
        import pyarrow.parquet as pq

        options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False}
        for split, side in sides.items():
            path = f"{self.staging.output.name}_{split}.parquet"
            self._write_table(path, split, side, partial(pq.ParquetWriter, **options))


class DatasetsWriter(TableWriter):
    """A folder as `save_to_disk` writes it."""

    def _write_json(self, path: str, values: dict[str, Any]) -> None:
        with self.staging.create(path) as writer:
            writer.write(json.dumps(values, indent=1).encode())

    def write(self, sides: dict[str, Side]) -> None:
        import pyarrow.ipc

        root = self.staging.output.name
        for split, side in sides.items():
            folder = f"{root}/{DATASETS_SPLITS[split]}"
            self._write_table(path := f"{folder}/{ARROW_FILE}", split, side, pyarrow.ipc.new_stream)
            # `datasets` caches what it derives under the fingerprint, so that must change with the content.
            state = {
                "_data_files": [{"filename": ARROW_FILE}],
                "_fingerprint": str(self.staging.files[path].sha256)[:16],
            }
            unformatted: dict[str, Any] = {"_format_columns": None, "_format_kwargs": {}, "_format_type": None}
            self._write_json(
                f"{folder}/state.json", state | unformatted | {"_output_all_columns": False, "_split": None}
            )
            self._write_json(f"{folder}/dataset_info.json", {})
        self._write_json(f"{root}/dataset_dict.json", {"splits": [DATASETS_SPLITS[split] for split in sides]})


WRITERS: dict[str, type[SampleWriter]] = {
    "megatron": MegatronWriter,
    "parquet": ParquetWriter,
    "bridge": ParquetWriter,
    "datasets": DatasetsWriter,
}
