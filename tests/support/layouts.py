"""The layouts of `ncclConfig_t` in each NCCL release, and structs built from them."""

import ctypes
import json
import struct
from pathlib import Path

LAYOUTS = json.loads((Path(__file__).parents[1] / "data/config_layouts.json").read_text())[
    "layouts"
]
NEWEST = LAYOUTS[-1]
UNSET, MAGIC = -(2**31), 0xCAFEBEEF
STRINGS = ("netName", "commName")
# A valid value for each field, by our name and by NCCL's, in the order of the struct.
SAMPLES = {
    "blocking": False, "cga_cluster_size": 2, "min_ctas": 3, "max_ctas": 9, "net_name": "Socket",
    "split_share": True, "traffic_class": -5, "comm_name": "weights", "collnet_enable": True,
    "cta_policy": 1, "shrink_share": True, "nvls_ctas": 11, "n_channels_per_net_peer": 12,
    "nvlink_centric_sched": True, "graph_usage_mode": 1, "num_rma_ctx": 13, "max_p2p_peers": 14,
    "graph_stream_ordering": 0, "launch_order_implicit": True, "num_rma_sig": 15,
    "rma_eager_init": True, "host_cft_mode": 3, "nvls_host_mode": 2,
}  # fmt: skip
C_NAMES = dict(zip(SAMPLES, NEWEST["offsets"], strict=True))


def initial_bytes(layout, padding=0):
    """What NCCL_CONFIG_INITIALIZER gives in this layout."""
    data = bytearray([padding]) * layout["sizeof"]
    struct.pack_into("QII", data, 0, layout["sizeof"], MAGIC, layout["version"])
    for name, offset in layout["offsets"].items():
        struct.pack_into(
            *(("Q", data, offset, 0) if name in STRINGS else ("i", data, offset, UNSET))
        )
    return data


def decode(data, offsets=NEWEST["offsets"]):
    """The set fields in a struct's bytes, by our names."""
    fields = {}
    for name, c_name in C_NAMES.items():
        offset = offsets.get(c_name, len(data))
        if offset >= len(data):
            continue
        (value,) = struct.unpack_from("Q" if c_name in STRINGS else "i", data, offset)
        if c_name in STRINGS and value:
            fields[name] = ctypes.string_at(value).decode()
        elif c_name not in STRINGS and value != UNSET:
            fields[name] = value
    return fields


def struct_bytes(address):
    return ctypes.string_at(address, ctypes.c_size_t.from_address(address).value)
