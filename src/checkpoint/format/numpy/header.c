/*  | \x93NUMPY | u8 major, u8 minor | N: u16 in version 1, else u32 | N bytes: a Python dict | data |
 *
 *     {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }
 */
#include "checkpoint/format/numpy/numpy_private.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { VERSION_AT = 6, LENGTH_AT = 8, ALIGNMENT = 64, LONGEST_COUNT = 18, LONGEST_DESCR = 31 };
enum { HAS_DESCR = 1, HAS_ORDER = 2, HAS_SHAPE = 4, HAS_ALL = 7 };

static unsigned length_width(const void *preamble) {
    return ((const uint8_t *)preamble)[VERSION_AT] == 1 ? 2 : 4;
}

Error *npy_header_length(const uint8_t *preamble, uint64_t file_size, size_t *length) {
    if (memcmp(preamble, NPY_MAGIC, strlen(NPY_MAGIC)) != 0)
        return error_new("it is not a NumPy array");
    if (file_size < NPY_PREAMBLE_BYTES)
        return error_new("it is truncated, or still being written");
    if (preamble[VERSION_AT] < 1 || preamble[VERSION_AT] > 3)
        return error_new("version %u of the npy format is not supported", preamble[VERSION_AT]);
    unsigned width = length_width(preamble);
    *length = LENGTH_AT + width + load_little_endian(preamble + LENGTH_AT, width);
    if (*length > MAX_NPY_HEADER_BYTES)
        return error_new("its header is longer than the limit of 64 KiB");
    return *length > file_size ? error_new("it is truncated, or still being written") : NULL;
}

static void skip_spaces(const char **at) {
    *at += strspn(*at, " \t\r\n");
}

static bool take(const char **at, const char *word) {
    skip_spaces(at);
    bool is_there = string_starts(*at, word);
    *at += is_there ? strlen(word) : 0;
    return is_there;
}

static bool take_string(const char **at, char string[LONGEST_DESCR + 1]) {
    const char *end = take(at, "'") || take(at, "\"") ? strchr(*at, (*at)[-1]) : NULL;
    if (!end || end - *at > LONGEST_DESCR)
        return false;
    *(char *)mempcpy(string, *at, (size_t)(end - *at)) = '\0';
    *at = end + 1;
    return true;
}

static bool take_shape(const char **at, NpyHeader *header) {
    if (!take(at, "("))
        return false;
    for (bool may_go_on = true; !take(at, ")"); may_go_on = take(at, ",")) {
        size_t digits = strspn(*at, "0123456789");
        if (!may_go_on || !digits || digits > LONGEST_COUNT || header->rank == MAX_RANK)
            return false;
        header->shape[header->rank++] = strtoull(*at, NULL, 10);
        *at += digits;
        take(at, "L"); /* Python 2's long integers */
    }
    return true;
}

/* The list of a record's fields, which is not looked into. */
static bool skip_fields(const char **at) {
    for (size_t depth = 1; depth; (*at)++) {
        if (**at == '\'' || **at == '"')
            *at = strchrnul(*at + 1, **at);
        if (!**at)
            return false;
        depth += (**at == '[') - (**at == ']');
    }
    return true;
}

static void set_dtype(const char *descr, NpyHeader *header) {
    const char *code = descr + (*descr && strchr("<>|=", *descr));
    header->is_big_endian = *descr == '>';
    header->is_text = *code == 'U' || *code == 'S';
    /* NumPy has no bfloat16, so MLX and ml_dtypes both save it as two opaque bytes. */
    header->dtype = string_equal(code, "V2") ? DTYPE_BF16 : DTYPE_NONE;
    for (DType dtype = DTYPE_NONE + 1; dtype < DTYPE_COUNT; dtype++) {
        const char *numpy = dtype_info(dtype)->numpy;
        if (numpy && string_equal(numpy + 1, code))
            header->dtype = dtype;
    }
}

/* Which field it was, or 0 for damage. */
static unsigned take_field(const char **at, NpyHeader *header) {
    char word[LONGEST_DESCR + 1];
    if (!take_string(at, word) || !take(at, ":"))
        return 0;
    if (string_equal(word, "shape"))
        return take_shape(at, header) ? HAS_SHAPE : 0;
    if (string_equal(word, "fortran_order")) {
        header->is_fortran = take(at, "True");
        return header->is_fortran || take(at, "False") ? HAS_ORDER : 0;
    }
    if (!string_equal(word, "descr"))
        return 0;
    if (take(at, "["))
        return skip_fields(at) ? HAS_DESCR : 0;
    if (!take_string(at, word))
        return 0;
    set_dtype(word, header);
    return HAS_DESCR;
}

Error *npy_parse_header(const char *text, size_t length, NpyHeader *header) {
    const char *at = text + LENGTH_AT + length_width(text);
    *header = (NpyHeader){0};
    if (strstr(at, "'|O"))
        return error_new("it is an array of Python objects, which is a pickle\n"
                         "Save each array under a name of its own: numpy.savez(PATH, **arrays)");
    unsigned seen = 0;
    bool is_sound = take(&at, "{");
    for (bool may_go_on = true; is_sound && !take(&at, "}"); may_go_on = take(&at, ",")) {
        unsigned field = may_go_on ? take_field(&at, header) : 0;
        is_sound = field && !(seen & field);
        seen |= field;
    }
    skip_spaces(&at);
    if (!is_sound || seen != HAS_ALL || at != text + length)
        return error_new("its npy header is damaged, or its rank is over the limit of %d", MAX_RANK);
    return NULL;
}

/* MLX and Marian find the fields by their offsets, so this is spelled just as NumPy spells it. */
void npy_add_header(Text *text, const char *descr, const uint64_t *shape, unsigned rank) {
    size_t start = text->length;
    text_append(text, NPY_MAGIC "\x01\x00\x00\x00", LENGTH_AT + 2);
    text_format(text, "{'descr': '%s', 'fortran_order': False, 'shape': (", descr);
    for (unsigned axis = 0; axis < rank; axis++)
        text_format(text, "%s%" PRIu64, axis ? ", " : "", shape[axis]);
    text_add(text, rank == 1 ? ",), }" : "), }");
    text_repeat(text, ' ', -(text->length - start + 1) % ALIGNMENT);
    text_add(text, "\n");
    size_t length = text->length - start - (LENGTH_AT + 2);
    text->data[start + LENGTH_AT] = (char)(length & 0xff);
    text->data[start + LENGTH_AT + 1] = (char)(length >> 8);
}
