/* A line on the terminal that says how far a long job has come. */
#include "front/cli/cli.h"

#include <unistd.h>

#define CLEAR_LINE "\r\033[K"

Progress progress_new(const Invocation *invocation, const char *activity) {
    return (Progress){activity, !invocation->flags[FLAG_QUIET] && isatty(STDERR_FILENO), -1};
}

bool progress_show(void *context, uint64_t done, uint64_t total) {
    Progress *progress = context;
    int percent = total ? (int)(100.0 * (double)done / (double)total) : 100;
    if (!progress->is_wanted || percent == progress->percent)
        return true;
    progress->percent = percent;
    uint64_t buffer[256];
    AUTO(arena) Arena *arena = arena_in(buffer, sizeof buffer);
    fprintf(stderr, CLEAR_LINE "%s: %d%% of %s", progress->activity, percent, size_to_string(arena, total));
    return true;
}

void progress_clear(Progress *progress) {
    if (progress->percent >= 0)
        fputs(CLEAR_LINE, stderr);
    progress->percent = -1;
}
