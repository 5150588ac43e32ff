#include "core/tree/tree.h"

static void add_extent(VFile *file, Extent extent) {
    if (!extent.length)
        return;
    if (!range_within(file->size, extent.length, MAX_FILE_BYTES - 1)) {
        file->size = MAX_FILE_BYTES;
        return;
    }
    extent.start = file->size;
    file->size += extent.length;
    VEC_PUSH(file->arena, &file->extents, extent);
}

void vfile_add_literal(VFile *file, const void *data, size_t length) {
    add_extent(file, (Extent){.length = length, .literal = arena_copy(file->arena, data, length)});
}

void vfile_add_shared(VFile *file, const void *data, size_t length) {
    add_extent(file, (Extent){.length = length, .literal = data});
}

void vfile_add_copy(VFile *file, const Bytes *bytes, uint64_t offset, uint64_t length) {
    add_extent(file, (Extent){.length = length, .bytes = bytes, .offset = offset});
}

void vfile_add_mix(VFile *file, const Mix *mix, const Box *box) {
    add_extent(file, (Extent){.length = mix_size(mix, box), .mix = mix, .box = box});
}

void vfile_add_file(VFile *file, const VFile *member) {
    uint64_t base = file->size;
    file->shows_checksums |= member->shows_checksums;
    FOR_EACH (sum, member->checksums) {
        LateChecksum moved = {base + sum->start, sum->length, {base + sum->places[0], base + sum->places[1]}};
        VEC_PUSH(file->arena, &file->checksums, moved);
    }
    FOR_EACH (extent, member->extents)
        add_extent(file, *extent);
    if (member->size >= MAX_FILE_BYTES)
        file->size = MAX_FILE_BYTES;
}
