/* Answers for the functions that the host library lacks. */
#include "host.h"

#define LACKS(name) fail(ncclInvalidUsage, #name " is not available in ncclink's host library")

#define ABSENT(name) \
    EXPORT ncclResult_t name(void) { return LACKS(name); }
#include "absent.h"

/* These have no result code, so they answer with an empty team or an impossible rank. */
typedef struct { int ranks, rank, stride; } Team;
#define NO_TEAM(name) \
    EXPORT Team name(void) { return LACKS(name), (Team){0}; }
#define NO_RANK(name) \
    EXPORT int name(void) { return LACKS(name), -1; }

NO_TEAM(ncclTeamCft) NO_TEAM(ncclTeamCftMultimem) NO_TEAM(ncclTeamLsa) NO_TEAM(ncclTeamRail)
NO_TEAM(ncclTeamWorld)
NO_RANK(ncclTeamRankToLsa) NO_RANK(ncclTeamRankToWorld)
