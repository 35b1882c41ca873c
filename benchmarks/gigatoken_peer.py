"""gigatoken's encoding of a whole JSON Lines file, and a flat write: `python gigatoken_peer.py IN OUT TOKENIZER`."""

import sys

import awkward
import gigatoken

if __name__ == "__main__":
    source, output, tokenizer = sys.argv[1:]
    documents = gigatoken.Tokenizer(tokenizer).encode_files(gigatoken.JsonlFileSource([source]))
    awkward.to_numpy(awkward.flatten(documents)).astype("<u2").tofile(output)
