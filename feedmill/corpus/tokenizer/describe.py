"""Asks transformers what `tokenizer.json` does not say.

This runs as its own process, once for each tokenizer: importing transformers takes seconds and hundreds of
megabytes, more where torch is installed, and a run has no other use for it.
"""

import json
import sys
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from feedmill.core.errors import ExitStatus, first_line
from feedmill.corpus.tokenizer.description import Described, Description
from feedmill.corpus.tokenizer.files import PIPELINE_FILE, as_folder, hash_files, import_transformers
from feedmill.corpus.tokenizer.sentencepiece_model import SentencePieceModel
from feedmill.corpus.tokenizer.shapes import fast_library, probe_texts, shape_objection


def load_with_transformers(folder: str, trust_remote_code: bool) -> Any:
    return import_transformers().AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)


def _watch_opened_files() -> set[str]:
    """The paths that Python code opens from now on."""
    opened: set[str] = set()
    sys.addaudithook(lambda event, arguments: opened.add(str(arguments[0])) if event == "open" else None)
    return opened


def _own_files(folder: Path, auto: Any, opened: set[str], trust_remote_code: bool) -> list[str]:
    """Its folder may hold anything else, such as credentials, which must not be copied to the work folder."""
    ids = [auto(text)["input_ids"] for text in probe_texts([])]
    # Native code opens a vocabulary unseen, but the class then names it.
    named = {"tokenizer.json", *auto.vocab_files_names.values()}
    named |= {Path(str(value)).name for value in auto.init_kwargs.values()}
    paths = (path for path in sorted(folder.rglob("*")) if str(path) in opened or path.name in named)
    contents = {str(path.relative_to(folder)): path.read_bytes() for path in paths if path.is_file()}
    with as_folder(contents) as copy:
        alone = load_with_transformers(copy, trust_remote_code)
        if [alone(text)["input_ids"] for text in probe_texts([])] != ids:
            raise ValueError("it reads a file that its class does not name in vocab_files_names")
    return list(contents)


def _has_own_code(auto: Any) -> bool:
    """Whether the class can give ids that its pipeline alone would not."""
    from transformers import TokenizersBackend

    kind = type(auto)
    return (
        not isinstance(auto, TokenizersBackend)
        or not kind.__module__.startswith("transformers.")
        or any(getattr(kind, name) is not getattr(TokenizersBackend, name) for name in ("__call__", "_encode_plus"))
        or bool(auto.split_special_tokens)
    )


def _with_configured_tokens(text: str, auto: Any) -> str:
    """A pipeline, with the added tokens that only the configuration holds."""
    tokenizer = Tokenizer.from_str(text)
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    further = {number: token for number, token in auto.added_tokens_decoder.items() if token.content not in known}
    if not further:
        return text
    for number, token in sorted(further.items()):
        tokenizer.add_tokens([token])
        if tokenizer.token_to_id(token.content) != number:
            raise ValueError(f"its files disagree on the id of {token.content}; try tokenizer_source=transformers")
    # Only this part is replaced, since a Unigram model's scores change when they are written out again.
    return json.dumps(json.loads(text) | {"added_tokens": json.loads(tokenizer.to_str())["added_tokens"]})


def _wrapping(reference: Tokenizer) -> tuple[list[int], list[int]]:
    """The special ids that go before and after a text."""
    encoding = next(filter(lambda each: 0 in each.special_tokens_mask, reference.encode_batch(probe_texts([]))))
    mask = encoding.special_tokens_mask
    return encoding.ids[: mask.index(0)], encoding.ids[len(mask) - mask[::-1].index(0) :]


def _as_configured(ids: list[int], token_id: int | None, wanted: object) -> list[int]:
    """Apply `add_bos_token` or `add_eos_token`, which transformers 5 ignores beside a `tokenizer.json`."""
    if token_id is None or not isinstance(wanted, bool) or wanted == (token_id in ids):
        return ids
    return [token_id, *ids] if wanted else [other for other in ids if other != token_id]


def _difference(auto: Any, reference: Tokenizer, prefix: list[int], suffix: list[int]) -> str | None:
    """How transformers departs from the pipeline."""

    def shown(ids: list[int]) -> str:
        return " ".join(map(str, map(reference.id_to_token, ids))) or "nothing"

    differences, (their_prefix, their_suffix) = [], _wrapping(auto.backend_tokenizer)
    for where, ours, theirs in (("before", prefix, their_prefix), ("after", suffix, their_suffix)):
        if ours != theirs:
            differences.append(f"{where} each text it puts {shown(theirs)}, where the files put {shown(ours)}")
    for text in sorted(probe_texts([]), key=len):
        ours, theirs = reference.encode(text, add_special_tokens=False).ids, auto.encode(text, add_special_tokens=False)
        if ours != theirs:
            differences.append(f"for {text!r:.40} it gives the ids {theirs[:12]}, where the files give {ours[:12]}")
            break
    return ", and ".join(differences) or None


def describe(folder: Path, source: str, trust_remote_code: bool) -> tuple[Description, str]:
    """The description, and the pipeline as JSON if workers can do without transformers."""
    opened = _watch_opened_files()
    pieces = SentencePieceModel.alone_in(folder)
    auto = load_with_transformers(str(folder), trust_remote_code)
    file, config_file = folder / "tokenizer.json", folder / "tokenizer_config.json"
    uses_file = source == "file" and (file.exists() or bool(pieces))
    tokens = pieces.special_tokens() if pieces else {}
    tokens |= {role: token for role, token in auto.special_tokens_map.items() if isinstance(token, str)}
    vocabulary = auto.get_vocab()
    if vocabulary.keys() <= set(auto.all_special_tokens):
        raise ValueError("it has no vocabulary file")

    def description(ids: dict[str, int], **details: Any) -> Description:
        special_ids = {role: ids[token] for role, token in tokens.items() if token in ids}
        controls = {token.content for token in auto.added_tokens_decoder.values() if token.special}
        controls = {token for token in (*controls, *tokens.values()) if token.strip("<[|]>").lower() != "unk"}
        templates = auto.chat_template or {}
        return Description(
            vocab_size=len(ids),
            max_id=max(ids.values()),
            special_ids=special_ids,
            special_tokens=tokens,
            control_ids={token: ids[token] for token in sorted(controls & ids.keys())},
            added_tokens=sorted(filter(str.strip, {*controls, *map(str, auto.added_tokens_decoder.values())})),
            chat_templates={"default": templates} if isinstance(templates, str) else templates,
            **details,
        )

    def run_by_transformers(objection: str | None) -> tuple[Description, str]:
        own_files = _own_files(folder, auto, opened, trust_remote_code)
        return description(vocabulary, objection=objection, own_files=own_files), ""

    if _has_own_code(auto):
        return run_by_transformers("its class has code of its own")
    if uses_file:
        pipeline = _with_configured_tokens(pieces.pipeline() if pieces else file.read_text("utf-8"), auto)
    else:
        pipeline = auto.backend_tokenizer.to_str()
    reference = Tokenizer.from_str(pipeline)
    reference.no_truncation()
    reference.no_padding()
    written_out = json.loads(reference.to_str())
    objection = shape_objection(written_out)
    if written_out["model"].get("dropout"):
        raise ValueError("its BPE dropout gives other ids on every run; set dropout to null in tokenizer.json")
    if written_out["model"]["type"] == "Unigram" and not uses_file:
        return run_by_transformers(objection)

    vocabulary = reference.get_vocab()
    prefix, suffix = _wrapping(reference)
    if uses_file and config_file.exists():
        config = json.loads(config_file.read_bytes())
        prefix = _as_configured(prefix, vocabulary.get(tokens.get("bos_token", "")), config.get("add_bos_token"))
        suffix = _as_configured(suffix, vocabulary.get(tokens.get("eos_token", "")), config.get("add_eos_token"))
    details = {"prefix_ids": prefix, "suffix_ids": suffix, "difference": _difference(auto, reference, prefix, suffix)}
    if objection:
        return description(vocabulary, objection=objection, **details), pipeline
    as_in_file = hash_files({PIPELINE_FILE: pipeline.encode()})
    fast = description(vocabulary, fast_library=fast_library(written_out), file_fingerprint=as_in_file, **details)
    return fast, json.dumps(written_out)


def main(folder: str, source: str, trust: str, result_path: str) -> None:
    """The result goes to a file, because a tokenizer's own code may print."""
    try:
        description, pipeline = describe(Path(folder), source, trust == "trust")
    except Exception as error:  # loading runs other people's parsers and code
        Path(result_path).write_text(first_line(error).replace(folder, "its folder"), "utf-8")
        sys.exit(ExitStatus.REFUSED)
    described = Described(description=description, pipeline=pipeline.encode())
    Path(result_path).write_text(described.model_dump_json(), "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
