#include "checkpoint/container/pickle/document.h"

/* Settings lie near the top, even in a pickled module, where each submodule takes two levels. */
enum { DEEPEST = 40 };

typedef struct {
    Arena *arena;
    Map made; /* for each shared node its document, or the converter itself while there is none */
    uint64_t size;
} Converter;

static const Document *convert(Converter *converter, const Pickle *node, unsigned depth);

static Document *convert_members(Converter *converter, const Pickle *node, bool is_map, unsigned depth) {
    Arena *arena = converter->arena;
    const char *class = pickle_global_name(pickle_part(node, PART_CALLABLE));
    bool is_instance = class && !pickle_part(node, PART_DICT);
    Document *document = document_new(arena, is_map ? DOCUMENT_MAP : DOCUMENT_LIST, is_instance ? class : NULL);
    for (size_t i = 0, count = is_map ? pickle_dict_length(node) : pickle_length(node); i < count; i++) {
        const Document *value = convert(converter, is_map ? pickle_value_at(node, i) : pickle_at(node, i), depth + 1);
        if (converter->size > MAX_DOCUMENT_SIZE)
            break;
        /* An item that is left out keeps its place. */
        converter->size += !value;
        if (!is_map)
            document_add(arena, document,
                         (DocumentMember){.value = value ? value : document_new(arena, DOCUMENT_NULL, NULL)});
        const char *key =
            is_map && value ? document_text(arena, convert(converter, pickle_key_at(node, i), depth + 1)) : NULL;
        if (key)
            document_add(arena, document, (DocumentMember){key, value, 0});
    }
    return document;
}

static const Document *convert_object(Converter *converter, const Pickle *node, unsigned depth) {
    const char *class = pickle_global_name(pickle_part(node, PART_CALLABLE));
    const Pickle *arguments = pickle_part(node, PART_ARGUMENTS);
    int64_t integer;
    if (!class || string_starts(class, "_rebuild") || string_equal(class, "set") || string_equal(class, "frozenset"))
        return NULL;
    /* OmegaConf wraps every value in a node. */
    bool is_node = string_starts(pickle_part(node, PART_CALLABLE)->text, "omegaconf.");
    if (is_node) {
        const Pickle *content = pickle_get(node, "_content");
        return convert(converter, content ? content : pickle_get(node, "_val"), depth + 1);
    }
    if (pickle_enum_name(node))
        return convert(converter, pickle_at(arguments, 1), depth + 1);
    if (pickle_dict(node) || pickle_length(node))
        return convert_members(converter, node, pickle_dict(node) != NULL, depth);
    if (pickle_to_int(node, &integer))
        return document_new_number(converter->arena, DOCUMENT_NUMBER, (double)integer);
    /* An enum member by its value, or bytes. */
    if (pickle_length(arguments) == 1 || string_equal(class, "encode"))
        return convert(converter, pickle_at(arguments, 0), depth + 1);
    return NULL;
}

static const Document *convert_anew(Converter *converter, const Pickle *node, unsigned depth) {
    Arena *arena = converter->arena;
    switch (node->kind) {
    case PICKLE_NONE:
        return document_new(arena, DOCUMENT_NULL, NULL);
    case PICKLE_BOOL:
    case PICKLE_INT:
        return document_new_number(arena, node->kind == PICKLE_INT ? DOCUMENT_NUMBER : DOCUMENT_BOOL,
                                   (double)node->integer);
    case PICKLE_FLOAT:
        return document_new_number(arena, DOCUMENT_NUMBER, node->number);
    case PICKLE_STRING:
    case PICKLE_OLD_STRING:
    case PICKLE_BYTES:
        return document_new(arena, DOCUMENT_STRING, node->text);
    case PICKLE_GLOBAL:
        return document_new(arena, DOCUMENT_STRING, pickle_global_name(node));
    case PICKLE_TUPLE:
    case PICKLE_LIST:
    case PICKLE_DICT:
        return convert_members(converter, node, node->kind == PICKLE_DICT, depth);
    case PICKLE_OBJECT:
        return convert_object(converter, node, depth);
    default:
        return NULL;
    }
}

static const Document *convert(Converter *converter, const Pickle *node, unsigned depth) {
    if (!node || depth > DEEPEST)
        return NULL;
    bool is_shared = !node->is_unshared && node->kind >= PICKLE_STRING;
    const void *known = is_shared ? pickle_map_get(&converter->made, node) : NULL;
    if (known == converter)
        return NULL;
    if (known) {
        const Document *again = known;
        /* Repeats may take only half, so that they do not crowd out what follows them. */
        if (converter->size + again->size > MAX_DOCUMENT_SIZE / 2 || depth + again->height > DEEPEST)
            return NULL;
        converter->size += again->size;
        return again;
    }
    if (++converter->size > MAX_DOCUMENT_SIZE)
        return NULL;
    if (is_shared)
        pickle_map_put(converter->arena, &converter->made, node, converter);
    const Document *made = convert_anew(converter, node, depth);
    if (is_shared && made)
        pickle_map_put(converter->arena, &converter->made, node, made);
    return made;
}

const Document *pickle_to_document(Arena *arena, const Pickle *root) {
    return convert(&(Converter){.arena = arena}, root, 0);
}
