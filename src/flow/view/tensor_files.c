/* .avgfs/tensors: NAME.npy and NAME.txt for each tensor. Sizes are known at once, and contents only when read. */
#include "checkpoint/format/numpy/numpy.h"
#include "flow/view/view_private.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { STEP_ELEMENTS = 4096, LONGEST_STEM = NAME_MAX - 4 };
/* No escaped name holds this, so a number after it can stand for a name that is too long or taken. */
#define NUMBER_MARK "%~"

typedef struct {
    Computed computed;
    View *view;
    const Output **shown;
    size_t count;
    const Output ***by_id; /* pointers into shown, sorted at first use */
} TensorFiles;

static int compare_ids(const void *left, const void *right) {
    const Output **a = *(const Output **const *)left, **b = *(const Output **const *)right;
    int order = strcmp((*a)->id, (*b)->id);
    return order ? order : (a > b) - (a < b);
}

static void free_index(void *files) {
    free(((TensorFiles *)files)->by_id);
}

/* The first tensor with this id, or count. Without memory for an index, it is sought one by one. */
static size_t find_id(TensorFiles *files, const char *id) {
    pthread_mutex_lock(&files->view->lock);
    if (!files->by_id && (files->by_id = calloc(files->count + 1, sizeof *files->by_id))) {
        for (size_t i = 0; i < files->count; i++)
            files->by_id[i] = &files->shown[i];
        qsort(files->by_id, files->count, sizeof *files->by_id, compare_ids);
    }
    const Output ***by_id = files->by_id;
    pthread_mutex_unlock(&files->view->lock);
    size_t low = 0;
    for (size_t high = by_id ? files->count : 0; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (strcmp((*by_id[middle])->id, id) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    size_t found = !by_id ? 0 : low < files->count ? (size_t)(by_id[low] - files->shown) : files->count;
    while (found < files->count && !string_equal(files->shown[found]->id, id))
        found = by_id ? files->count : found + 1;
    return found;
}

static void write_stem(TensorFiles *files, size_t index, char stem[NAME_MAX + 1]) {
    const char *id = files->shown[index]->id, *at = id;
    size_t length = 0;
    for (size_t step; *at && length + 4 <= LONGEST_STEM - 10; at += step) {
        step = *at == '/' || *at == '%' || (at == id && (*at == '.' || *at == '-')) ? 0 : utf8_printable(at);
        if (step)
            length = (size_t)((char *)mempcpy(stem + length, at, step) - stem);
        else
            length += (size_t)sprintf(stem + length, "%%%02X", (unsigned char)*at);
        step += !step;
    }
    stem[length] = '\0';
    if (*at || !*id || find_id(files, id) != index)
        snprintf(stem + length, NAME_MAX + 1 - length, "%s%zu", NUMBER_MARK, index);
}

static bool child(const Computed *self, uint64_t folder, uint64_t index, char name[NAME_MAX + 1], uint64_t *node) {
    if (folder || index >= self->node_count)
        return false;
    write_stem((TensorFiles *)self, index / 2, name);
    memcpy(name + strlen(name), index % 2 ? ".txt" : ".npy", sizeof ".txt");
    *node = index + 1;
    return true;
}

static bool lookup(const Computed *self, uint64_t folder, const char *name, uint64_t *node) {
    char stem[NAME_MAX + 1], canonical[NAME_MAX + 1];
    if (strlen(name) > NAME_MAX || !string_matches(name, "*.npy *.txt"))
        return false;
    snprintf(stem, sizeof stem, "%.*s", (int)(strlen(name) - strlen(".npy")), name);
    const char *mark = strstr(stem, NUMBER_MARK);
    int64_t index = 0;
    if (mark ? !string_to_count(mark + strlen(NUMBER_MARK), &index) : !string_unescape_percents(stem))
        return false;
    uint64_t tensor = mark ? min_u64((uint64_t)index, MAX_TENSORS) : find_id((TensorFiles *)self, stem);
    return child(self, folder, 2 * tensor + string_ends(name, ".txt"), canonical, node) &&
           string_equal(canonical, name);
}

/* A file of one tensor, for the length of one operation. */
typedef struct {
    Bytes bytes;
    const View *view;
    Output output;
    Mix mix; /* the output's, with the view's own weights */
} Inspected;

/* NumPy has no bfloat16. Its bits are the upper half of a float32's. */
static Error *read_widened(const Bytes *bytes, Reading *reading, uint64_t offset, size_t length, void *out) {
    const Inspected *inspected = (const Inspected *)bytes;
    uint16_t narrow[STEP_ELEMENTS * 4];
    uint32_t wide[COUNT_OF(narrow)];
    for (size_t done = 0, step; done < length; done += step) {
        uint64_t first = (offset + done) / 4, skipped = (offset + done) % 4;
        size_t count = min_u64(divide_up(skipped + length - done, 4), COUNT_OF(narrow));
        TRY(engine_compute(inspected->view->setting.engine, &inspected->mix, reading, NULL, first * 2, count * 2,
                           narrow));
        for (size_t i = 0; i < count; i++)
            wide[i] = (uint32_t)narrow[i] << 16;
        step = min_u64(length - done, count * 4 - skipped);
        memcpy((char *)out + done, (char *)wide + skipped, step);
    }
    return NULL;
}

static void build_npy(Inspected *inspected, VFile *file) {
    static const BytesOps widening = {.read = read_widened};
    const Mix *mix = &inspected->mix;
    const char *type = mix->dtype == DTYPE_BF16 ? "<f4" : dtype_info(mix->dtype)->numpy;
    Text header = {.arena = file->arena};
    /* A type that NumPy lacks is shown as its bytes. */
    bool keeps_shape = type || dtype_size(mix->dtype) == 1;
    uint64_t size = mix_size(mix, NULL);
    npy_add_header(&header, type ? type : "|u1", keeps_shape ? mix_shape(mix) : &size, keeps_shape ? mix_rank(mix) : 1);
    vfile_add_literal(file, header.data, header.length);
    inspected->bytes = (Bytes){&widening, 2 * mix_size(mix, NULL), inspected->output.id};
    if (mix->dtype == DTYPE_BF16)
        vfile_add_copy(file, &inspected->bytes, 0, inspected->bytes.size);
    else
        vfile_add_mix(file, mix, NULL);
}

static Error *decode_summary(void *context, Reading *reading, uint8_t *out, size_t size) {
    const Inspected *inspected = context;
    return summary_compute(inspected->view, &inspected->output, reading, (char *)out, size);
}

static void build_file(const Computed *self, uint64_t node, VFile *file) {
    const TensorFiles *files = (const TensorFiles *)self;
    Inspected *inspected = NEW(file->arena, Inspected);
    const Output *planned = files->shown[(node - 1) / 2];
    *inspected = (Inspected){.view = files->view,
                             .output = *planned,
                             .mix = reweighting_apply(&files->view->files.reweighting, planned->mix)};
    inspected->output.mix = &inspected->mix;
    if (node % 2) {
        build_npy(inspected, file);
        return;
    }
    DecodedBytes *summary = NEW(file->arena, DecodedBytes);
    CacheKey key = {files->view->files.cache_owner, UINT64_MAX, node};
    *summary = bytes_decoded(inspected->output.id, summary_size(files->view, &inspected->output), key, decode_summary,
                             inspected);
    vfile_add_copy(file, &summary->bytes, 0, summary->bytes.size);
}

static bool is_folder(const Computed *self, uint64_t node) {
    (void)self;
    return node == 0;
}

static uint64_t parent(const Computed *self, uint64_t node) {
    (void)self, (void)node;
    return 0;
}

const Computed *view_tensor_files(View *view) {
    TensorFiles *files = NEW(view->arena, TensorFiles);
    *files = (TensorFiles){.view = view, .shown = NEW_ARRAY(view->arena, const Output *, view->plan.outputs.count)};
    FOR_EACH (output, view->plan.outputs) {
        if ((*output)->mix)
            files->shown[files->count++] = *output;
    }
    files->computed = (Computed){2 * files->count, is_folder, parent, child, lookup, build_file};
    arena_defer(view->arena, free_index, files);
    return &files->computed;
}
