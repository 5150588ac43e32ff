#include "flow/view/check_private.h"
#include "flow/view/view_private.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { NEAR_REACH = 8, MOST_LAYERS = 256, LISTED_TENSORS = 20 };

static void list_sources(Survey *survey, const Recipe *recipe) {
    Check *check = survey->check;
    survey->source_at = NEW_ARRAY(survey->arena, size_t, recipe->ingredients.count);
    for (size_t i = 0; i < recipe->ingredients.count; i++) {
        const Ingredient *ingredient = &recipe->ingredients.items[i];
        survey->source_at[i] = check->sources.count;
        if (ingredient->weight != 0)
            VEC_PUSH(survey->arena, &check->sources,
                     (CheckedSource){.position = i,
                                     .label = ingredient->candidate.label,
                                     .path = ingredient->candidate.source->catalog->path,
                                     .step = ingredient->candidate.step,
                                     .weight = ingredient->weight / recipe->divisor});
    }
    check->unread_sources = recipe->ingredients.count - check->sources.count;
}

static uint64_t element_count(const Mix *mix) {
    return mix ? mix_size(mix, NULL) / dtype_size(mix->dtype) : 0;
}

static void list_subjects(Survey *survey, const Plan *plan) {
    AUTO(arena) Arena *scratch = arena_new();
    Map seen = {0};
    FOR_EACH (each, plan->outputs) {
        const Output *output = *each;
        if (output->fate != FATE_AVERAGED || !dtype_is_averaged(output->mix->dtype) ||
            map_put_bytes(scratch, &seen, &output->mix, sizeof(Mix *), output))
            continue;
        survey->check->tensor_count++;
        for (const Output *rows = output; rows; rows = rows->first_rows) {
            Subject subject = {.id = output->id,
                               .mix = rows->mix,
                               .term_sources = rows->term_sources,
                               .first = element_count(rows->mix->first_rows),
                               .end = element_count(rows->mix)};
            if (subject.first < subject.end)
                VEC_PUSH(survey->arena, &survey->subjects, subject);
        }
    }
}

static int compare_ids(const void *left, const void *right) {
    return string_compare_natural((*(Subject *const *)left)->id, (*(Subject *const *)right)->id);
}

/* "model.layers.3" for a tensor in a numbered block, and "lm_head" for "lm_head.weight". */
static size_t layer_length(const char *id) {
    for (const char *part = id; *part; part += *part != '\0') {
        size_t digits = strspn(part, "0123456789");
        if (digits && strchr("._", part[digits]))
            return (size_t)(part + digits - id);
        part += strcspn(part, "._/");
    }
    const char *dot = strrchr(id, '.');
    return dot && dot != id ? (size_t)(dot - id) : strlen(id);
}

static void list_layers(Survey *survey) {
    Check *check = survey->check;
    AUTO(arena) Arena *scratch = arena_new();
    Subject **sorted = NEW_ARRAY(scratch, Subject *, survey->subjects.count);
    for (size_t i = 0; i < survey->subjects.count; i++)
        sorted[i] = &survey->subjects.items[i];
    qsort(sorted, survey->subjects.count, sizeof(Subject *), compare_ids);
    Map by_name = {0};
    check->layers.items = NEW_ARRAY(survey->arena, CheckedLayer, MOST_LAYERS);
    for (size_t i = 0; i < survey->subjects.count; i++) {
        Subject *subject = sorted[i];
        size_t length = layer_length(subject->id), count = check->layers.count;
        subject->layer = map_get_bytes(&by_name, subject->id, length);
        if (subject->layer)
            continue;
        subject->layer = &check->layers.items[min_u64(count, MOST_LAYERS - 1)];
        if (count == MOST_LAYERS) {
            subject->layer->name = "(all the rest)";
            continue;
        }
        *subject->layer = (CheckedLayer){.name = arena_substring(survey->arena, subject->id, length),
                                         .from_average = NEW_ARRAY(survey->arena, double, check->sources.count),
                                         .from_previous = NEW_ARRAY(survey->arena, double, check->sources.count)};
        map_put_bytes(scratch, &by_name, subject->id, length, subject->layer);
        check->layers.count++;
    }
}

static void take_roots(double *squares, size_t count) {
    for (size_t i = 0; i < count; i++)
        squares[i] = sqrt(squares[i]);
}

static void finish_figures(Check *check) {
    size_t count = check->sources.count;
    check->norm = sqrt(check->norm);
    take_roots(check->distances, count * check->reach);
    FOR_EACH (source, check->sources) {
        source->norm = sqrt(source->norm);
        source->from_average = sqrt(source->from_average);
        check->is_finite &= !source->non_finite.unshared;
    }
    FOR_EACH (layer, check->layers) {
        layer->norm = sqrt(layer->norm);
        layer->from_previous[0] = NAN;
        take_roots(layer->from_average, count);
        take_roots(layer->from_previous, count);
    }
}

static int compare_spreads(const void *left, const void *right) {
    const CheckedTensor *a = left, *b = right;
    return a->spread != b->spread ? (a->spread > b->spread ? -1 : 1) : strcmp(a->id, b->id);
}

static void rank_tensors(const Survey *survey) {
    Check *check = survey->check;
    FOR_EACH (subject, survey->subjects)
        if (subject->first == 0 && subject->result.spread > 0)
            VEC_PUSH(survey->arena, &check->tensors, subject->result);
    if (check->tensors.count)
        qsort(check->tensors.items, check->tensors.count, sizeof(CheckedTensor), compare_spreads);
    check->tensors.count = min_u64(check->tensors.count, LISTED_TENSORS);
}

/* Adapters that were joined leave no terms to compare, so they are planned again, side by side. */
static Error *plan_for_check(Arena *arena, const View *view, Plan *plan) {
    *plan = view->plan;
    if (!plan->has_adapters || view->recipe.options.lora == LORA_INSPECT)
        return NULL;
    Recipe *recipe = arena_copy(arena, &view->recipe, sizeof *recipe);
    recipe->options.lora = LORA_INSPECT;
    AUTO(reading) Reading *reading = reading_new(engine_cache(view->setting.engine));
    if (!reading)
        return error_no_memory();
    return reading_finish(reading, plan_make(arena, reading, recipe, view->setting.assets, false, plan));
}

Error *check_run(Arena *arena, View *view, CheckDepth depth, const CheckWatch *watch, Check *check) {
    if (!view->recipe.ingredients.count)
        return error_usage("there is nothing to check: this view only follows a run");
    Plan plan;
    TRY(plan_for_check(arena, view, &plan));
    if (!view->recipe.is_plain && depth != CHECK_NON_FINITE)
        return error_usage("check compares the sources with one weighted average, so it takes no method, base, "
                           "gradient or weights-for\nTo compare a base too, give it as a source.");
    *check = (Check){.is_finite = true, .has_adapters = plan.has_adapters, .factors_error = plan.lora_factors_error};
    Survey survey = {.arena = arena, .engine = view->setting.engine, .check = check};
    list_sources(&survey, &view->recipe);
    list_subjects(&survey, &plan);
    list_layers(&survey);
    size_t count = check->sources.count;
    check->reach = depth == CHECK_NON_FINITE ? 0 : count <= CHECK_ALL_PAIRS ? count - 1 : NEAR_REACH;
    check->distances = NEW_ARRAY(arena, double, count * check->reach);
    TRY(check_measure(&survey, watch));
    finish_figures(check);
    if (depth == CHECK_NON_FINITE)
        return NULL;
    rank_tensors(&survey);
    check_judge(arena, check);
    return NULL;
}

double check_distance(const Check *check, size_t a, size_t b) {
    size_t earlier = min_u64(a, b), later = max_u64(a, b);
    return later >= check->sources.count || later - earlier > check->reach ? NAN
           : a == b                                                        ? 0
                    : *check_distance_slot(check, earlier, later);
}
