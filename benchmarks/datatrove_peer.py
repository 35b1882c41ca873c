"""Tokenize a folder of JSON Lines files with datatrove: `python datatrove_peer.py IN OUT WORKERS`."""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import MegatronDocumentTokenizer

if __name__ == "__main__":
    source, output, workers = sys.argv[1], sys.argv[2], int(sys.argv[3])
    writer = MegatronDocumentTokenizer(
        f"{output}/data", tokenizer_name_or_path="openai-community/gpt2", eos_token="<|endoftext|>"
    )
    LocalPipelineExecutor(
        [JsonlReader(source), writer], tasks=workers, workers=workers, logging_dir=f"{output}/logs"
    ).run()
