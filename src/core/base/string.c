#include "core/base/text.h"

#include <ctype.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool string_equal(const char *a, const char *b) {
    return a == b || (a && b && !strcmp(a, b));
}

bool string_starts(const char *string, const char *prefix) {
    return !strncmp(string, prefix, strlen(prefix));
}

bool string_ends(const char *string, const char *suffix) {
    size_t length = strlen(string), suffix_length = strlen(suffix);
    return length >= suffix_length && !strcmp(string + length - suffix_length, suffix);
}

bool string_matches(const char *string, const char *patterns) {
    while (*patterns) {
        char pattern[128];
        size_t length = strcspn(patterns, " ");
        snprintf(pattern, sizeof pattern, "%.*s", (int)length, patterns);
        if (!fnmatch(pattern, string, 0))
            return true;
        patterns += length + (patterns[length] != '\0');
    }
    return false;
}

int string_compare_natural(const char *a, const char *b) {
    const char *left = a, *right = b;
    while (*left && *right) {
        if (isdigit((unsigned char)*left) && isdigit((unsigned char)*right)) {
            left += strspn(left, "0");
            right += strspn(right, "0");
            size_t digits = strspn(left, "0123456789"), right_digits = strspn(right, "0123456789");
            if (digits != right_digits)
                return digits < right_digits ? -1 : 1;
            int order = memcmp(left, right, digits);
            if (order)
                return order;
            left += digits;
            right += digits;
        } else if (*left == *right) {
            left++;
            right++;
        } else {
            break;
        }
    }
    return *left != *right ? (unsigned char)*left - (unsigned char)*right : strcmp(a, b);
}

bool string_to_count(const char *string, int64_t *value) {
    int64_t total = 0;
    if (!*string)
        return false;
    for (; *string; string++) {
        if (!isdigit((unsigned char)*string) || __builtin_mul_overflow(total, 10, &total) ||
            __builtin_add_overflow(total, *string - '0', &total))
            return false;
    }
    *value = total;
    return true;
}

size_t utf8_decode(const char *string, uint32_t *code) {
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *bytes = (const unsigned char *)string;
    *code = bytes[0];
    if (*code < 0x80)
        return *code != 0;
    size_t length = *code < 0xc0 || *code > 0xf4 ? 0 : *code < 0xe0 ? 2 : *code < 0xf0 ? 3 : 4;
    *code &= 0x7fU >> length;
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80)
            return 0;
        *code = *code << 6 | (bytes[i] & 0x3fU);
    }
    bool is_surrogate = *code >= 0xd800 && *code <= 0xdfff;
    return *code < smallest[length] || *code > 0x10ffff || is_surrogate ? 0 : length;
}

size_t utf8_printable(const char *string) {
    uint32_t code;
    size_t length = utf8_decode(string, &code);
    bool is_control = code < 0x20 || (code >= 0x7f && code < 0xa0);
    bool moves_text = (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
    return is_control || moves_text ? 0 : length;
}

bool string_unescape_percents(char *string) {
    char *out = string;
    for (; *string; string++) {
        if (*string != '%') {
            *out++ = *string;
            continue;
        }
        if (!isxdigit((unsigned char)string[1]) || !isxdigit((unsigned char)string[2]))
            return false;
        *out = (char)strtol((char[]){string[1], string[2], '\0'}, NULL, 16);
        if (!*out++)
            return false;
        string += 2;
    }
    *out = '\0';
    return true;
}
