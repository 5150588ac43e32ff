#include "core/base/map.h"
#include "core/tree/nodes.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#define FIRST_COMPUTED (1ULL << 32)

typedef struct {
    VFile *file;
    FileFiller fill;
    const void *context;
    atomic_bool is_filled;
    pthread_mutex_t lock;
} Deferred;

typedef struct Item Item;
struct Item {
    Node node, parent;
    const char *name;
    const VFile *file; /* NULL for a folder */
    Deferred *deferred;
    const char *link; /* its target, which is also its file's text */
    Map by_name;
    VEC(Item *) listed;
    const Computed *computed;
    Node computed_base; /* its computed node n is base + n */
};

struct Tree {
    Arena *arena;
    VEC(Item *) items;
    VEC(Item *) computed_folders;
    Node last_computed;
};

static Item *add_item(Tree *tree, Item *parent, const char *name, size_t length) {
    Item *item = NEW(tree->arena, Item);
    *item = (Item){.node = tree->items.count, .name = arena_substring(tree->arena, name, length)};
    VEC_PUSH(tree->arena, &tree->items, item);
    if (parent) {
        item->parent = parent->node;
        map_put(tree->arena, &parent->by_name, item->name, item);
        VEC_PUSH(tree->arena, &parent->listed, item);
    }
    return item;
}

Tree *tree_new(Arena *arena) {
    Tree *tree = NEW(arena, Tree);
    *tree = (Tree){.arena = arena, .last_computed = FIRST_COMPUTED};
    add_item(tree, NULL, "", 0);
    return tree;
}

static Item *find_item(const Tree *tree, const char *path) {
    Item *item = tree->items.items[ROOT_NODE];
    for (size_t length; item && *path; path += length + (path[length] == '/')) {
        length = strcspn(path, "/");
        item = map_get_bytes(&item->by_name, path, length);
    }
    return item;
}

static Error *taken_error(const char *path) {
    return error_new("the view would hold two things named \"%s\"", path);
}

static Error *make_item(Tree *tree, const char *path, Item **made) {
    *made = tree->items.items[ROOT_NODE];
    if (*path)
        TRY(path_check_inner(path));
    for (const char *name = path; *name;) {
        size_t length = strcspn(name, "/");
        if (length > NAME_MAX || (size_t)(name - path) + length >= PATH_MAX)
            return error_new("the file name \"%s\" is too long", path);
        Item *parent = *made;
        *made = map_get_bytes(&parent->by_name, name, length);
        if (!*made)
            *made = add_item(tree, parent, name, length);
        Node twin;
        if ((*made)->file || (parent->computed && parent->computed->lookup(parent->computed, 0, (*made)->name, &twin)))
            return taken_error(path);
        name += length + (name[length] == '/');
    }
    return NULL;
}

Error *tree_add_file(Tree *tree, const char *path, const VFile *file) {
    if (file->size >= MAX_FILE_BYTES)
        return error_new("%s would be over the limit of 1 EiB", path);
    if (tree_has(tree, path))
        return taken_error(path);
    Item *item;
    TRY(make_item(tree, path, &item));
    item->file = arena_copy(tree->arena, file, sizeof *file);
    return NULL;
}

Error *tree_add_text(Tree *tree, const char *path, const char *text, size_t length) {
    VFile file = {.arena = tree->arena};
    vfile_add_literal(&file, text, length);
    return tree_add_file(tree, path, &file);
}

Error *tree_add_copy(Tree *tree, const char *path, const Bytes *bytes) {
    VFile file = {.arena = tree->arena};
    vfile_add_copy(&file, bytes, 0, bytes->size);
    return tree_add_file(tree, path, &file);
}

Error *tree_add_deferred(Tree *tree, const char *path, const VFile *planned, FileFiller fill, const void *context) {
    TRY(tree_add_file(tree, path, planned));
    Item *item = find_item(tree, path);
    item->deferred = NEW(tree->arena, Deferred);
    *item->deferred = (Deferred){(VFile *)item->file, fill, context, false, PTHREAD_MUTEX_INITIALIZER};
    return NULL;
}

static void fill_once(Deferred *deferred) {
    if (atomic_load(&deferred->is_filled))
        return;
    pthread_mutex_lock(&deferred->lock);
    if (!atomic_load(&deferred->is_filled)) {
        VFile filled = {.extents = {deferred->file->extents.items, 0, deferred->file->extents.capacity}};
        deferred->fill(deferred->context, &filled);
        deferred->file->extents.count = filled.extents.count;
        atomic_store(&deferred->is_filled, true);
    }
    pthread_mutex_unlock(&deferred->lock);
}

Error *tree_add_links(Tree *tree, const char *folder, const char *except) {
    if (tree_has(tree, folder))
        return taken_error(folder);
    AUTO(arena) Arena *scratch = arena_new();
    const Item *top = tree->items.items[ROOT_NODE];
    for (size_t i = 0, count = top->listed.count; i < count; i++) {
        const char *name = top->listed.items[i]->name, *path = path_join(scratch, folder, name);
        if (string_equal(name, except))
            continue;
        const char *target = path_join(tree->arena, "..", name);
        TRY(tree_add_text(tree, path, target, strlen(target)));
        find_item(tree, path)->link = target;
    }
    return NULL;
}

Error *tree_add_computed(Tree *tree, const char *folder, const Computed *computed) {
    Item *item;
    TRY(make_item(tree, folder, &item));
    if (item->computed)
        return taken_error(folder);
    if (!range_within(tree->last_computed, computed->node_count, (1ULL << NODE_BITS) - 2))
        return error_new("the view would hold more than the limit of 10^12 files");
    item->computed = computed;
    item->computed_base = tree->last_computed;
    tree->last_computed += computed->node_count;
    VEC_PUSH(tree->arena, &tree->computed_folders, item);
    return NULL;
}

bool tree_has(const Tree *tree, const char *path) {
    return find_item(tree, path);
}

Node tree_node(const Tree *tree, const char *path) {
    return find_item(tree, path)->node;
}

void tree_unlist(Tree *tree, const char *path) {
    const Item *item = find_item(tree, path);
    Item *parent = tree->items.items[item->parent];
    size_t kept = 0;
    FOR_EACH (child, parent->listed) {
        if (*child != item)
            parent->listed.items[kept++] = *child;
    }
    parent->listed.count = kept;
}

uint64_t tree_size(const Tree *tree) {
    uint64_t size = 0;
    FOR_EACH (item, tree->items)
        size = min_u64(size + ((*item)->file ? (*item)->file->size : 0), MAX_FILE_BYTES);
    return size;
}

static void copy_listed(Tree *tree, Item *folder, const Item *from) {
    FOR_EACH (each, from->listed) {
        const Item *original = *each;
        Item *item = add_item(tree, folder, original->name, strlen(original->name));
        item->file = original->file;
        item->deferred = original->deferred;
        item->link = original->link;
        copy_listed(tree, item, original);
    }
}

void tree_copy_listed(Tree *tree, const Tree *from) {
    copy_listed(tree, tree->items.items[ROOT_NODE], from->items.items[ROOT_NODE]);
}

bool tree_is_computed(const Tree *tree, Node node) {
    return node >= FIRST_COMPUTED || tree->items.items[node]->computed;
}

bool tree_holds(const Tree *tree, Node node) {
    return node < tree->items.count || (node > FIRST_COMPUTED && node <= tree->last_computed);
}

/* The item that is the node, or whose computed contents hold it as number *inner. */
static const Item *resolve(const Tree *tree, Node node, uint64_t *inner) {
    *inner = 0;
    if (node < FIRST_COMPUTED)
        return tree->items.items[node];
    size_t low = 0;
    for (size_t high = tree->computed_folders.count; high - low > 1;) {
        size_t middle = low + (high - low) / 2;
        if (tree->computed_folders.items[middle]->computed_base < node)
            low = middle;
        else
            high = middle;
    }
    const Item *item = tree->computed_folders.items[low];
    *inner = node - item->computed_base;
    return item;
}

bool tree_is_folder(const Tree *tree, Node node) {
    uint64_t inner;
    const Item *item = resolve(tree, node, &inner);
    return inner ? item->computed->is_folder(item->computed, inner) : !item->file;
}

const char *tree_link(const Tree *tree, Node node) {
    return node < FIRST_COMPUTED ? tree->items.items[node]->link : NULL;
}

Node tree_parent(const Tree *tree, Node node) {
    uint64_t inner;
    const Item *item = resolve(tree, node, &inner);
    if (!inner)
        return item->parent;
    uint64_t parent = item->computed->parent(item->computed, inner);
    return parent ? item->computed_base + parent : item->node;
}

bool tree_lookup(const Tree *tree, Node folder, const char *name, Node *node) {
    uint64_t inner;
    const Item *item = resolve(tree, folder, &inner), *child = inner ? NULL : map_get(&item->by_name, name);
    if (child) {
        *node = child->node;
        return true;
    }
    if (!item->computed || !tree_is_folder(tree, folder) || !item->computed->lookup(item->computed, inner, name, node))
        return false;
    *node += item->computed_base;
    return true;
}

bool tree_child(const Tree *tree, Node folder, uint64_t index, char name[NAME_MAX + 1], Node *node) {
    uint64_t inner;
    const Item *item = resolve(tree, folder, &inner);
    size_t ordinary = inner ? 0 : item->listed.count;
    if (index < ordinary) {
        snprintf(name, NAME_MAX + 1, "%s", item->listed.items[index]->name);
        *node = item->listed.items[index]->node;
        return true;
    }
    if (!item->computed || !tree_is_folder(tree, folder) ||
        !item->computed->child(item->computed, inner, index - ordinary, name, node))
        return false;
    *node += item->computed_base;
    return true;
}

const VFile *tree_file(const Tree *tree, Node node, Arena *arena) {
    uint64_t inner;
    const Item *item = resolve(tree, node, &inner);
    if (!inner && item->deferred)
        fill_once(item->deferred);
    if (!inner)
        return item->file;
    VFile *file = NEW(arena, VFile);
    file->arena = arena;
    item->computed->file(item->computed, inner, file);
    return file;
}

static Error *walk_folder(const Tree *tree, Arena *arena, Node folder, const char *path, TreeVisitor visit,
                          void *context) {
    char name[NAME_MAX + 1];
    Node node;
    for (uint64_t index = 0; tree_child(tree, folder, index, name, &node); index++) {
        const char *child_path = path_join(arena, path, name);
        bool is_folder = tree_is_folder(tree, node);
        TRY(visit(context, child_path, is_folder ? NULL : tree_file(tree, node, arena)));
        if (is_folder)
            TRY(walk_folder(tree, arena, node, child_path, visit, context));
    }
    return NULL;
}

Error *tree_walk(const Tree *tree, Arena *arena, TreeVisitor visit, void *context) {
    return walk_folder(tree, arena, ROOT_NODE, "", visit, context);
}
