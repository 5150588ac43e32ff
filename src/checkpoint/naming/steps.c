#include "checkpoint/naming/steps.h"
#include "checkpoint/naming/files.h"
#include "checkpoint/naming/series.h"
#include "core/base/text.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define DIGITS "0123456789"
enum { LONGEST_STEP = 18, LONGEST_NUMBER = 9 };

/* In both tables the first that is found counts. */
static const char *const step_keys[] = {"global_step", "global_steps", "iteration",   "step",  "steps",
                                        "iter_num",    "iter",         "num_updates", "epoch", "current_epoch"};

static const ProgressKey progress_keys[] = {
    {"global_step", NULL},
    {"global_steps", NULL},
    {"batch_idx_train", NULL},       /* icefall */
    {"total_step", "step_in_epoch"}, /* FunASR, whose "step" starts again each epoch */
    {"meta.iter", NULL},             /* MMEngine */
    {"state.timestamp.batch", NULL}, /* Composer */
};

static int64_t whole_number_at(const char *at) {
    size_t length = strspn(at, DIGITS);
    bool is_fraction = at[length] == '.' && isdigit((unsigned char)at[length + 1]);
    return length && length <= LONGEST_STEP && !is_fraction ? strtoll(at, NULL, 10) : NO_STEP;
}

int64_t name_step(const char *name) {
    NamePlace place = name_place(name);
    return place.is_sure ? place.step : NO_STEP;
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

/* How surely a metric's name starts here: "loss" is the end of another name in "val_loss" and "top5_loss". */
typedef enum { START_NEVER, START_AFTER_WORD, START_AFTER_DASH, START_SURE } MetricStart;

static MetricStart metric_start(const char *name, const char *at) {
    if (at == name)
        return START_SURE;
    if (isalpha((unsigned char)at[-1]))
        return START_NEVER;
    for (NameNumber number = {0}; name_next_number(name, &number);) {
        bool is_glued = number.start > name && isalpha((unsigned char)number.start[-1]);
        bool is_value = !is_glued || number.kind != NUMBER_BARE;
        if (is_value && (number.end == at || number.end + 1 == at))
            return START_SURE;
    }
    if (at[-1] != '_')
        return START_AFTER_DASH;
    return at - name >= 2 && isalpha((unsigned char)at[-2]) && strchr(name, '=') ? START_NEVER : START_AFTER_WORD;
}

/* NULL where no value follows. */
static const char *value_after(const char *after) {
    if (*after && strchr("=_-", *after))
        return string_matches(after + 1, "[0-9]* -[0-9]* .[0-9]* nan* inf* -inf*") ? after + 1 : NULL;
    size_t digits = strspn(after, DIGITS);
    return digits && string_matches(after + digits, ".[0-9]*") ? after : NULL;
}

double name_metric(const char *name, const char *metric) {
    MetricStart best = START_NEVER;
    double value = NAN;
    for (const char *at = name; (at = strstr(at, metric)); at++) {
        const char *text = value_after(at + strlen(metric));
        MetricStart start = text ? metric_start(name, at) : START_NEVER;
        if (start != START_NEVER && start >= best)
            value = start == best ? NAN : strtod(text, NULL);
        best = start > best ? start : best;
    }
    return isfinite(value) ? value : NAN;
}

const ProgressKey *progress_key_at(size_t index) {
    return index < COUNT_OF(progress_keys) ? &progress_keys[index] : NULL;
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
