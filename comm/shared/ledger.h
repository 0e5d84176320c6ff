/* A rank's ledger: running fingerprints of its calls, and the facts of the latest ones.
 *
 * NCCL pairs calls by their turn, which counts the collectives, or the transfers from one rank to
 * another. Each of those *lanes* has a fingerprint. It is a set of sums, to which a call adds its
 * facts, times a weight that depends on its turn. So a fingerprint can also be wound back.
 *
 * Whoever writes holds the GIL. The thread that answers other ranks reads without any lock, so each
 * record begins with a stamp, which is BUSY while the rest changes. */
#pragma once

#include <string.h>

#include "call.h"

enum { LEDGER_LENGTH = 256, MARK_EVERY = 64, MARKS = 32, NO_REDUCTION = 255 };
#define BUSY UINT64_MAX
#define ON_HOT_PATH static inline __attribute__((always_inline)) /* so the facts stay in registers */

typedef struct {
    uint64_t number; /* the stamp */
    uint64_t turn, bytes, shape;
    uint32_t detail; /* the tag, or the turn of a backward op's forward op if that is known */
    uint32_t config; /* the mark of its config, or 0 */
    uint32_t unseen; /* earlier calls that a peer may have entered in other lanes, or not at all */
    int32_t peer;    /* or the root */
    uint8_t operation, type, op, label;
    uint8_t part_of;   /* 0, or 1 plus the uneven collective of which this is one rank's part */
    uint8_t is_uneven; /* it stands for parts that are entered by themselves */
    uint8_t unused[2];
} Facts;

/* Facts that one rank may know and another not. They are compared where both know them. */
enum {
    TYPE_FACT, SHAPE_FACT, BYTE_SHAPE_FACT, ROW_FACT, BYTE_ROW_FACT, TAG_FACT, PASS_FACT, ORIGIN_FACT,
    OPTIONAL_FACTS
};

typedef struct {
    uint64_t turn; /* the stamp */
    uint64_t calls, unseen, made_of_transfers;
    uint64_t known[OPTIONAL_FACTS], values[OPTIONAL_FACTS];
} Fingerprint;

typedef struct {
    uint64_t era; /* ranks are compared only if theirs are equal, and not 0 */
    uint64_t arrived, settled; /* how many barriers it has reached, and has compared at */
    uint32_t has_ended;        /* calls may be missing from here on, so it takes no more */
    uint32_t has_transfers;
} Standing;

typedef struct {
    Standing standing;
    int size, rank;
    int muted;               /* while it is not 0, calls are only counted, in `skipped` */
    uint64_t number, skipped;
    uint32_t unseen, made_of_transfers;
    Fingerprint collectives, *sent, *received; /* the last two by peer */
    /* Slot i has the latest turn that is an odd multiple of MARK_EVERY << i. Two ranks share one of
     * these however far apart they are. */
    Fingerprint marks[MARKS];
    Facts latest[LEDGER_LENGTH];
} Book;

/* What one rank needs of another's ledger. */
typedef struct {
    Standing standing;
    uint64_t has_left;
    Fingerprint collectives, sent, received, marks[MARKS];
    Facts latest[LEDGER_LENGTH];
} Excerpt;

/* ---- Facts and fingerprints ---- */

static inline uint64_t scramble(uint64_t value) {
    value *= 0x9E3779B97F4A7C15;
    __uint128_t product = (__uint128_t)value * (value ^ 0xD6E8FEB86659FD93);
    return ((uint64_t)product ^ (uint64_t)(product >> 64)) | 1;
}

static inline bool is_transfer(int operation) { return operation == OP_SEND || operation == OP_RECV; }

/* NCCL makes these of sends and receives, so a peer may answer them with its own. */
static inline bool is_made_of_transfers(int operation) {
    return operation == OP_ALL_TO_ALL || operation == OP_GATHER || operation == OP_SCATTER;
}

static inline void add_optional(Fingerprint *sums, int fact, uint64_t value, uint64_t weight) {
    sums->known[fact] += weight, sums->values[fact] += weight * value;
}

/* This alone decides which calls fit each other. With the weight negated, it takes a call out. */
ON_HOT_PATH void add_facts(Fingerprint *sums, const Facts *call, uint64_t weight) {
    uint64_t kind = is_transfer(call->operation) ? OP_SEND : call->operation | (uint64_t)call->peer << 24;
    /* Bytes that are only moved fit any type, whose shape then has other lengths. */
    bool is_bytes = call->op == NO_REDUCTION && call->type <= ncclUint8;
    if (call->op != NO_REDUCTION) kind |= call->op << 8 | call->type << 16;
    else if (!is_bytes) add_optional(sums, TYPE_FACT, call->type, weight);
    sums->calls += weight * (call->bytes * 0xC2B2AE3D27D4EB4F + (kind ^ (uint64_t)call->config << 32) + 1);
    if (call->unseen) sums->unseen += weight * call->unseen;
    if (is_made_of_transfers(call->operation)) sums->made_of_transfers += weight << call->is_uneven;
    int shape_fact = call->part_of ? ROW_FACT : SHAPE_FACT; /* a part has only the shape of a row */
    if (call->shape) add_optional(sums, shape_fact + is_bytes, scramble(call->shape), weight);
    if (call->label == UNLABELLED) return;
    if (call->label == TAGGED) return add_optional(sums, TAG_FACT, call->detail, weight);
    add_optional(sums, PASS_FACT, call->label, weight);
    if (call->detail) add_optional(sums, ORIGIN_FACT, call->detail, weight);
}

/* `operation` is the call's own, or one half of a sendrecv. */
ON_HOT_PATH Facts facts_of(const Call *call, int operation, int peer) {
    Facts facts = {.bytes = block_bytes(call), .shape = call->shape, .peer = peer,
                   .operation = operation, .type = call->type, .op = NO_REDUCTION,
                   .label = call->label};
    /* Premultiplied sums have codes of each rank's own. */
    if (collectives[operation].reduces) facts.op = call->op < ncclNumOps ? call->op : ncclSum;
    if (call->tuning) facts.config = call->tuning->mark;
    if (call->label != UNLABELLED) facts.detail = call->details[operation == OP_RECV];
    return facts;
}

/* ---- Writing ---- */

static inline void begin_change(uint64_t *stamp) {
    __atomic_store_n(stamp, BUSY, __ATOMIC_RELAXED);
    __atomic_thread_fence(__ATOMIC_RELEASE);
}

static inline void end_change(uint64_t *stamp, uint64_t value) {
    __atomic_store_n(stamp, value, __ATOMIC_RELEASE);
}

/* Copies all of a record but its stamp. */
#define COPY_BODY(to, from, size) memcpy((uint64_t *)(to) + 1, (const uint64_t *)(from) + 1, (size) - 8)

ON_HOT_PATH void enter(Book *book, Fingerprint *lane, Facts facts) {
    if (book->standing.has_ended) return;
    Facts *slot = &book->latest[++book->number % LEDGER_LENGTH];
    facts.number = BUSY, facts.turn = lane->turn + 1, facts.unseen += book->unseen;
    begin_change(&slot->number), begin_change(&lane->turn);
    *slot = facts;
    add_facts(lane, &facts, scramble(facts.turn));
    end_change(&slot->number, book->number), end_change(&lane->turn, facts.turn);
}

ON_HOT_PATH void enter_collective(Book *book, Facts facts) {
    enter(book, &book->collectives, facts);
    book->made_of_transfers += is_made_of_transfers(facts.operation);
    uint64_t turn = book->collectives.turn;
    if (turn % MARK_EVERY || book->standing.has_ended) return;
    Fingerprint *mark = &book->marks[__builtin_ctzll(turn / MARK_EVERY) % MARKS];
    begin_change(&mark->turn);
    COPY_BODY(mark, &book->collectives, sizeof *mark);
    end_change(&mark->turn, turn);
}

static inline void enter_transfer(Book *book, Facts facts) {
    if (facts.peer == book->rank || (facts.part_of && !facts.bytes)) return;
    Fingerprint none = {.turn = -1}; /* an empty transfer is listed, but takes no turn */
    Fingerprint *lanes = facts.operation == OP_SEND ? book->sent : book->received;
    facts.unseen = book->made_of_transfers, book->standing.has_transfers = true;
    enter(book, facts.bytes ? &lanes[facts.peer] : &none, facts);
}

/* Follows the transfers that make up a collective, whose name and root they cannot show. */
static inline void enter_whole(Book *book, Facts facts) {
    facts.bytes = 0, facts.is_uneven = true;
    enter_collective(book, facts);
}

/* It is entered as the calls that NCCL gets, since a peer may make those itself. */
static inline void enter_uneven(Book *book, const Call *call) {
    const Row *row = &collectives[call->operation];
    int size = book->size, rank = book->rank;
    Facts whole = facts_of(call, call->operation, call->root), part = whole;
    part.part_of = 1 + call->operation;
    if (takes_dim(row)) {
        part.operation = row->reduces ? OP_REDUCE : OP_BROADCAST;
        for (part.peer = 0; part.peer < size; part.peer++)
            if ((part.bytes = whole.bytes * call->sizes[part.peer])) enter_collective(book, part);
        return;
    }
    part.label = UNLABELLED, part.shape = 0; /* the whole has these */
    for (part.peer = 0; part.peer < size; part.peer++) {
        bool is_root = rank == call->root, to_root = part.peer == call->root;
        part.operation = OP_SEND;
        part.bytes = whole.bytes * call->sizes[row->input == EACH ? part.peer : rank];
        if (reads_input(row, is_root) && writes_output(row, to_root)) enter_transfer(book, part);
        part.operation = OP_RECV;
        part.bytes = whole.bytes * call->sizes[size + (row->output == EACH ? part.peer : rank)];
        if (writes_output(row, is_root) && reads_input(row, to_root)) enter_transfer(book, part);
    }
    if (whole.bytes) enter_whole(book, whole);
}

static __attribute__((noinline, unused)) void enter_in_parts(Book *book, const Call *call) {
    if (call->sizes) return enter_uneven(book, call);
    if (call->operation != OP_RECV) enter_transfer(book, facts_of(call, OP_SEND, call->root));
    if (call->operation == OP_SEND) return;
    enter_transfer(book, facts_of(call, OP_RECV, call->operation == OP_RECV ? call->root : call->source));
}

/* For a call that NCCL has accepted. An empty collective is left out, since NCCL drops it. */
static inline void enter_call(Book *book, const Call *call) {
    if (call->sizes || collectives[call->operation].flow >= ONE_PEER) enter_in_parts(book, call);
    else if (call->count) enter_collective(book, facts_of(call, call->operation, call->root));
}

/* The `details` for the backward of the op that has just been entered. */
static inline void find_turns(const Book *book, const Call *call, uint64_t *details) {
    details[0] = details[1] = book->collectives.turn;
    if (collectives[call->operation].flow < ONE_PEER) return;
    details[0] = book->received[call->operation == OP_SEND_RECV ? call->source : call->root].turn;
    details[1] = book->sent[call->root].turn;
}

/* ---- Reading ---- */

/* The copy's stamp is BUSY if the record never stood still. */
static inline void copy_record(void *copy, const void *record, size_t size) {
    for (int tries = 0; tries < 100; tries++) {
        uint64_t stamp = __atomic_load_n((const uint64_t *)record, __ATOMIC_ACQUIRE);
        COPY_BODY(copy, record, size);
        __atomic_thread_fence(__ATOMIC_ACQUIRE);
        memcpy(copy, &stamp, sizeof stamp);
        if (stamp != BUSY && stamp == __atomic_load_n((const uint64_t *)record, __ATOMIC_RELAXED)) return;
    }
    memset(copy, 0xFF, sizeof(uint64_t));
}

static inline void write_excerpt(const Book *book, int peer, bool has_left, Excerpt *excerpt) {
    excerpt->standing = book->standing, excerpt->has_left = has_left;
    __atomic_thread_fence(__ATOMIC_ACQUIRE); /* a rank that has arrived has entered its calls */
    copy_record(&excerpt->collectives, &book->collectives, sizeof(Fingerprint));
    copy_record(&excerpt->sent, &book->sent[peer], sizeof(Fingerprint));
    copy_record(&excerpt->received, &book->received[peer], sizeof(Fingerprint));
    for (int i = 0; i < MARKS; i++) copy_record(&excerpt->marks[i], &book->marks[i], sizeof(Fingerprint));
    for (int i = 0; i < LEDGER_LENGTH; i++) copy_record(&excerpt->latest[i], &book->latest[i], sizeof(Facts));
    /* Last, since it is set before the calls that it excuses. */
    excerpt->standing.has_transfers = __atomic_load_n(&book->standing.has_transfers, __ATOMIC_RELAXED);
}
