/* Reads an ncclConfig_t, and refuses what NCCL 2.30.7 refuses. */
#include "host.h"

#include <pthread.h>
#include <strings.h>

#define MAX_CHANNELS 64
#define RULE(name, version, low, high) {#name, offsetof(ncclConfig_t, name), version, low, high}

static const struct Rule {
    const char *name;
    size_t offset;
    unsigned version; /* a struct with an older version does not have the field */
    int low, high;
} rules[] = {
    RULE(blocking, 21400, 0, 1),
    RULE(cgaClusterSize, 21700, 0, INT_MAX),
    RULE(minCTAs, 21700, 1, INT_MAX),
    RULE(maxCTAs, 21700, 1, INT_MAX),
    RULE(splitShare, 0, 0, 1),
    RULE(collnetEnable, 22700, 0, 1),
    RULE(CTAPolicy, 22700, 0, 3),
    RULE(shrinkShare, 22700, 0, 1),
    RULE(nvlsCTAs, 22700, 1, INT_MAX),
    RULE(nChannelsPerNetPeer, 22800, 1, MAX_CHANNELS),
    RULE(nvlinkCentricSched, 22800, 0, 1),
    RULE(graphUsageMode, 22900, 0, 2),
    RULE(numRmaCtx, 22900, 0, INT_MAX),
    RULE(maxP2pPeers, 23000, 1, INT_MAX),
    RULE(graphStreamOrdering, 23005, 0, 1),
};
#define EACH_RULE(rule) \
    for (const struct Rule *rule = rules; rule < rules + sizeof rules / sizeof *rules; rule++)

static long forced_blocking = -1;

static void read_environment(void) {
    const char *text = getenv("NCCL_COMM_BLOCKING");
    if (text && *text) forced_blocking = strtol(text, NULL, 0);
}

static int *field(ncclConfig_t *config, const struct Rule *rule) {
    return (int *)((char *)config + rule->offset);
}

ncclResult_t read_settings(const ncclConfig_t *given, Settings *settings) {
    ncclConfig_t config = {.version = UINT_MAX};
    EACH_RULE(rule) *field(&config, rule) = NCCL_UNSET;
    if (given) {
        memcpy(&config, given, given->size < sizeof config ? given->size : sizeof config);
        if (config.magic != NCCL_MAGIC)
            return fail(ncclInvalidArgument, "the config was not set up with "
                                             "NCCL_CONFIG_INITIALIZER: its magic is wrong");
    }
    EACH_RULE(rule) {
        int *value = field(&config, rule);
        if (config.version < rule->version) *value = NCCL_UNSET;
        if (*value != NCCL_UNSET && (*value < rule->low || *value > rule->high))
            return fail(ncclInvalidArgument, "config field %s has the invalid value %d",
                        rule->name, *value);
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
