/* The one table of ncclCollConfig_t's fields, in the columns of config.h. NCCL only appends. */
#pragma once

#include <assert.h>
#include <stdint.h>

#include "config.h"

#define HAS_CALL_CONFIG 23100
#define PRESET_FLAG_MEMBER int
#define TAG_MEMBER uint64_t
#define ADDRESS_MEMBER void *

/* A field with no default of its own takes the communicator's value. */
#define CALL_CONFIG_FIELDS(X) \
  X(ext, ext, ADDRESS, 23100, 0, 0, AUTO, "", \
    "The address of a list of options for another vendor's NCCL, which you must keep alive; " \
    "NVIDIA's ignores it.") \
  X(min_ctas, minCTAs, INTEGER, 23100, 1, 64, AUTO, "NCCL_MIN_CTAS", \
    "The fewest thread blocks (CTAs) that the call uses; raise it to spend more of the GPU on " \
    "bandwidth.") \
  X(max_ctas, maxCTAs, INTEGER, 23100, 1, 64, AUTO, "NCCL_MAX_CTAS", \
    "The most thread blocks that the call uses, which cannot be above the communicator's; lower it " \
    "to leave more of the GPU to computation that runs at the same time.") \
  X(nvls_ctas, nvlsCTAs, INTEGER, 23100, 1, 64, AUTO, "NCCL_NVLS_NCHANNELS", \
    "The most thread blocks that serve the call if it runs in an NVLink switch (NVLS).") \
  X(cga_cluster_size, cgaClusterSize, INTEGER, 23100, 0, 8, AUTO, "NCCL_CGA_CLUSTER_SIZE", \
    "How many thread blocks a Hopper or newer GPU schedules as one cluster; all the collectives " \
    "in a group need the same value.") \
  X(alg_selection, algSelection, TEXT, 23100, 0, 0, AUTO, "", \
    "The algorithms that the call may use, by the start of their names, such as 'ring', " \
    "'tree,ring_ll' or '^nvls'; a comma means or, a plus means and, and a caret means not.") \
  X(force_alg_selection, forceAlgSelection, PRESET_FLAG, 23100, 0, 1, 1, "", \
    "Whether a call fails if none of those algorithms can serve it; pass False to let NCCL " \
    "choose another.") \
  X(cta_policy, CTAPolicy, INTEGER, 23100, 0, 3, AUTO, "NCCL_CTA_POLICY", \
    "How sparing the call is with thread blocks; pass 1 for as few as it can, or 2 (or 3) for " \
    "none wherever the GPU's copy engines can do the work.") \
  X(user_profiler_tag, userProfilerTag, TAG, 23100, 0, 0, 0, "", \
    "A number that NCCL's profiler plugins get with the call's events; ranks may differ in it.") \
  X(launch_completion_event, launchCompletionEvent, ADDRESS, 23200, 0, 0, AUTO, "", \
    "The address of a CUDA event without timing, which NCCL records once the call's kernel has " \
    "started; keep it alive, and pass one on every rank or on none.")

typedef struct {
    size_t size;
    unsigned magic, version;
    CALL_CONFIG_FIELDS(AS_MEMBER)
} ncclCollConfig_t;
static_assert(sizeof(ncclCollConfig_t) <= sizeof(ncclConfig_t), "_struct.pyx keeps it in that room");

#define AS_CALL_FIELD(name, c_name, ...) \
    {offsetof(ncclCollConfig_t, c_name), #name, #c_name, __VA_ARGS__},
static const ConfigField call_config_fields[] = {CALL_CONFIG_FIELDS(AS_CALL_FIELD)};
enum { CALL_CONFIG_FIELD_COUNT = sizeof call_config_fields / sizeof *call_config_fields };
