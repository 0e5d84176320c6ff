"""Writes the stubs of a built package: python comm/make_stubs.py FOLDER. `setup.py` runs it."""

import re
import sys
from pathlib import Path

from stubgen_pyx import StubgenPyx, StubgenPyxConfig

SOURCE, BUILT = Path(__file__).parent / "ncclink", Path(sys.argv[1]) / "ncclink"
sys.path.insert(0, sys.argv[1])

from ncclink._config._members import CallConfigMembers, ConfigMembers  # noqa: E402

generator = StubgenPyx(StubgenPyxConfig(exclude_attribution=True))
for result in generator.convert_multiple_files(sorted(SOURCE.rglob("*.pyx")), BUILT):
    if not result.success:
        sys.exit(f"{result.pyx_file}: {result.error}")
    stub = result.pyi_file.read_text()
    # C's structs and enums do not exist in Python, and an untyped attribute takes anything.
    stub = re.sub(r"(?m)^class \w+\(TypedDict\):.*\n(    .*\n)*|^\w+: TypeAlias = int\n", "", stub)
    stub = re.sub(r"(?m)^from [\w.]*\._call import .*\n", "", stub)
    stub = re.sub(r"(?m)^from [\w.]*\._ledger import (?!.*Ledger).*\n", "", stub)
    stub = stub.replace(" History, Log", " History").replace(" Book, Ledger", " Ledger")
    stub = re.sub(r"(?m)^(    \w+: (Final\[)?)object\b", r"\1Any", stub)
    stub = re.sub(r"(?m)^(    \w+) = None$", r"\1: Any", stub)
    stub = stub.replace("**kwargs)", "**kwargs: object)")
    if (declarations := result.pyx_file.with_suffix(".pxd")).exists():
        for members in re.findall(r"cpdef enum:\n((?:    .*\n)+)", declarations.read_text()):
            stub += re.sub(r"    (\w+) = .*", r"\1: int", members)
    for name in re.findall(r"@cython.final\ncdef class (\w+)", result.pyx_file.read_text()):
        stub = re.sub(rf"(?m)^class {name}\b", r"@final\n\g<0>", stub)
    result.pyi_file.write_text(f"{stub}\nfrom typing import Any, final\n")

lines = ["from typing import ClassVar", "from ._struct import ConfigStruct, Layout, Value"]
lines += ["class Members:", "    _layout: ClassVar[Layout]", "    _struct: ConfigStruct"]
lines += ["    def __init__(self, **fields: Value) -> None: ..."]
for cls in (ConfigMembers, CallConfigMembers):
    types = {name: f"{field.type.__name__} | None" for name, field in cls._layout.fields.items()}
    keywords = ", ".join(f"{name}: {kind} = None" for name, kind in types.items())
    lines += [f"class {cls.__name__}(Members):"]
    lines += [f"    def __init__(self, *, {keywords}) -> None: ..."]
    for name, kind in types.items():
        lines += [f"    {name}: {kind}", f'    """{getattr(cls, name).__doc__}"""']
(BUILT / "_config/_members.pyi").write_text("\n".join(lines) + "\n")
