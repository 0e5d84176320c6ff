/* The one table of known defects in NCCL's releases. */
#pragma once

typedef enum Defect {
    DROPS_TAIL_ALONE,     /* one rank's scaled reduction can miss its last elements */
    LEAKS_IF_SUSPENDED,   /* an abort stops freeing at the first memory that suspend gave back */
    CRASHES_WITHOUT_COLOR /* a split that fails writes through the null pointer to its child */
} Defect;

static inline int has_defect(int version, Defect defect) {
    static const struct { int first, last; } releases[] = {
        [DROPS_TAIL_ALONE] = {21901, 22906},
        /* These are in 2.30.7, the last release whose source we could read. */
        [LEAKS_IF_SUSPENDED] = {22907, 23099},
        [CRASHES_WITHOUT_COLOR] = {21801, 23099},
    };
    return releases[defect].first <= version && version <= releases[defect].last;
}
