#include "flow/view/tensors.h"
#include "flow/view/view_private.h"

#include <string.h>

const Recipe *view_recipe(const View *view) {
    return &view->recipe;
}

const Strings *view_warnings(const View *view) {
    return &view->warnings;
}

bool view_rescales_adapters(const View *view) {
    return view->plan.rescales_adapters;
}

const Output *view_output(const View *view, size_t index) {
    return index < view->plan.outputs.count ? view->plan.outputs.items[index] : NULL;
}

/* The id of a tensor in a later root has that root and a dot before its name. */
static bool is_in_later_root(const Output *output) {
    size_t id = strlen(output->id), tail = strlen(output->name) + 1, root = strlen(output->root);
    return root && id >= root + tail && output->id[id - tail] == '.' &&
           !strncmp(output->id + id - tail - root, output->root, root);
}

bool output_is_in_state_dict(const Output *output) {
    return output->fate != FATE_DROPPED && output->role == ROLE_WEIGHT && !output->entry->is_transient &&
           !is_in_later_root(output);
}

static void change_dtype(Mix *mix, DType dtype) {
    static const double whole = 1;
    mix->dtype = dtype;
    if (mix->op == MIX_COPY) {
        mix->op = MIX_AVERAGE;
        mix->weights = &whole;
        mix->divisor = 1;
    }
}

Error *output_mix_as(Arena *arena, const Output *output, DType dtype, const Mix **mix) {
    DType own = output->mix->dtype;
    *mix = output->mix;
    if (dtype == own)
        return NULL;
    if (!dtype_is_averaged(own) || dtype_info(own)->kind != dtype_info(dtype)->kind)
        return error_new("\"%s\" is %s, and cannot be given as %s", output->id, dtype_info(own)->name,
                         dtype_info(dtype)->name);
    for (const Mix **link = mix; *link;) {
        Mix *copy = arena_copy(arena, *link, sizeof **link);
        change_dtype(copy, dtype);
        *link = copy;
        link = &copy->first_rows;
    }
    return NULL;
}

Error *view_compute(Arena *arena, View *view, const DirectJob *job) {
    return direct_compute(arena, &view->files, job);
}
