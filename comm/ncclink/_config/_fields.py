"""The one table of `ncclConfig_t`'s fields."""

import difflib
from dataclasses import dataclass

from .._base._arguments import INT_MAX, integer, show

Value = int | str | None


@dataclass(frozen=True)
class Field:
    name: str
    c_name: str
    type: type
    since: int  # the first NCCL release whose struct has it
    low: int = 0
    high: int = INT_MAX
    default: Value = None  # None: NCCL decides at run time
    variables: tuple[str, ...] = ()  # the environment variables that override it


def _flag(name: str, c_name: str, since: int, default: bool, variable: str) -> Field:
    return Field(name, c_name, bool, since, 0, 1, default, (f"NCCL_{variable}",))


def _number(
    name: str, c_name: str, since: int, low: int, high: int, default: int | None, *variables: str
) -> Field:
    names = tuple(f"NCCL_{variable}" for variable in variables)
    return Field(name, c_name, int, since, low, high, default, names)


_ANY = INT_MAX
# fmt: off
FIELDS = {field.name: field for field in (
    _flag("blocking", "blocking", 21403, True, "COMM_BLOCKING"),
    _number("cga_cluster_size", "cgaClusterSize", 21701, 0, _ANY, 4, "CGA_CLUSTER_SIZE"),
    _number("min_ctas", "minCTAs", 21701, 1, _ANY, 1, "MIN_CTAS"),
    _number("max_ctas", "maxCTAs", 21701, 1, _ANY, 64, "MAX_CTAS"),
    Field("net_name", "netName", str, 21701, variables=("NCCL_NET",)),
    _flag("split_share", "splitShare", 21801, False, "COMM_SPLIT_SHARE_RESOURCES"),
    _number("traffic_class", "trafficClass", 22602, -_ANY, _ANY, None, "IB_TC", "IB_SL"),
    Field("comm_name", "commName", str, 22703),
    _flag("collnet_enable", "collnetEnable", 22703, False, "COLLNET_ENABLE"),
    _number("cta_policy", "CTAPolicy", 22703, 0, 3, 0, "CTA_POLICY"),
    _flag("shrink_share", "shrinkShare", 22703, False, "COMM_SHRINK_SHARE_RESOURCES"),
    _number("nvls_ctas", "nvlsCTAs", 22703, 1, _ANY, None, "NVLS_NCHANNELS"),
    _number("n_channels_per_net_peer", "nChannelsPerNetPeer", 22803, 1, 64, None,
            "NCHANNELS_PER_NET_PEER"),
    _flag("nvlink_centric_sched", "nvlinkCentricSched", 22803, False,
          "NVLINK_UTIL_CENTRIC_SCHED_ENABLE"),
    _number("graph_usage_mode", "graphUsageMode", 22902, 0, 2, 2, "GRAPH_MIXING_SUPPORT"),
    _number("num_rma_ctx", "numRmaCtx", 22902, 0, _ANY, 1, "NUM_RMA_CTX"),
    _number("max_p2p_peers", "maxP2pPeers", 23003, 1, _ANY, None, "P2P_MAX_PEERS"),
    _number("graph_stream_ordering", "graphStreamOrdering", 23007, 0, 1, 1,
            "GRAPH_STREAM_ORDERING"),
    _flag("launch_order_implicit", "launchOrderImplicit", 23102, False, "LAUNCH_ORDER_IMPLICIT"),
    _number("num_rma_sig", "numRmaSig", 23102, 0, _ANY, 1),
    _flag("rma_eager_init", "rmaEagerInit", 23102, False, "RMA_EAGER_INIT"),
    _number("host_cft_mode", "hostCftMode", 23102, 1, 3, None),
    _number("nvls_host_mode", "nvlsHostMode", 23203, 0, _ANY, 0),
)}
# fmt: on

# Values that NCCL accepted later than their field.
VALUE_SINCE: dict[tuple[str, Value], int] = {
    ("cta_policy", 2): 22803,
    ("cta_policy", 3): 22902,
    ("num_rma_ctx", 0): 23007,
}


def checked(field: Field, value: object) -> Value:
    """`value` as it is stored, or an error that names the field."""
    if value is None:
        return None
    if field.type is str:
        if not isinstance(value, str):
            raise TypeError(f"Config: {field.name} must be a str or None, not {show(value)}")
        if "\0" in value:
            raise ValueError(f"Config: {field.name}={value!r} holds a NUL character; remove it")
        return str(value)
    if isinstance(value, bool) and field.high == 1:
        value = int(value)
    cure = "pass True, False or None" if field.type is bool else ""
    number = integer("Config", field.name, value, field.low, field.high, cure)
    if field.name == "nvls_host_mode" and 3 < number < INT_MAX:
        raise ValueError(
            f"Config: nvls_host_mode={number} is not valid; combine the flags 1 and 2, or pass 0 "
            f"or {INT_MAX}"
        )
    return number


def unknown_field_message(name: str) -> str:
    spellings = {key.replace("_", ""): key for key in FIELDS}
    nearest = difflib.get_close_matches(name.lower().replace("_", ""), spellings, n=1)
    cure = f"did you mean {spellings[nearest[0]]!r}?" if nearest else f"it has {', '.join(FIELDS)}"
    return f"Config has no field {name!r}; {cure}"
