#include "front/fuse/daemon.h"

#include <string.h>

#define SHARING "allow_other allow_root"
#define FOR_LIBFUSE                                                                                 \
    SHARING " debug exec noexec noatime fsname=* context=* fscontext=* defcontext=* rootcontext=* " \
            "max_background=* congestion_threshold=* max_readahead=*"
/* What mount(8), fstab and habit pass along, but that is forced or means nothing here. libfuse rejects most. */
#define DISCARDED                                                                                                    \
    "ro rw dev nodev suid nosuid default_permissions subtype=* defaults auto noauto user user=* users nouser owner " \
    "group nofail _netdev comment=* [xX]-* atime diratime nodiratime relatime norelatime strictatime lazytime "      \
    "nolazytime async sync dirsync kernel_cache auto_cache clone_fd max_idle_threads=*"

static Error *set_worker_limit(DaemonSettings *settings, const char *value) {
    int64_t limit;
    if (!string_to_count(value, &limit) || !limit)
        return error_usage("max_threads needs a whole number from 1, not \"%s\"", value);
    settings->worker_limit = (size_t)limit;
    return NULL;
}

Error *daemon_take_option(Arena *arena, DaemonSettings *settings, const char *option, bool *taken) {
    *taken = true;
    if (string_starts(option, "max_threads="))
        return set_worker_limit(settings, option + strlen("max_threads="));
    if (string_equal(option, "remount"))
        return error_usage("a view never changes, so it cannot be remounted: unmount it, then mount again");
    if (string_equal(option, "auto_unmount")) {
        settings->auto_unmount = true;
        return NULL;
    }
    if (!string_matches(option, FOR_LIBFUSE)) {
        *taken = string_matches(option, DISCARDED);
        return NULL;
    }
    settings->shared |= string_matches(option, SHARING);
    settings->foreground |= string_equal(option, "debug");
    VEC_PUSH(arena, &settings->fuse_options, option);
    return NULL;
}
