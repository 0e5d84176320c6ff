"""Moves a model's weights from a trainer's ranks to workers, or to vLLM and SGLang servers."""

from ._calls import receive, send
from ._engines._sglang import SGLang
from ._engines._vllm import VLLM

__all__ = ["VLLM", "SGLang", "receive", "send"]
