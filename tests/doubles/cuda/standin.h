/* What the CUDA stand-in offers beyond CUDA's own interface, to the code that runs on its streams. */
#pragma once

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    const void *start;
    size_t size, is_written;
} Span;

/* A kernel, a copy or an NCCL call. */
typedef struct {
    const char *name;
    const Span *spans; /* all the memory that it reads or writes */
    size_t span_count;
    void (*run)(void *context);     /* on a thread of its own; NULL if its effects are there already */
    void (*release)(void *context); /* once it can never run again; may be NULL */
    void *context;
    void *chain;   /* NULL, or an event: all work that names it runs in the order of its launches */
    int is_python; /* whether `run` needs the GIL */
} Launch;

/* Returns a CUDA error. It blocks only while the stream's queue is full. */
int standin_launch(void *stream, const Launch *launch);
int standin_is_capturing(void *stream);
int standin_is_device_memory(const void *start, size_t size);
/* These make memory from elsewhere device memory, and undo that. */
void standin_map(void *start, size_t size), standin_unmap(void *start);

#ifdef __cplusplus
}
#endif
