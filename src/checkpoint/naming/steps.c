#include "checkpoint/naming/steps.h"
#include "checkpoint/naming/files.h"
#include "core/base/text.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define DIGITS "0123456789"
enum { LONGEST_STEP = 18, LONGEST_NUMBER = 9 };

/* In both tables the first that is found counts. */
static const char *const step_words[] = {"step", "steps", "iter", "iteration", "gs", "checkpoint", "ckpt", "epoch"};
static const char *const step_keys[] = {"global_step", "global_steps", "iteration",   "step", "steps",
                                        "iter_num",    "iter",         "num_updates", "epoch"};

static int64_t whole_number_at(const char *at) {
    size_t length = strspn(at, DIGITS);
    bool is_fraction = at[length] == '.' && isdigit((unsigned char)at[length + 1]);
    return length && length <= LONGEST_STEP && !is_fraction ? strtoll(at, NULL, 10) : NO_STEP;
}

static int64_t number_after(const char *name, const char *word) {
    for (const char *at = name; (at = name_after_word(name, at, word));) {
        const char *digits = at + (*at && strchr("-_=", *at));
        /* fairseq: checkpoint_EPOCH_STEP.pt */
        const char *next = digits + strspn(digits, DIGITS);
        if (string_starts(name, "checkpoint_") && string_matches(next, "_[0-9]*.pt") &&
            next[1 + strspn(next + 1, DIGITS)] == '.' && whole_number_at(next + 1) != NO_STEP)
            digits = next + 1;
        if (whole_number_at(digits) != NO_STEP)
            return whole_number_at(digits);
    }
    return NO_STEP;
}

int64_t name_step(const char *name) {
    int64_t step = NO_STEP;
    for (size_t i = 0; i < COUNT_OF(step_words) && step == NO_STEP; i++)
        step = number_after(name, step_words[i]);
    return step;
}

int64_t name_trailing_number(const char *name) {
    const char *end = name_checkpoint_extension(name);
    end = end ? end : name + strlen(name);
    const char *start = end;
    while (start > name && isdigit((unsigned char)start[-1]))
        start--;
    bool ends_fraction = start - name >= 2 && start[-1] == '.' && isdigit((unsigned char)start[-2]);
    bool is_version = start - name >= 2 && start[-1] == 'v' && start[-2] == '-';
    bool is_hash = strspn(name, DIGITS "abcdef") >= 32;
    return ends_fraction || is_version || is_hash ? NO_STEP : whole_number_at(start);
}

bool name_has_numbers(const char *name, const char *pattern, uint64_t *numbers) {
    for (; *pattern; pattern++) {
        if (*pattern != '#') {
            if (*name++ != *pattern)
                return false;
            continue;
        }
        size_t digits = strspn(name, DIGITS);
        if (!digits || digits > LONGEST_NUMBER)
            return false;
        if (numbers)
            *numbers++ = strtoull(name, NULL, 10);
        name += digits;
    }
    return !*name;
}

double name_metric(const char *name, const char *metric) {
    for (const char *at = name; (at = strstr(at, metric)); at++) {
        const char *after = at + strlen(metric);
        bool starts_word = at == name || !isalpha((unsigned char)at[-1]);
        if (at - name >= 2 && at[-1] == '_' && isalpha((unsigned char)at[-2]) && strchr(name, '='))
            starts_word = false;
        if (!starts_word || !*after || !strchr("=_-", *after) || !string_matches(after + 1, "[0-9]* -[0-9]* .[0-9]*"))
            continue;
        return strtod(after + 1, NULL);
    }
    return NAN;
}

const char *step_key_at(size_t index) {
    return index < COUNT_OF(step_keys) ? step_keys[index] : NULL;
}

bool key_is_step(const char *key) {
    for (size_t i = 0; i < COUNT_OF(step_keys); i++) {
        if (string_equal(key, step_keys[i]))
            return true;
    }
    return false;
}
