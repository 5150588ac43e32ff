#include "flow/recipe/recipe.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

typedef struct {
    Arena *arena;
    const Options *options;
    Candidates pool; /* what is left after the bounds and every */
    size_t *times;   /* how often each of those is chosen */
} Selection;

static Error *too_few(Error *error) {
    return error_with_cause(error, CAUSE_TOO_FEW_SOURCES);
}

static Error *narrow(Selection *selection, const Candidates *all) {
    static const OptionId by_step[] = {OPTION_MIN_STEP, OPTION_MAX_STEP, OPTION_EVERY, OPTION_STEPS};
    const Options *options = selection->options;
    for (size_t i = 0; i < COUNT_OF(by_step); i++) {
        FOR_EACH (candidate, *all) {
            if (options_has(options, by_step[i]) && candidate->step == NO_STEP)
                return error_hint(error_new("%s has no step, which the option %s needs", candidate->label,
                                            option_info(by_step[i])->name),
                                  "Choose by position instead, with --last or --pick.");
        }
    }
    bool *stays = NEW_ARRAY(selection->arena, bool, all->count);
    const Candidate *newer = NULL;
    for (size_t i = all->count; i-- > 0;) {
        const Candidate *candidate = &all->items[i];
        stays[i] = !(options_has(options, OPTION_MIN_STEP) && candidate->step < options->min_step) &&
                   !(options_has(options, OPTION_MAX_STEP) && candidate->step > options->max_step) &&
                   !(options->every && newer && newer->step - candidate->step < options->every);
        newer = stays[i] ? candidate : newer;
    }
    for (size_t i = 0; i < all->count; i++) {
        if (stays[i])
            VEC_PUSH(selection->arena, &selection->pool, all->items[i]);
    }
    return NULL;
}

static Error *choose_last(Selection *selection, uint64_t count) {
    if (count > selection->pool.count)
        return too_few(error_new("last %" PRIu64 " needs that many sources, but there are only %zu", count,
                                 selection->pool.count));
    for (size_t i = selection->pool.count - count; i < selection->pool.count; i++)
        selection->times[i] = 1;
    return NULL;
}

static Error *choose_steps(Selection *selection) {
    FOR_EACH (step, selection->options->steps) {
        bool is_found = false;
        for (size_t i = 0; i < selection->pool.count; i++) {
            selection->times[i] += selection->pool.items[i].step == *step;
            is_found |= selection->pool.items[i].step == *step;
        }
        if (!is_found)
            return too_few(error_new("no source has step %" PRId64, *step));
    }
    return NULL;
}

static Error *choose_positions(Selection *selection) {
    FOR_EACH (position, selection->options->pick) {
        if ((uint64_t)*position >= selection->pool.count)
            return too_few(error_new("cannot pick position %" PRId64 ": there are %zu sources, counted from 0",
                                     *position, selection->pool.count));
        selection->times[*position]++;
    }
    return NULL;
}

typedef struct {
    double badness;
    size_t position;
} Ranked;

/* Of two that tie, the newer wins. */
static int compare_ranked(const void *left, const void *right) {
    const Ranked *a = left, *b = right;
    return a->badness != b->badness ? (a->badness < b->badness ? -1 : 1) : a->position > b->position ? -1 : 1;
}

static Error *choose_best(Selection *selection, Reading *reading, Strings *warnings) {
    const Options *options = selection->options;
    if (!options->metric)
        return error_usage("the option best needs the option metric, such as --metric eval_loss:min");
    VEC(Ranked) ranked = {0};
    for (size_t i = 0; i < selection->pool.count; i++) {
        const Candidate *candidate = &selection->pool.items[i];
        double value;
        TRY(source_metric(candidate->source, reading, options->metric, &value));
        if (isnan(value))
            VEC_PUSH(selection->arena, warnings,
                     arena_format(selection->arena, "%s has no value for %s, so it is not ranked", candidate->label,
                                  options->metric));
        else
            VEC_PUSH(selection->arena, &ranked, (Ranked){options->metric_is_max ? -value : value, i});
    }
    if (!ranked.count || ranked.count < (uint64_t)options->best)
        return too_few(error_new("best %" PRId64 " needs that many sources with the metric \"%s\" in their name or "
                                 "trainer_state.json, but only %zu have it",
                                 options->best, options->metric, ranked.count));
    qsort(ranked.items, ranked.count, sizeof(Ranked), compare_ranked);
    for (int64_t i = 0; i < options->best; i++)
        selection->times[ranked.items[i].position] = 1;
    return NULL;
}

static Error *choose(Selection *selection, Reading *reading, Strings *warnings) {
    const Options *options = selection->options;
    if (!selection->pool.count)
        return too_few(error_new("no source is left to average"));
    if (options_has(options, OPTION_STEPS))
        return choose_steps(selection);
    if (options_has(options, OPTION_PICK))
        return choose_positions(selection);
    if (options_has(options, OPTION_BEST))
        return choose_best(selection, reading, warnings);
    return choose_last(selection, options->last ? (uint64_t)options->last : selection->pool.count);
}

static Error *list_choices(Arena *arena, const SourceSet *set, Error *error) {
    Text steps = {.arena = arena};
    FOR_EACH (candidate, set->candidates) {
        if (candidate->step != NO_STEP)
            text_format(&steps, " %" PRId64, candidate->step);
    }
    if (steps.length)
        error = error_hint(error, "The sources' steps are:%.1000s%s", steps.data, steps.length > 1000 ? "..." : "");
    for (size_t i = 0; i < set->notes.count && i < 10; i++)
        error = error_hint(error, "  %s", set->notes.items[i]);
    return error;
}

Error *recipe_select(Arena *arena, Reading *reading, const SourceSet *set, const Options *options, Candidates *chosen,
                     Strings *warnings) {
    Selection selection = {arena, options, {0}, NEW_ARRAY(arena, size_t, set->candidates.count)};
    TRY(narrow(&selection, &set->candidates));
    Error *error = choose(&selection, reading, warnings);
    if (error)
        return error_cause(error) == CAUSE_TOO_FEW_SOURCES ? list_choices(arena, set, error) : error;
    *chosen = (Candidates){0};
    for (size_t i = 0; i < selection.pool.count; i++) {
        for (size_t time = 0; time < selection.times[i]; time++) {
            if (chosen->count >= MAX_SOURCES)
                return error_new("more than the limit of 4,096 sources");
            VEC_PUSH(arena, chosen, selection.pool.items[i]);
        }
    }
    return NULL;
}
