/* The runs that lie deep inside a folder, as under Lightning's lightning_logs/version_0/checkpoints. */
#include "core/base/disk.h"
#include "flow/source/find_private.h"
#include "flow/source/run_private.h"

#include <stdlib.h>
#include <sys/stat.h>

enum { DEEPEST = 4, MOST_NAMES = 400, ADVISED_RUNS = 8 };

static int compare_names(const void *a, const void *b) {
    return string_compare_natural(*(const char *const *)a, *(const char *const *)b);
}

static bool holds_checkpoints(Finder *finder, const char *label) {
    RunFolder run;
    AUTO(error)
    Error *error = run_inspect(finder->arena, finder_absolute(finder, label), finder->search->rules, true, &run);
    return !error && run.is_run && run.members.count;
}

static void search_below(Finder *finder, const char *label, unsigned depth, size_t *names_seen, Strings *runs) {
    Strings names = disk_list(finder->arena, finder_absolute(finder, label));
    if (names.count)
        qsort(names.items, names.count, sizeof *names.items, compare_names);
    for (size_t i = names.count; i-- > 0 && runs->count < ADVISED_RUNS && ++*names_seen <= MOST_NAMES;) {
        const char *inner = path_join(finder->arena, label, names.items[i]);
        struct stat status;
        if (names.items[i][0] == '.' || lstat(finder_absolute(finder, inner), &status) != 0 || !S_ISDIR(status.st_mode))
            continue;
        if (holds_checkpoints(finder, inner))
            VEC_PUSH(finder->arena, runs, inner);
        else if (depth < DEEPEST)
            search_below(finder, inner, depth + 1, names_seen, runs);
    }
}

Error *deeper_advise(Finder *finder, const char *label, Error *error) {
    Strings runs = {0};
    search_below(finder, label, 1, &(size_t){0}, &runs);
    if (!runs.count)
        return error_hint(error, "If they lie deeper, name the folder that holds them.");
    error = error_hint(error, "Some lie deeper. Name the folder of one run:");
    for (size_t i = runs.count; i-- > 0;)
        error = finder_advise(finder, error, &(Strings){&runs.items[i], 1, 1}, "");
    return error;
}
