"""Our struct against NCCL's: compiled headers, and the layout of every release."""

import ctypes
import gc
import mmap
import os
import re
import subprocess
import weakref
from pathlib import Path

import pytest

import ncclink
from ncclink import Config
from tests.support.layouts import (
    C_NAMES,
    LAYOUTS,
    NEWEST,
    SAMPLES,
    decode,
    initial_bytes,
    struct_bytes,
)
from tests.support.optional import installed_nccl
from tests.support.processes import on_ranks

# torch pins the installed NCCL, so CI names a newer wheel's header in this variable.
HEADERS = [None, *map(Path, os.environ.get("NEWEST_NCCL_HEADER", "").split())]


def compiled_layout(header, folder, struct="ncclConfig"):
    body = re.search(
        rf"typedef struct {struct}_v\d+ \{{(.*?)\}} {struct}_t;", header.read_text(), re.S
    )
    names = re.findall(r"(\w+);", re.sub(r"/\*.*?\*/", "", body[1], flags=re.S))[3:]
    (folder / "cuda_runtime.h").write_text(
        "#include <stddef.h>\ntypedef void *cudaStream_t, *cudaEvent_t;\n"
    )
    (folder / "cuda_fp16.h").touch()
    prints = "".join(f'printf("%zu ", offsetof({struct}_t, {name}));' for name in names)
    (folder / "probe.c").write_text(
        f'#include <stdio.h>\n#include "{header.resolve()}"\n'
        f'int main(void) {{ {prints} printf("%zu", sizeof({struct}_t)); }}'
    )
    subprocess.run(["cc", "-I.", "probe.c", "-o", "probe"], cwd=folder, check=True)
    *offsets, size = map(int, subprocess.check_output([folder / "probe"]).split())
    return dict(zip(names, offsets, strict=True)), size


@pytest.mark.parametrize("header", HEADERS, ids=["installed", "newest"][: len(HEADERS)])
def test_every_field_of_a_compiled_header_is_settable_at_its_offset(header, tmp_path):
    offsets, size = compiled_layout(header or installed_nccl() / "include/nccl.h", tmp_path)
    ours = {name.replace("_", ""): name for name in SAMPLES}
    assert len(offsets) >= 14 and size <= NEWEST["sizeof"]
    for c_name in offsets:
        name = ours[c_name.lower()]
        config = Config(**{name: SAMPLES[name]})
        assert decode(struct_bytes(config.unsafe_get_ptr()), offsets) == {name: SAMPLES[name]}


def test_our_struct_has_the_newest_layout():
    config = Config(**SAMPLES)
    data = struct_bytes(config.unsafe_get_ptr())
    assert len(LAYOUTS) == 11 and len(data) == NEWEST["sizeof"] and decode(data) == SAMPLES
    assert data[8:12] == initial_bytes(NEWEST)[8:12]
    assert int.from_bytes(data[12:16], "little") >= NEWEST["version"]


def before_a_guard_page(data):
    """Puts `data` where the very next byte faults."""
    pages = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    pages[mmap.PAGESIZE - len(data) : mmap.PAGESIZE] = data
    guard = ctypes.addressof(ctypes.c_char.from_buffer(pages)) + mmap.PAGESIZE
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), mmap.PAGESIZE, 0) == 0
    return guard - len(data), pages


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: str(layout["version"]))
@on_ranks(1, ["host"])
def test_a_view_touches_only_the_fields_of_a_shorter_struct(layout):
    # The padding holds a valid setting, so reading it as a field would show.
    original = initial_bytes(layout, padding=1)
    address, pages = before_a_guard_page(original)
    view = Config.from_ptr(address, owner=pages)
    assert view.to_dict() == {} and view.unsafe_get_ptr() == address
    present = {name: v for name, v in SAMPLES.items() if C_NAMES[name] in layout["offsets"]}
    for name, value in SAMPLES.items():
        if name in present:
            setattr(view, name, value)
        else:
            with pytest.raises(ncclink.UnsupportedError, match=f"{name} needs .* NCCL 2"):
                setattr(view, name, value)
    assert decode(struct_bytes(address), layout["offsets"]) == present
    assert view.to_dict() == view.copy().to_dict() == present
    for name in SAMPLES:
        setattr(view, name, None)
    assert struct_bytes(address) == original
    ncclink.Communicator.create(1, 0, ncclink.unique_id(), config=view).close()


@on_ranks(1, ["host"])
def test_the_size_field_limits_a_view_whatever_the_version_claims():
    address, pages = before_a_guard_page(initial_bytes(LAYOUTS[1] | {"version": 23207}))
    assert Config.from_ptr(address, owner=pages).to_dict() == {}


@on_ranks(1, ["host"])
def test_what_is_no_struct_is_refused_without_a_crash():
    wrong_magic, pages = before_a_guard_page(bytes([120]) + bytes(119))
    truncated, more_pages = before_a_guard_page(initial_bytes(NEWEST)[:48])
    for address, message in [
        (wrong_magic, "magic 0x0, not 0xcafebeef.*NCCL_CONFIG_INITIALIZER"),
        (truncated, "impossible size 120"),
        (wrong_magic + 120, "not readable"),
        (0, "not null"),
        (-8, "not null"),
    ]:
        with pytest.raises(ValueError, match=message):
            Config.from_ptr(address, owner=(pages, more_pages))


def test_a_view_keeps_its_owner_alive():
    owner = Config(max_ctas=3)
    alive, view = weakref.ref(owner), Config.from_ptr(owner.unsafe_get_ptr(), owner=owner)
    del owner
    gc.collect()
    assert alive() is not None and view.max_ctas == 3
    del view
    assert alive() is None
