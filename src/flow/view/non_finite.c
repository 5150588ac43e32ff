/* Refusing a result that holds NaN or infinity which its sources do not all share. */
#include "core/tensor/non_finite.h"
#include "flow/view/check.h"
#include "flow/view/view_private.h"

#include <float.h>

enum { LISTED_SOURCES = 12 };

typedef struct {
    MixWitness witness;
    const View *view;
} Witness;

typedef struct {
    const View *view;
    const Mix *mix;
    const Flaw *flaw;
} Incident;

/* blame has a phrase for each source that is to blame, else NULL. */
static Error *refuse_sources(Arena *arena, const View *view, const char *tensor, const char *const *blame) {
    const Recipe *recipe = &view->recipe;
    Error *error =
        error_because(CAUSE_NON_FINITE, "\"%s\" holds a NaN or infinity that the sources do not all share", tensor);
    size_t guilty = 0, sound = 0;
    for (size_t i = 0; i < recipe->ingredients.count; i++) {
        sound += !blame[i] && recipe->ingredients.items[i].weight != 0;
        if (blame[i] && guilty++ < LISTED_SOURCES)
            error = error_hint(error, "  %s: %s", recipe->ingredients.items[i].candidate.label, blame[i]);
    }
    if (guilty > LISTED_SOURCES)
        error = error_hint(error, "  and %zu more", guilty - LISTED_SOURCES);
    if (!sound)
        return error_hint(
            error, "No selected source is free of them, so select others; avgfs check shows what each holds.\n"
                   "For masks that differ, --keep takes the template's. To accept such values: --non-finite allow");
    error = error_hint(error, "--non-finite allow would accept such values, but a sound model leaves %s out.",
                       guilty == 1 ? "that source" : "those sources");
    return hint_command_without(arena, error, recipe, blame);
}

/* DTYPE_NONE if --dtype cannot help. */
static DType dtype_that_holds(const Mix *mix, const Flaw *flaw) {
    double sum = 0;
    for (size_t term = 0; term < flaw->job->term_count; term++)
        sum += flaw->job->weights[term] * flaw_value(flaw, term);
    double size = fabs(sum / flaw->job->divisor);
    DType dtype = size <= FLT_MAX ? DTYPE_F32 : size <= DBL_MAX ? DTYPE_F64 : DTYPE_NONE;
    return dtype_info(mix->dtype)->kind == KIND_FLOAT && dtype_size(dtype) > dtype_size(mix->dtype) ? dtype
                                                                                                    : DTYPE_NONE;
}

static Error *refuse_overflow(Arena *arena, const Incident *incident, const char *tensor) {
    const View *view = incident->view;
    Error *error = error_because(CAUSE_NON_FINITE,
                                 "\"%s\" overflows: its sources are finite, but the result is too large for %s\n"
                                 "To accept infinity: --non-finite allow",
                                 tensor, dtype_info(incident->mix->dtype)->name);
    DType wider = dtype_that_holds(incident->mix, incident->flaw);
    if (!wider)
        return error_hint(error, "To avoid it, use smaller weights, or take the tensor from the template with --keep.");
    error = error_hint(error, "A wider dtype would hold it.");
    return hint_command_with(arena, error, &view->recipe, arena_format(arena, "--dtype %s", dtype_info(wider)->name));
}

static Error *refuse_element(Arena *arena, const Incident *incident, const Output *output) {
    const Flaw *flaw = incident->flaw;
    if (flaw->kinds == VALUE_FINITE)
        return refuse_overflow(arena, incident, output->id);
    const char **blame = NEW_ARRAY(arena, const char *, incident->view->recipe.ingredients.count);
    for (size_t term = 0; term < flaw->job->term_count; term++) {
        unsigned kind = value_kind(flaw_value(flaw, term));
        if (value_is_to_blame(kind, flaw->kinds))
            blame[output->term_sources[term]] = kind == VALUE_NAN ? "NaN" : "infinity";
    }
    return refuse_sources(arena, incident->view, output->id, blame);
}

static Error *refuse_incident(void *context) {
    const Incident *incident = context;
    AUTO(arena) Arena *arena = arena_new();
    FOR_EACH (output, incident->view->plan.outputs) {
        for (const Output *rows = *output; rows; rows = rows->first_rows)
            if (rows->mix && rows->mix->terms == incident->mix->terms)
                return refuse_element(arena, incident, rows);
    }
    return non_finite_unexplained();
}

static Error *explain(const MixWitness *witness, const Mix *mix, const Flaw *flaw) {
    return arena_guard(refuse_incident, &(Incident){((const Witness *)witness)->view, mix, flaw});
}

static void free_first_refusal(void *view) {
    error_free(((View *)view)->non_finite);
}

const MixWitness *view_witness(View *view) {
    Witness *witness = NEW(view->arena, Witness);
    *witness = (Witness){{explain}, view};
    arena_defer(view->arena, free_first_refusal, view);
    return &witness->witness;
}

void view_watch_mixes(View *view) {
    const MixWitness *witness = view_witness(view);
    bool is_remote = false;
    FOR_EACH (ingredient, view->recipe.ingredients)
        is_remote |= ingredient->candidate.source->catalog->facts.is_remote;
    FOR_EACH (output, view->plan.outputs) {
        /* The plan made them in this view's arena, and no other thread has seen them yet. */
        for (Mix *mix = (Mix *)(*output)->mix; mix; mix = (Mix *)mix->first_rows) {
            mix->witness = witness;
            if (mix->merge)
                merge_share(mix->merge, engine_tallies(view->setting.engine), is_remote);
            if (view->recipe.options.allow_non_finite)
                mix->non_finite = NON_FINITE_ALLOW;
        }
    }
}

Error *view_note_failure(View *view, Error *error) {
    if (!error || error_cause(error) != CAUSE_NON_FINITE || view->non_finite)
        return error;
    Error *copy = error_copy(error), *none = NULL;
    if (!atomic_compare_exchange_strong(&view->non_finite, &none, copy))
        error_free(copy);
    return error;
}

Error *check_complete_refusal(Arena *arena, View *view, const CheckWatch *watch, Error *error) {
    if (!error || error_cause(error) != CAUSE_NON_FINITE)
        return error;
    Check check;
    AUTO(error) Error *failure = check_run(arena, view, CHECK_NON_FINITE, watch, &check);
    if (failure || check.is_finite)
        return error;
    error_free(error);
    const char **blame = NEW_ARRAY(arena, const char *, view->recipe.ingredients.count), *tensor = NULL;
    FOR_EACH (source, check.sources) {
        blame[source->position] = source->first_flawed ? check_describe_non_finite(arena, source) : NULL;
        tensor = tensor ? tensor : source->first_flawed;
    }
    return refuse_sources(arena, view, tensor, blame);
}
