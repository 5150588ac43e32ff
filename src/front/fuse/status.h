/* The exit statuses of the program and of its daemon. */
#pragma once

#include "core/base/error.h"

enum { STATUS_REFUSED = 1, STATUS_USAGE = 2, STATUS_CANNOT_MOUNT = 3 };

static inline int exit_status(const Error *error) {
    ErrorCause cause = error_cause(error);
    return cause == CAUSE_USAGE ? STATUS_USAGE : cause == CAUSE_CANNOT_MOUNT ? STATUS_CANNOT_MOUNT : STATUS_REFUSED;
}
