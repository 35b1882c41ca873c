"""Tokenize a folder of JSON Lines files with datatrove: `python datatrove_peer.py IN OUT WORKERS TOKENIZER EOS`."""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import MegatronDocumentTokenizer

if __name__ == "__main__":
    source, output, workers = sys.argv[1], sys.argv[2], int(sys.argv[3])
    writer = MegatronDocumentTokenizer(f"{output}/data", tokenizer_name_or_path=sys.argv[4], eos_token=sys.argv[5])
    LocalPipelineExecutor(
        [JsonlReader(source), writer], tasks=workers, workers=workers, logging_dir=f"{output}/logs"
    ).run()
