"""A transformers or PEFT model, on its way to the names and the layout of its checkpoint.

The ranks send their tensors as they are. The first rank converts each layer once it has it whole,
so the others gather nothing, and no rank's model changes.
"""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ..._transfer._agreement import Problems
from ..._transfer._spec import Spec
from .._conversions import Conversions
from .._descriptions import Held
from .._source import Rename, Renaming
from ._layers import Layer, Layers

if TYPE_CHECKING:
    from ...torch._pretrained import CheckpointForm


class Translation:
    def __init__(self, form: "CheckpointForm", dtype: object, rename: Rename | None) -> None:
        self.form, self._conversions, self._renaming = form, Conversions(dtype), Renaming(rename)
        self._targets: dict[str, tuple[str | None, Spec]] = {}  # by the checkpoint's name
        self._layers = Layers(())
        # The senders can apply one type, which saves traffic, but adapters are merged before it.
        self.senders_dtype = None if form.has_adapters else self._conversions.single

    def outline(self, offer: Mapping[str, Held]) -> dict[str, Spec]:
        """What will go to the servers, which is known before any value has moved."""
        self._layers = Layers(offer, self.form.plain_name)
        example = next(iter(offer.values())).spec
        blanks = {
            n: (held.spec.shape, held.spec.dtype, held.is_buffer) for n, held in offer.items()
        }
        converted, problems = self.form.outline(blanks), Problems()
        names = {old: self._renaming(old) for old in converted}
        self._conversions.ask(name for name in names.values() if name is not None)
        for old, (shape, dtype, is_buffer) in converted.items():
            held = Held(example._replace(dtype=dtype, shape=shape), None, is_buffer, None)
            if (name := names[old]) is not None:
                held = self._conversions.apply(name, held, problems)
            self._targets[old] = name, held.spec
        if problems.lines:
            raise TypeError(f"push: {problems.lines[0]}")
        return {name: spec for name, spec in self._targets.values() if name is not None}

    def add(self, name: str, x: Any) -> Iterator[tuple[str, Any]]:
        return self._converted(self._layers.add(name, x))

    def rest(self) -> Iterator[tuple[str, Any]]:
        yield from self._converted(self._layers.rest())
        if self._targets:
            raise _not_by_layer(next(iter(self._targets)))

    def _converted(self, layers: list[Layer]) -> Iterator[tuple[str, Any]]:
        while layers:
            converted = self.form.convert(layers.pop(0))
            for old in list(converted):
                x = converted.pop(old)
                name, spec = self._targets.pop(old, (None, None))
                if spec is None or spec.shape != tuple(x.shape):
                    raise _not_by_layer(old)
                if name is not None:
                    yield name, self.form.dense(x, spec.dtype)


def _not_by_layer(name: str) -> ValueError:
    return ValueError(
        f"push: transformers cannot make {name!r} from one layer alone; push a dict with the "
        "tensors of the model's checkpoint"
    )
