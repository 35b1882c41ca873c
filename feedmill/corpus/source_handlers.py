"""Making a run's handlers: one for each set of keys that its sources have."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from feedmill.core.reading.cutting import Subset
from feedmill.corpus.chat.handler import Chats
from feedmill.corpus.config import TokenizeConfig
from feedmill.corpus.exclusion import Exclusion
from feedmill.corpus.handlers.base import Handler, Screen
from feedmill.corpus.handlers.plain import GeneralPretrainText, MegatronText
from feedmill.corpus.handlers.process_reward import ProcessRewards
from feedmill.corpus.handlers.splitting import Splitting
from feedmill.corpus.handlers.templated import Instructions, MessagePrompts, Preferences, Prompts
from feedmill.corpus.keys import HandlerName, Source
from feedmill.corpus.steps import Step
from feedmill.corpus.tokenizer.description import TokenizerSpec

HANDLERS: dict[HandlerName, Callable[[TokenizeConfig, TokenizerSpec], Handler]] = {
    "": MegatronText,
    "GeneralPretrainHandler": GeneralPretrainText,
    "AlpacaStyleInstructionHandler": Instructions,
    "AlpacaStylePairwiseHandler": Preferences,
    "R1AlpacaStyleInstructionHandler": Prompts,
    "PPOAlpacaStyleInstructionHandler": Prompts,
    "Math17kAlpacaStyleInstructionHandler": MessagePrompts,
    "AlpacaStyleProcessRewardHandler": ProcessRewards,
    "ChatHandler": Chats,
}
VARIANT = "source keys"
"""The entry of a subset's layout, and so of its key, that chooses its handler."""


@dataclass(frozen=True)
class Handlers:
    usual: Handler
    """With the run's own keys. All have its datasets."""
    variants: dict[str, Handler]
    of_source: dict[str, str]

    @classmethod
    def make(cls, config: TokenizeConfig, tokenizer: TokenizerSpec, splits: bool = True) -> "Handlers":
        steps = tuple(map(Step.load, config.steps))
        exclusion = Exclusion.of(config.exclude, config.exclude_tokens, tokenizer.identity) if config.exclude else None
        usual = HANDLERS[config.handler_name](config, tokenizer)

        def finish(handler: Handler, source: Source | None) -> Handler:
            handler.datasets, handler.fields = usual.datasets, replace(handler.fields, steps=steps)
            is_valid = bool(source and source.valid_only)  # an evaluation set may well be the validation data
            if config.min_tokens or (exclusion and not is_valid):
                handler.screen = Screen(config.min_tokens, None if is_valid else exclusion)
            if not (splits and config.is_mix):
                return handler
            return Splitting(handler, 1 if is_valid else config.valid_fraction, config.valid_seed)

        special = [source for source in config.sources if source.own_keys or source.valid_only]
        of_source = {source.name: json.dumps([source.own_keys, source.valid_only]) for source in special}
        variants = {}
        for source in special:
            handler = HANDLERS[config.handler_name](config.model_copy(update=source.own_keys), tokenizer)
            variants[of_source[source.name]] = finish(handler, source)
        return cls(finish(usual, None), variants, of_source)

    def for_source(self, name: str) -> Handler:
        return self.variants.get(self.of_source.get(name, ""), self.usual)

    def for_subset(self, subset: Subset) -> Handler:
        return self.variants.get(subset.layout.get(VARIANT, ""), self.usual)

    def marked(self, subset: Subset, source: str) -> Subset:
        if subset.layout.get(VARIANT) == (variant := self.of_source.get(source)):
            return subset
        layout = {key: value for key, value in (subset.layout | {VARIANT: variant}).items() if value is not None}
        return subset.model_copy(update={"layout": layout})

    def recipe(self) -> dict[str, Any]:
        screen = self.usual.screen
        own = {"steps": [step.key for step in self.usual.fields.steps]}
        return self.usual.recipe() | own | {"exclude": screen and screen.exclusion and screen.exclusion.key}
