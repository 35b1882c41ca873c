"""The handlers, by `handler_name`."""

from collections.abc import Callable

from feedmill.corpus.config import HandlerName, TokenizeConfig
from feedmill.corpus.handlers.base import Handler
from feedmill.corpus.handlers.plain import GeneralPretrainText, MegatronText
from feedmill.corpus.tokenizer.description import TokenizerSpec

HANDLERS: dict[HandlerName, Callable[[TokenizeConfig, TokenizerSpec], Handler]] = {
    "": MegatronText,
    "GeneralPretrainHandler": GeneralPretrainText,
}


def make_handler(config: TokenizeConfig, tokenizer: TokenizerSpec) -> Handler:
    return HANDLERS[config.handler_name](config, tokenizer)
