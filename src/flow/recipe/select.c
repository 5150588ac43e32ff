/* Choosing by the options. A checkpoint is opened only for a score that nothing else gives. */
#include "checkpoint/naming/steps.h"
#include "core/base/parallel.h"
#include "flow/recipe/select_private.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

typedef struct {
    Arena *arena;
    const Options *options;
    Choice *choice;
    Candidates pool;  /* what is left after the bounds and every */
    Positions places; /* of those, among all */
    size_t *times;    /* how often each of those is chosen */
} Chooser;

static Error *too_few(Error *error) {
    return error_with_cause(error, CAUSE_TOO_FEW_SOURCES);
}

static Error *narrow(Chooser *chooser, const Candidates *all) {
    static const OptionId by_step[] = {OPTION_MIN_STEP, OPTION_MAX_STEP, OPTION_EVERY, OPTION_STEPS};
    const Options *options = chooser->options;
    for (size_t i = 0; i < COUNT_OF(by_step); i++) {
        FOR_EACH (candidate, *all) {
            if (options_has(options, by_step[i]) && candidate->step == NO_STEP)
                return error_hint(error_new("%s has no step, which the option %s needs", candidate->label,
                                            option_info(by_step[i])->name),
                                  "Choose by position instead, with --last or --pick.");
        }
    }
    bool *stays = NEW_ARRAY(chooser->arena, bool, all->count);
    const Candidate *newer = NULL;
    for (size_t i = all->count; i-- > 0;) {
        const Candidate *candidate = &all->items[i];
        stays[i] = !(options_has(options, OPTION_MIN_STEP) && candidate->step < options->min_step) &&
                   !(options_has(options, OPTION_MAX_STEP) && candidate->step > options->max_step) &&
                   !(options->every && newer && newer->step - candidate->step < options->every);
        newer = stays[i] ? candidate : newer;
    }
    for (size_t i = 0; i < all->count; i++) {
        if (!stays[i])
            continue;
        VEC_PUSH(chooser->arena, &chooser->pool, all->items[i]);
        VEC_PUSH(chooser->arena, &chooser->places, i);
    }
    return NULL;
}

static Error *choose_last(Chooser *chooser, uint64_t count) {
    if (count > chooser->pool.count)
        return too_few(
            error_new("last %" PRIu64 " needs that many sources, but there are only %zu", count, chooser->pool.count));
    for (size_t i = chooser->pool.count - count; i < chooser->pool.count; i++)
        chooser->times[i] = 1;
    return NULL;
}

static Error *choose_steps(Chooser *chooser) {
    FOR_EACH (step, chooser->options->steps) {
        bool is_found = false;
        for (size_t i = 0; i < chooser->pool.count; i++) {
            chooser->times[i] += chooser->pool.items[i].step == *step;
            is_found |= chooser->pool.items[i].step == *step;
        }
        if (!is_found)
            return too_few(error_new("no source has step %" PRId64, *step));
    }
    return NULL;
}

static Error *choose_positions(Chooser *chooser) {
    FOR_EACH (position, chooser->options->pick) {
        if ((uint64_t)*position >= chooser->pool.count)
            return too_few(error_new("cannot pick position %" PRId64 ": there are %zu sources, counted from 0",
                                     *position, chooser->pool.count));
        chooser->times[*position]++;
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

typedef struct {
    const Candidate *candidate;
    const char *metric;
    double value;
    bool is_known; /* that the checkpoint has this value, or none */
} Score;

static Error *read_score(void *scores, size_t index) {
    Score *score = (Score *)scores + index;
    Save *save = score->candidate->save;
    score->value = name_metric(path_base(score->candidate->label), score->metric);
    if (isnan(score->value))
        score->value = name_metric(path_base(save_path(save)), score->metric);
    score->is_known = !isnan(score->value);
    AUTO(error)
    Error *error = score->is_known ? NULL : save_metric(save, score->metric, &score->value, &score->is_known);
    if (!error && !score->is_known)
        error = save_callback_score(save, score->metric, &score->value);
    if (error)
        *score = (Score){.value = NAN};
    return error && error_is_from_system(error) ? STEAL(error) : NULL;
}

static Error *choose_best(Chooser *chooser) {
    const Options *options = chooser->options;
    if (!options->metric)
        return error_usage("the option best needs the option metric, such as --metric eval_loss:min");
    Score *scores = NEW_ARRAY(chooser->arena, Score, chooser->pool.count);
    for (size_t i = 0; i < chooser->pool.count; i++)
        scores[i] = (Score){.candidate = &chooser->pool.items[i], .metric = options->metric};
    TRY(parallel_for(chooser->pool.count, PARALLEL_WAITS, read_score, scores));
    VEC(Ranked) ranked = {0};
    for (size_t i = 0; i < chooser->pool.count; i++) {
        double value = scores[i].value;
        /* If it is damaged, it might have been the best. */
        if (!scores[i].is_known)
            VEC_PUSH(chooser->arena, &chooser->choice->decisive, chooser->places.items[i]);
        if (isfinite(value))
            VEC_PUSH(chooser->arena, &ranked, (Ranked){options->metric_is_max ? -value : value, i});
        else
            VEC_PUSH(chooser->arena, &chooser->choice->warnings,
                     arena_format(chooser->arena, "%s has no value for %s, so it is not ranked",
                                  chooser->pool.items[i].label, options->metric));
    }
    if (!ranked.count || ranked.count < (uint64_t)options->best)
        return too_few(error_new("best %" PRId64 " needs that many sources with the metric \"%s\" in their name, their "
                                 "trainer_state.json, Lightning's record or Orbax's metrics, but only %zu have it",
                                 options->best, options->metric, ranked.count));
    qsort(ranked.items, ranked.count, sizeof(Ranked), compare_ranked);
    for (int64_t i = 0; i < options->best; i++)
        chooser->times[ranked.items[i].position] = 1;
    return NULL;
}

static Error *choose(Chooser *chooser) {
    const Options *options = chooser->options;
    if (!chooser->pool.count)
        return too_few(error_new("no source is left to average"));
    if (options_has(options, OPTION_STEPS))
        return choose_steps(chooser);
    if (options_has(options, OPTION_PICK))
        return choose_positions(chooser);
    if (options_has(options, OPTION_BEST))
        return choose_best(chooser);
    return choose_last(chooser, options->last ? (uint64_t)options->last : chooser->pool.count);
}

Error *select_by_options(Arena *arena, const Candidates *all, const Options *options, Choice *choice) {
    *choice = (Choice){0};
    Chooser chooser = {arena, options, choice, .times = NEW_ARRAY(arena, size_t, all->count)};
    TRY(narrow(&chooser, all));
    TRY(choose(&chooser));
    for (size_t i = 0; i < chooser.pool.count; i++) {
        for (size_t time = 0; time < chooser.times[i]; time++) {
            if (choice->chosen.count >= MAX_SOURCES)
                return error_new("more than the limit of 4,096 sources");
            VEC_PUSH(arena, &choice->chosen, chooser.places.items[i]);
        }
        bool is_counted_from = options->every && i + 1 == chooser.pool.count;
        if (is_counted_from && !chooser.times[i] && !options->best)
            VEC_PUSH(arena, &choice->decisive, chooser.places.items[i]);
    }
    if (options->pick.count || (options->every && !options->last))
        choice->counted = chooser.places;
    return NULL;
}
