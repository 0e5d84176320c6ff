"""The names and shapes in a checkpoint, which are read without its values."""

import contextlib
import json
import os
import re
import struct
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..._base._arguments import show
from ..._base._errors import missing_package
from ._layers import is_embedding, is_head

Shapes = Mapping[str, tuple[int, ...]]
_LONGEST_HEADER = 100 << 20  # as the format says
_PREFIXES = "transformer.", "model."  # which the checkpoint of a model without its head lacks
_SCALES = "scale", "scale_inv"
# Older checkpoints hold masks and tables that every model now computes for itself.
COMPUTED = re.compile(r"(.*\.)?(attn\.bias|masked_bias|inv_freq|position_ids|(cos|sin)_cached)")
_MALFORMED = (
    OSError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    RecursionError,
    struct.error,
)


def missing_scale(name: str, pushed: Shapes, own: str, known: Container[str]) -> Iterator[str]:
    """A server would cast new values to a quantized weight's type, and go on with its old scale.

    `own` is the weight's name among the `known` ones.
    """
    has_one = any(f"{own}_{end}" in known for end in _SCALES)
    if has_one and not any(f"{name}_{end}" in pushed for end in _SCALES):
        yield f"it has {name!r} quantized, and the source has no scale for that"


class Checkpoint:
    cure = "the names must be those of the checkpoint, so pass the model itself, or use rename"

    def __init__(self, origin: str, shapes: Shapes, config: Mapping[str, Any]) -> None:
        self.origin, self._shapes = f"the checkpoint {origin}", shapes
        # Before any other checkpoint's names, a prefix is a wrapper's, which no server knows.
        is_bare = not any(f".{prefix}" in f".{name}" for name in shapes for prefix in _PREFIXES)
        self._prefixes = _PREFIXES if is_bare else ()
        self.has_head = any(map(is_head, shapes))
        says_tied = config.get("tie_word_embeddings", not self.has_head)
        self.is_tied = bool(says_tied) and any(map(is_embedding, shapes))
        depth = (config.get("text_config") or config).get("num_hidden_layers")
        self.needed = [name for name in shapes if self._is_needed(name, depth)]

    def _is_needed(self, name: str, depth: object) -> bool:
        """A trainer has no layers for predicting further tokens, which come after the model's."""
        layer = re.match(r"(model\.)?(language_model\.)?layers\.(\d+)\.", name)
        is_beyond = layer and isinstance(depth, int) and int(layer[3]) >= depth
        is_spare = COMPUTED.fullmatch(name) or (self.is_tied and is_head(name))
        return not (is_beyond or is_spare or re.match(r"(model\.)?mtp", name))

    def _own_name(self, name: str) -> str:
        prefix = next((each for each in self._prefixes if name.startswith(each)), "")
        return name.removeprefix(prefix)

    def objections(self, pushed: Shapes) -> Iterator[str]:
        for name, shape in pushed.items():
            own = self._shapes.get(self._own_name(name))
            if own is None and not COMPUTED.fullmatch(name):
                yield f"it has no {name!r}"
            elif own is not None and own != shape:
                yield f"{name!r} has the shape {shape}, but {own} there"
            yield from missing_scale(name, pushed, self._own_name(name), self._shapes)

    def missing(self, pushed: Shapes) -> list[str]:
        names = set(map(self._own_name, pushed))
        return [name for name in self.needed if name not in names]


def _shapes_in(file: Path) -> Shapes:
    with file.open("rb") as stream:
        (size,) = struct.unpack("<Q", stream.read(8))
        if size > _LONGEST_HEADER:
            raise ValueError(f"{file.name} is no safetensors file")
        header = json.loads(stream.read(size))
    return {name: tuple(each["shape"]) for name, each in header.items() if name != "__metadata__"}


def _in_folder(folder: Path, origin: str) -> Checkpoint:
    index, single, config = (
        folder / name
        for name in ("model.safetensors.index.json", "model.safetensors", "config.json")
    )
    if index.exists():
        files = [folder / name for name in {*json.loads(index.read_text())["weight_map"].values()}]
    else:
        files = [single] if single.exists() else list(folder.glob("*.safetensors"))
    if not files:
        raise ValueError("it has no .safetensors file")
    shapes = {name: shape for file in sorted(files) for name, shape in _shapes_in(file).items()}
    return Checkpoint(origin, shapes, json.loads(config.read_text()) if config.exists() else {})


def on_this_machine(name: str, revision: str | None) -> Checkpoint | None:
    """From a folder or the hub's cache. A server's word is no reason to use the network."""
    with contextlib.suppress(ImportError, *_MALFORMED):
        if os.path.isdir(name):
            return _in_folder(Path(name), name)
        import huggingface_hub

        config = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
        if isinstance(config, str):
            return _in_folder(Path(config).parent, name)
    return None


def _on_the_hub(name: str) -> Checkpoint:
    import huggingface_hub

    files = huggingface_hub.get_safetensors_metadata(name).files_metadata.values()
    shapes = {key: tuple(each.shape) for file in files for key, each in file.tensors.items()}
    config = Path(huggingface_hub.hf_hub_download(name, "config.json")).read_text()
    return Checkpoint(name, shapes, json.loads(config))


def read_checkpoint(caller: str, given: object) -> Checkpoint:
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"{caller}: checkpoint must be a folder or a name, not {show(given)}")
    name = os.path.expanduser(os.fsdecode(given).strip())
    try:
        if os.path.isdir(name):
            return _in_folder(Path(name), name)
        if not isinstance(given, str) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
            raise ValueError("there is no such folder")
        return on_this_machine(name, None) or _on_the_hub(name)
    except ImportError as error:
        adapter = f"weights.{caller}, since checkpoint={name!r} is no folder,"
        raise missing_package(adapter, "huggingface_hub", "it") from error
    except Exception as error:  # the hub's client has errors of its own
        raise ValueError(f"{caller}: cannot read checkpoint={name!r}: {error}") from error
