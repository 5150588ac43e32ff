#include "checkpoint/naming/adapters.h"
#include "flow/decode/dequantize.h"
#include "flow/layout/layout.h"
#include "flow/plan/plan_private.h"

static Error *transform_sources(Planner *planner, const Catalog *assets) {
    const Recipe *recipe = planner->recipe;
    planner->catalogs = NEW_ARRAY(planner->scratch, const Catalog *, planner->source_count);
    for (size_t i = 0; i < planner->source_count; i++) {
        const Catalog *source = recipe->ingredients.items[i].candidate.source->catalog;
        TRY_IN(transform_apply(planner->arena, planner->reading, planner->options, assets, source,
                               &planner->catalogs[i], &planner->plan->uses_asset_config),
               "%s", source->path);
        if (planner->options->dequantize)
            TRY(dequantize_catalog(planner->arena, planner->reading, planner->catalogs[i], &planner->catalogs[i]));
    }
    if (planner->options->dequantize)
        TRY(dequantize_check_assets(planner->reading, assets));
    const Catalog *template = planner->plan->template = planner->catalogs[recipe->template];
    for (size_t i = 0; i < planner->source_count; i++) {
        const char *signature = planner->catalogs[i]->signature;
        if (signature && template->signature && !string_equal(signature, template->signature))
            return error_new("cannot average these sources: their layouts differ\n  %s: %s\n  %s: %s\n"
                             "DeepSpeed checkpoints of different degrees can be averaged through --layout.",
                             planner_label(planner, i), signature, planner_label(planner, recipe->template),
                             template->signature);
    }
    return NULL;
}

static void choose_formats(Planner *planner, bool single_file) {
    const Options *options = planner->options;
    Plan *plan = planner->plan;
    const Catalog *template = plan->template;
    const Format *wanted = options->format ? format_named(options->format) : NULL;
    plan->archive = !wanted ? template->archive : wanted;
    plan->archive = plan->archive && plan->archive->pack ? plan->archive : NULL;
    if (plan->archive) {
        plan->keeps_archive = template->archive == plan->archive;
        FOR_EACH (model, template->models) {
            FOR_EACH (file, (*model)->files)
                plan->keeps_archive |= !template->file_name && string_equal((*file)->name, plan->archive->inner_file);
        }
        wanted = plan->keeps_archive ? NULL : plan->archive->inner_format;
    }
    FOR_EACH (each, template->models) {
        const Model *model = *each;
        const Format *format = wanted && !model->is_extra ? wanted : model->format;
        bool is_one_file = model->files.count &&
                           name_is_peft_weights(model->index_name ? model->index_name : model->files.items[0]->name);
        bool changes_files = !model->files.count || (is_one_file ? model->index_name != NULL : options->shard_size) ||
                             (single_file && model->files.count > 1);
        bool is_flat = options->bare || (planner->slicing && !format->is_flat) ||
                       (format->is_flat && options_has(options, OPTION_ROOT)) ||
                       (plan->archive && !plan->keeps_archive) ||
                       (format->write_file && !format->has_parts && changes_files);
        VEC_PUSH(planner->arena, &plan->models,
                 (ModelPlan){model, format, model->is_extra || (format == model->format && !is_flat), is_one_file,
                             .outputs = {0}});
    }
}

/* A flat file whose names all start with one key will not load into the model that was saved under that key. */
static void suggest_root(Planner *planner) {
    const char *top = NULL;
    FOR_EACH (model, planner->plan->models) {
        FOR_EACH (output, model->outputs) {
            const char *own = (*output)->entry->top;
            if (model->is_native || !own || !string_equal((*output)->root, "") || (top && !string_equal(top, own)))
                return;
            top = own;
        }
    }
    if (top)
        WARN(planner, "every name starts with \"%s.\"; to leave that off: --root %s", top, top);
}

static void add_warnings(Planner *planner) {
    FOR_EACH (model, planner->plan->models) {
        if (model->unties_embeddings)
            WARN(planner, "some sources do not tie their embeddings, so %s says that the average does not",
                 path_join(planner->scratch, model->model->folder, "config.json"));
    }
}

static Error *check_something_is_shown(const Planner *planner) {
    bool has_weights = false;
    FOR_EACH (output, planner->plan->outputs) {
        if ((*output)->role == ROLE_WEIGHT && (*output)->fate != FATE_DROPPED)
            return NULL;
        has_weights |= (*output)->role == ROLE_WEIGHT;
    }
    if (has_weights)
        return error_new("every tensor is dropped, so there is nothing to show");
    return error_new("%s: holds no weights to average", planner_label(planner, planner->recipe->template));
}

static Error *make(Planner *planner, const Catalog *assets, bool single_file) {
    Plan *plan = planner->plan;
    const Options *options = planner->options;
    TRY(transform_sources(planner, assets));
    TRY(read_adapters(planner));
    TRY(slice_sources(planner));
    TRY(choose_tokenizer(planner));
    plan->hide_train_state =
        options_has(options, OPTION_TRAIN_STATE) ? options->hide_train_state : plan->template->hides_train_state;
    FOR_EACH (warning, plan->template->warnings)
        VEC_PUSH(planner->arena, &plan->warnings, *warning);
    choose_formats(planner, single_file);
    TRY(check_formats(planner));
    TRY(check_adapters_are_plain(planner));
    TRY(pair_sources(planner));
    TRY(combine_adapters(planner, assets, single_file));
    TRY(check_pairing(planner));
    TRY(resolve_parameters(planner));
    TRY(check_state(planner));
    TRY(decide_fates(planner));
    TRY(note_encodings(planner));
    TRY(check_objects(planner, assets));
    TRY(check_quantisation(planner));
    TRY(check_companions(planner, assets));
    check_patterns(planner);
    TRY(planner_refusal(planner));
    if (planner->is_blend)
        add_warnings(planner);
    suggest_root(planner);
    return check_something_is_shown(planner);
}

Error *plan_make(Arena *arena, Reading *reading, const Recipe *recipe, const Catalog *assets, bool single_file,
                 Plan *plan) {
    AUTO(arena) Arena *scratch = arena_new();
    const Options *options = &recipe->options;
    const Ingredient *first = recipe->ingredients.items;
    *plan = (Plan){.source_notes = NEW_ARRAY(arena, const char *, recipe->ingredients.count)};
    Planner planner = {.arena = arena,
                       .scratch = scratch,
                       .reading = reading,
                       .recipe = recipe,
                       .options = options,
                       .plan = plan,
                       .source_count = recipe->ingredients.count,
                       .is_blend = !recipe->is_plain || recipe->ingredients.count > 1 || first->times > 1 ||
                                   first->weight != recipe->divisor};
    Error *error = make(&planner, assets, single_file);
    return error_prefer(planner.read_failure, error);
}
