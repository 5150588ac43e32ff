#include "core/base/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static char *extend(Text *text, size_t length) {
    text->data = arena_reserve(text->arena, text->data, &text->capacity, text->length + length + 1, 1);
    text->length += length;
    text->data[text->length] = '\0';
    return text->data + text->length - length;
}

void text_append(Text *text, const void *data, size_t length) {
    char *room = extend(text, length);
    if (length)
        memcpy(room, data, length);
}

void text_add(Text *text, const char *string) {
    text_append(text, string, strlen(string));
}

void text_format(Text *text, const char *format, ...) {
    char small[256];
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(small, sizeof small, format, arguments);
    va_end(arguments);
    if (length < (int)sizeof small) {
        text_append(text, small, length < 0 ? 0 : (size_t)length);
        return;
    }
    char *room = extend(text, (size_t)length);
    va_start(arguments, format);
    vsnprintf(room, (size_t)length + 1, format, arguments);
    va_end(arguments);
}

void text_repeat(Text *text, char byte, size_t count) {
    memset(extend(text, count), byte, count);
}

void text_little_endian(Text *text, uint64_t value, unsigned width) {
    char *room = extend(text, width);
    for (unsigned i = 0; i < width; i++, value >>= 8)
        room[i] = (char)(value & 0xff);
}

void text_escaped(Text *text, const char *untrusted) {
    while (*untrusted) {
        const char *start = untrusted;
        for (size_t length; *untrusted != '\\' && (length = utf8_printable(untrusted));)
            untrusted += length;
        text_append(text, start, (size_t)(untrusted - start));
        if (*untrusted)
            text_format(text, "\\x%02x", (unsigned char)*untrusted++);
    }
}

/* A terminal cannot show such bytes, so they could not be pasted. Octal, since some shells read on after \xNN. */
static void add_escaped_word(Text *text, const char *word) {
    text_add(text, "$'");
    while (*word) {
        size_t length = strchr("'\\", *word) ? 0 : utf8_printable(word);
        text_append(text, word, length);
        word += length;
        if (!length)
            text_format(text, "\\%03o", (unsigned char)*word++);
    }
    text_add(text, "'");
}

void text_shell_word(Text *text, const char *word) {
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=@%:,./";
    if (*word && !word[strspn(word, plain)]) {
        text_add(text, word);
        return;
    }
    const char *odd = word;
    while (utf8_printable(odd))
        odd += utf8_printable(odd);
    if (*odd) {
        add_escaped_word(text, word);
        return;
    }
    text_add(text, "'");
    for (; *word; word++) {
        if (*word == '\'')
            text_add(text, "'\\''");
        else
            text_append(text, word, 1);
    }
    text_add(text, "'");
}

void text_double(Text *text, double value) {
    char digits[32];
    for (int precision = 15; precision <= 17; precision++) {
        snprintf(digits, sizeof digits, "%.*g", precision, value);
        if (strtod(digits, NULL) == value)
            break;
    }
    text_add(text, digits);
}

const char *text_string(const Text *text) {
    return text->data ? text->data : "";
}

const char *size_to_string(Arena *arena, uint64_t bytes) {
    static const char *const units[] = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    if (bytes < KIB)
        return arena_format(arena, "%u B", (unsigned)bytes);
    double value = (double)bytes / KIB;
    size_t unit = 0;
    for (; value >= KIB && unit + 1 < COUNT_OF(units); unit++)
        value /= KIB;
    return arena_format(arena, "%.1f %s", value, units[unit]);
}
