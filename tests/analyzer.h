// Included before each file that clang-tidy checks, but for the one that defines these functions. The analyzer of
// clang 14 ignores returns_nonnull, and would follow paths on which a new error is NULL and so means success.
#pragma once

#include "core/base/error.h"

#define NEVER_NULL(call)             \
    __extension__({                  \
        Error *made_ = call;         \
        if (!made_)                  \
            __builtin_unreachable(); \
        made_;                       \
    })

#define error_new(...) NEVER_NULL(error_new(__VA_ARGS__))
#define error_usage(...) NEVER_NULL(error_usage(__VA_ARGS__))
#define error_system(...) NEVER_NULL(error_system(__VA_ARGS__))
#define error_no_memory(...) NEVER_NULL(error_no_memory(__VA_ARGS__))
#define error_context(...) NEVER_NULL(error_context(__VA_ARGS__))
#define error_hint(...) NEVER_NULL(error_hint(__VA_ARGS__))
#define error_because(...) NEVER_NULL(error_because(__VA_ARGS__))
#define error_with_cause(...) NEVER_NULL(error_with_cause(__VA_ARGS__))
#define error_copy(...) NEVER_NULL(error_copy(__VA_ARGS__))
