/* Reads NCCL's two config structs, and refuses what NCCL refuses. */
#include "host.h"

#include <pthread.h>
#include <strings.h>

#define MAX_CHANNELS 64

/* A struct with an older version does not have the field. These are NCCL's own thresholds. */
static unsigned first_version(const ConfigField *field) {
    if (field->offset == offsetof(ncclConfig_t, splitShare)) return 0;
    if (field->offset == offsetof(ncclConfig_t, graphStreamOrdering)) return 23005;
    return field->since / 100 * 100;
}

static long forced_blocking = -1;

static void read_environment(void) {
    const char *text = getenv("NCCL_COMM_BLOCKING");
    if (text && *text) forced_blocking = strtol(text, NULL, 0);
}

ncclResult_t read_settings(const ncclConfig_t *given, Settings *settings) {
    ncclConfig_t config = {.version = UINT_MAX};
    const ConfigField *end = config_fields, *field;
    for (; end < config_fields + CONFIG_FIELD_COUNT && end->since <= HOST_VERSION; end++)
        if (end->kind != TEXT) *(int *)((char *)&config + end->offset) = NCCL_UNSET;
    size_t known = end < config_fields + CONFIG_FIELD_COUNT ? end->offset : sizeof config;
    if (given) {
        memcpy(&config, given, given->size < known ? given->size : known);
        if (config.magic != NCCL_MAGIC)
            return fail(ncclInvalidArgument, "the config was not set up with "
                                             "NCCL_CONFIG_INITIALIZER: its magic is wrong");
    }
    for (field = config_fields; field < end; field++) {
        if (field->kind == TEXT) continue;
        int *value = (int *)((char *)&config + field->offset);
        if (config.version < first_version(field)) *value = NCCL_UNSET;
        if (*value != NCCL_UNSET && (*value < field->low || *value > field->high))
            return fail(ncclInvalidArgument, "config field %s has the invalid value %d",
                        field->c_name, *value);
    }
    if (config.minCTAs > config.maxCTAs)
        return fail(ncclInvalidArgument, "config field minCTAs (%d) needs a maxCTAs at least as "
                                         "large", config.minCTAs);

    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_environment);
    const char *network = getenv("NCCL_NET");
    if (!network && config.version >= 21700) network = config.netName;
    bool forced = forced_blocking == 0 || forced_blocking == 1;
    bool limited = config.maxCTAs != NCCL_UNSET && config.maxCTAs < MAX_CHANNELS;
    *settings = (Settings){
        .blocking = forced ? forced_blocking : config.blocking != 0,
        .has_network = !network || strcasecmp(network, "Socket") == 0,
        .split_share = config.splitShare == 1,
        .max_ctas = limited ? config.maxCTAs : MAX_CHANNELS,
    };
    return ncclSuccess;
}

/* NCCL ignores a number of thread blocks that is out of range. Nothing here changes what a call does. */
ncclResult_t check_call_config(const ncclCollConfig_t *given) {
    ncclCollConfig_t config = {.forceAlgSelection = 1};
    if (!given) return ncclSuccess;
    memcpy(&config, given, given->size < sizeof config ? given->size : sizeof config);
    if (config.magic != NCCL_MAGIC)
        return fail(ncclInvalidArgument, "the config was not set up with "
                                         "NCCL_COLLCONFIG_INITIALIZER: its magic is wrong");
    if (config.forceAlgSelection != 0 && config.forceAlgSelection != 1)
        return fail(ncclInvalidArgument, "config field forceAlgSelection has the invalid value %d",
                    config.forceAlgSelection);
    if (config.CTAPolicy != NCCL_UNSET && (config.CTAPolicy < 0 || config.CTAPolicy > 3))
        return fail(ncclInvalidArgument, "config field CTAPolicy has the invalid value %d",
                    config.CTAPolicy);
    return ncclSuccess;
}
