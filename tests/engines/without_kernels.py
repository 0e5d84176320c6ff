"""Importing this turns SGLang's compiled kernels, which need another torch, into mocks."""

import sys
from importlib.machinery import ModuleSpec
from unittest import mock


class Importer:
    def find_spec(self, name, *_):
        is_kernel = name.partition(".")[0] == "sgl_kernel"
        return ModuleSpec(name, self, is_package=True) if is_kernel else None

    def create_module(self, spec):
        return mock.MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


sys.meta_path.append(Importer())
