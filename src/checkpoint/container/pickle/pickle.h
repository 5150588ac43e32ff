/* Python pickles as inert object graphs: nothing is imported or called. Nodes are shared, and a graph may have cycles,
 * so whoever recurses bounds the depth. Only the maker of a node changes it, and only before sharing it.
 *
 * Every accessor accepts NULL or a node of the wrong kind, and then finds nothing, so look-ups chain. */
#pragma once

#include "core/base/map.h"
#include "core/base/text.h"
#include "core/tensor/tensor.h"

typedef enum {
    PICKLE_NONE,
    PICKLE_BOOL,  /* integer */
    PICKLE_INT,   /* integer */
    PICKLE_FLOAT, /* number */
    /* A leaf of a graph built for torch_add_model. The reader never makes one, and the writer refuses it. */
    PICKLE_TENSOR,
    /* An object that pickle_read_folded left in the input. The writer refuses it too. */
    PICKLE_FOLDED,
    /* These have text: count bytes, then a NUL. */
    PICKLE_STRING,
    PICKLE_OLD_STRING, /* Python 2's str */
    PICKLE_BYTES,
    PICKLE_BYTEARRAY,
    PICKLE_BIG_INT, /* little-endian two's complement */
    PICKLE_GLOBAL,  /* "module\nname" */
    /* These have count items. */
    PICKLE_TUPLE,
    PICKLE_LIST,
    PICKLE_DICT, /* key, value, key, value... */
    PICKLE_SET,
    PICKLE_FROZENSET,
    PICKLE_PERSISTENT, /* the id */
    PICKLE_OBJECT,     /* by PicklePart; those after the arguments may be NULL */
} PickleKind;

typedef enum {
    PART_CALLABLE,
    PART_ARGUMENTS, /* a tuple; with CALL_NEW_KEYWORDS, of the positional tuple and the keyword dict */
    PART_LIST,      /* what was appended to it */
    PART_DICT,      /* what was assigned in it, as in an OrderedDict */
    PART_STATE,
    PART_STATE_SETTER,
    PART_COUNT
} PicklePart;

typedef enum { CALL_REDUCE, CALL_NEW, CALL_NEW_KEYWORDS, CALL_OLD_CLASS } PickleCall;

typedef struct Pickle Pickle;
struct Pickle {
    uint8_t kind;     /* PickleKind */
    uint8_t call;     /* PickleCall, of an object */
    bool is_unshared; /* only one node refers to it, so the writer need not remember it */
    uint32_t count;
    union {
        int64_t integer;
        double number;
        const Tensor *tensor;
        const char *text;
        const Pickle **items;
    };
};

/* Reads the pickle (protocol 0 to 5) that starts at *offset, and moves *offset past it. Refuses one that is longer
 * than MAX_PICKLE_BYTES, or whose graph would outgrow PICKLE_GRAPH_BYTES. An error does not name the source. */
#define PICKLE_GRAPH_BYTES (768 * MIB)
MUST_USE Error *pickle_read(Arena *arena, const Bytes *bytes, Reading *reading, uint64_t *offset, const Pickle **root);

/* As pickle_read, but objects of the classes that is_folded accepts become PICKLE_FOLDED, where they share nothing.
 * *folds lives in arena, and uses reading. */
typedef struct PickleFolds PickleFolds;
MUST_USE Error *pickle_read_folded(Arena *arena, const Bytes *bytes, Reading *reading,
                                   bool (*is_folded)(const Pickle *class), const Pickle **root, PickleFolds **folds);
/* Replaces a folded node by its object, made in arena. Without an arena, that lasts until the next such call. */
MUST_USE Error *pickle_unfold(PickleFolds *folds, Arena *arena, const Pickle **node);

/* Asked about every reference that the writer follows. parent is NULL for the root, and key is NULL unless *node is a
 * value in a dict. It may set *node to a replacement, whose children it is then asked about; to keep a shared node
 * shared, give the same replacement each time. NULL leaves out a dict's item, a list's element or an object's state. */
typedef Error *(*PickleHook)(void *context, const Pickle *parent, const Pickle *key, const Pickle **node);
/* Appends the graph as protocol 2, with only the opcodes of weights_only wherever the graph allows. Shared identity
 * and cycles survive. hook may be NULL. Refuses nodes deeper than PICKLE_MAX_DEPTH. */
MUST_USE Error *pickle_write(const Pickle *root, PickleHook hook, void *context, Text *out);

/* How deep a recursion over nodes may go: an object and its attributes are two nodes, and a tensor is a few. */
#define PICKLE_MAX_DEPTH (2 * MAX_NESTING + 16)
MAKES_ERROR Error *pickle_error_too_deep(void);

/* Looking. */
static inline bool pickle_is(const Pickle *node, PickleKind kind) {
    return node && node->kind == kind;
}

static inline bool pickle_has_items(const Pickle *node) {
    return node && node->kind >= PICKLE_TUPLE;
}

/* NULL unless it is a string without a NUL. */
const char *pickle_string(const Pickle *node);
/* An int or a bool; or an object made from one, such as an enum member or a NumPy integer. */
bool pickle_to_int(const Pickle *node, int64_t *value);
/* Early releases of Python 3.11 pickle an enum member by its name instead of its value. NULL for any other node. */
const char *pickle_enum_name(const Pickle *node);
/* A float, or whatever pickle_to_int takes. */
bool pickle_to_double(const Pickle *node, double *value);
/* A tuple, list or torch.Size of at most MAX_RANK counts. */
bool pickle_to_shape(const Pickle *node, uint64_t *shape, unsigned *rank);
/* A number in a saved dict or Namespace; 0 unless it is there and positive. */
uint64_t pickle_count(const Pickle *mapping, const char *key);
/* Python's truth, for None, numbers, strings and containers; true for other objects, and false for NULL. */
bool pickle_is_true(const Pickle *node);

/* module may be NULL for any. */
bool pickle_is_global(const Pickle *node, const char *module, const char *name);
/* "float32", for the global torch.float32. */
const char *pickle_global_name(const Pickle *node);
/* Whether it is an object made by that class or function. */
bool pickle_is_object(const Pickle *node, const char *module, const char *name);
const Pickle *pickle_part(const Pickle *object, PicklePart part);

/* Tuples, lists, sets and torch.Size. pickle_at is NULL past the end. */
size_t pickle_length(const Pickle *sequence);
const Pickle *pickle_at(const Pickle *sequence, size_t index);

/* The PICKLE_DICT behind a mapping: itself, an OrderedDict's items, or else an object's attributes. */
const Pickle *pickle_dict(const Pickle *mapping);
size_t pickle_dict_length(const Pickle *mapping);
const Pickle *pickle_key_at(const Pickle *mapping, size_t index);
const Pickle *pickle_value_at(const Pickle *mapping, size_t index);
/* An item, or else an attribute. It searches, so walk a large dict by index instead. */
const Pickle *pickle_get(const Pickle *mapping, const char *key);

/* Building. Strings and arrays are copied. */
Pickle *pickle_new(Arena *arena, PickleKind kind); /* None, or an empty container */
Pickle *pickle_new_bool(Arena *arena, bool value);
Pickle *pickle_new_int(Arena *arena, int64_t value);
Pickle *pickle_new_float(Arena *arena, double value);
Pickle *pickle_new_string(Arena *arena, const char *string);
Pickle *pickle_new_global(Arena *arena, const char *module, const char *name);
Pickle *pickle_new_tensor(Arena *arena, const Tensor *tensor);
Pickle *pickle_new_items(Arena *arena, PickleKind kind, const Pickle *const *items, size_t count);
#define PICKLE_TUPLE_OF(arena, ...)                                        \
    pickle_new_items(arena, PICKLE_TUPLE, (const Pickle *[]){__VA_ARGS__}, \
                     sizeof((const Pickle *[]){__VA_ARGS__}) / sizeof(Pickle *))
/* A tuple of ints. */
Pickle *pickle_new_shape(Arena *arena, const uint64_t *shape, unsigned rank);
/* arguments may be NULL for none. Set items[PART_STATE] afterwards, if it has one. */
Pickle *pickle_new_object(Arena *arena, PickleCall call, const Pickle *callable, const Pickle *arguments);
Pickle *pickle_new_ordered_dict(Arena *arena);

/* A copy that may be changed: of the node and, for an object, of its items and attributes. The rest is shared. */
Pickle *pickle_copy(Arena *arena, const Pickle *node);
/* These change a node that was built or copied. pickle_add does not look for the key; pickle_set does. */
void pickle_append(Arena *arena, Pickle *sequence, const Pickle *item);
void pickle_add(Arena *arena, Pickle *mapping, const Pickle *key, const Pickle *value);
void pickle_set(Arena *arena, Pickle *mapping, const char *key, const Pickle *value);

/* A Map whose keys are the addresses of nodes. */
void *pickle_map_get(const Map *map, const Pickle *node);
void pickle_map_put(Arena *arena, Map *map, const Pickle *node, const void *value);
