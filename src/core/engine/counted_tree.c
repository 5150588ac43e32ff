#include "core/engine/engine_private.h"

CountedTree counted_tree(Engine *engine, Arena *arena) {
    return (CountedTree){
        .references = 1, .arena = arena, .engine = engine, .cache_owner = cache_new_owner(engine->cache)};
}

CountedTree *counted_tree_retain(CountedTree *files) {
    atomic_fetch_add(&files->references, 1);
    return files;
}

void counted_tree_release(CountedTree *files) {
    if (files && atomic_fetch_sub(&files->references, 1) == 1) {
        checksums_free(files->checksums);
        arena_free(files->arena);
    }
}

size_t counted_tree_readers(const CountedTree *files) {
    return max_u64(files->engine->thread_count, files->is_remote ? REMOTE_READERS : 1);
}
