/* The table from a group's name to the group. Its lock is never held across a call out. */
#include "native.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

typedef struct Entry {
    struct Entry *next;
    Member member;
    char name[];
} Entry;

static Entry *buckets[256];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void release_lock(void) { pthread_mutex_unlock(&lock); }

__attribute__((constructor)) static void survive_fork(void) {
    pthread_atfork(take_lock, release_lock, release_lock);
}

/* The link that holds this name's entry, or the NULL link where it would go. */
static Entry **locate(const char *name) {
    unsigned hash = 0;
    for (const char *each = name; *each; each++) hash = hash * 31 + (unsigned char)*each;
    Entry **link = &buckets[hash % LENGTH(buckets)];
    while (*link && strcmp((*link)->name, name) != 0) link = &(*link)->next;
    return link;
}

static void drop(Entry **link) {
    Entry *entry = *link;
    *link = entry->next;
    free(entry);
}

int bind_name(const char *name, const Member *member) {
    int result = 0;
    take_lock();
    Entry **link = locate(name);
    if (*link) {
        if ((*link)->member.key != member->key || (*link)->member.run != member->run)
            result = fail(BAD_VALUE, "the name '%s' belongs to another group, which is still open; "
                                     "close that one, or choose another name", name);
    } else if ((*link = calloc(1, sizeof(Entry) + strlen(name) + 1))) {
        (*link)->member = *member;
        strcpy((*link)->name, name);
    } else {
        result = fail(RUN_FAILED, "there is no memory to bind the name '%s'", name);
    }
    release_lock();
    return result;
}

void unbind_name(const char *name, size_t key) {
    take_lock();
    Entry **link = locate(name);
    if (*link && (*link)->member.key == key) drop(link);
    release_lock();
}

void unbind_names_of(void *comm) {
    take_lock();
    for (size_t i = 0; i < LENGTH(buckets); i++) {
        for (Entry **link = &buckets[i]; *link;) {
            if ((*link)->member.comm == comm) drop(link);
            else link = &(*link)->next;
        }
    }
    release_lock();
}

int find_name(const char *name, Member *member) {
    take_lock();
    Entry *entry = *locate(name);
    if (entry) *member = entry->member;
    release_lock();
    return entry ? 0 : -1;
}
