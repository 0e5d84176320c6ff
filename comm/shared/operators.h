/* The operators. Each collective has one, and OTHER_OPERATORS lists the rest. */
#pragma once

#include "collectives.h"

typedef enum {
    PLAIN,
    UNEVEN,  /* along dim 0. With one list of sizes, shapes depend on the rank, so it takes that */
    SUMS,    /* an all-reduce of a value that all ranks then use alike */
    COPIES,  /* its transpose, which does not communicate */
} Form;

#define AS_PLAIN_NUMBER(code, name, ...) OPERATOR_##name,
#define AS_OTHER_NUMBER(name, ...) OPERATOR_##name,
enum { COLLECTIVES(AS_PLAIN_NUMBER) OTHER_OPERATORS(AS_OTHER_NUMBER) OPERATORS };

typedef struct {
    const char *name;
    Operation operation;
    Form form;
    int transpose;
} Operator;

#define AS_PLAIN(code, name, function, since, input, output, flow, reduces, transpose) \
    {#name, OP_##code, PLAIN, OP_##transpose},
#define AS_OTHER(name, code, form, transpose) {#name, OP_##code, form, OPERATOR_##transpose},
static const Operator operators[] = {COLLECTIVES(AS_PLAIN) OTHER_OPERATORS(AS_OTHER)};

/* The function that the user called. */
static inline const char *caller_of(const Operator *operator) {
    return operator->form == UNEVEN ? collectives[operator->operation].name : operator->name;
}

static inline bool takes_reduction(const Operator *operator) {
    return collectives[operator->operation].reduces && operator->form <= UNEVEN;
}
