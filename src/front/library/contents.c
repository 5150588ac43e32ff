/* What a view holds: its sources, tensors and warnings. */
#include "checkpoint/naming/keys.h"
#include "front/library/library_private.h"

#include <math.h>

static void list_sources(avgfs_view *view) {
    const Recipe *recipe = view_recipe(view->plan);
    FOR_EACH (ingredient, recipe->ingredients) {
        const Candidate *candidate = &ingredient->candidate;
        const Catalog *catalog = candidate->source->catalog;
        VEC_PUSH(view->arena, &view->sources,
                 (avgfs_source){catalog->path, candidate->step == NO_STEP ? -1 : candidate->step,
                                recipe->is_plain ? ingredient->weight / recipe->divisor : NAN,
                                catalog->facts.newest_ns});
    }
}

static avgfs_tensor describe_tensor(const Output *output, size_t index) {
    avgfs_tensor tensor = {.name = output->id, .tied_to = index, .is_weight = output_is_in_state_dict(output)};
    if (output->mix) {
        tensor.dtype = dtype_info(output->mix->dtype)->name;
        tensor.rank = mix_rank(output->mix);
        tensor.shape = mix_shape(output->mix);
        tensor.size = mix_size(output->mix, NULL);
    }
    return tensor;
}

static void list_tensors(avgfs_view *view) {
    const Output *output;
    for (size_t i = 0; (output = view_output(view->plan, i)); i++)
        if (output->fate != FATE_DROPPED)
            VEC_PUSH(view->arena, &view->outputs, output);
    AUTO(arena) Arena *scratch = arena_new();
    Map by_mix = {0};
    view->tensors.items = NEW_ARRAY(view->arena, avgfs_tensor, view->outputs.count);
    FOR_EACH (each, view->outputs) {
        avgfs_tensor *tensor = &view->tensors.items[view->tensors.count];
        *tensor = describe_tensor(*each, view->tensors.count++);
        view->source_bytes += (double)tensor->size * (double)view->sources.count;
        const avgfs_tensor *twin = map_put_bytes(scratch, &by_mix, &(*each)->mix, sizeof(Mix *), tensor);
        if (twin && tensor->dtype)
            tensor->tied_to = twin->tied_to;
        /* A key beside the root may be spelled as a weight in it is. */
        const avgfs_tensor *namesake = map_get(&view->tensors_by_name, tensor->name);
        if (!namesake || (tensor->is_weight && !namesake->is_weight))
            map_put(view->arena, &view->tensors_by_name, tensor->name, tensor);
    }
}

Strings contents_warnings(Arena *arena, const View *view) {
    Strings warnings = {0};
    Map seen = {0};
    FOR_EACH (warning, *view_warnings(view)) {
        Text line = {.arena = arena};
        text_escaped(&line, *warning);
        if (!map_put(arena, &seen, *warning, *warning))
            VEC_PUSH(arena, &warnings, text_string(&line));
    }
    return warnings;
}

void contents_list(avgfs_view *view) {
    list_sources(view);
    list_tensors(view);
    view->warnings = contents_warnings(view->arena, view->plan);
}

const avgfs_source *avgfs_source_at(const avgfs_view *view, size_t index) {
    return index < view->sources.count ? &view->sources.items[index] : NULL;
}

const avgfs_tensor *avgfs_tensor_at(const avgfs_view *view, size_t index) {
    return index < view->tensors.count ? &view->tensors.items[index] : NULL;
}

const char *avgfs_warning_at(const avgfs_view *view, size_t index) {
    return index < view->warnings.count ? view->warnings.items[index] : NULL;
}

bool avgfs_rescales_adapters(const avgfs_view *view) {
    return view_rescales_adapters(view->plan);
}

avgfs_error *avgfs_find(const avgfs_view *view, const char *name, size_t *index) {
    const avgfs_tensor *tensor = map_get(&view->tensors_by_name, name);
    if (!tensor)
        return (avgfs_error *)error_usage("the view has no tensor \"%s\"", name);
    *index = (size_t)(tensor - view->tensors.items);
    return NULL;
}

typedef struct {
    const char *name;
    char **plain;
} Respelling;

static Error *respell(void *context) {
    const Respelling *respelling = context;
    AUTO(arena) Arena *scratch = arena_new();
    return guest_give_string(key_plain(scratch, respelling->name), respelling->plain);
}

avgfs_error *avgfs_plain_name(const char *name, char **plain) {
    *plain = NULL;
    return (avgfs_error *)arena_guard(respell, &(Respelling){name, plain});
}
