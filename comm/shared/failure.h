/* Each thread's latest failure. */
#include "native.h"

#include <stdarg.h>
#include <stdio.h>

Failure *thread_failure(void) {
    static _Thread_local Failure failure;
    return &failure;
}

int fail(FailureKind kind, const char *format, ...) {
    Failure *failure = thread_failure();
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(failure->text, sizeof failure->text, format, arguments);
    va_end(arguments);
    failure->kind = kind;
    return -1;
}
