"""Turns the tensors of a transformers or PEFT model into those of its checkpoint.

Both libraries are optional. A model can only be theirs if they have been imported.
"""

import contextlib
import copy
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ._compat import loading
from ._modules import bare_names

Tensors = dict[str, torch.Tensor]
Blank = tuple[tuple[int, ...], str, bool]  # a shape, a type, and whether it is a buffer
_IN_PEFT_MODEL = "base_model.model."


def _is(module: object, library: str, name: str) -> bool:
    return isinstance(module, getattr(sys.modules.get(library), name, ()))


def _is_adapted(module: object) -> bool:
    return _is(module, "peft.tuners.tuners_utils", "BaseTunerLayer") or _is(
        module, "peft.utils.other", "AuxiliaryTrainingWrapper"
    )


def _twin(module: Any, prefix: str, tensors: Tensors) -> Any:
    """A copy of `module` that has `tensors` in place of its own, and may be changed at will.

    A deep copy would follow hooks into FSDP's state, which refuses to be copied.
    """
    twin = object.__new__(type(module))
    for key, value in vars(module).items():
        vars(twin)[key] = copy.copy(value) if isinstance(value, dict | list | set) else value
    for name, _ in module.named_parameters(recurse=False, remove_duplicate=False):
        twin.register_parameter(name, torch.nn.Parameter(tensors[prefix + name], False))
    for name, _ in module.named_buffers(recurse=False, remove_duplicate=False):
        if prefix + name in tensors:
            setattr(twin, name, tensors[prefix + name])
    for name, child in module.named_modules(remove_duplicate=False):
        if name and "." not in name:
            twin.add_module(name, _twin(child, f"{prefix}{name}.", tensors))
    return twin


def _merged(module: Any) -> Any:
    """The plain module that computes what an adapted one does. PEFT does the arithmetic."""
    if _is(module, "peft.utils.other", "AuxiliaryTrainingWrapper"):
        return module.unload_and_optionally_merge_module(not module.disable_adapters, False, None)
    if not _is_adapted(module):
        return module
    if not all(x.is_floating_point() and x.element_size() > 1 for x in module.parameters()):
        raise ValueError("its weights are quantized")
    if module.disable_adapters and module.merged:
        module.unmerge()
    elif not module.disable_adapters and not module.merged:
        module.merge()
    return _merged(module.base_layer)  # adapters of several parameters of a module are nested


@contextlib.contextmanager
def _plain_arithmetic() -> Iterator[None]:
    devices = [each for each in ("cpu", "cuda") if torch.is_autocast_enabled(each)]
    with torch.no_grad(), contextlib.ExitStack() as stack:
        for device in devices:
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


class CheckpointForm:
    def __init__(self, modules: Mapping[str, Any]) -> None:
        """`modules` has each under the prefix of its tensors' names."""
        self._adapted: dict[str, Any] = {}
        self._wrapped: list[str] = []  # the prefixes of PEFT's models
        self._model: Any = None
        for prefix, module in modules.items():
            if _is(module, "peft", "PeftModel") or _is(module, "peft", "PeftMixedModel"):
                if any(config.is_prompt_learning for config in module.peft_config.values()):
                    raise ValueError("a learned prompt cannot be merged into a server's weights")
                self._wrapped.append(prefix)
            elif _is_adapted(module) and not self._site_of(prefix):
                self._adapted[prefix] = module
            elif _is(module, "transformers.modeling_utils", "PreTrainedModel"):
                self._model = self._model if self._unwrapped(prefix) else module
        self.has_adapters = bool(self._adapted)
        self.applies = self.has_adapters or self._model is not None
        # A checkpoint has a tied tensor once. Whether a server needs the head is for it to say.
        ties = getattr(self._model, "all_tied_weights_keys", None) or {}
        self._repeated = {n: first for n, first in ties.items() if not n.endswith("lm_head.weight")}
        self.is_tied = len(ties) > len(self._repeated)
        self._model = loading.with_its_own_conversions(self._model)

    def _site_of(self, name: str) -> str:
        """The prefix of the adapted module that `name` lies in, if any."""
        prefixes = (name[: at + 1] for at, letter in enumerate(name) if letter == ".")
        return (
            next((each for each in prefixes if each in self._adapted), "") if self._adapted else ""
        )

    def _unwrapped(self, name: str) -> str:
        for prefix in self._wrapped:
            if name.startswith(prefix + _IN_PEFT_MODEL):
                return prefix + name.removeprefix(prefix + _IN_PEFT_MODEL)
        return name

    def plain_name(self, name: str) -> str:
        """That of the tensor which `name` goes into. It must be converted with that one's layer."""
        site = self._site_of(name)
        plain = self._unwrapped(f"{site}weight" if site else name)
        return str(self._repeated.get(plain, plain))

    def _merge(self, tensors: Tensors) -> Tensors:
        merged, done = {}, set()
        for name, x in tensors.items():
            if not (site := self._site_of(name)):
                merged[name] = x
            elif site not in done:
                done.add(site)
                try:
                    plain = _merged(_twin(self._adapted[site], site, tensors))
                except (AttributeError, KeyError, NotImplementedError, ValueError) as error:
                    raise ValueError(
                        f"push: the adapter of {site[:-1]!r} cannot be merged ({error}); push a "
                        "model that has it merged"
                    ) from error
                merged |= {site + key: value.data for key, value in plain.named_parameters()}
                # Those that are not persistent did not come, and stay behind.
                came = set(map(id, tensors.values()))
                merged |= {
                    site + key: value for key, value in plain.named_buffers() if id(value) in came
                }
        return merged

    def _without_repeats(self, tensors: Tensors) -> Tensors:
        """An adapter, or the user, may have given one of two tied tensors values of its own."""
        kept = dict(tensors)
        for name, first in self._repeated.items():
            if name in tensors and first in tensors:
                x = kept.pop(name)
                if not (x.is_meta or torch.equal(x, tensors[first])):
                    raise ValueError(
                        f"push: the model's config ties {name!r} to {first!r}, but their values "
                        "differ; train and serve a model whose tie_word_embeddings is false"
                    )
        return kept

    def convert(self, tensors: Tensors) -> Tensors:
        with _plain_arithmetic():
            plain = {self._unwrapped(name): x for name, x in self._merge(tensors).items()}
            plain = self._without_repeats(plain)
            # Before version 5, which has this module, a model's layout was its checkpoint's.
            layouts = sys.modules.get("transformers.core_model_loading")
            if self._model is None or layouts is None:
                return plain
            return dict(layouts.revert_weight_conversion(self._model, plain))

    def outline(self, blanks: Mapping[str, Blank]) -> dict[str, Blank]:
        tensors = {
            name: torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
            for name, (shape, dtype, _) in blanks.items()
        }
        buffers = {id(tensors[name]) for name, (_, _, is_buffer) in blanks.items() if is_buffer}
        return {
            name: (tuple(x.shape), str(x.dtype).removeprefix("torch."), id(x) in buffers)
            for name, x in self.convert(tensors).items()
        }

    def dense(self, x: torch.Tensor, dtype: str) -> torch.Tensor:
        return x.to(getattr(torch, dtype)).contiguous()


def checkpoint_form(module: torch.nn.Module) -> CheckpointForm | None:
    if not {"transformers", "peft"} & sys.modules.keys():
        return None
    parts = {
        f"{path}.*".lstrip("."): part for path, part in module.named_modules(remove_duplicate=False)
    }
    # A wrapper has the same bare name as what it holds, which comes later and takes its place.
    modules = {bare[:-1]: parts[key] for key, bare in bare_names(module, parts).items()}
    form = CheckpointForm(modules)
    return form if form.applies else None
