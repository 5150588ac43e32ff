/* Shares something scarce among trees, so that one whose source hangs cannot keep it from the others. Each tree has at
 * most the limit, and so have all together, not counting what has been held for very long. Thread-safe. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

/* Lives on the stack of its holder. */
typedef struct Ticket {
    struct Ticket *next;
    uint64_t owner, amount;
    int64_t entered_ms;
    pthread_cond_t *waiting;
} Ticket;

typedef struct {
    pthread_mutex_t lock;
    Ticket *tickets; /* oldest first */
    uint64_t limit;
    bool keeps_order; /* of each owner's tickets */
} Gate;

static inline Gate gate_make(uint64_t limit, bool keeps_order) {
    return (Gate){PTHREAD_MUTEX_INITIALIZER, NULL, limit, keeps_order};
}

/* Waits for an amount that is at most the limit. */
void gate_enter(Gate *gate, Ticket *ticket, uint64_t owner, uint64_t amount);
void gate_leave(Gate *gate, Ticket *ticket);
