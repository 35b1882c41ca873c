"""YAML whose values stay as they are written, so that a config's types decide what `007` and `no` mean."""

import re
from collections.abc import Hashable
from typing import Any

import yaml

from feedmill.core.errors import ConfigError, first_line
from feedmill.core.limits import MOST_NESTING, MOST_YAML_VALUES


class _TypedLoader(yaml.SafeLoader):
    def __init__(self, source: str | bytes) -> None:
        super().__init__(source)
        self._depth = self._values = 0
        self._values_in: dict[yaml.Node, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """An alias counts as all that it stands for, so a few lines cannot grow to billions of values."""
        mark, is_alias, before = self.get_mark(), self.check_event(yaml.AliasEvent), self._values
        self._depth += 1
        if self._depth > MOST_NESTING:
            raise yaml.MarkedYAMLError(problem=f"nested past the limit of {MOST_NESTING} levels", problem_mark=mark)
        node = super().compose_node(parent, index)
        self._depth -= 1
        self._values += self._values_in.get(node, MOST_YAML_VALUES) if is_alias else 1
        self._values_in[node] = self._values - before
        if self._values > MOST_YAML_VALUES:
            raise yaml.MarkedYAMLError(problem=f"past the limit of {MOST_YAML_VALUES:,} values", problem_mark=mark)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


class _TextLoader(_TypedLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}


_TextLoader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"^(~|null|Null|NULL|)$"), ["~", "n", "N", ""])
_TextLoader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile(r"^<<$"), ["<"])


def load_yaml(source: str | bytes, where: str, guess_types: bool = False) -> Any:
    try:
        return yaml.load(source, _TypedLoader if guess_types else _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{where}{line}: broken YAML ({error.problem}). Correct it.") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{where}: cannot be read as YAML ({first_line(error)}). Save it as UTF-8 text.") from None
