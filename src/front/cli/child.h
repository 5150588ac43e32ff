/* The command that exec runs. */
#pragma once

#include "front/cli/cli.h"

/* As in a shell. */
enum { STATUS_CANNOT_RUN = 126, STATUS_NOT_FOUND = 127, STATUS_SIGNAL = 128 };

typedef struct {
    sigset_t awaited, inherited_mask;
} Signals;

/* Those that the command is to get, and the mask as it is now. */
Signals child_signals(void);
/* Leaves blocked only what was inherited so, and what is awaited. */
void child_await_signals(const Signals *signals);
/* Runs it to its end, passing on the awaited signals, and sets the invocation's status. */
MUST_USE Error *child_run(Invocation *invocation, const Signals *signals, const char *load_path);
/* Runs it on a copy of the view. why_not_mounted is NULL if the user asked for a copy. */
MUST_USE Error *child_run_on_copy(Invocation *invocation, Session **session, Via via, const char *why_not_mounted);
