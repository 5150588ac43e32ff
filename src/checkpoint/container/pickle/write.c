#include "checkpoint/container/pickle/opcodes.h"
#include "checkpoint/container/pickle/pickle.h"

#include <string.h>

/* Bytes take up to twice their length in protocol 2. */
#define MAX_WRITTEN_BYTES (2 * MAX_PICKLE_BYTES)

typedef struct {
    Arena *scratch;
    Text *out;
    PickleHook hook;
    void *context;
    Map memo; /* node to its index */
    unsigned depth;
} Writer;

static void put_opcode(Writer *writer, uint8_t opcode) {
    text_append(writer->out, &opcode, 1);
}

static void put_counted(Writer *writer, uint8_t opcode, uint64_t count, unsigned width) {
    put_opcode(writer, opcode);
    text_little_endian(writer->out, count, width);
}

static void put_text(Writer *writer, uint8_t opcode, unsigned width, const char *text, size_t length) {
    put_counted(writer, opcode, length, width);
    text_append(writer->out, text, length);
}

static void put_int(Writer *writer, int64_t value) {
    if (value >= 0 && value <= UINT8_MAX) {
        put_counted(writer, OP_BININT1, (uint64_t)value, 1);
    } else if (value >= 0 && value <= UINT16_MAX) {
        put_counted(writer, OP_BININT2, (uint64_t)value, 2);
    } else if (value >= INT32_MIN && value <= INT32_MAX) {
        put_counted(writer, OP_BININT, (uint32_t)value, 4);
    } else {
        put_counted(writer, OP_LONG1, 8, 1);
        text_little_endian(writer->out, (uint64_t)value, 8);
    }
}

static void put_call(Writer *writer, uint8_t tuple_opcode) {
    put_opcode(writer, tuple_opcode);
    put_opcode(writer, OP_REDUCE);
}

/* _codecs.encode(text, "latin1") */
static void put_bytes(Writer *writer, const Pickle *node) {
    const uint8_t *data = (const uint8_t *)node->text;
    size_t length = node->count;
    for (size_t i = 0; i < node->count; i++)
        length += data[i] >> 7;
    text_add(writer->out, "c_codecs\nencode\n");
    put_counted(writer, OP_BINUNICODE, length, 4);
    text_repeat(writer->out, 0, length);
    char *out = writer->out->data + writer->out->length - length;
    for (size_t i = 0; i < node->count; i++) {
        if (data[i] >= 0x80)
            *out++ = (char)(0xc0 | data[i] >> 6);
        *out++ = (char)(data[i] >= 0x80 ? data[i] & 0xbf : data[i]);
    }
    put_text(writer, OP_BINUNICODE, 4, "latin1", strlen("latin1"));
    put_call(writer, OP_TUPLE2);
}

/* Before protocol 4 a name cannot have dots, so a nested class is getattr(Outer, "Inner"). */
static void put_global(Writer *writer, const Pickle *node) {
    const char *name = pickle_global_name(node), *end = strchrnul(name, '.');
    for (const char *at = end; *at; at = strchrnul(at + 1, '.'))
        text_add(writer->out, "cbuiltins\ngetattr\n");
    put_opcode(writer, OP_GLOBAL);
    text_append(writer->out, node->text, (size_t)(end - node->text));
    text_add(writer->out, "\n");
    while (*end) {
        name = end + 1;
        end = strchrnul(name, '.');
        put_text(writer, OP_BINUNICODE, 4, name, (size_t)(end - name));
        put_call(writer, OP_TUPLE2);
    }
}

static void put_textual(Writer *writer, const Pickle *node) {
    bool is_short = node->count <= UINT8_MAX;
    if (node->kind == PICKLE_STRING) {
        put_text(writer, OP_BINUNICODE, 4, node->text, node->count);
    } else if (node->kind == PICKLE_OLD_STRING) {
        put_text(writer, is_short ? OP_SHORT_BINSTRING : OP_BINSTRING, is_short ? 1 : 4, node->text, node->count);
    } else if (node->kind == PICKLE_BIG_INT) {
        put_text(writer, is_short ? OP_LONG1 : OP_LONG4, is_short ? 1 : 4, node->text, node->count);
    } else if (node->kind == PICKLE_BYTES) {
        put_bytes(writer, node);
    } else if (node->kind == PICKLE_BYTEARRAY) {
        text_add(writer->out, "cbuiltins\nbytearray\n");
        put_bytes(writer, node);
        put_call(writer, OP_TUPLE1);
    } else {
        put_global(writer, node);
    }
}

static const uint32_t *memo_index(const Writer *writer, const Pickle *node) {
    return node->is_unshared ? NULL : pickle_map_get(&writer->memo, node);
}

static void put_recall(Writer *writer, uint32_t index) {
    put_counted(writer, index > UINT8_MAX ? OP_LONG_BINGET : OP_BINGET, index, index > UINT8_MAX ? 4 : 1);
}

/* Notes that the node is on top of the stack. If a cycle through its arguments has made it already, that one takes its
 * place, and the result is false. */
static bool remember(Writer *writer, const Pickle *node) {
    const uint32_t *known = memo_index(writer, node);
    if (known) {
        put_opcode(writer, OP_POP);
        put_recall(writer, *known);
    } else if (!node->is_unshared) {
        uint32_t index = (uint32_t)writer->memo.count;
        pickle_map_put(writer->scratch, &writer->memo, node, arena_copy(writer->scratch, &index, sizeof index));
        put_counted(writer, index > UINT8_MAX ? OP_LONG_BINPUT : OP_BINPUT, index, index > UINT8_MAX ? 4 : 1);
    }
    return !known;
}

static Error *put_node(Writer *writer, const Pickle *node);

static Error *follow(Writer *writer, const Pickle *parent, const Pickle *key, const Pickle **node) {
    return writer->hook && *node ? writer->hook(writer->context, parent, key, node) : NULL;
}

static Error *put_or_none(Writer *writer, const Pickle *parent, const Pickle *node) {
    TRY(follow(writer, parent, NULL, &node));
    if (node)
        return put_node(writer, node);
    put_opcode(writer, OP_NONE);
    return NULL;
}

static Error *put_each(Writer *writer, const Pickle *container) {
    for (size_t i = 0; i < container->count; i++)
        TRY(put_or_none(writer, container, container->items[i]));
    return NULL;
}

/* Adds the items of a list, set or dict to what is on top of the stack. */
static Error *put_items(Writer *writer, const Pickle *parent, const Pickle *container) {
    if (!container || !container->count)
        return NULL;
    bool is_dict = container->kind == PICKLE_DICT;
    put_opcode(writer, OP_MARK);
    for (size_t i = is_dict; i < container->count; i += 1 + is_dict) {
        const Pickle *key = is_dict ? container->items[i - 1] : NULL, *value = container->items[i];
        TRY(follow(writer, parent, key, &value));
        if (value && key)
            TRY(put_or_none(writer, parent, key));
        if (value)
            TRY(put_node(writer, value));
    }
    put_opcode(writer, is_dict ? OP_SETITEMS : OP_APPENDS);
    return NULL;
}

static Error *put_tuple(Writer *writer, const Pickle *node) {
    if (node->count > 3)
        put_opcode(writer, OP_MARK);
    TRY(put_each(writer, node));
    put_opcode(writer, node->count > 3 ? OP_TUPLE : node->count ? OP_TUPLE1 + node->count - 1 : OP_EMPTY_TUPLE);
    if (node->count)
        remember(writer, node);
    return NULL;
}

static Error *put_set(Writer *writer, const Pickle *node) {
    text_add(writer->out, node->kind == PICKLE_SET ? "cbuiltins\nset\n" : "cbuiltins\nfrozenset\n");
    put_opcode(writer, OP_EMPTY_LIST);
    TRY(put_items(writer, node, node));
    put_call(writer, OP_TUPLE1);
    remember(writer, node);
    return NULL;
}

static Error *put_state(Writer *writer, const Pickle *object) {
    const Pickle *state = object->items[PART_STATE], *setter = object->items[PART_STATE_SETTER];
    const uint32_t *index = setter ? memo_index(writer, object) : NULL;
    TRY(follow(writer, object, NULL, &state));
    if (!state)
        return NULL;
    if (index) {
        TRY(put_or_none(writer, object, setter));
        put_recall(writer, *index);
    }
    TRY(put_node(writer, state));
    if (index)
        put_call(writer, OP_TUPLE2);
    put_opcode(writer, index ? OP_POP : OP_BUILD);
    return NULL;
}

static Error *put_object(Writer *writer, const Pickle *node) {
    static const uint8_t opcodes[] = {[CALL_REDUCE] = OP_REDUCE,
                                      [CALL_NEW] = OP_NEWOBJ,
                                      [CALL_NEW_KEYWORDS] = OP_NEWOBJ_EX,
                                      [CALL_OLD_CLASS] = OP_OBJ};
    if (node->call == CALL_OLD_CLASS)
        put_opcode(writer, OP_MARK);
    TRY(put_or_none(writer, node, node->items[PART_CALLABLE]));
    if (node->call == CALL_OLD_CLASS || node->call == CALL_NEW_KEYWORDS)
        TRY(put_each(writer, node->items[PART_ARGUMENTS]));
    else
        TRY(put_or_none(writer, node, node->items[PART_ARGUMENTS]));
    put_opcode(writer, opcodes[node->call]);
    if (!remember(writer, node))
        return NULL;
    TRY(put_items(writer, node, node->items[PART_LIST]));
    TRY(put_items(writer, node, node->items[PART_DICT]));
    return put_state(writer, node);
}

static Error *put_container(Writer *writer, const Pickle *node) {
    switch (node->kind) {
    case PICKLE_TUPLE:
        return put_tuple(writer, node);
    case PICKLE_SET:
    case PICKLE_FROZENSET:
        return put_set(writer, node);
    case PICKLE_OBJECT:
        return put_object(writer, node);
    case PICKLE_PERSISTENT:
        TRY(put_each(writer, node));
        put_opcode(writer, OP_BINPERSID);
        remember(writer, node);
        return NULL;
    default:
        put_opcode(writer, node->kind == PICKLE_DICT ? OP_EMPTY_DICT : OP_EMPTY_LIST);
        remember(writer, node);
        return put_items(writer, node, node);
    }
}

static Error *put_scalar(Writer *writer, const Pickle *node) {
    if (node->kind == PICKLE_NONE)
        put_opcode(writer, OP_NONE);
    else if (node->kind == PICKLE_BOOL)
        put_opcode(writer, node->integer ? OP_NEWTRUE : OP_NEWFALSE);
    else if (node->kind == PICKLE_INT)
        put_int(writer, node->integer);
    else if (node->kind == PICKLE_FLOAT)
        put_counted(writer, OP_BINFLOAT, __builtin_bswap64((uint64_t)node->integer), 8);
    else
        return error_new("a tensor lies where it cannot be pickled");
    return NULL;
}

static Error *put_node(Writer *writer, const Pickle *node) {
    if (writer->out->length > MAX_WRITTEN_BYTES)
        return error_new("the pickle would be larger than the limit of %llu MiB", MAX_WRITTEN_BYTES / MIB);
    if (node->kind < PICKLE_STRING)
        return put_scalar(writer, node);
    const uint32_t *index = memo_index(writer, node);
    if (index) {
        put_recall(writer, *index);
        return NULL;
    }
    if (!pickle_has_items(node)) {
        put_textual(writer, node);
        remember(writer, node);
        return NULL;
    }
    if (writer->depth == PICKLE_MAX_DEPTH)
        return pickle_error_too_deep();
    writer->depth++;
    Error *error = put_container(writer, node);
    writer->depth--;
    return error;
}

Error *pickle_error_too_deep(void) {
    return error_new("the pickle's objects are nested deeper than the limit of %d", MAX_NESTING);
}

Error *pickle_write(const Pickle *root, PickleHook hook, void *context, Text *out) {
    AUTO(arena) Arena *scratch = arena_new();
    Writer writer = {.scratch = scratch, .out = out, .hook = hook, .context = context};
    put_counted(&writer, OP_PROTO, 2, 1);
    TRY(put_or_none(&writer, NULL, root));
    put_opcode(&writer, OP_STOP);
    return NULL;
}
