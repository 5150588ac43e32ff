/* A view of a distributed checkpoint: a layout, which it shares with views that differ only in their weights, and its
 * own mixes. A data file's extents are made when it is first used. */
#include "checkpoint/format/dcp/dcp_private.h"

#include <string.h>

enum { EXTENTS_OF_ROW = 3 };

/* All that a layout takes from a job. */
static Text layout_key(Arena *arena, const WriteJob *job) {
    Text key = {.arena = arena};
    text_format(&key, "%d%d", job->is_native, job->hide_train_state);
    for (size_t i = 0; i < job->output_count; i++) {
        const Output *output = job->outputs[i];
        const Mix *mix = output->mix;
        text_format(&key, "/%d,%d,%d", output->is_added, output->fate == FATE_DROPPED, mix ? (int)mix->dtype : 0);
        if (job->is_native && !output->is_added) {
            text_append(&key, output->entry->origin, sizeof(size_t));
        } else if (mix) {
            const char *root = output->root ? output->root : "";
            text_append(&key, root, strlen(root) + 1);
            text_append(&key, output->name, strlen(output->name) + 1);
            text_add(&key, shape_to_string(arena, mix_shape(mix), mix_rank(mix)));
        }
    }
    return key;
}

static void release_layout(void *object) {
    DcpLayout *layout = object;
    DcpFolder *folder = layout->folder;
    pthread_mutex_lock(&folder->lock);
    bool is_unused = --layout->users == 0;
    for (DcpLayout **link = &folder->layouts; is_unused && *link; link = &(*link)->next) {
        if (*link == layout) {
            *link = layout->next;
            break;
        }
    }
    pthread_mutex_unlock(&folder->lock);
    if (is_unused)
        arena_free(layout->arena);
}

static DcpLayout *take_layout(DcpFolder *folder, const Text *key) {
    pthread_mutex_lock(&folder->lock);
    DcpLayout *layout = folder->layouts;
    while (layout && (layout->key.length != key->length || memcmp(layout->key.data, key->data, key->length) != 0))
        layout = layout->next;
    if (layout)
        layout->users++;
    pthread_mutex_unlock(&folder->lock);
    return layout;
}

/* The view holds it from then on. */
static Error *find_layout(const WriteJob *job, const DcpLayout **found) {
    DcpFolder *folder = job->model->detail;
    AUTO(arena) Arena *arena = arena_new();
    Text key = layout_key(arena, job);
    DcpLayout *layout = take_layout(folder, &key);
    if (layout) {
        arena_defer(job->arena, release_layout, layout);
        *found = layout;
        return NULL;
    }
    *found = layout = NEW(arena, DcpLayout);
    *layout = (DcpLayout){.arena = STEAL(arena), .key = key, .folder = folder, .users = 1};
    arena_defer(job->arena, release_layout, layout);
    /* Other views will not read .metadata, so they would not notice that it had changed. */
    TRY(reading_finish(job->reading, dcp_lay_out(job, layout)));
    pthread_mutex_lock(&folder->lock);
    layout->next = folder->layouts;
    folder->layouts = layout;
    pthread_mutex_unlock(&folder->lock);
    return NULL;
}

typedef struct {
    const DcpFile *file;
    const Mix *const *mixes; /* by output */
} Filling;

static void fill_file(const void *context, VFile *out) {
    const Filling *filling = context;
    FOR_EACH (row, filling->file->rows) {
        const DcpEnvelope *envelope = row->envelope;
        if (!envelope) {
            vfile_add_copy(out, filling->file->template_file, row->offset, row->length);
            continue;
        }
        vfile_add_shared(out, envelope->head.data, envelope->head.length);
        vfile_add_mix(out, filling->mixes[row->output], row->box.extent ? &row->box : NULL);
        vfile_add_shared(out, envelope->tail.data, envelope->tail.length);
    }
}

static Error *add_files(const WriteJob *job, const DcpLayout *layout, Tree *tree, const char *folder) {
    AUTO(arena) Arena *scratch = arena_new();
    const Mix **mixes = NEW_ARRAY(job->arena, const Mix *, job->output_count);
    for (size_t i = 0; i < job->output_count; i++)
        mixes[i] = job->outputs[i]->mix;
    size_t rows = 0, capacity = 0;
    FOR_EACH (file, layout->files)
        rows += (*file)->rows.count;
    /* It takes no memory until it is written to. */
    Extent *room = arena_reserve(job->arena, NULL, &capacity, EXTENTS_OF_ROW * rows, sizeof *room);
    FOR_EACH (each, layout->files) {
        const DcpFile *file = *each;
        VFile planned = {.size = file->size,
                         .extents = {room, 0, EXTENTS_OF_ROW * file->rows.count},
                         .checksums = {file->checksums.items, file->checksums.count, file->checksums.count}};
        room += planned.extents.capacity;
        Filling filling = {file, mixes};
        TRY(tree_add_deferred(tree, path_join(scratch, folder, file->name), &planned, fill_file,
                              arena_copy(job->arena, &filling, sizeof filling)));
    }
    VFile metadata = {.arena = job->arena};
    vfile_add_shared(&metadata, layout->metadata.data, layout->metadata.length);
    return tree_add_file(tree, path_join(scratch, folder, DCP_METADATA), &metadata);
}

Error *dcp_write_folder(const WriteJob *job, Tree *tree, const char *folder) {
    for (size_t i = 0; i < job->output_count; i++) {
        if (job->outputs[i]->fate != FATE_DROPPED)
            job->outputs[i]->file = *folder ? folder : ".";
    }
    const DcpLayout *layout = NULL;
    TRY(find_layout(job, &layout));
    return add_files(job, layout, tree, folder);
}
