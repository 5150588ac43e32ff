/* A config from the assets replaces the template's, so it must describe the tensors that are shown. */
#include "flow/plan/settings_private.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    Planner *planner;
    const char *path;
    VEC(const Slot *) slots; /* of the model beside the config */
} Check;

/* What the tensors show of one size. A model may have several towers, so one tensor that agrees is enough. */
typedef struct {
    const Slot *other;
    uint64_t shown;
    bool agrees;
} Evidence;

static void weigh(Evidence *evidence, const Slot *slot, uint64_t shown, uint64_t stated) {
    evidence->agrees |= shown == stated;
    if (!evidence->other || shown > evidence->shown)
        *evidence = (Evidence){slot, shown, evidence->agrees};
}

static void weigh_axes(const Check *check, const char *key, uint64_t stated, Evidence *evidence) {
    const SizeSetting *size;
    for (size_t i = 0; (size = size_setting_at(i)); i++) {
        if (!string_matches(key, size->settings))
            continue;
        FOR_EACH (slot, check->slots) {
            const Tensor *tensor = (*slot)->exposed.entry->tensor;
            if (size->axis < tensor->rank && string_matches((*slot)->exposed.name, size->tensors))
                weigh(evidence, *slot, tensor->shape[size->axis], stated);
        }
    }
}

/* A stack of layers is a name up to its first number. Some models add a layer that predicts a further token. */
static void weigh_layers(const Check *check, uint64_t stated, uint64_t extra, Evidence *evidence) {
    AUTO(arena) Arena *scratch = arena_new();
    Map stacks = {0};
    VEC(Evidence *) list = {0};
    FOR_EACH (slot, check->slots) {
        const char *name = (*slot)->exposed.name, *dot = strchr(name, '.');
        while (dot && !isdigit((unsigned char)dot[1]))
            dot = strchr(dot + 1, '.');
        const char *stack = dot ? arena_substring(scratch, name, (size_t)(dot - name)) : "";
        if (!string_matches(stack, "*layers *layer h *.h *blocks *block"))
            continue;
        Evidence *own = map_get(&stacks, stack);
        if (!own) {
            own = NEW(scratch, Evidence);
            map_put(scratch, &stacks, stack, own);
            VEC_PUSH(scratch, &list, own);
        }
        weigh(own, *slot, strtoull(dot + 1, NULL, 10) + 1, 0);
    }
    FOR_EACH (stack, list) {
        weigh(evidence, (*stack)->other, (*stack)->shown, stated);
        evidence->agrees |= (*stack)->shown == stated + extra;
    }
}

static bool stated_size(const Document *value, uint64_t *size) {
    *size = document_is(value, DOCUMENT_MAP) ? value->members.count : 0;
    return *size || document_to_count(value, size);
}

/* What the template's own config also says is known to fit, however its tensors are named or padded. */
static void check_section(const Check *check, const Document *section, const Document *own) {
    Arena *arena = check->planner->scratch;
    FOR_EACH (member, section->members) {
        uint64_t stated, usual, extra = 0;
        if (!stated_size(member->value, &stated) ||
            (stated_size(document_get(own, member->key), &usual) && usual == stated))
            continue;
        Evidence evidence = {0};
        (void)document_to_count(document_get(section, "num_nextn_predict_layers"), &extra);
        if (string_matches(member->key, LAYER_COUNT_SETTINGS))
            weigh_layers(check, stated, extra, &evidence);
        else
            weigh_axes(check, member->key, stated, &evidence);
        if (!evidence.other || evidence.agrees)
            continue;
        const char *subject =
            arena_format(arena, "%s: %s is %llu, but %s shows %llu", check->path, member->key,
                         (unsigned long long)stated, evidence.other->exposed.id, (unsigned long long)evidence.shown);
        planner_refuse(check->planner, (Mismatch){.heading = "The config from --assets does not fit the tensors",
                                                  .subject = subject,
                                                  .advice = "Give --assets the config of this model."});
    }
}

static Error *check_config(Planner *planner, const SideFile *file) {
    AUTO(arena) Arena *scratch = arena_new();
    const char *folder = path_folder(scratch, file->path);
    Check check = {.planner = planner, .path = file->path};
    FOR_EACH (each, planner->slots) {
        const Exposed *exposed = &(*each)->exposed;
        const Tensor *tensor = exposed->entry->tensor;
        if (exposed->role == ROLE_WEIGHT && !(*each)->is_dropped && tensor && dtype_is_averaged(tensor->dtype) &&
            string_equal(planner->plan->models.items[exposed->model].model->folder, folder))
            VEC_PUSH(scratch, &check.slots, *each);
    }
    const SideFile *replaced = catalog_side_file(planner->plan->template, file->path);
    const Document *config, *own = NULL;
    TRY(try_document(scratch, planner, file, &config));
    if (replaced)
        TRY(try_document(scratch, planner, replaced, &own));
    const Document *text = document_get(config, "text_config");
    if (document_is(text, DOCUMENT_MAP))
        check_section(&check, text, document_get(own, "text_config"));
    else if (document_is(config, DOCUMENT_MAP))
        check_section(&check, config, own);
    return NULL;
}

Error *check_asset_configs(Planner *planner, const Catalog *assets) {
    /* A layout checks its own config. Ranks, and adapters, hold only a part of the model that a config describes. */
    const Catalog *template = planner->plan->template;
    bool is_partial =
        (template->layout && template->models.count > 1) || catalog_side_file(template, "adapter_config.json");
    FOR_EACH (file, assets->side_files) {
        if (!planner->options->layout && !is_partial && string_equal(path_base(file->path), "config.json"))
            TRY(check_config(planner, file));
    }
    return NULL;
}
