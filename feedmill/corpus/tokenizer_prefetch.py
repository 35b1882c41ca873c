"""Work on the tokenizer that needs no GIL, done while the command line is busy importing Prefect."""

import threading
from contextlib import suppress

from feedmill.core import storage
from feedmill.core.errors import FeedmillError
from feedmill.corpus.config import TokenizeConfig
from feedmill.corpus.plan import FAST_ENGINE_FROM_MB, find_tokenizer
from feedmill.corpus.sources import HUB_SCHEME
from feedmill.corpus.tokenizer import files
from feedmill.corpus.tokenizer.engines import load_engines


def _is_likely_long(config: TokenizeConfig) -> bool:
    first = None if (path := config.mix[0].input[0]).startswith(HUB_SCHEME) else storage.stat(path)
    is_small = first is not None and first.size_bytes < FAST_ENGINE_FROM_MB * 10**6
    return not is_small and not storage.stat(config.target.manifest_uri)


def start_on_tokenizer(config: TokenizeConfig) -> None:
    """This only fills caches. Errors are left for the flow to meet and report."""

    def prepare(fetched: files.Fetched, with_engines: bool) -> None:
        with suppress(Exception):
            tokenizer = find_tokenizer(config, fetched)
            if with_engines and tokenizer.spec.engine == "fastokens":  # the others load with the GIL
                load_engines(tokenizer.spec, wants_fast=True, contents=tokenizer.files)

    # What imports anything stays in this thread: two threads that import at once can see half-loaded modules.
    with suppress(FeedmillError):
        threading.Thread(target=prepare, args=[files.fetch(config.tokenizer), _is_likely_long(config)]).start()
