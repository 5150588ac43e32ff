/* Checking the host's requests, and computing them. */
#include "front/library/library_private.h"

/* Sources up to this size stay mapped for the next view of a sweep. More would bloat the host's page tables. */
#define MOST_KEPT_MAPPED (16 * GIB)

typedef struct {
    const avgfs_view *view;
    const avgfs_request *requests;
    size_t count;
    const volatile int *stop;
} Read;

static Error *find_box(Arena *arena, const avgfs_tensor *tensor, const avgfs_request *request, const Box **box) {
    if (!request->start != !request->extent)
        return error_usage("a box of \"%s\" needs both a start and an extent", tensor->name);
    bool is_whole = true;
    for (size_t axis = 0; request->start && axis < tensor->rank; axis++) {
        uint64_t start = request->start[axis], extent = request->extent[axis], length = tensor->shape[axis];
        if (start > length || extent > length - start)
            return error_usage("the box passes the end of \"%s\" on axis %zu", tensor->name, axis);
        is_whole &= extent == length;
    }
    if (!is_whole && !dtype_size(dtype_from_name(tensor->dtype)))
        return error_usage("\"%s\" is %s, which can only be read whole", tensor->name, tensor->dtype);
    *box = is_whole ? NULL : arena_copy(arena, &(Box){request->start, request->extent}, sizeof(Box));
    return NULL;
}

static Error *aim(Arena *arena, const avgfs_view *view, const avgfs_request *request, Target *target) {
    if (request->tensor >= view->tensors.count)
        return error_usage("there is no tensor %zu: the view has %zu", request->tensor, view->tensors.count);
    const Output *output = view->outputs.items[request->tensor];
    if (!output->mix)
        return error_new("\"%s\" is %s, so it cannot be read as an array\nExport it, or leave it out with --drop.",
                         output->id, output->entry->opaque);
    if (output->encoding)
        return error_new("\"%s\" is %s, so it cannot be read as an array\nExport it, or choose a float dtype.",
                         output->id, output->encoding);
    DType dtype = request->dtype ? dtype_from_name(request->dtype) : output->mix->dtype;
    if (!dtype)
        return error_usage("\"%s\" cannot be given as \"%s\": there is no such dtype", output->id, request->dtype);
    TRY(output_mix_as(arena, output, dtype, &target->mix));
    TRY(find_box(arena, &view->tensors.items[request->tensor], request, &target->box));
    uint64_t size = mix_size(target->mix, target->box);
    if (request->size != size || (size && !request->data))
        return error_usage("the request for \"%s\" needs a buffer of %llu bytes, not %zu", output->id,
                           (unsigned long long)size, request->data ? request->size : 0);
    target->out = request->data;
    return NULL;
}

static Error *read_all(Arena *scratch, void *context) {
    const Read *read = context;
    Target *targets = NEW_ARRAY(scratch, Target, read->count);
    for (size_t i = 0; i < read->count; i++)
        TRY(aim(scratch, read->view, &read->requests[i], &targets[i]));
    DirectJob job = {targets, read->count, read->stop, read->view->source_bytes <= MOST_KEPT_MAPPED};
    return view_compute(scratch, read->view->plan, &job);
}

avgfs_error *avgfs_read(const avgfs_view *view, const avgfs_request *requests, size_t count, const volatile int *stop) {
    return guest_run(view, read_all, &(Read){view, requests, count, stop});
}
