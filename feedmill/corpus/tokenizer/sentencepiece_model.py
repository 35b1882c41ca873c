"""A tokenizer that has a `tokenizer.model` and no `tokenizer.json`. SentencePiece itself says what its ids are."""

import json
from pathlib import Path
from typing import Self

from tokenizers import Tokenizer

from feedmill.corpus.tokenizer.files import as_folder, import_transformers
from feedmill.corpus.tokenizer.shapes import SENTENCEPIECE_STEPS, probe_texts

MODEL_FILE = "tokenizer.model"


class SentencePieceModel:
    def __init__(self, data: bytes) -> None:
        from sentencepiece import SentencePieceProcessor

        try:
            self._data, self._pieces = data, SentencePieceProcessor(model_proto=data)
        except RuntimeError:
            raise ValueError(f"its {MODEL_FILE} is no SentencePiece model, and it has no tokenizer.json") from None

    @classmethod
    def alone_in(cls, folder: Path) -> Self | None:
        """A tokenizer with code of its own may keep anything under that name."""
        file, config = folder / MODEL_FILE, folder / "tokenizer_config.json"
        has_code = config.exists() and b'"auto_map"' in config.read_bytes()
        is_alone = file.exists() and not (has_code or (folder / "tokenizer.json").exists())
        return cls(file.read_bytes()) if is_alone else None

    def special_tokens(self) -> dict[str, str]:
        ids = {f"{role}_token": getattr(self._pieces, f"{role}_id")() for role in ("bos", "eos", "unk", "pad")}
        return {role: self._pieces.id_to_piece(number) for role, number in ids.items() if number >= 0}

    def pipeline(self) -> str:
        """Converted without the configuration, under which a class such as LlamaTokenizer would give other ids."""
        with as_folder({MODEL_FILE: self._data}) as folder:
            converted = import_transformers().TokenizersBackend.from_pretrained(folder).backend_tokenizer
        tokens = [token.content for token in converted.get_added_tokens_decoder().values() if token.special]
        texts = [text for text in probe_texts([]) if not any(token in text for token in tokens)]
        right, as_converted = self._pieces.encode(texts), json.loads(converted.to_str())
        for steps in (SENTENCEPIECE_STEPS["Llama 2"], SENTENCEPIECE_STEPS["Gemma"], {}):
            pipeline = json.dumps(as_converted | steps)
            encodings = Tokenizer.from_str(pipeline).encode_batch(texts, add_special_tokens=False)
            if [encoding.ids for encoding in encodings] == right:
                return pipeline
        raise ValueError(f"no conversion of its {MODEL_FILE} gives SentencePiece's ids; add the model's tokenizer.json")
