#include "flow/decode/placing.h"
#include "core/tensor/decoded.h"

#include <string.h>

typedef struct {
    Arena *arena;
    const Adapter *adapter;
    const BaseNames *names;
} Placer;

/* PEFT wraps the layers that it adapts or trains, and some of its versions save the wrappers' names. */
static const char *without_peft_wrappers(Arena *arena, const char *name) {
    const char *inner = strstr(name, PEFT_PREFIX);
    name = inner ? inner + strlen(PEFT_PREFIX) : name;
    Text text = {.arena = arena};
    for (size_t length; *name; name += length + (name[length] == '.')) {
        length = strcspn(name, ".");
        const char *part = arena_substring(arena, name, length);
        if (!string_matches(part, "base_layer modules_to_save"))
            text_format(&text, "%s%s", text.length ? "." : "", part);
    }
    return text_string(&text);
}

static const BasePlace *find(const Placer *placer, const char *stem, const char *ending) {
    const char *name = arena_format(placer->arena, "%s%s", without_peft_wrappers(placer->arena, stem), ending), *rest;
    const char *component = placer->adapter->config ? NULL : component_of_module(name, &rest);
    const BasePlace *place = component ? base_names_find(placer->names, component, rest) : NULL;
    if (place || (component && strchr(name, '.') == strrchr(name, '.')))
        return place;
    return base_names_find(placer->names, component_of_folder(placer->adapter->model->folder), name);
}

static bool is_float(const Entry *entry) {
    return entry->tensor && dtype_info(entry->tensor->dtype)->kind == KIND_FLOAT;
}

static Placement place_at(Placement placement, const BasePlace *place) {
    placement.fit = !place ? FIT_ABSENT : is_float(place->entry) ? FIT_GOOD : FIT_NOT_FLOAT;
    placement.model = place ? place->model : NULL;
    placement.target = place ? place->entry : NULL;
    return placement;
}

/* A 1 by 1 convolution and a linear layer stand for each other, and some files flatten a convolution's down factor. */
static bool fits_upright(const Module *module, const Tensor *weight) {
    const Tensor *down = module->down->tensor;
    if (weight->rank < 2 || weight->shape[0] != module->up->tensor->shape[0] ||
        tensor_element_count(weight) / weight->shape[0] != tensor_element_count(down) / module->rank)
        return false;
    return weight->rank == 2 || down->rank == 2 ||
           (weight->rank == down->rank &&
            !memcmp(weight->shape + 1, down->shape + 1, (down->rank - 1) * sizeof *down->shape));
}

static bool fits_transposed(const Module *module, const Tensor *weight) {
    const Tensor *down = module->down->tensor;
    return weight->rank == 2 && down->rank == 2 && weight->shape[0] == down->shape[1] &&
           weight->shape[1] == module->up->tensor->shape[0];
}

/* GPT-2's layers are stored as [inputs, outputs], and others of the same names are not. The one that makes queries,
 * keys and values widens, so its shape tells. NULL if there is none beside this module. */
static const Tensor *widening_sibling(const Placer *placer, const Module *module) {
    if (!module_is_conv1d(module->name))
        return NULL;
    const char *parent =
        arena_substring(placer->arena, module->name, (size_t)(strrchr(module->name, '.') - module->name));
    const BasePlace *place = find(placer, parent, ".c_attn.weight");
    const Tensor *sibling = place ? place->entry->tensor : NULL;
    return sibling && sibling->rank == 2 && sibling->shape[0] != sibling->shape[1] ? sibling : NULL;
}

/* Leaves a square weight as FIT_EITHER_WAY where only the config's fan_in_fan_out could tell. */
static Placement place_module(const Placer *placer, const Module *module) {
    const BasePlace *place = find(placer, module->name, ".weight");
    place = place ? place : find(placer, module->name, ".in_proj_weight");
    Placement placement = place_at((Placement){PART_PRODUCT, module->name, module->up, .module = module}, place);
    if (placement.fit != FIT_GOOD)
        return placement;
    const Tensor *weight = place->entry->tensor;
    bool is_embedding = module->spelling == SPELLING_PEFT_EMBEDDING;
    bool upright = !is_embedding && fits_upright(module, weight);
    placement.is_transposed =
        (module->is_transposed || module_is_conv1d(module->name)) && fits_transposed(module, weight);
    if (upright && placement.is_transposed) {
        const Tensor *sibling = widening_sibling(placer, module);
        placement.is_transposed = sibling ? sibling->shape[0] < sibling->shape[1] : module->is_transposed;
        placement.fit = sibling || !module->is_transposed ? FIT_GOOD : FIT_EITHER_WAY;
    } else if (!upright && !placement.is_transposed) {
        placement.fit = FIT_OTHER_SHAPE;
    }
    return placement;
}

/* PEFT sets fan_in_fan_out anew for each layer that it adapts, so the saved value is only the last layer's. It holds
 * for a square weight unless the adapter has signs of both kinds of layer. */
static void settle_square_weights(Placements *products) {
    bool any_upright = false, any_named_conv1d = false;
    FOR_EACH (product, *products) {
        any_upright |= product->fit == FIT_GOOD && !product->is_transposed && product->target->tensor->rank == 2;
        any_named_conv1d |= module_is_conv1d(product->name);
    }
    FOR_EACH (product, *products) {
        if (product->fit == FIT_EITHER_WAY && (module_is_conv1d(product->name) || !(any_upright || any_named_conv1d)))
            product->fit = FIT_GOOD;
    }
}

static Placement place_whole(const Placer *placer, const Entry *entry) {
    bool is_difference = !placer->adapter->config;
    const char *stem = entry->name, *ending = "";
    if (is_difference) {
        stem = arena_substring(placer->arena, stem, (size_t)(strrchr(stem, '.') - stem));
        ending = name_is_difference_of_bias(entry->name) ? ".bias" : ".weight";
    }
    Placement placement =
        place_at((Placement){is_difference ? PART_DIFFERENCE : PART_WHOLE, entry->name, .entry = entry},
                 find(placer, stem, ending));
    const Tensor *own = entry->tensor, *old = placement.target ? placement.target->tensor : NULL;
    /* A counter of a saved layer, such as BatchNorm's. */
    if (placement.fit == FIT_NOT_FLOAT && !is_difference && own && old && own->dtype == old->dtype && own->rank < 2)
        placement.fit = FIT_GOOD;
    if (placement.fit == FIT_GOOD && !(own && (own->rank || !is_difference) &&
                                       is_float(entry) == is_float(placement.target) && tensor_same_shape(own, old)))
        placement.fit = FIT_OTHER_SHAPE;
    return placement;
}

/* With bias "all", PEFT saves a trained layer's bias three times: as it was, and under two names as it is. */
static bool is_spare_copy(const Placer *placer, const Entry *entry) {
    const char *wrapper = strstr(entry->name, ".modules_to_save.");
    if (!wrapper)
        return strstr(entry->name, ".original_module.");
    const char *plain = arena_format(placer->arena, "%.*s%s", (int)(wrapper - entry->name), entry->name,
                                     wrapper + strlen(".modules_to_save"));
    FOR_EACH (other, placer->adapter->wholes) {
        if (string_equal((*other)->name, plain))
            return true;
    }
    return false;
}

Placements adapter_place(Arena *arena, const Adapter *adapter, const BaseNames *names) {
    Placer placer = {arena, adapter, names};
    Placements products = {0}, all = {0};
    FOR_EACH (module, adapter->modules)
        VEC_PUSH(arena, &products, place_module(&placer, module));
    settle_square_weights(&products);
    /* These come first, as a product is added to what stands for its tensor. */
    FOR_EACH (whole, adapter->wholes) {
        if (!is_spare_copy(&placer, *whole))
            VEC_PUSH(arena, &all, place_whole(&placer, *whole));
    }
    FOR_EACH (product, products)
        VEC_PUSH(arena, &all, *product);
    FOR_EACH (part, all)
        part->is_head = string_matches(without_peft_wrappers(arena, part->name), "lm_head " HEAD_NAME);
    return all;
}
