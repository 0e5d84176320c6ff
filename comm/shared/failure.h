/* Why a call failed: a code that chooses Python's exception, and its message. */
#pragma once

#include <stdarg.h>
#include <stdio.h>

enum { FAILURE_BYTES = 1024 };

typedef enum {
    NO_FAILURE, BAD_VALUE, UNKNOWN_NAME, RUN_FAILED, TORCH_FAILED, OUT_OF_MEMORY
} FailureKind;

typedef struct {
    FailureKind kind;
    char text[FAILURE_BYTES];
} Failure;

/* Returns -1. */
__attribute__((format(printf, 3, 4), unused))
static int refuse(Failure *failure, FailureKind kind, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(failure->text, sizeof failure->text, format, arguments);
    va_end(arguments);
    failure->kind = kind;
    return -1;
}

#define REFUSE(...) refuse(failure, BAD_VALUE, __VA_ARGS__)
