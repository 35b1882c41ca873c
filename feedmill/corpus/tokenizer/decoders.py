"""Turning an output's ids back into text."""

from collections.abc import Callable, Iterable
from functools import partial

from feedmill.core import storage
from feedmill.core.publish.outputs import Output
from feedmill.core.report.manifest import Report
from feedmill.core.settings import RunSettings
from feedmill.corpus.tokenizer.description import with_new_tokens
from feedmill.corpus.tokenizer.files import absolute_if_path


def load_decoder(name: str, added_tokens: Iterable[str] = ()) -> Callable[[list[int]], str]:
    from feedmill.corpus.tokenizer.engines import load_engines, with_tokens
    from feedmill.corpus.tokenizer.resolve import resolve

    tokenizer = with_tokens(resolve(absolute_if_path(name), work_folder=None), list(added_tokens), [])
    return load_engines(tokenizer.spec, wants_fast=False, contents=tokenizer.files).reference.decode


def stored_decoder(output: Output, manifest: Report) -> Callable[[list[int]], str] | None:
    """Of the work folder's copy, which is the very tokenizer that the run used, and needs no hub."""
    from tokenizers import Tokenizer

    from feedmill.corpus.tokenizer.resolve import stored_pipelines

    used, config = manifest.model_dump(include={"tokenizer"})["tokenizer"], manifest.config
    settings = RunSettings(work_dir=config.get("work_dir"), work_name=config.get("work_name"))
    own = Output.at_prefix(output.prefix, settings)
    if storage.is_local(output.folder) and not storage.is_local(own.work_folder):
        return None  # a look at local files must not wait for a server
    added = used.get("added_tokens", {})
    for fingerprint, pipeline in stored_pipelines(own.work_folder):
        if used["fingerprint"] == with_new_tokens(fingerprint, added):
            (tokenizer := Tokenizer.from_buffer(pipeline)).add_special_tokens(list(added))
            return partial(tokenizer.decode, skip_special_tokens=False)
    return None
