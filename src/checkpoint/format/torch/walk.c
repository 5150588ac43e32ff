/* Names the tensors of a graph by the paths that lead to them. A node that is shared is followed along every path, as
 * state_dict() follows a shared module, unless it is known to hold no tensor or lies on a cycle. */
#include "checkpoint/format/torch/torch_private.h"

#include <inttypes.h>
#include <string.h>

/* Sharing lets a small pickle have more paths than could ever be listed. */
#define MAX_STEPS 100000000
#define MAX_WALK_BYTES (256 * MIB)

typedef struct {
    enum { VISIT_FINISHED, VISIT_OPEN, VISIT_BARREN, VISIT_CYCLIC } state;
    /* A cycle is followed once under each top-level key, so that no key hides the weights of another. */
    size_t branch;
} Visit;

typedef struct {
    Arena *arena, *scratch;
    TorchFile *file;
    Model *model;
    WeightFile *weights;
    VEC(Entry) found;
    Map visits;
    Text name;
    const char *top; /* made when the first tensor under it is found */
    size_t top_length, branch, cycles_cut;
    uint64_t steps, bytes;
    unsigned depth, nesting, optimisers, transients;
    const Pickle *unsaved_buffers; /* their names, while a module's buffers are walked */
    bool is_flat;                  /* the root is a module, so its first keys are not candidates for a root */
} Walk;

static Error *charge(Walk *walk, uint64_t steps, uint64_t bytes) {
    walk->steps += steps;
    walk->bytes += bytes;
    if (walk->steps > MAX_STEPS || walk->bytes > MAX_WALK_BYTES)
        return error_new("its objects have so many or such long paths that naming its tensors passes the limit");
    return NULL;
}

/* What the path so far says of whatever lies at its end. */
static Entry entry_here(Walk *walk) {
    bool is_nested = walk->nesting > 1 && !walk->is_flat;
    if (is_nested && !walk->top)
        walk->top = arena_substring(walk->arena, walk->name.data, walk->top_length);
    return (Entry){.name = walk->nesting ? arena_substring(walk->arena, walk->name.data, walk->name.length) : "tensor",
                   .top = is_nested ? walk->top : NULL,
                   .is_train_state = walk->optimisers > 0,
                   .is_transient = walk->transients > 0,
                   .file = walk->weights};
}

static Error *add_tensor(Walk *walk, Place *place) {
    if (walk->found.count == MAX_TENSORS)
        return error_new("it holds more than the limit of %d tensors", MAX_TENSORS);
    TRY(charge(walk, 0, walk->name.length + sizeof(Entry)));
    Entry entry = entry_here(walk);
    entry.origin = place;
    VEC_PUSH(walk->scratch, &walk->found, entry);
    VEC_PUSH(walk->arena, &walk->file->names, entry.name);
    return NULL;
}

static Error *note_array(Walk *walk, const Pickle *node) {
    PickledObject array;
    if (walk->optimisers || !torch_float_array(walk->arena, node, &array))
        return NULL;
    array.entry = entry_here(walk);
    VEC_PUSH(walk->arena, &walk->model->objects, array);
    return charge(walk, 0, walk->name.length + 2 * sizeof array);
}

/* A key that is neither a string nor an integer goes by its position. */
static void add_key(Text *name, const Pickle *key, size_t position) {
    if (pickle_is(key, PICKLE_STRING) || pickle_is(key, PICKLE_OLD_STRING)) {
        for (const char *at = key->text; at <= key->text + key->count; at += strlen(at) + 1) {
            text_add(name, at == key->text ? "" : "\\x00");
            text_add(name, at);
        }
    } else if (pickle_is(key, PICKLE_INT)) {
        text_format(name, "%" PRId64, key->integer);
    } else {
        text_format(name, key ? "#%zu" : "%zu", position);
    }
}

/* How the slots of a node are named. */
typedef enum { NAMING_PLAIN, NAMING_MODULE_STATE } Naming;

static bool is_module_table(const Pickle *key) {
    const char *name = pickle_string(key);
    return string_equal(name, "_parameters") || string_equal(name, "_buffers") || string_equal(name, "_modules");
}

/* Adds the slot's part of the name, if it has one. */
static bool name_slot(Walk *walk, const Pickle *node, Naming naming, size_t slot) {
    const char *fixed = NULL;
    const Pickle *key = node->kind == PICKLE_DICT ? node->items[slot - 1] : NULL;
    if (node->kind == PICKLE_OBJECT) {
        bool has_items = node->items[PART_DICT] || node->items[PART_LIST];
        fixed = slot == PART_ARGUMENTS ? "args" : slot == PART_STATE && has_items ? "__dict__" : NULL;
        if (!fixed)
            return false;
    } else if (naming == NAMING_MODULE_STATE && is_module_table(key)) {
        return false;
    }
    text_add(&walk->name, walk->nesting ? "." : "");
    if (fixed)
        text_add(&walk->name, fixed);
    else
        add_key(&walk->name, key, key ? slot / 2 : slot);
    return true;
}

/* Module.state_dict leaves out plain attributes, and buffers that were registered as not persistent. */
static bool is_transient(const Walk *walk, const Pickle *key, Naming naming) {
    if (naming == NAMING_MODULE_STATE)
        return !is_module_table(key);
    for (size_t i = 0; pickle_string(key) && i < pickle_length(walk->unsaved_buffers); i++) {
        if (string_equal(pickle_string(pickle_at(walk->unsaved_buffers, i)), pickle_string(key)))
            return true;
    }
    return false;
}

static Error *visit(Walk *walk, const Pickle *node, Naming naming, Place **place);

static Error *visit_value(Walk *walk, const Pickle *node, Naming naming, size_t slot, Place **place) {
    const Pickle *key = node->kind == PICKLE_DICT ? node->items[slot - 1] : NULL, *outer = walk->unsaved_buffers;
    TRY(charge(walk, pickle_length(outer), 0));
    bool is_left_out = key && is_transient(walk, key, naming);
    if (naming == NAMING_MODULE_STATE)
        walk->unsaved_buffers =
            string_equal(pickle_string(key), "_buffers") ? pickle_get(node, "_non_persistent_buffers_set") : NULL;
    walk->transients += is_left_out;
    bool is_module_state = slot == PART_STATE && torch_is_module(node);
    TRY(visit(walk, node->items[slot], is_module_state ? NAMING_MODULE_STATE : NAMING_PLAIN, place));
    walk->transients -= is_left_out;
    walk->unsaved_buffers = outer;
    return NULL;
}

static Error *visit_slot(Walk *walk, const Pickle *node, Naming naming, size_t slot, Place **place) {
    size_t length = walk->name.length;
    bool is_named = name_slot(walk, node, naming, slot);
    TRY(charge(walk, 8 + (walk->name.length - length) / 16, 0));
    if (walk->name.length > MAX_WALK_BYTES / 4)
        return charge(walk, 0, MAX_WALK_BYTES + 1);
    if (is_named && !walk->nesting) {
        walk->top = NULL;
        walk->top_length = walk->name.length;
        walk->branch += !walk->is_flat;
    }
    walk->nesting += is_named;
    if (walk->nesting > MAX_NESTING)
        return pickle_error_too_deep();
    TRY(visit_value(walk, node, naming, slot, place));
    walk->nesting -= is_named;
    walk->name.length = length;
    return NULL;
}

bool torch_is_optimiser(const Pickle *node) {
    return pickle_get(node, "param_groups") && pickle_get(node, "state");
}

static bool may_hold_tensors(const Pickle *node) {
    return pickle_is(node, PICKLE_TENSOR) || (pickle_has_items(node) && node->count && node->kind != PICKLE_PERSISTENT);
}

static Error *visit_children(Walk *walk, const Pickle *node, Naming naming, const Place **link) {
    bool is_dict = node->kind == PICKLE_DICT;
    /* Telling whether an object is a module searches its attributes. */
    TRY(charge(walk, node->count + pickle_dict_length(pickle_part(node, PART_STATE)), 0));
    if (walk->depth++ == PICKLE_MAX_DEPTH)
        return pickle_error_too_deep();
    for (size_t slot = is_dict || node->kind == PICKLE_OBJECT; slot < node->count; slot += 1 + is_dict) {
        Place *child = NULL;
        if (may_hold_tensors(node->items[slot]))
            TRY(visit_slot(walk, node, naming, slot, &child));
        if (child) {
            child->slot = (uint32_t)slot;
            *link = child;
            link = &child->next;
        }
    }
    walk->depth--;
    return NULL;
}

static Error *visit_container(Walk *walk, const Pickle *node, Naming naming, const Place **children) {
    Visit unshared = {0}, *known = node->is_unshared ? &unshared : pickle_map_get(&walk->visits, node);
    if (!known) {
        TRY(charge(walk, 0, 128));
        known = NEW(walk->scratch, Visit);
        pickle_map_put(walk->scratch, &walk->visits, node, known);
    }
    bool is_cycle = known->state == VISIT_OPEN || (known->state == VISIT_CYCLIC && known->branch == walk->branch);
    walk->cycles_cut += is_cycle;
    if (is_cycle || known->state == VISIT_BARREN)
        return NULL;
    TRY(note_array(walk, node));
    size_t cycles_before = walk->cycles_cut;
    known->state = VISIT_OPEN;
    bool is_optimiser = node->kind == PICKLE_DICT && torch_is_optimiser(node);
    walk->optimisers += is_optimiser;
    TRY(visit_children(walk, node, naming, children));
    walk->optimisers -= is_optimiser;
    known->state = walk->cycles_cut != cycles_before ? VISIT_CYCLIC : *children ? VISIT_FINISHED : VISIT_BARREN;
    known->branch = walk->branch;
    return NULL;
}

/* *place stays NULL where there is no tensor. */
static Error *visit(Walk *walk, const Pickle *node, Naming naming, Place **place) {
    Place here = {
        .node = node, .first_tensor = (uint32_t)walk->found.count, .name_length = (uint32_t)walk->name.length};
    bool is_tensor = torch_is_tensor(node);
    if (!is_tensor)
        TRY(visit_container(walk, node, naming, &here.child));
    if (!is_tensor && !here.child)
        return NULL;
    TRY(charge(walk, 0, sizeof here));
    *place = arena_copy(walk->arena, &here, sizeof here);
    if (is_tensor)
        TRY(add_tensor(walk, *place));
    (*place)->tensor_count = (uint32_t)walk->found.count - here.first_tensor;
    return NULL;
}

static Error *add_entries(Walk *walk, Catalog *catalog) {
    Map names = {0};
    for (size_t i = 0; i < walk->found.count; i++) {
        Entry entry = walk->found.items[i];
        const Place *place = entry.origin;
        entry.opaque = torch_opaque_kind(place->node);
        entry.is_quantised = torch_is_quantised(place->node);
        if (map_put(walk->scratch, &names, entry.name, place))
            return error_new("two of its tensors are named \"%s\"", entry.name);
        TRY_IN(torch_tensor_at(walk->arena, walk->file, place->node, &entry.tensor), "tensor \"%s\"", entry.name);
        TRY(catalog_add_entry(catalog, walk->model, entry));
    }
    return NULL;
}

Error *torch_list_tensors(Catalog *catalog, Model *model, WeightFile *weights, TorchFile *file) {
    AUTO(arena) Arena *scratch = arena_new();
    Walk walk = {.arena = catalog->arena,
                 .scratch = scratch,
                 .file = file,
                 .model = model,
                 .weights = weights,
                 .name = {.arena = scratch},
                 .is_flat = torch_is_module(file->root)};
    Place *root = NULL;
    if (may_hold_tensors(file->root))
        TRY(visit(&walk, file->root, NAMING_PLAIN, &root));
    file->places = root;
    return add_entries(&walk, catalog);
}
