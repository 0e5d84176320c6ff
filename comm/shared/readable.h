#pragma once

#include <errno.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Whether the CPU may read at `address`, found without touching it. The kernel reads the signal
 * set before it rejects our invalid request, so the error tells which of the two failed. */
static inline int address_is_readable(const void *address) {
    uintptr_t word = (uintptr_t)address & ~(uintptr_t)7;
    if (!word) return 0;
    return syscall(SYS_rt_sigprocmask, -1, word, NULL, 8) == 0 || errno != EFAULT;
}
