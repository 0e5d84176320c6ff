"""What a server tells of its model. That says less than a checkpoint, and under other names.

A server fuses some of the checkpoint's tensors into one parameter, and a layer's experts into two.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ._checkpoints import COMPUTED, Shapes, missing_scale
from ._layers import is_embedding, is_head

_PARTS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
}
_FUSED = {part: whole for whole, parts in _PARTS.items() for part in parts}
_GATED = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")  # an expert's modules
_OF_AN_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.((\w+)\.\w+)")


class Size(NamedTuple):
    """Of a module's weight."""

    values: int
    may_repeat: bool  # whether that may count some twice, as several workers hold the same heads


def fused_name(name: str) -> str:
    """The same for all tensors that a server keeps in one parameter."""
    if expert := _OF_AN_EXPERT.fullmatch(name):
        side = "w2" if expert[4] in ("down_proj", "w2") else "w13"
        return f"{expert[1]}.{side}_{name.rpartition('.')[2]}"
    *path, leaf = name.split(".")
    return ".".join([*path[:-1], *(_FUSED.get(module, module) for module in path[-1:]), leaf])


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


def sizes_in_printout(printouts: Iterable[str]) -> dict[str, Size]:
    """By the name of a weight, from vLLM's printouts of its modules, which are like torch's."""
    sizes: dict[str, Size] = {}
    for printout in set(printouts):
        paths = {0: [""]}  # by indentation; one line can stand for many layers
        for indent, label, kind, text in re.findall(
            r"^( +)\(([\w, -]+)\): (?:\d+ x )?(\w+)\((.*)", printout, re.M
        ):
            steps = [label]
            if label[0].isdigit():
                ranges = re.findall(r"(\d{1,4})(?:-(\d{1,4}))?", label)
                steps = [
                    str(n) for low, high in ranges for n in range(int(low), int(high or low) + 1)
                ]
            parents = paths.get(len(indent) - 2, [])
            own = paths[len(indent)] = [f"{parent}{step}." for parent in parents for step in steps]
            fields = {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)\b", text)}
            workers = fields.get("tp_size", 1)
            if "org_vocab_size" in fields:
                values = fields["org_vocab_size"] * fields.get("embedding_dim", 0)
            else:
                values = fields.get("in_features", 0) * fields.get("output_features", 0) * workers
            if values and "quant=" not in text:
                size = Size(values, "QKV" in kind and workers > 1)
                sizes |= {f"{path}weight": size for path in own}
    return sizes


class Outline:
    cure = "if the model is right, pass the server's checkpoint as checkpoint="
    needed: tuple[str, ...] = ()  # which it can tell only once it has seen a push

    def __init__(self, server: str, names: Iterable[str], sizes: Mapping[str, Size]) -> None:
        self.origin, self._sizes = f"the model of {server}", sizes
        # The two engines have different names for this one.
        self._names = dict.fromkeys(n.replace("qkv_a_proj_with_mqa", "qkv_a_proj") for n in names)
        self._blocks = {
            name.partition(".experts.")[0] for name in self._names if ".experts." in name
        }
        self._modules = set(map(_module_of, self._names))
        self.has_head = any(map(is_head, self._names))
        self.is_tied = not self.has_head and any(map(is_embedding, self._names))

    def _has(self, name: str) -> bool:
        if expert := _OF_AN_EXPERT.fullmatch(name):
            return expert[1].removesuffix(".experts") in self._blocks
        if ".experts." in name:  # a loader may skip fused ones, and only a checkpoint can tell
            return False
        if name.endswith((".weight", ".bias")):
            return name in self._names or fused_name(name) in self._names
        return _module_of(name) in self._modules or _module_of(fused_name(name)) in self._modules

    def objections(self, pushed: Shapes) -> Iterator[str]:
        groups = defaultdict[str, list[str]](list)
        for name in pushed:
            groups[name if name in self._sizes else fused_name(name)].append(name)
            if self._names and not self._has(name) and not COMPUTED.fullmatch(name):
                yield f"it has no {name!r}"
            yield from missing_scale(name, pushed, fused_name(name), self._names)
        for whole, names in groups.items():
            size = self._sizes.get(whole)
            if size is None or (names != [whole] and len(names) < len(self._parts_of(whole))):
                continue
            values = sum(math.prod(pushed[name]) for name in names)
            if values > size.values or (values < size.values and not size.may_repeat):
                listed = " and ".join(f"{name!r} of shape {pushed[name]}" for name in names)
                yield f"it has {size.values} values where the source has {values}, in {listed}"

    @staticmethod
    def _parts_of(name: str) -> list[str]:
        *path, module, leaf = ["", *name.split(".")]
        return [".".join([*path[1:], part, leaf]) for part in _PARTS.get(module, ())] or [name]

    def missing(self, pushed: Shapes) -> list[str]:
        needed = [
            part
            for name in self._names
            if name.endswith((".weight", ".bias")) and ".experts." not in name
            if name not in pushed and not COMPUTED.fullmatch(name)
            for part in self._parts_of(name)
        ]
        return [name for name in (*needed, *self._experts(pushed)) if name not in pushed]

    def _experts(self, pushed: Shapes) -> Iterator[str]:
        """All experts have the same tensors, and a router has a row for each expert."""
        found = [expert for name in pushed if (expert := _OF_AN_EXPERT.fullmatch(name))]
        tails = {expert[3] for expert in found} or {"*"}
        for modules in _GATED:
            tails |= {f"{each}.weight" for each in modules if f"{modules[0]}.weight" in tails}
        highest = max((int(expert[2]) for expert in found), default=0)
        for block in sorted(self._blocks):
            count = (pushed.get(f"{block}.gate.weight") or [highest + 1])[0]
            yield from (
                f"{block}.experts.{n}.{tail}" for n in range(count) for tail in sorted(tails)
            )
