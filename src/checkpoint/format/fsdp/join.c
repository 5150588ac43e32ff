/* Where each shard lies in the whole tensor. No data moves: the shards become its pieces. */
#include "checkpoint/format/fsdp/fsdp_private.h"

#include <string.h>

typedef struct {
    uint64_t sizes[MAX_MESH_AXES];
    unsigned cuts[MAX_MESH_AXES], cut_count; /* the axes that shard, in the order in which they cut */
} Mesh;

/* An axis cuts before the later ones, unless it is strided: FSDP cuts what tensor parallelism has already cut. */
static Error *order_cuts(const Spread *spread, Mesh *mesh) {
    for (unsigned axis = spread->axis_count; axis-- > 0;) {
        const Placement *placement = &spread->placements[axis];
        if (!placement->split_factor)
            continue;
        unsigned at = 0;
        WideInteger parts = 1;
        for (; at < mesh->cut_count && parts < placement->split_factor; at++) {
            if (spread->placements[mesh->cuts[at]].dimension == placement->dimension)
                parts *= mesh->sizes[mesh->cuts[at]];
        }
        if (parts != placement->split_factor)
            return error_new("its _StridedShard has a split_factor that no other dimension of its mesh explains");
        memmove(mesh->cuts + at + 1, mesh->cuts + at, (mesh->cut_count++ - at) * sizeof *mesh->cuts);
        mesh->cuts[at] = axis;
    }
    return NULL;
}

/* The private fields that hold a mesh's sizes change with each PyTorch, so the sizes come from the coordinates. */
static Error *measure_mesh(const Spread *spread, const Shards *shards, Mesh *mesh) {
    FOR_EACH (shard, *shards) {
        for (unsigned axis = 0; axis < spread->axis_count; axis++) {
            if (shard->place[axis] >= shards->count)
                return error_new("%s lies outside a mesh of %zu ranks", shard->file_name, shards->count);
            mesh->sizes[axis] = max_u64(mesh->sizes[axis], shard->place[axis] + 1);
        }
    }
    return order_cuts(spread, mesh);
}

/* As torch.chunk cuts: parts of ceil(length / n), of which the last are short or empty. */
static Box box_on_mesh(Arena *arena, const Spread *spread, const Mesh *mesh, const uint64_t *coordinates) {
    uint64_t *start = NEW_ARRAY(arena, uint64_t, spread->rank);
    uint64_t *extent = arena_copy(arena, spread->shape, spread->rank * sizeof *extent);
    for (unsigned i = 0; i < mesh->cut_count; i++) {
        unsigned axis = mesh->cuts[i], dimension = spread->placements[axis].dimension;
        uint64_t length = extent[dimension], part = divide_up(length, mesh->sizes[axis]);
        uint64_t skipped = min_u64(part * coordinates[axis], length);
        start[dimension] += skipped;
        extent[dimension] = min_u64(part, length - skipped);
    }
    return (Box){start, extent};
}

static Error *check_fit(Arena *arena, const Spread *spread, const Shard *shard, Box box) {
    const Tensor *local = shard->local;
    uint64_t size = 0;
    TRY(shape_size(spread->dtype, box.extent, spread->rank, &size));
    /* An empty shard may have any shape. */
    if ((!size && !local->size) || tensor_same_shape(local, &(Tensor){.rank = spread->rank, .shape = box.extent}))
        return NULL;
    return error_new("%s holds %s of it, but its place on the mesh gives it %s", shard->file_name,
                     shape_to_string(arena, local->shape, local->rank),
                     shape_to_string(arena, box.extent, spread->rank));
}

Error *fsdp_join(Arena *arena, const Spread *spread, const Shards *shards, const Tensor **tensor) {
    AUTO(arena) Arena *scratch = arena_new();
    Mesh mesh = {0};
    if (spread->kind == SPREAD_MESH)
        TRY(measure_mesh(spread, shards, &mesh));
    VEC(Piece) pieces = {0};
    Map taken = {0};
    FOR_EACH (shard, *shards) {
        Box box = spread->kind == SPREAD_BOXES ? (Box){shard->place, shard->local->shape}
                                               : box_on_mesh(scratch, spread, &mesh, shard->place);
        TRY(check_fit(scratch, spread, shard, box));
        if (!shard->local->size)
            continue;
        /* Of replicas, the lowest rank's is read. */
        const Tensor *twin = map_put_bytes(scratch, &taken, box.start, spread->rank * sizeof *box.start, shard->local);
        if (twin && tensor_same_shape(twin, shard->local))
            continue;
        Piece piece = shard->local->pieces[0];
        piece.box = box;
        VEC_PUSH(scratch, &pieces, piece);
    }
    return tensor_from_pieces(arena, spread->dtype, spread->shape, spread->rank, pieces.items, pieces.count, tensor);
}
