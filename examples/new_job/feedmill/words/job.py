"""The job `words`: its config, report, unit and publishing."""

from collections import Counter
from dataclasses import dataclass
from typing import Annotated

from feedmill.core import storage
from feedmill.core.dry_run import DryRun
from feedmill.core.hashing import key_of
from feedmill.core.job import Job, JobConfig
from feedmill.core.publish.outputs import Output
from feedmill.core.publish.publisher import Publisher
from feedmill.core.publish.staging import NewFile, Staging
from feedmill.core.reading.listing import files_below, left_unchanged
from feedmill.core.report.manifest import Report, Rows
from feedmill.core.settings import NOT_IN_KEY, Location
from feedmill.core.work.receipts import Stage, Tally, WorkFiles
from feedmill.core.work.units import Done, Unit, count_reuse, explain


class WordsConfig(JobConfig):
    """Count the words of text files."""

    main_keys = ("input", "output")

    input: Annotated[Location, NOT_IN_KEY]
    """A folder of text files."""
    output: Annotated[Location, NOT_IN_KEY]
    """The folder that gets a list of words for each of them."""
    least: int = 1
    """How often a word must occur to be listed."""

    @property
    def target(self) -> Output:
        return Output.in_folder(self.output, "words", self)


class WordsReport(Report):
    row_word, subset_word = "word", "file"


@dataclass
class TextFile(Unit):
    stage: Stage
    file: storage.FileInfo
    least: int

    @property
    def name(self) -> str:
        return storage.name(self.file.uri)

    @property
    def size_bytes(self) -> int:
        return self.file.size_bytes

    def key(self) -> str:
        """A real job would hash the content, as `SubsetUnit` and `BundleUnit` do."""
        return self.stage.key(self.file.uri, self.file.version)

    def build(self, files: WorkFiles) -> Tally:
        with left_unchanged([self.file]):
            words = Counter(storage.read_bytes(self.file.uri).split())
        files.put("list", b"".join(b"%b %d\n" % each for each in sorted(words.items()) if each[1] >= self.least))
        return Tally(rows=Rows(read=words.total(), written=words.total()))


def plan_files(config: WordsConfig) -> list[TextFile]:
    stage = config.stage("words 1", config.settings_in_key())
    return [TextFile(stage, file, config.least) for file in files_below(config.input)]


def publish_lists(config: WordsConfig, done: list[Done[TextFile]], publisher: Publisher) -> WordsReport:
    files = {f"{item.unit.name}.words": NewFile.copy_of(item.unit.stage, item.receipt, "list") for item in done}

    def write(staging: Staging) -> None:
        staging.add_files(files, threads=1)

    known = {
        "key": key_of({path: file.key for path, file in files.items()}),
        "subsets": count_reuse(done),
        "rows": sum((item.receipt.tally.rows for item in done), Rows()),
        "inputs": [],
        "warnings": [],
    }
    return publisher.publish(WordsReport, config, known, write)


class Words(Job[WordsConfig]):
    config, flow_path, report_path = WordsConfig, "feedmill.flows.words.words", "feedmill.words.job:WordsReport"

    def dry_run(self, config: WordsConfig) -> DryRun:
        return DryRun.of(config, explain(plan_files(config)))
