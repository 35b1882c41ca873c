"""A published output as a `tf.data.Dataset`."""

from typing import Any

from feedmill.core import storage
from feedmill.core.errors import InputError, NotReadyError, import_extra
from feedmill.core.publish.latest import follow_latest
from feedmill.records.config import output_at
from feedmill.records.reading import read_payloads
from feedmill.records.report import RecordsReport

ROWS_PARSED_AT_ONCE = 1024


def load(folder: str, split: str) -> Any:
    tf = import_extra("tensorflow", "tensorflow", "load_dataset")
    output = output_at(follow_latest(storage.absolute(folder)))
    if storage.stat(output.journal_uri):
        raise NotReadyError(f"{output.folder} is only half published. Run feedmill records again to finish it.")
    if (manifest := output.read_manifest()) is None:
        raise InputError(f"{output.folder} holds no output of feedmill records. Check the path.")
    report = RecordsReport.model_validate(manifest.model_dump())
    if report.output_format != "tfrecord":
        raise InputError(f"{output.folder} holds Parquet, and load_dataset reads TFRecords. Read it with pyarrow.")
    sizes = {output.uri(file.path): file.size_bytes for file in report.outputs if file.path.startswith(f"{split}/")}
    if not sizes:
        raise InputError(f"{output.folder} has no split {split}.")
    found = storage.stat_many(sizes)
    for uri, size_bytes in sizes.items():  # TensorFlow takes a file that is cut between two records as whole
        if uri not in found or found[uri].size_bytes != size_bytes:
            raise InputError(
                f"{uri} is missing, or has another size than its manifest says. Run feedmill records again."
            )

    if storage.is_s3(output.folder):  # TensorFlow itself has no S3 client
        records = tf.data.Dataset.from_generator(
            lambda: (payload for uri in sizes for payload in read_payloads(uri)),
            output_signature=tf.TensorSpec([], tf.string),
        )
    else:
        records = tf.data.TFRecordDataset(list(sizes), compression_type="GZIP" if report.gzip else "")
    shapes = {
        name: tf.io.FixedLenFeature([report.rows_per_record, feature.width], feature.dtype)
        for name, feature in report.features.items()
        if split != "test" or report.has_test_labels or not feature.is_label
    }

    def parse(batch: Any) -> dict[str, Any]:
        parsed = tf.io.parse_example(batch, shapes)
        return {name: tf.reshape(values, [-1, *report.features[name].shape]) for name, values in parsed.items()}

    rows = records.batch(max(1, ROWS_PARSED_AT_ONCE // report.rows_per_record)).map(parse).unbatch()
    count = sum(file.rows for file in report.files if output.uri(file.path) in sizes)
    return rows.apply(tf.data.experimental.assert_cardinality(count))
