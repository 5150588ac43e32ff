/* Each source's catalog is renumbered before pairing. A source that takes no part in a slice holds another's tensors
 * there, at weight 0, so that the later steps see models of one shape. */
#include "checkpoint/format/safetensors/safetensors.h"
#include "checkpoint/format/torch/torch.h"
#include "checkpoint/naming/keys.h"
#include "flow/decode/revise.h"
#include "flow/plan/slices_private.h"

#include <inttypes.h>
#include <string.h>

typedef VEC(const Entry *) Entries;

/* One source's tensors, by their place in the model. */
typedef struct {
    size_t model;
    Entries before, after;
    Entries *layers;
    Map by_name;
} Stack;

LayerRange slicing_range(const Slicing *slicing, size_t slice, size_t source) {
    const LayerRanges *ranges = &slicing->slices->items[slice];
    return ranges->items[ranges->count > 1 ? source : 0];
}

size_t slicing_donor(const Slicing *slicing, size_t slice, size_t source) {
    if (range_length(slicing_range(slicing, slice, source)))
        return source;
    for (source = 0; !range_length(slicing_range(slicing, slice, source));)
        source++;
    return source;
}

size_t slicing_old_number(const Slicing *slicing, NewLayer layer, size_t source) {
    return (size_t)(slicing_range(slicing, layer.slice, source).start + layer.offset);
}

static bool comes_before_layers(const char *name) {
    return string_matches(name, "*embed* *wte* *wpe*") && !strstr(name, "embed_out");
}

/* part points at the layer's number in name. */
static const char *renumber(Arena *arena, const char *name, const char *part, size_t number) {
    return arena_format(arena, "%.*s%zu%s", (int)(part - name), name, number, part + strspn(part, "0123456789"));
}

static Error *find_model(const Catalog *catalog, size_t *position) {
    size_t count = 0;
    for (size_t i = 0; i < catalog->models.count; i++) {
        *position = catalog->models.items[i]->is_extra ? *position : i;
        count += !catalog->models.items[i]->is_extra;
    }
    const Model *model = count == 1 ? catalog->models.items[*position] : NULL;
    if (!model || !model->files.count || *model->folder || catalog->archive || catalog->layout ||
        (model->format != &safetensors_format && model->format != &torch_format))
        return error_new("only a single model in safetensors or PyTorch files can be sliced");
    if (catalog_side_file(catalog, "adapter_config.json"))
        return error_new("an adapter cannot be sliced without its base");
    FOR_EACH (entry, model->entries) {
        if (entry->top)
            return error_new("only a flat state dict can be sliced; export it with --bare first");
    }
    return NULL;
}

static Error *count_layers(const Model *model, size_t *count) {
    const char *first = NULL;
    size_t prefix = 0;
    FOR_EACH (entry, model->entries) {
        int64_t number;
        const char *part = find_layer_number(entry->name, &number);
        if (!part)
            continue;
        prefix = first ? prefix : (size_t)(part - entry->name);
        first = first ? first : entry->name;
        if (part != entry->name + prefix || strncmp(first, entry->name, prefix) != 0)
            return error_new("only one stack of layers can be sliced, but it has those of \"%s\" and \"%s\"", first,
                             entry->name);
        if ((uint64_t)number >= model->entries.count)
            return error_new("its layers are not numbered from 0 without gaps");
        *count = max_u64(*count, (uint64_t)number + 1);
    }
    return first ? NULL : error_new("it has no numbered layers to slice, as in \"layers.0.weight\"");
}

/* A tied head stays tied, to the first slice's embedding, and its loader makes it from that. */
static void leave_out_tied_heads(Stack *stack) {
    size_t kept = 0;
    FOR_EACH (head, stack->after) {
        bool is_tied = false;
        for (size_t i = 0; (*head)->tensor && key_is((*head)->name, KEY_HEAD) && i < stack->before.count; i++)
            is_tied |= stack->before.items[i]->tensor && tensor_same(stack->before.items[i]->tensor, (*head)->tensor);
        if (!is_tied)
            stack->after.items[kept++] = *head;
    }
    stack->after.count = kept;
}

static Error *read_stack(Planner *planner, Slicing *slicing, size_t source, Stack *stack) {
    Arena *arena = planner->scratch;
    size_t *count = &slicing->layer_counts[source];
    TRY(find_model(planner->catalogs[source], &stack->model));
    const Model *model = planner->catalogs[source]->models.items[stack->model];
    TRY(count_layers(model, count));
    stack->layers = NEW_ARRAY(arena, Entries, *count);
    FOR_EACH (entry, model->entries) {
        int64_t number;
        Entries *place = find_layer_number(entry->name, &number) ? &stack->layers[number]
                         : comes_before_layers(entry->name)      ? &stack->before
                                                                 : &stack->after;
        VEC_PUSH(arena, place, entry);
        map_put(arena, &stack->by_name, entry->name, entry);
    }
    for (size_t layer = 0; layer < *count; layer++) {
        if (!stack->layers[layer].count)
            return error_new("its layers are not numbered from 0 without gaps");
    }
    for (size_t slice = 0; slice < slicing->slices->count; slice++) {
        LayerRange range = slicing_range(slicing, slice, source);
        if ((uint64_t)range.end > *count)
            return error_new("it has %zu layers, so slice %zu cannot take %" PRId64 ":%" PRId64, *count, slice,
                             range.start, range.end);
    }
    if (read_model_config(planner, source, "").ties_embeddings)
        leave_out_tied_heads(stack);
    return NULL;
}

static Error *check_slice(const Planner *planner, const LayerRanges *ranges) {
    const Recipe *recipe = planner->recipe;
    /* A method that takes no base leaves an inherited one out. */
    bool has_idle_base = options_has(planner->options, OPTION_BASE) && !recipe->has_base;
    if (ranges->count != 1 && ranges->count != planner->source_count &&
        ranges->count != planner->source_count + has_idle_base)
        return error_usage("the option slice has %zu ranges for %zu sources%s; give one for all, or one for each",
                           ranges->count, recipe_source_count(recipe), recipe->has_base ? " and the base" : "");
    int64_t length = 0;
    for (size_t i = 0; i < min_u64(ranges->count, planner->source_count); i++) {
        int64_t own = range_length(ranges->items[i]);
        if (own && length && own != length)
            return error_usage("the ranges of one slice must have the same number of layers");
        length = own ? own : length;
    }
    if (!length || (planner_subtracts_base(planner) && !range_length(ranges->items[ranges->count - 1])))
        return error_usage("every slice needs a range of layers from %s", length ? "the base" : "some source");
    return NULL;
}

/* Otherwise a source would be asked for a head that is tied to another's embedding. */
static Error *check_ties_agree(Planner *planner, const Slicing *slicing) {
    bool has_absent = false, differ = false, first_ties = read_model_config(planner, 0, "").ties_embeddings;
    for (size_t source = 0; source < planner->source_count; source++) {
        has_absent |= slicing_donor(slicing, 0, source) != source ||
                      slicing_donor(slicing, slicing->slices->count - 1, source) != source;
        differ |= read_model_config(planner, source, "").ties_embeddings != first_ties;
    }
    return has_absent && differ ? error_new("only some of these sources tie their embeddings, so each of them must be "
                                            "in the first slice and in the last")
                                : NULL;
}

typedef struct {
    Planner *planner;
    const Stack *own;
    Catalog *catalog;
    Model *model;
} Builder;

/* A tensor goes to the file that held its new name, or else to the last. */
static Error *add_entries(const Builder *builder, const Entries *entries, size_t number, bool keeps_differences) {
    Model *model = builder->model;
    FOR_EACH (original, *entries) {
        Entry entry = **original;
        const char *part = find_layer_number(entry.name, &(int64_t){0});
        if (part)
            entry.name = renumber(builder->planner->arena, entry.name, part, number);
        const Entry *namesake = map_get(&builder->own->by_name, entry.name);
        entry.file = namesake ? namesake->file : model->files.items[model->files.count - 1];
        entry.difference = keeps_differences ? entry.difference : NULL;
        TRY(catalog_add_entry(builder->catalog, model, entry));
    }
    return NULL;
}

static Error *restack(Planner *planner, const Stack *stacks, size_t source) {
    const Slicing *slicing = planner->slicing;
    Catalog *catalog = revise_catalog(planner->arena, planner->catalogs[source]);
    Builder builder = {planner, &stacks[source], catalog, revise_model(catalog, stacks[source].model)};
    builder.model->entries = (__typeof__(builder.model->entries)){0};
    catalog->entry_count = 0;
    TRY(add_entries(&builder, &stacks[slicing_donor(slicing, 0, source)].before, 0, true));
    for (size_t number = 0; number < slicing->layers.count; number++) {
        NewLayer layer = slicing->layers.items[number];
        size_t donor = slicing_donor(slicing, layer.slice, source), old = slicing_old_number(slicing, layer, donor);
        /* An adapter's difference is from the base's layer of the same number. */
        bool is_aligned = old == slicing_old_number(slicing, layer, planner->source_count - 1);
        TRY(add_entries(&builder, &stacks[donor].layers[old], number, is_aligned));
    }
    TRY(add_entries(&builder, &stacks[slicing_donor(slicing, slicing->slices->count - 1, source)].after, 0, true));
    planner->catalogs[source] = catalog;
    if (source != planner->recipe->template)
        return NULL;
    planner->plan->template = catalog;
    return slicing_revise_config(planner, catalog);
}

Error *slice_sources(Planner *planner) {
    if (!options_has(planner->options, OPTION_SLICE))
        return NULL;
    Arena *arena = planner->scratch;
    size_t count = planner->source_count;
    Slicing *slicing = NEW(arena, Slicing);
    *slicing = (Slicing){&planner->options->slices,
                         .originals = arena_copy(arena, planner->catalogs, count * sizeof(Catalog *)),
                         .layer_counts = NEW_ARRAY(arena, size_t, count)};
    FOR_EACH (ranges, *slicing->slices)
        TRY(check_slice(planner, ranges));
    Stack *stacks = NEW_ARRAY(arena, Stack, count);
    for (size_t source = 0; source < count; source++)
        TRY_IN(read_stack(planner, slicing, source, &stacks[source]), "%s", planner_label(planner, source));
    TRY(check_ties_agree(planner, slicing));
    for (size_t slice = 0; slice < slicing->slices->count; slice++) {
        int64_t length = range_length(slicing_range(slicing, slice, slicing_donor(slicing, slice, 0)));
        if (slicing->layers.count + (size_t)length > MAX_TENSORS)
            return error_new("the slices together have more than the limit of 1,000,000 tensors");
        for (int64_t offset = 0; offset < length; offset++)
            VEC_PUSH(arena, &slicing->layers, (NewLayer){slice, offset});
    }
    planner->slicing = slicing;
    for (size_t source = 0; source < count; source++)
        TRY(restack(planner, stacks, source));
    return NULL;
}

/* A further weight file, such as a projector, is not sliced. */
static bool is_sliced(const Planner *planner, const Exposed *exposed) {
    return !planner->plan->models.items[exposed->model].model->is_extra;
}

/* The layer's number in the id; NULL outside the layers, where only the slice is set. */
static const char *find_new_layer(const Slicing *slicing, const Exposed *exposed, NewLayer *layer) {
    int64_t number = 0;
    const char *part = find_layer_number(exposed->name, &number);
    part = part && (uint64_t)number < slicing->layers.count ? exposed->id + strlen(exposed->id) - strlen(part) : NULL;
    *layer = part ? slicing->layers.items[number]
                  : (NewLayer){.slice = comes_before_layers(exposed->name) ? 0 : slicing->slices->count - 1};
    return part;
}

void describe_slice(const Planner *planner, const Exposed *exposed, Text *text) {
    if (!is_sliced(planner, exposed))
        return;
    NewLayer layer;
    bool is_in_layer = find_new_layer(planner->slicing, exposed, &layer);
    text_format(text, ", slice %zu", layer.slice);
    for (size_t source = 0; is_in_layer && source < planner->source_count; source++) {
        text_add(text, source ? "," : ", from layer ");
        if (slicing_donor(planner->slicing, layer.slice, source) == source)
            text_format(text, "%zu", slicing_old_number(planner->slicing, layer, source));
        else
            text_add(text, "-");
    }
}

TensorPlace place_in_slices(const Planner *planner, const Exposed *exposed) {
    const Slicing *slicing = planner->slicing;
    TensorPlace place = {.id = exposed->id};
    if (!is_sliced(planner, exposed))
        return place;
    NewLayer layer;
    const char *part = find_new_layer(slicing, exposed, &layer);
    place.slice = layer.slice;
    place.source_ids = NEW_ARRAY(planner->scratch, const char *, planner->source_count);
    for (size_t source = 0; source < planner->source_count; source++) {
        int64_t length = range_length(slicing_range(slicing, layer.slice, source));
        if (length && part)
            place.depth = length == 1 ? 1 : (double)layer.offset / (double)(length - 1);
        if (length)
            place.source_ids[source] =
                part ? renumber(planner->scratch, exposed->id, part, slicing_old_number(slicing, layer, source))
                     : exposed->id;
    }
    return place;
}
