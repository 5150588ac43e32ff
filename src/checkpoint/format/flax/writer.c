/* Lays the outputs over the template's tree, or nests them by the dots in their names, and packs the result. */
#include "checkpoint/format/flax/flax_private.h"
#include "core/base/map.h"

#include <inttypes.h>
#include <msgpack/pack.h>
#include <stdlib.h>
#include <string.h>

/* flax's own limit for one extension. */
#define CHUNK_BYTES GIB

typedef struct Shown {
    const char *key;
    const FlaxNode *node; /* the template's, or NULL */
    const Output *output;
    bool is_none; /* in the place of what was dropped from a list */
    VEC(struct Shown *) children;
    Map by_key;
} Shown;

typedef struct {
    Arena *scratch;
    const WriteJob *job;
    Map outputs; /* by the address of their node */
    Text pending;
    msgpack_packer packer; /* writes to pending */
    VFile *out;
} Writer;

static int append_packed(void *text, const char *data, size_t length) {
    text_append(text, data, length);
    return 0;
}

static VFile *flushed(Writer *writer) {
    vfile_add_literal(writer->out, text_string(&writer->pending), writer->pending.length);
    writer->pending.length = 0;
    return writer->out;
}

static void pack_string(msgpack_packer *packer, const char *string) {
    msgpack_pack_str(packer, strlen(string));
    msgpack_pack_str_body(packer, string, strlen(string));
}

static Shown *add_child(Writer *writer, Shown *parent, Shown child) {
    Shown *added = arena_copy(writer->scratch, &child, sizeof child);
    VEC_PUSH(writer->scratch, &parent->children, added);
    map_put(writer->scratch, &parent->by_key, child.key, added);
    return added;
}

/* False if it held arrays, and all were dropped. An empty map that was empty before is a state of optax. */
static bool copy_template(Writer *writer, Shown *shown) {
    if (shown->node->is_entry) {
        shown->output = map_get_bytes(&writer->outputs, (const void *)&shown->node, sizeof(void *));
        return shown->output != NULL;
    }
    FOR_EACH (node, shown->node->children) {
        Shown child = {.key = (*node)->key, .node = *node};
        if (copy_template(writer, &child))
            add_child(writer, shown, child);
        else if (shown->node->packed.kind == PACKED_LIST)
            add_child(writer, shown, (Shown){.key = child.key, .is_none = true});
    }
    return shown->children.count || !shown->node->children.count;
}

static bool can_nest(const Shown *shown) {
    return !shown->output && !shown->is_none && (!shown->node || shown->node->packed.kind == PACKED_MAP);
}

static Error *insert(Writer *writer, Shown *parent, const Output *output) {
    const char *name = output_stored_name(writer->job, output);
    char *rest = arena_string(writer->scratch, name);
    if (!output->mix || !dtype_size(output->mix->dtype) || strlen(name) > MAX_NESTING)
        return error_new("flax cannot hold \"%s\"\nLeave it out with --drop, or choose another --format", name);
    for (const char *key; (key = strsep(&rest, "."));) {
        Shown *child = map_get(&parent->by_key, key);
        if (!can_nest(parent) || (child && !rest))
            return error_new("\"%s\" would be both an array and a dict\nChoose another --format", name);
        parent = child ? child : add_child(writer, parent, (Shown){.key = key, .output = rest ? NULL : output});
    }
    return NULL;
}

/* A chunk may end in the middle of a row, so it takes several boxes. */
static void add_elements(VFile *out, const Mix *mix, uint64_t first, uint64_t end) {
    unsigned rank = mix_rank(mix);
    const uint64_t *shape = mix_shape(mix);
    while (first < end) {
        uint64_t *start = NEW_ARRAY(out->arena, uint64_t, rank), *extent = NEW_ARRAY(out->arena, uint64_t, rank);
        uint64_t stride = 1, taken = 1;
        for (unsigned axis = rank; axis-- > 0; stride *= shape[axis]) {
            start[axis] = first / stride % shape[axis];
            bool are_rows_whole = taken == stride;
            extent[axis] = are_rows_whole ? min_u64(shape[axis] - start[axis], (end - first) / stride) : 1;
            taken *= extent[axis];
        }
        vfile_add_mix(out, mix, arena_copy(out->arena, &(Box){start, extent}, sizeof(Box)));
        first += taken;
    }
}

static void pack_array_header(Writer *writer, int extension, DType dtype, const uint64_t *shape, unsigned rank,
                              uint64_t size) {
    Text inner = {.arena = writer->scratch};
    msgpack_packer packer = {&inner, append_packed};
    msgpack_pack_array(&packer, 3);
    msgpack_pack_array(&packer, rank);
    for (unsigned axis = 0; axis < rank; axis++)
        msgpack_pack_uint64(&packer, shape[axis]);
    pack_string(&packer, dtype_info(dtype)->name);
    msgpack_pack_bin(&packer, size);
    msgpack_pack_ext(&writer->packer, inner.length + size, (int8_t)extension);
    text_append(&writer->pending, inner.data, inner.length);
}

static void pack_chunked(Writer *writer, const Mix *mix, uint64_t count, uint64_t chunk) {
    msgpack_packer *packer = &writer->packer;
    msgpack_pack_map(packer, 3);
    pack_string(packer, CHUNKED_MARK);
    msgpack_pack_true(packer);
    pack_string(packer, "shape");
    msgpack_pack_map(packer, mix_rank(mix));
    for (unsigned axis = 0; axis < mix_rank(mix); axis++) {
        pack_string(packer, arena_format(writer->scratch, "%u", axis));
        msgpack_pack_uint64(packer, mix_shape(mix)[axis]);
    }
    pack_string(packer, "chunks");
    msgpack_pack_map(packer, divide_up(count, chunk));
    for (uint64_t first = 0; first < count; first += chunk) {
        uint64_t length = min_u64(chunk, count - first);
        pack_string(packer, arena_format(writer->scratch, "%" PRIu64, first / chunk));
        pack_array_header(writer, EXTENSION_ARRAY, mix->dtype, &length, 1, length * dtype_size(mix->dtype));
        add_elements(flushed(writer), mix, first, first + length);
    }
}

static void pack_mix(Writer *writer, const Mix *mix, const FlaxNode *like) {
    uint64_t size = mix_size(mix, NULL), count = size / dtype_size(mix->dtype);
    uint64_t chunk = CHUNK_BYTES / dtype_size(mix->dtype);
    if (like && like->chunk_elements)
        chunk = min_u64(chunk, max_u64(like->chunk_elements, count / MAX_TENSORS));
    if (count > chunk) {
        pack_chunked(writer, mix, count, chunk);
        return;
    }
    int extension = like && like->packed.kind == PACKED_EXTENSION ? like->packed.extension : EXTENSION_ARRAY;
    pack_array_header(writer, extension, mix->dtype, mix_shape(mix), mix_rank(mix), size);
    vfile_add_mix(flushed(writer), mix, NULL);
}

static void pack(Writer *writer, const Shown *shown) {
    const FlaxNode *node = shown->node;
    bool is_list = node && node->packed.kind == PACKED_LIST;
    if (shown->is_none) {
        msgpack_pack_nil(&writer->packer);
    } else if (shown->output && shown->output->mix) {
        pack_mix(writer, shown->output->mix, node);
    } else if (!is_list && !can_nest(shown)) {
        vfile_add_copy(flushed(writer), writer->job->template_file->bytes, node->packed.start,
                       node->end - node->packed.start);
    } else {
        (is_list ? msgpack_pack_array : msgpack_pack_map)(&writer->packer, shown->children.count);
    }
    FOR_EACH (child, shown->children) {
        if ((*child)->node && (*child)->node->has_number_key)
            msgpack_pack_uint64(&writer->packer, strtoull((*child)->key, NULL, 10));
        else if (!is_list)
            pack_string(&writer->packer, (*child)->key);
        pack(writer, *child);
    }
}

Error *flax_write_file(const WriteJob *job, VFile *out) {
    if (job->shard_size)
        return error_usage("the option shard-size does not apply to flax");
    AUTO(arena) Arena *scratch = arena_new();
    Writer writer = {.scratch = scratch, .job = job, .pending = {.arena = scratch}, .out = out};
    writer.packer = (msgpack_packer){&writer.pending, append_packed};
    Shown top = {.node = job->is_native ? job->template_file->detail : NULL};
    for (size_t i = 0; top.node && i < job->output_count; i++) {
        const Output *output = job->outputs[i];
        if (!output->is_added && output->fate != FATE_DROPPED)
            map_put_bytes(scratch, &writer.outputs, (const void *)&output->entry->origin, sizeof(void *), output);
    }
    if (top.node)
        copy_template(&writer, &top);
    for (size_t i = 0; i < job->output_count; i++) {
        if (!top.node || job->outputs[i]->is_added)
            TRY(insert(&writer, &top, job->outputs[i]));
    }
    pack(&writer, &top);
    flushed(&writer);
    return NULL;
}
