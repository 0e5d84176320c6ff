"""Groups tensors into layers by their names.

Some of SGLang's loaders fuse two tensors of a layer only if one request has both, and a quantized
weight is of no use without its scale. So no request ends inside a layer.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

Layer = dict[str, Any]
_HEAD = re.compile(r"(.*\.)?(lm_head|embed_out)\.weight")
_EMBEDDING = re.compile(
    r"(.*\.)?(embed_(tokens|in)|wte|(word_|tok_|backbone\.)embeddings|shared)\.weight"
)


def layer_of(name: str) -> str:
    """A name up to its first number, as in `model.layers.7`, or else the name of its module."""
    if numbered := re.match(r"([^.]*\.)*?\d+(?=\.)", name):
        return numbered[0]
    return name.rpartition(".")[0] or re.sub("_scale.*", "", name)


def is_head(name: str) -> bool:
    return _HEAD.fullmatch(name) is not None


def is_embedding(name: str) -> bool:
    return _EMBEDDING.fullmatch(name) is not None


def in_layers(named: Layer, plain_name: Callable[[str], str] = str) -> Layer:
    """With each layer's tensors together. The two that a server may tie come before all others, so
    that they are compared before anything is sent.
    """
    first, others = dict[str, Any](), defaultdict[str, Layer](dict)
    for name, x in named.items():
        plain = plain_name(name)
        (first if is_head(plain) or is_embedding(plain) else others[layer_of(plain)])[name] = x
    return first | {name: x for layer in others.values() for name, x in layer.items()}


class Layers:
    """A layer is whole once another has begun, and all of it that was `expected` has come."""

    def __init__(self, expected: Iterable[str], plain_name: Callable[[str], str] = str) -> None:
        self._plain_name, self._open = plain_name, dict[str, Layer]()
        self._awaited = defaultdict[str, set[str]](set)
        for name in expected:
            self._awaited[layer_of(plain_name(name))].add(name)

    def add(self, name: str, x: Any) -> list[Layer]:
        """Returns the layers that are whole now."""
        own = layer_of(self._plain_name(name))
        whole = [each for each in self._open if each != own and not self._awaited[each]]
        self._open.setdefault(own, {})[name] = x
        self._awaited[own].discard(name)
        return [self._open.pop(each) for each in whole]

    def rest(self) -> list[Layer]:
        return [self._open.pop(each) for each in list(self._open)]
