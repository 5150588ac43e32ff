#include <time.h>

#include "core/engine/gate_private.h"

enum { STALLED_MS = 500, RECHECK_MS = 100 };

static int64_t now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static bool may_enter(const Gate *gate, const Ticket *ticket) {
    uint64_t own = ticket->amount, moving = ticket->amount;
    int64_t now = now_ms();
    bool is_earlier = true;
    for (const Ticket *other = gate->tickets; other; other = other->next) {
        is_earlier &= other != ticket;
        bool is_own = other->owner == ticket->owner;
        if (other->waiting && gate->keeps_order && is_earlier && is_own)
            return false;
        if (other->waiting || other == ticket)
            continue;
        own += is_own ? other->amount : 0;
        moving += now - other->entered_ms < STALLED_MS ? other->amount : 0;
    }
    return own <= gate->limit && moving <= gate->limit;
}

static void wake_next(const Gate *gate) {
    for (const Ticket *ticket = gate->tickets; ticket; ticket = ticket->next) {
        if (ticket->waiting && may_enter(gate, ticket)) {
            pthread_cond_signal(ticket->waiting);
            return;
        }
    }
}

/* Nobody signals that a holder has stalled, so the wait is timed. */
static void wait_for_room(Gate *gate, Ticket *ticket) {
    pthread_condattr_t monotonic;
    pthread_cond_t woken;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&woken, &monotonic);
    ticket->waiting = &woken;
    do {
        int64_t until = now_ms() + RECHECK_MS;
        pthread_cond_timedwait(&woken, &gate->lock, &(struct timespec){until / 1000, until % 1000 * 1000000});
    } while (!may_enter(gate, ticket));
    ticket->waiting = NULL;
    ticket->entered_ms = now_ms();
    pthread_cond_destroy(&woken);
    wake_next(gate);
}

static Ticket **link_to(Gate *gate, const Ticket *ticket) {
    Ticket **link = &gate->tickets;
    while (*link != ticket)
        link = &(*link)->next;
    return link;
}

void gate_enter(Gate *gate, Ticket *ticket, uint64_t owner, uint64_t amount) {
    *ticket = (Ticket){.owner = owner, .amount = amount, .entered_ms = now_ms()};
    pthread_mutex_lock(&gate->lock);
    *link_to(gate, NULL) = ticket;
    if (!may_enter(gate, ticket))
        wait_for_room(gate, ticket);
    pthread_mutex_unlock(&gate->lock);
}

void gate_leave(Gate *gate, Ticket *ticket) {
    pthread_mutex_lock(&gate->lock);
    *link_to(gate, ticket) = ticket->next;
    wake_next(gate);
    pthread_mutex_unlock(&gate->lock);
}
