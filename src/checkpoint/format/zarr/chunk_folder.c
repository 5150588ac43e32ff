/* The chunk files of a view, computed from their numbers.
 *
 * Names such as "0.1" make one level of files; names such as "0/1" make a level for each axis. Nodes are numbered level
 * by level, and within a level in C order. */
#include "checkpoint/format/zarr/zarr_private.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

typedef struct {
    Computed computed;
    const ZarrArray *array;
    const Mix *mix;
    uint64_t *counts; /* of chunks along each axis */
    bool is_nested;
    unsigned levels;
    uint64_t *first; /* each level's first node, from the folder itself at level 0 to one level past the files */
} ChunkFolder;

static unsigned level_of(const ChunkFolder *chunks, uint64_t node) {
    unsigned level = 0;
    while (level < chunks->levels && node >= chunks->first[level + 1])
        level++;
    return level;
}

static uint64_t children_at(const ChunkFolder *chunks, unsigned level) {
    if (level == chunks->levels)
        return 0;
    return chunks->is_nested ? chunks->counts[level] : chunks->computed.node_count;
}

static void position_of(const ChunkFolder *chunks, uint64_t number, uint64_t *position) {
    for (unsigned axis = chunks->array->rank; axis-- > 0; number /= chunks->counts[axis])
        position[axis] = number % chunks->counts[axis];
}

static bool chunks_is_folder(const Computed *self, uint64_t node) {
    const ChunkFolder *chunks = (const ChunkFolder *)self;
    return level_of(chunks, node) < chunks->levels;
}

static uint64_t chunks_parent(const Computed *self, uint64_t node) {
    const ChunkFolder *chunks = (const ChunkFolder *)self;
    unsigned level = level_of(chunks, node);
    return level <= 1 ? 0 : chunks->first[level - 1] + (node - chunks->first[level]) / chunks->counts[level - 1];
}

static bool chunks_child(const Computed *self, uint64_t folder, uint64_t index, char name[NAME_MAX + 1],
                         uint64_t *node) {
    const ChunkFolder *chunks = (const ChunkFolder *)self;
    unsigned level = level_of(chunks, folder);
    uint64_t count = children_at(chunks, level), position[MAX_RANK];
    if (index >= count)
        return false;
    *node = chunks->first[level + 1] + (folder - chunks->first[level]) * count + index;
    if (chunks->is_nested)
        return snprintf(name, NAME_MAX + 1, "%" PRIu64, index) > 0;
    char key[ZARR_KEY_BYTES];
    position_of(chunks, index, position);
    zarr_chunk_key(chunks->array->keys, position, chunks->array->rank, key);
    return snprintf(name, NAME_MAX + 1, "%s", key) <= NAME_MAX;
}

static uint64_t next_number(const char **text) {
    uint64_t number = 0;
    *text += strcspn(*text, "0123456789");
    for (; **text >= '0' && **text <= '9'; (*text)++)
        number = number * 10 + (uint64_t)(**text - '0');
    return number;
}

/* Reads the numbers loosely, and accepts the name only if it is that child's own. */
static bool chunks_lookup(const Computed *self, uint64_t folder, const char *name, uint64_t *node) {
    const ChunkFolder *chunks = (const ChunkFolder *)self;
    const char *rest = name;
    uint64_t index = next_number(&rest);
    for (unsigned axis = 1; !chunks->is_nested && axis < chunks->array->rank; axis++)
        index = index * chunks->counts[axis] + next_number(&rest);
    char own[NAME_MAX + 1];
    return chunks_child(self, folder, index, own, node) && string_equal(own, name);
}

static void chunks_file(const Computed *self, uint64_t node, VFile *file) {
    const ChunkFolder *chunks = (const ChunkFolder *)self;
    const ZarrArray *array = chunks->array;
    uint64_t *start = NEW_ARRAY(file->arena, uint64_t, array->rank);
    position_of(chunks, node - chunks->first[chunks->levels], start);
    for (unsigned axis = 0; axis < array->rank; axis++)
        start[axis] *= array->chunk_shape[axis];
    Box *box = NEW(file->arena, Box);
    *box = (Box){start, array->chunk_shape};
    vfile_add_mix(file, chunks->mix, box);
}

/* The counts multiply to no more than the tensor's size, but with many levels their sum can overflow. */
static bool number_nodes(Arena *arena, ChunkFolder *chunks) {
    uint64_t width = 1;
    chunks->first = NEW_ARRAY(arena, uint64_t, chunks->levels + 2);
    chunks->first[1] = 1;
    for (unsigned axis = 0; axis < chunks->array->rank; axis++) {
        width *= chunks->counts[axis];
        if (chunks->is_nested && !checked_add(chunks->first[axis + 1], width, &chunks->first[axis + 2]))
            return false;
    }
    if (!chunks->is_nested)
        chunks->first[2] = 1 + width;
    chunks->computed.node_count = chunks->first[chunks->levels + 1] - 1;
    return true;
}

Error *zarr_add_chunks(Arena *arena, Tree *tree, const char *folder, const ZarrArray *array, const Mix *mix) {
    if (mix_size(mix, NULL) == 0)
        return NULL;
    ChunkFolder *chunks = NEW(arena, ChunkFolder);
    chunks->computed = (Computed){0, chunks_is_folder, chunks_parent, chunks_child, chunks_lookup, chunks_file};
    chunks->array = array;
    chunks->mix = mix;
    chunks->is_nested = array->rank > 0 && array->keys.separator == '/';
    chunks->levels = chunks->is_nested ? array->rank : 1;
    chunks->counts = NEW_ARRAY(arena, uint64_t, array->rank);
    for (unsigned axis = 0; axis < array->rank; axis++)
        chunks->counts[axis] = divide_up(array->shape[axis], array->chunk_shape[axis]);
    if (!number_nodes(arena, chunks))
        return error_new("it has too many chunks");
    if (chunks->is_nested && array->keys.has_prefix)
        folder = path_join(arena, folder, "c");
    return tree_add_computed(tree, folder, &chunks->computed);
}
