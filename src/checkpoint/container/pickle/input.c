#include "checkpoint/container/pickle/input.h"
#include "checkpoint/container/pickle/opcodes.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_GLOBAL_BYTES = 4096 };

static Error *check_available(const PickleInput *input, uint64_t offset, uint64_t length) {
    if (!range_within(offset, length, input->bytes->size))
        return error_new("the pickle is truncated");
    if (!range_within(offset - input->start, length, MAX_PICKLE_BYTES))
        return error_new("the pickle is larger than the limit of %llu MiB", MAX_PICKLE_BYTES / MIB);
    return NULL;
}

void pickle_input_seek(PickleInput *input, uint64_t offset) {
    if (offset > input->fetched || input->fetched - offset > input->filled) {
        input->fetched = offset;
        input->filled = 0;
    }
    input->at = input->filled - (input->fetched - offset);
}

Error *pickle_input_refill(PickleInput *input) {
    TRY(check_available(input, input->fetched, 1));
    uint64_t end = min_u64(input->bytes->size, input->start + MAX_PICKLE_BYTES);
    size_t length = min_u64(sizeof input->buffer, end - input->fetched);
    TRY(bytes_read(input->bytes, input->reading, input->fetched, length, input->buffer));
    input->fetched += length;
    input->filled = length;
    input->at = 0;
    return NULL;
}

Error *pickle_input_charge(PickleInput *input, uint64_t size) {
    input->charged += size;
    if (input->charged > PICKLE_GRAPH_BYTES)
        return error_new("the pickle's objects need more memory than the limit of %llu MiB", PICKLE_GRAPH_BYTES / MIB);
    return NULL;
}

static Error *read_into(PickleInput *input, void *out, size_t length) {
    for (size_t done = 0; done < length;) {
        if (input->at == input->filled)
            TRY(pickle_input_refill(input));
        size_t step = min_u64(length - done, input->filled - input->at);
        memcpy((char *)out + done, input->buffer + input->at, step);
        input->at += step;
        done += step;
    }
    return NULL;
}

/* Without its newline, and valid until the next. */
static Error *read_line(PickleInput *input, char **line) {
    input->line.length = 0;
    for (const uint8_t *newline = NULL; !newline;) {
        if (input->at == input->filled)
            TRY(pickle_input_refill(input));
        const uint8_t *start = input->buffer + input->at;
        newline = memchr(start, '\n', input->filled - input->at);
        size_t length = newline ? (size_t)(newline - start) + 1 : input->filled - input->at;
        size_t capacity = input->line.capacity;
        text_append(&input->line, start, length);
        TRY(pickle_input_charge(input, input->line.capacity - capacity));
        input->at += length;
    }
    input->line.data[--input->line.length] = '\0';
    *line = input->line.data;
    return NULL;
}

Error *pickle_input_count(PickleInput *input, unsigned width, uint64_t *value) {
    uint8_t raw[8];
    TRY(read_into(input, raw, width));
    *value = load_little_endian(raw, width);
    return NULL;
}

/* With room for length bytes and a NUL. */
static Error *new_text(PickleInput *input, PickleKind kind, uint64_t length, Pickle **node) {
    TRY(pickle_input_charge(input, sizeof(Pickle) + length + 8));
    *node = pickle_new(input->arena, kind);
    (*node)->text = NEW_ARRAY(input->arena, char, length + 1);
    (*node)->count = (uint32_t)length;
    return NULL;
}

static Error *read_text(PickleInput *input, PickleKind kind, unsigned width, Pickle **node) {
    uint64_t length;
    TRY(pickle_input_count(input, width, &length));
    TRY(check_available(input, pickle_input_offset(input), length));
    TRY(new_text(input, kind, length, node));
    return read_into(input, (char *)(*node)->text, length);
}

static Error *new_number(PickleInput *input, PickleKind kind, uint64_t bits, Pickle **node) {
    Pickle *uncommon = NULL;
    Pickle **known = kind <= PICKLE_INT && bits <= UINT8_MAX ? &input->common[kind][bits] : &uncommon;
    if (!*known) {
        TRY(pickle_input_charge(input, sizeof(Pickle)));
        *known = pickle_new(known == &uncommon ? input->arena : input->common_arena, kind);
        (*known)->integer = (int64_t)bits;
    }
    *node = *known;
    return NULL;
}

static uint64_t extend_sign(uint64_t bits, unsigned width) {
    return width && width < 8 && bits >> (8 * width - 1) ? bits | ~0ULL << 8 * width : bits;
}

static Error *read_number(PickleInput *input, PickleKind kind, unsigned width, Pickle **node) {
    uint64_t bits;
    TRY(pickle_input_count(input, width, &bits));
    if (kind == PICKLE_FLOAT)
        bits = __builtin_bswap64(bits);
    return new_number(input, kind, width == 4 ? extend_sign(bits, width) : bits, node);
}

static Error *read_long(PickleInput *input, unsigned width, Pickle **node) {
    TRY(read_text(input, PICKLE_BIG_INT, width, node));
    unsigned length = (*node)->count;
    if (length <= 8) {
        uint64_t bits = extend_sign(load_little_endian((*node)->text, length), length);
        **node = (Pickle){.kind = PICKLE_INT, .integer = (int64_t)bits};
    }
    return NULL;
}

static Error *convert_big_decimal(PickleInput *input, const char *digits, size_t length, Pickle **node) {
    /* The time is quadratic, so it is charged as if it were memory. */
    TRY(pickle_input_charge(input, (uint64_t)length * length));
    TRY(new_text(input, PICKLE_BIG_INT, length / 2 + 1, node));
    uint8_t *bytes = (uint8_t *)(*node)->text;
    int sign = memchr(digits, '-', length) ? -1 : 1;
    for (size_t at = strcspn(digits, "0123456789"); at < length; at++) {
        int carry = sign * (digits[at] - '0');
        for (size_t i = 0; i < (*node)->count; i++) {
            carry += 10 * bytes[i];
            bytes[i] = (uint8_t)carry;
            carry = (carry - bytes[i]) / 256;
        }
    }
    return NULL;
}

/* Binary pickles spell some integers in digits too: Python 2's beyond 32 bits, and protocol 1's booleans. */
static Error *read_decimal(PickleInput *input, uint8_t opcode, Pickle **node) {
    char *line, *end;
    TRY(read_line(input, &line));
    if (opcode == OP_INT && (!strcmp(line, "00") || !strcmp(line, "01")))
        return new_number(input, PICKLE_BOOL, line[1] == '1', node);
    errno = 0;
    int64_t value = strtoll(line, &end, 10);
    if (end == line || (*end && strcmp(end, "L")))
        return error_new("the pickle is damaged: a number is malformed");
    if (errno != ERANGE)
        return new_number(input, PICKLE_INT, (uint64_t)value, node);
    return convert_big_decimal(input, line, (size_t)(end - line), node);
}

Error *pickle_input_global(PickleInput *input, const char *module, const char *name, Pickle **node) {
    if (!module || !name || strlen(module) + strlen(name) > MAX_GLOBAL_BYTES || strchr(module, '\n') ||
        strchr(name, '\n'))
        return error_new("the pickle is damaged: a class has a bad name");
    TRY(pickle_input_charge(input, sizeof(Pickle) + strlen(module) + strlen(name) + 8));
    *node = pickle_new_global(input->arena, module, name);
    return NULL;
}

static Error *read_global(PickleInput *input, Pickle **node) {
    char module[MAX_GLOBAL_BYTES + 2] = "", *line;
    TRY(read_line(input, &line));
    strncat(module, line, MAX_GLOBAL_BYTES + 1);
    TRY(read_line(input, &line));
    return pickle_input_global(input, module, line, node);
}

Error *pickle_input_value(PickleInput *input, uint8_t opcode, Pickle **node) {
    switch (opcode) {
    case OP_NONE:
        return new_number(input, PICKLE_NONE, 0, node);
    case OP_NEWTRUE:
    case OP_NEWFALSE:
        return new_number(input, PICKLE_BOOL, opcode == OP_NEWTRUE, node);
    case OP_BININT1:
        return read_number(input, PICKLE_INT, 1, node);
    case OP_BININT2:
        return read_number(input, PICKLE_INT, 2, node);
    case OP_BININT:
        return read_number(input, PICKLE_INT, 4, node);
    case OP_BINFLOAT:
        return read_number(input, PICKLE_FLOAT, 8, node);
    case OP_LONG1:
    case OP_LONG4:
        return read_long(input, opcode == OP_LONG1 ? 1 : 4, node);
    case OP_INT:
    case OP_LONG:
        return read_decimal(input, opcode, node);
    case OP_SHORT_BINUNICODE:
    case OP_BINUNICODE:
    case OP_BINUNICODE8:
        return read_text(input, PICKLE_STRING, opcode == OP_BINUNICODE ? 4 : opcode == OP_BINUNICODE8 ? 8 : 1, node);
    case OP_SHORT_BINBYTES:
    case OP_BINBYTES:
    case OP_BINBYTES8:
        return read_text(input, PICKLE_BYTES, opcode == OP_BINBYTES ? 4 : opcode == OP_BINBYTES8 ? 8 : 1, node);
    case OP_SHORT_BINSTRING:
    case OP_BINSTRING:
        return read_text(input, PICKLE_OLD_STRING, opcode == OP_BINSTRING ? 4 : 1, node);
    case OP_BYTEARRAY8:
        return read_text(input, PICKLE_BYTEARRAY, 8, node);
    case OP_GLOBAL:
        return read_global(input, node);
    default:
        if (opcode && strchr(TEXT_OPCODES, opcode))
            return error_new("the pickle is damaged, or in the text protocol 0, which avgfs does not read; "
                             "save it with the default pickle_protocol");
        return error_new("the pickle is damaged: opcode 0x%02x is not supported", opcode);
    }
}
