"""gigatoken's encoding of a whole JSON Lines file, and a flat write: `python gigatoken_peer.py IN OUT TOKENIZER`."""

import sys

import awkward
import gigatoken

if __name__ == "__main__":
    source, output, name = sys.argv[1:]
    tokenizer = gigatoken.Tokenizer(name)
    ids = awkward.to_numpy(awkward.flatten(tokenizer.encode_files(gigatoken.JsonlFileSource([source]))))
    ids.astype("<u2" if tokenizer.vocab_size < 65_500 else "<u4", copy=False).tofile(output)
