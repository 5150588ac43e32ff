/* A second training run in the same output folder replaces only the checkpoints whose steps it reaches. The rest stay,
 * and look like its later ones. */
#include "checkpoint/naming/steps.h"
#include "core/base/parallel.h"
#include "flow/recipe/select_private.h"

#include <inttypes.h>

enum { ADVISED_RUNS = 4 };

typedef struct {
    const Candidate *candidate;
    LogStart origin;
    bool asks_again;
} Witness;
typedef VEC(Witness) Witnesses;

static Error *ask(void *witnesses, size_t index) {
    Witness *witness = (Witness *)witnesses + index;
    return save_origin(witness->candidate->save, witness->asks_again, &witness->origin);
}

static bool conflict(LogStart a, LogStart b) {
    return a.step != NO_STEP && a.step == b.step && a.record != b.record;
}

static Error *find_conflict(const Witnesses *all, const Witness **stranger) {
    TRY(parallel_for(all->count, PARALLEL_WAITS, ask, all->items));
    *stranger = NULL;
    FOR_EACH (witness, *all) {
        if (conflict(witness->origin, all->items[0].origin))
            *stranger = witness;
    }
    return NULL;
}

static bool is_in_folder(Arena *arena, const Candidate *candidate, const char *folder) {
    return candidate->step != NO_STEP && string_equal(path_folder(arena, save_path(candidate->save)), folder);
}

/* The options that leave one run: bounds, unless the runs' steps alternate. */
static const char *options_for(Arena *arena, const Witnesses *all, LogStart own, const Options *options) {
    Text skips = {.arena = arena}, bounds = {.arena = arena};
    int64_t low = INT64_MAX, high = NO_STEP;
    FOR_EACH (witness, *all) {
        int64_t step = witness->candidate->step;
        if (conflict(witness->origin, own)) {
            skip_add_option(&skips, witness->candidate->label);
        } else {
            low = step < low ? step : low;
            high = step > high ? step : high;
        }
    }
    bool has_older = false, has_newer = false;
    FOR_EACH (witness, *all) {
        int64_t step = witness->candidate->step;
        if (!conflict(witness->origin, own))
            continue;
        if (step >= low && step <= high)
            return skips.data;
        has_older |= step < low;
        has_newer |= step > high;
    }
    if (options_has(options, OPTION_MIN_STEP) || options_has(options, OPTION_MAX_STEP))
        return text_string(&skips);
    if (has_older)
        text_format(&bounds, "--min-step %" PRId64 "%s", low, has_newer ? " " : "");
    if (has_newer)
        text_format(&bounds, "--max-step %" PRId64, high);
    return text_string(&bounds);
}

static Error *advise(Arena *arena, const Selection *selection, const char *folder, const Options *options,
                     const Command *command, Error *error) {
    Witnesses all = {0};
    FOR_EACH (candidate, selection->available) {
        if (is_in_folder(arena, candidate, folder))
            VEC_PUSH(arena, &all, (Witness){.candidate = candidate, .asks_again = true});
    }
    error_free(parallel_for(all.count, PARALLEL_WAITS, ask, all.items));
    Map seen = {0};
    FOR_EACH (witness, all) {
        const LogStart *own = &witness->origin;
        if (own->step == NO_STEP || seen.count == ADVISED_RUNS || map_put_bytes(arena, &seen, own, sizeof *own, own))
            continue;
        const char *words = options_for(arena, &all, *own, options);
        const char *line = command ? command_line(arena, command, words) : NULL;
        if (*words)
            error = error_hint(error, "  %s", line ? line : words);
    }
    return error;
}

/* The window may lie wholly among the leftovers, which only the oldest checkpoint shows. */
static const Candidate *find_oldest(Arena *arena, const Selection *selection, const char *folder,
                                    const Options *options) {
    FOR_EACH (candidate, selection->available) {
        bool is_too_old = options_has(options, OPTION_MIN_STEP) && candidate->step < options->min_step;
        if (!is_too_old && is_in_folder(arena, candidate, folder))
            return candidate;
    }
    return NULL;
}

static Error *check_folder(Arena *arena, const Selection *selection, Witnesses *all, const char *folder,
                           const Options *options, const Command *command) {
    const Witness *stranger;
    TRY(find_conflict(all, &stranger));
    const Candidate *oldest = options->last ? find_oldest(arena, selection, folder, options) : NULL;
    if (!stranger && oldest && all->items[0].origin.step != NO_STEP && all->items[0].origin.step <= oldest->step) {
        VEC_PUSH(arena, all, (Witness){.candidate = oldest});
        TRY(find_conflict(all, &stranger));
    }
    if (!stranger)
        return NULL;
    /* What was remembered may be of a checkpoint that the second run has replaced since. */
    FOR_EACH (witness, *all)
        witness->asks_again = true;
    TRY(find_conflict(all, &stranger));
    if (!stranger)
        return NULL;
    return advise(arena, selection, folder, options, command,
                  error_because(CAUSE_BAD_DATA,
                                "%s and %s are of two training runs that wrote to one folder: their logs differ at "
                                "step %" PRId64 "\nTo average both runs, choose with --steps. "
                                "Else choose one run:",
                                stranger->candidate->label, all->items[0].candidate->label, stranger->origin.step));
}

Error *select_check_reruns(Arena *arena, const Selection *selection, const Options *options, const Command *command) {
    bool are_named = options_has(options, OPTION_STEPS) || options_has(options, OPTION_PICK) ||
                     (options->weighting.kind == WEIGHTS_LIST && !options->last && !options->best);
    if (selection->set->search->is_final || are_named)
        return NULL;
    Map by_folder = {0};
    Strings folders = {0};
    for (size_t i = selection->chosen.count; i-- > 0;) {
        const Candidate *candidate = &selection->chosen.items[i];
        if (!candidate->has_trainer_state || name_step(path_base(save_path(candidate->save))) == NO_STEP)
            continue;
        const char *folder = path_folder(arena, save_path(candidate->save));
        Witnesses *all = map_get(&by_folder, folder);
        if (!all) {
            map_put(arena, &by_folder, folder, all = NEW(arena, Witnesses));
            VEC_PUSH(arena, &folders, folder);
        }
        VEC_PUSH(arena, all, (Witness){.candidate = candidate});
    }
    FOR_EACH (folder, folders)
        TRY(check_folder(arena, selection, map_get(&by_folder, *folder), *folder, options, command));
    return NULL;
}
