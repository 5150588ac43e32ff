/* With a base, each adapter becomes the model that it stands for: a copy of the base's catalog, with the adapted
 * tensors replaced. From then on it is a source like any other. */
#include "checkpoint/naming/keys.h"
#include "flow/decode/placing.h"
#include "flow/decode/revise.h"
#include "flow/plan/adapters_private.h"

typedef struct {
    Planner *planner;
    size_t base, source;
    const Kernel *kernel;
    const BaseNames *names;
    Map tied;                   /* by the address of each entry of the base that is tied to another */
    const BasePlace *embedding; /* of a language model whose config ties its head to it; else NULL */
    Catalog *copy;
    bool unties; /* the adapter at hand has a head of its own */
} Applier;

static void note_tied(Applier *applier, const Entry *entry) {
    Arena *scratch = applier->planner->scratch;
    map_put_bytes(scratch, &applier->tied, arena_copy(scratch, &entry, sizeof(Entry *)), sizeof(Entry *), entry);
}

static void find_tied(Applier *applier, const Model *model) {
    AUTO(arena) Arena *scratch = arena_new();
    bool ties_embeddings = read_model_config(applier->planner, applier->base, model->folder).ties_embeddings;
    Map by_storage = {0};
    FOR_EACH (entry, model->entries) {
        if (!entry->tensor || !entry->tensor->size || entry->is_train_state || key_is(entry->top, KEY_TRAIN_STATE))
            continue;
        uint64_t hash = tensor_hash(entry->tensor);
        const Entry *twin = map_get_bytes(&by_storage, &hash, sizeof hash);
        map_put_bytes(scratch, &by_storage, arena_copy(scratch, &hash, sizeof hash), sizeof hash, entry);
        bool has_twin = twin && tensor_same(twin->tensor, entry->tensor);
        if (has_twin)
            note_tied(applier, twin);
        if (has_twin || (ties_embeddings && (key_is(entry->name, KEY_EMBEDDING) || key_is(entry->name, KEY_HEAD))))
            note_tied(applier, entry);
    }
}

/* Only the usual decoders: in others, such as T5, the tie changes what the model computes too. */
static const BasePlace *find_tied_embedding(const Applier *applier) {
    static const char *const names[] = {"model.embed_tokens.weight", "transformer.wte.weight"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const BasePlace *place = base_names_find(applier->names, NULL, names[i]);
        if (place && string_equal(place->entry->name, names[i]) && !*place->model->folder &&
            read_model_config(applier->planner, applier->base, "").ties_embeddings)
            return place;
    }
    return NULL;
}

static bool is_untied(const Applier *applier, const Placement *part) {
    return applier->unties && part->kind == PART_WHOLE && (part->is_head || part->target == applier->embedding->entry);
}

static void refuse(const Applier *applier, const char *heading, const char *subject, const char *fact,
                   const char *advice) {
    Planner *planner = applier->planner;
    const char **values = NEW_ARRAY(planner->scratch, const char *, planner->source_count);
    values[applier->source] = fact;
    planner_refuse(planner, (Mismatch){.heading = heading, .subject = subject, .values = values, .advice = advice});
}

static const char *describe_shapes(Arena *arena, const Placement *part) {
    const Tensor *own = part->entry->tensor, *old = part->target->tensor;
    const Tensor *down = part->module ? part->module->down->tensor : NULL;
    return arena_format(arena, "%s in the base; %s%s%s", shape_to_string(arena, old->shape, old->rank),
                        own ? shape_to_string(arena, own->shape, own->rank) : part->entry->opaque, down ? " by " : "",
                        down ? shape_to_string(arena, down->shape, down->rank) : "");
}

#define MERGE_IT "Merge the adapter with the library that trained it, and give the merged model as the source."

static bool check_part(const Applier *applier, const Placement *part) {
    bool is_tied_head = part->fit == FIT_ABSENT && part->is_head && applier->embedding;
    if (is_tied_head || (part->fit == FIT_GOOD && !is_untied(applier, part) &&
                         map_get_bytes(&applier->tied, &part->target, sizeof(Entry *))))
        refuse(applier, "The base ties these tensors to another, which would change with them", part->name, "adapted",
               "Save the base with its head untied (tie_word_embeddings false), and give that as --base.");
    else if (part->fit == FIT_ABSENT)
        refuse(applier, "The base has no tensor, or more than one, for these parts of an adapter", part->name,
               "present",
               "Give as --base the model that the adapter was trained on, with its head and under the same names. To "
               "do without a part, match its tensors with --drop.");
    else if (part->fit == FIT_NOT_FLOAT || part->target->replica_count)
        refuse(applier, "These tensors of the base are quantised, integers or copies on several ranks",
               part->target->name, "adapted", "For a quantised base, add --dequantize.");
    else if (part->fit == FIT_OTHER_SHAPE)
        refuse(applier, "These parts of an adapter do not have the shape of the base's tensor", part->name,
               describe_shapes(applier->planner->scratch, part),
               "Give as --base the model that the adapter was trained on, with any tokens that were added to it.");
    else if (part->fit == FIT_EITHER_WAY)
        refuse(applier,
               "The adapter's fan_in_fan_out cannot hold for all its modules, and these square ones may be "
               "stored either way round",
               part->name, "present", MERGE_IT);
    else
        return true;
    return false;
}

/* The copy's model in place of one of the base's. */
static Model *own_model(const Applier *applier, const Model *original) {
    const Catalog *base = applier->planner->catalogs[applier->base];
    size_t position = 0;
    while (base->models.items[position] != original)
        position++;
    Model *model = applier->copy->models.items[position];
    if (model == original) {
        model = revise_model(applier->copy, position);
        model->entries.items =
            arena_copy(applier->copy->arena, model->entries.items, model->entries.count * sizeof(Entry));
        model->entries.capacity = model->entries.count;
    }
    return model;
}

static Entry *own_entry(const Applier *applier, const Placement *part) {
    return own_model(applier, part->model)->entries.items + (part->target - part->model->entries.items);
}

static bool lacks_head(const Applier *applier, const Placement *part) {
    return part->fit == FIT_ABSENT && is_untied(applier, part);
}

/* The head that the base does not store is placed as its embedding would be. */
static Error *add_head(const Applier *applier, const Placement *part) {
    Placement like = *part;
    like.target = applier->embedding->entry;
    const Tensor *own = part->entry->tensor, *old = like.target->tensor;
    like.fit = !is_float(old)                                        ? FIT_NOT_FLOAT
               : own && is_float(own) && tensor_same_shape(own, old) ? FIT_GOOD
                                                                     : FIT_OTHER_SHAPE;
    if (!check_part(applier, &like))
        return NULL;
    Entry head = *like.target;
    head.name = HEAD_NAME;
    head.tensor = own;
    head.shown_dtype = head.shown_dtype ? head.shown_dtype : old->dtype;
    return catalog_add_entry(applier->copy, own_model(applier, applier->embedding->model), head);
}

/* PEFT trains a copy of a head in modules_to_save, so the adapted model no longer ties it. */
static Error *untie_config(const Applier *applier) {
    Planner *planner = applier->planner;
    const SideFile *file = catalog_side_file(applier->copy, "config.json");
    const cJSON *config;
    Span text;
    TRY(json_read(planner->scratch, file->bytes, planner->reading, &config, &text));
    TRY(json_set_member(planner->scratch, text, TIES_SETTING, "false", &text));
    revise_text(applier->copy, file, text);
    return NULL;
}

static Error *apply_part(const Applier *applier, const Placement *part) {
    Arena *arena = applier->planner->arena;
    Entry *entry = own_entry(applier, part);
    const Tensor *old = entry->tensor, *own = part->entry->tensor;
    bool is_first = old == part->target->tensor;
    if (entry->difference || (!is_first && part->kind != PART_PRODUCT)) {
        refuse(applier, "Two parts of one adapter lead to each of these tensors of the base", entry->name, "adapted",
               "Give as --base the whole model or pipeline that the adapter was trained on.");
        return NULL;
    }
    entry->shown_dtype = entry->shown_dtype ? entry->shown_dtype : part->target->tensor->dtype;
    if (part->kind == PART_WHOLE) {
        entry->tensor = own;
        return NULL;
    }
    if (part->kind == PART_DIFFERENCE) {
        entry->difference = own;
        ScaledFactor terms[] = {{.tensor = old, .scale = 1}, {.tensor = own, .scale = 1}};
        return factors_add(arena, terms, COUNT_OF(terms), &entry->tensor);
    }
    Product product = {part->module->down->tensor, own, part->module->scale, part->is_transposed, applier->kernel};
    if (is_first)
        TRY(factors_multiply(arena, &product, NULL, old->shape, old->rank, &entry->difference));
    return factors_multiply(arena, &product, old, old->shape, old->rank, &entry->tensor);
}

static bool is_dropped(Planner *planner, const Placement *part) {
    bool drops_up = planner_matches(planner, OPTION_DROP, part->entry->name);
    bool drops_down = part->module && planner_matches(planner, OPTION_DROP, part->module->down->name);
    return drops_up || drops_down || (part->target && planner_matches(planner, OPTION_DROP, part->target->name));
}

static Error *apply_adapter(Applier *applier, const Adapter *adapter) {
    Planner *planner = applier->planner;
    Placements parts = adapter_place(planner->scratch, adapter, applier->names);
    applier->unties = false;
    FOR_EACH (part, parts)
        applier->unties |=
            applier->embedding && part->is_head && part->kind == PART_WHOLE && !is_dropped(planner, part);
    FOR_EACH (part, parts) {
        if (is_dropped(planner, part))
            continue;
        if (lacks_head(applier, part))
            TRY(add_head(applier, part));
        else if (check_part(applier, part))
            TRY_IN(apply_part(applier, part), "%s: \"%s\"", planner_label(planner, applier->source), part->name);
    }
    return applier->unties ? untie_config(applier) : NULL;
}

/* The adapter's own files, such as a tokenizer with a chat template, then take the place of the base's. */
static Error *make_template(const Applier *applier) {
    Planner *planner = applier->planner;
    FOR_EACH (model, applier->copy->models) {
        if (!(*model)->format->write_file)
            return error_usage("an adapter cannot be the template of a base in the format %s; leave out --template",
                               (*model)->format->name);
    }
    FOR_EACH (file, planner->catalogs[applier->source]->side_files) {
        if (!file->is_train_state && !file->owner && !string_matches(path_base(file->path), PEFT_CONFIG " README.md"))
            revise_side_file(applier->copy, *file);
    }
    planner->plan->template = applier->copy;
    return NULL;
}

/* NULL if every model of the source is plain LoRA. */
static const char *find_obstacle(const Planner *planner, size_t source) {
    const SourceAdapters *found = &planner->adapters[source];
    FOR_EACH (adapter, found->adapters) {
        if (adapter->obstacle)
            return adapter->obstacle;
    }
    return found->is_all_adapters ? NULL : "it holds weights that are no LoRA factors";
}

static bool has_adapter(const Planner *planner, size_t source) {
    const Catalog *catalog = planner->catalogs[source];
    FOR_EACH (model, catalog->models) {
        if (adapter_config_file(planner->scratch, catalog, *model))
            return true;
    }
    return planner->adapters[source].adapters.count;
}

static Error *prepare(Applier *applier) {
    Planner *planner = applier->planner;
    const Catalog *base = planner->catalogs[applier->base];
    if (planner->options->lora == LORA_FACTORS)
        return error_usage(
            "the option lora factors gives an adapter, so it cannot add adapters to a base; leave it out");
    applier->names = base_names_new(planner->scratch, base);
    FOR_EACH (model, base->models)
        find_tied(applier, *model);
    applier->embedding = find_tied_embedding(applier);
    return kernel_choose(planner->options->cpu, &applier->kernel);
}

Error *apply_adapters(Planner *planner, size_t base) {
    Applier applier = {.planner = planner, .base = base};
    if (has_adapter(planner, base))
        return NULL;
    for (size_t source = 0; source < planner->source_count; source++) {
        if (!has_adapter(planner, source))
            continue;
        if (!applier.names)
            TRY(prepare(&applier));
        applier.source = source;
        const char *obstacle = find_obstacle(planner, source);
        if (obstacle) {
            refuse(&applier, "These adapters cannot be added to the base exactly", "LoRA", obstacle, MERGE_IT);
            continue;
        }
        applier.copy = revise_catalog(planner->arena, planner->catalogs[base]);
        SourceAdapters *found = &planner->adapters[source];
        FOR_EACH (adapter, found->adapters)
            TRY(apply_adapter(&applier, adapter));
        if (source == planner->recipe->template)
            TRY(make_template(&applier));
        planner->catalogs[source] = applier.copy;
        *found = (SourceAdapters){.is_applied = true};
    }
    return planner_refusal(planner);
}

bool source_is_applied(const Planner *planner, size_t source) {
    return planner->adapters[source].is_applied;
}

void spare_unadapted(Planner *planner) {
    bool any_applied = false;
    for (size_t source = 0; source < planner->source_count; source++)
        any_applied |= source_is_applied(planner, source);
    for (size_t i = 0; any_applied && i < planner->slots.count; i++) {
        Slot *slot = planner->slots.items[i];
        bool is_unchanged = is_float(slot->exposed.entry->tensor);
        for (size_t source = 0; source < planner->source_count; source++)
            is_unchanged &= slot->entries[source] && slot->entries[source]->tensor == slot->exposed.entry->tensor &&
                            !slot->entries[source]->replica_count;
        if (is_unchanged && slot->exposed.role == ROLE_WEIGHT)
            slot->copy_reason = "no adapter changes it";
    }
}
