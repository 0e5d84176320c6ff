"""Puts the simulated GPU's kernels in place in any process, once it imports torch or CuPy."""

import importlib.util
import sys
from pathlib import Path

_FOLDER = Path(__file__).parents[1]
_AFTER_IMPORT = {
    "torch": "torch_kernels.py",
    "torch._inductor.config": "inductor.py",
    "cupy_backends.cuda.api.runtime": "cupy_runtime.py",
    "cuda.bindings.cyruntime": "cupy_runtime.py",
    "cupy.cuda.compiler": "cupy_kernels.py",
}
_installed = []


class _Finder:
    def find_spec(self, name, _path=None, _target=None):
        if name not in _AFTER_IMPORT:
            return None
        file = _AFTER_IMPORT.pop(name)
        spec = importlib.util.find_spec(name)
        _AFTER_IMPORT[name] = file
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_install(module):
                execute(module)
                ours = importlib.util.spec_from_file_location(
                    f"simulated_{file[:-3]}", _FOLDER / file
                )
                _installed.append(installer := importlib.util.module_from_spec(ours))
                ours.loader.exec_module(installer)
                installer.install(module)

            spec.loader.exec_module = execute_and_install
        return spec


sys.meta_path.insert(0, _Finder())
