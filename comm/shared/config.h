/* The one table of ncclConfig_t's fields. NCCL only appends, so an older struct is a prefix. */
#pragma once

#include <limits.h>
#include <stddef.h>

#define NCCL_MAGIC 0xcafebeefu
#define NCCL_UNSET INT_MIN
#define NEWEST_CONFIG_VERSION 23207

/* An unset FLAG or INTEGER holds NCCL_UNSET, an unset PRESET_FLAG its default, and the others 0. */
typedef enum { FLAG, INTEGER, TEXT, PRESET_FLAG, TAG, ADDRESS } FieldKind;
#define FLAG_MEMBER int
#define INTEGER_MEMBER int
#define TEXT_MEMBER const char *
#define ANY INT_MAX
#define AUTO NCCL_UNSET /* NCCL decides at run time */

/* Our name, NCCL's name, the kind, the first release that has it, the lowest and highest values, the
 * default, the variables that override it, and its help. */
#define CONFIG_FIELDS(X) \
  X(blocking, blocking, FLAG, 21403, 0, 1, 1, "NCCL_COMM_BLOCKING", \
    "Whether calls may wait inside NCCL; set it to False so that a timeout, Ctrl-C or `abort` can " \
    "end the waits of ncclink, at the cost of slower calls.") \
  X(cga_cluster_size, cgaClusterSize, INTEGER, 21701, 0, ANY, 4, "NCCL_CGA_CLUSTER_SIZE", \
    "How many thread blocks a Hopper or newer GPU schedules as one cluster; lower it if NCCL's " \
    "kernels find no room beside your own.") \
  X(min_ctas, minCTAs, INTEGER, 21701, 1, ANY, 1, "NCCL_MIN_CTAS", \
    "The fewest thread blocks (CTAs) that a collective uses; raise it to " \
    "spend more of the GPU on bandwidth.") \
  X(max_ctas, maxCTAs, INTEGER, 21701, 1, ANY, 64, "NCCL_MAX_CTAS", \
    "The most thread blocks (CTAs) that a collective uses; lower it, alike on all ranks, to leave " \
    "more of the GPU to computation that runs at the same time.") \
  X(net_name, netName, TEXT, 21701, 0, 0, AUTO, "NCCL_NET", \
    "The network between machines, such as 'IB' or 'Socket'; set it if NCCL picks the wrong one.") \
  X(split_share, splitShare, FLAG, 21801, 0, 1, 0, "NCCL_COMM_SPLIT_SHARE_RESOURCES", \
    "Whether the results of `split` share this communicator's buffers and connections; set it to " \
    "save memory if they never need to run at once or be aborted apart.") \
  X(traffic_class, trafficClass, INTEGER, 22602, -ANY, ANY, AUTO, "NCCL_IB_TC NCCL_IB_SL", \
    "The network's class of service for this traffic; set it if your cluster gives some classes " \
    "priority.") \
  X(comm_name, commName, TEXT, 22703, 0, 0, AUTO, "", \
    "A label for NCCL's logs and profiles; set it to tell several communicators apart.") \
  X(collnet_enable, collnetEnable, FLAG, 22703, 0, 1, 0, "NCCL_COLLNET_ENABLE", \
    "Whether the network's switches may do reductions; set it on InfiniBand that has SHARP.") \
  X(cta_policy, CTAPolicy, INTEGER, 22703, 0, 3, 0, "NCCL_CTA_POLICY", \
    "How sparing NCCL is with thread blocks; to overlap with computation, pass 1 for as few as " \
    "it can, or 2 (or 3) for none wherever the GPU's copy engines can do the work.") \
  X(shrink_share, shrinkShare, FLAG, 22703, 0, 1, 0, "NCCL_COMM_SHRINK_SHARE_RESOURCES", \
    "Whether the result of `shrink` shares this communicator's buffers and connections; set it to " \
    "save memory when you shrink by plan, and not after a fault.") \
  X(nvls_ctas, nvlsCTAs, INTEGER, 22703, 1, ANY, AUTO, "NCCL_NVLS_NCHANNELS", \
    "How many thread blocks serve a collective that runs in an NVLink switch (NVLS); lower it to " \
    "leave more of the GPU to computation.") \
  X(n_channels_per_net_peer, nChannelsPerNetPeer, INTEGER, 22803, 1, 64, AUTO, \
    "NCCL_NCHANNELS_PER_NET_PEER", \
    "How many channels carry a send to another machine; raise it if large sends to a few peers " \
    "do not fill the network.") \
  X(nvlink_centric_sched, nvlinkCentricSched, FLAG, 22803, 0, 1, 0, \
    "NCCL_NVLINK_UTIL_CENTRIC_SCHED_ENABLE", \
    "Whether the GPU places NCCL's thread blocks to make the most of NVLink; try it when NVLink " \
    "is the bottleneck.") \
  X(graph_usage_mode, graphUsageMode, INTEGER, 22902, 0, 2, 2, "NCCL_GRAPH_MIXING_SUPPORT", \
    "Tells NCCL to expect no CUDA graph (0), one (1), or any mix of graphs and plain calls (2); " \
    "lower it, if that is true of your program, to spare NCCL some synchronisation.") \
  X(num_rma_ctx, numRmaCtx, INTEGER, 22902, 0, ANY, 1, "NCCL_NUM_RMA_CTX", \
    "How many contexts there are for one-sided calls, which nccl4py can make; raise it to run " \
    "several sequences of them independently.") \
  X(max_p2p_peers, maxP2pPeers, INTEGER, 23003, 1, ANY, AUTO, "NCCL_P2P_MAX_PEERS", \
    "The most peers with which a rank sends and receives at once; set it when that is a few, as " \
    "in a pipeline, so that NCCL does not plan for all ranks.") \
  X(graph_stream_ordering, graphStreamOrdering, INTEGER, 23007, 0, 1, 1, \
    "NCCL_GRAPH_STREAM_ORDERING", \
    "Whether NCCL orders the calls that a CUDA graph captures; pass 0, with a `graph_usage_mode` " \
    "below 2, only if your own streams already keep them in order.") \
  X(launch_order_implicit, launchOrderImplicit, FLAG, 23102, 0, 1, 0, \
    "NCCL_LAUNCH_ORDER_IMPLICIT", \
    "Whether NCCL runs the calls of different communicators in the order of issue; set it on all " \
    "that share a GPU if their calls can overlap.") \
  X(num_rma_sig, numRmaSig, INTEGER, 23102, 0, ANY, 1, "", \
    "How many signals each context for one-sided calls has; raise it to use an index above 0.") \
  X(rma_eager_init, rmaEagerInit, FLAG, 23102, 0, 1, 0, "NCCL_RMA_EAGER_INIT", \
    "Whether one-sided signals are set up at creation; set it to signal with no window registered.") \
  X(host_cft_mode, hostCftMode, INTEGER, 23102, 1, 3, AUTO, "", \
    "Whether NCCL creates endpoints for its Compute Fabric Transport: 1 does, 2 does not, and 3 " \
    "does where it can; set it only for code that asks NCCL for them.") \
  X(nvls_host_mode, nvlsHostMode, INTEGER, 23203, 0, ANY, 0, "", \
    "Turns off NCCL's use of NVLink switches (NVLS): 1 as a transport, 2 in symmetric kernels, 3 " \
    "in both, and 2**31 - 1 wholly, with no value between; set it if that feature fails or takes too much memory.")

#define AS_MEMBER(name, c_name, kind, ...) kind##_MEMBER c_name;
typedef struct {
    size_t size;
    unsigned magic, version;
    CONFIG_FIELDS(AS_MEMBER)
} ncclConfig_t;

typedef struct {
    size_t offset;
    const char *name, *c_name;
    FieldKind kind;
    int since, low, high, usual;
    const char *variables, *help;
} ConfigField;

#define AS_FIELD(name, c_name, ...) {offsetof(ncclConfig_t, c_name), #name, #c_name, __VA_ARGS__},
static const ConfigField config_fields[] = {CONFIG_FIELDS(AS_FIELD)};
enum { CONFIG_FIELD_COUNT = sizeof config_fields / sizeof *config_fields };
