"""Builds the Cython modules and the C libraries. Needs a C compiler and nothing else."""

import os
import subprocess
import sys
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Command, Extension, setup
from setuptools.command.build import build
from setuptools.command.build_ext import build_ext

PACKAGE = Path("comm/ncclink")
HOST = Path("comm/host")
NATIVE = Path("comm/native")
INCLUDES = ["comm/shared", "comm/ncclink/include"]
HEADERS = sorted(map(str, Path("comm").rglob("*.h")))
# -O0 in CFLAGS is for quick builds; otherwise speed must not depend on how Python was built.
OPTIMISE = [] if "-O0" in os.environ.get("CFLAGS", "") else ["-O3"]


class SharedLibrary(Extension):
    """A plain shared library, with no Python in it and no Python tag in its file name."""

    def __init__(self, name: str, folder: Path, soname: str, link: list[str]) -> None:
        super().__init__(
            f"ncclink.{name}",
            sources=sorted(map(str, folder.glob("*.c"))),
            include_dirs=INCLUDES,
            depends=HEADERS,
            # torch throws its errors through the operators' kernels.
            extra_compile_args=[*OPTIMISE, "-std=gnu11", "-fvisibility=hidden", "-fexceptions"],
            extra_link_args=[f"-Wl,-soname,{soname}", "-pthread", *link],
        )


HOST_LIBRARY = SharedLibrary(
    "_host.libncclink_host", HOST, "libncclink_host.so", ["-Wl,-Bsymbolic", "-ldl"]
)
HOST_ALIAS = SharedLibrary(
    "_host.libncclink_alias",
    HOST / "alias",
    "libnccl.so.2",
    ["-Wl,-Bsymbolic", "-Wl,-rpath,$ORIGIN", "-Wl,--no-as-needed"],
)
OPS_LIBRARY = SharedLibrary(
    "_lib.libncclink_ops", NATIVE, "libncclink_ops.so", ["-Wl,-z,nodelete", "-ldl"]
)


class BuildLibraries(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        if fullname.rpartition(".")[2].startswith("libncclink_"):
            return os.path.join(*fullname.split(".")) + ".so"
        return super().get_ext_filename(fullname)

    def build_extensions(self) -> None:
        self.parallel = self.parallel or os.cpu_count()
        everything = self.extensions
        # The alias links against the host library, so it cannot be built alongside.
        self.extensions = [extension for extension in everything if extension is not HOST_ALIAS]
        super().build_extensions()
        self.extensions = everything
        HOST_ALIAS.extra_link_args.append(self.get_ext_fullpath(HOST_LIBRARY.name))
        self.build_extension(HOST_ALIAS)


class BuildStubs(Command):
    """Editors and type checkers cannot read Cython, so stubs repeat its types and docstrings."""

    user_options = ()
    editable_mode = False

    def initialize_options(self) -> None:
        self.build_lib = None

    def finalize_options(self) -> None:
        self.set_undefined_options("build", ("build_lib", "build_lib"))

    def run(self) -> None:
        folder = "comm" if self.editable_mode else self.build_lib
        subprocess.run([sys.executable, "-B", "comm/make_stubs.py", folder], check=True)


class Build(build):
    sub_commands = (*build.sub_commands, ("build_stubs", None))


modules = [
    Extension(
        ".".join(source.with_suffix("").parts[1:]),
        [str(source)],
        include_dirs=[*INCLUDES, str(source.parent)],
        depends=HEADERS,
        libraries=["dl"],
        extra_compile_args=[*OPTIMISE, "-g0", "-fno-plt"],
    )
    for source in sorted(PACKAGE.rglob("*.pyx"))
]
directives = {"language_level": 3, "auto_pickle": False, "cdivision": True}
directives["annotation_typing"] = False  # annotations are for the stubs; our own checks say more

setup(
    ext_modules=[
        HOST_LIBRARY,
        OPS_LIBRARY,
        *cythonize(
            modules, include_path=["comm"], build_dir="build", compiler_directives=directives
        ),
        HOST_ALIAS,
    ],
    cmdclass={"build": Build, "build_ext": BuildLibraries, "build_stubs": BuildStubs},
)
