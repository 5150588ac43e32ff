#include "checkpoint/naming/series.h"
#include "checkpoint/naming/files.h"
#include "checkpoint/naming/steps.h"
#include "core/base/text.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

static const char *const average_words[] = {"avg", "ave", "average", "averaged", "avgmodel", "swa", "soup"};

/* Under a word that may mean something else, as in "resnet_90epochs_5000.pt", a number at the end is the step. */
static void take_trailing_number(const char *name, const NameNumber *last, NamePlace *place) {
    const char *extension = name_checkpoint_extension(name), *end = extension ? extension : name + strlen(name);
    if (!place->is_sure && last->end == end && (last->kind == NUMBER_BARE || last->kind == NUMBER_VARIANT) &&
        (isalpha((unsigned char)end[-1]) || name_trailing_number(name) != NO_STEP)) {
        place->step = last->value;
        place->first_group = last->first_group;
        place->unit = UNIT_NONE;
        place->epoch = NO_STEP;
    }
}

static bool is_better_counter(const NameNumber *number, const NameNumber *best) {
    if (!best->start || (number->value == NO_STEP) != (best->value == NO_STEP))
        return !best->start || best->value == NO_STEP;
    return number->precedence < best->precedence;
}

NamePlace name_place(const char *name) {
    NamePlace place = {.epoch = NO_STEP, .rank = NO_STEP};
    NameNumber best = {.value = NO_STEP, .first_group = NO_STEP}, last = {0};
    for (NameNumber number = {0}; name_next_number(name, &number); last = number) {
        if (number.kind == NUMBER_COUNTER && is_better_counter(&number, &best)) {
            best = number;
            place.has_later_number = false;
        } else if (number.kind == NUMBER_BARE || number.kind == NUMBER_COUNTER) {
            place.has_later_number = true;
        }
        if (number.unit == UNIT_EPOCHS && place.epoch == NO_STEP)
            place.epoch = number.value;
        if (number.kind == NUMBER_RANK && number.value != NO_STEP && number.value <= INT32_MAX)
            place.rank = number.value + (place.rank == NO_STEP ? 0 : place.rank);
        place.is_shard |= number.kind == NUMBER_RANK && string_matches(number.end, "?of?[0-9]*");
        place.bare_count += number.kind == NUMBER_BARE || number.kind == NUMBER_DATE;
    }
    place.step = best.value;
    place.first_group = best.first_group;
    place.counter = best.start ? strtod(best.start, NULL) : 0;
    place.unit = best.unit;
    place.epoch = best.unit == UNIT_EPOCHS ? NO_STEP : place.epoch;
    place.is_sure = best.is_sure && !name_is(name, NAME_NO_STEP);
    place.is_ungrouped = best.is_ungrouped;
    take_trailing_number(name, &last, &place);
    return place;
}

const char *name_masked(Arena *arena, const char *name, NameMask mask) {
    Text text = {.arena = arena};
    const char *copied = name;
    bool is_past_lead = mask != MASK_COUNTERS;
    for (NameNumber number = {0}; name_next_number(name, &number);) {
        is_past_lead |= number.kind == NUMBER_COUNTER;
        bool is_rank = number.kind == NUMBER_RANK;
        bool stays =
            is_rank || number.kind == NUMBER_VARIANT || (mask == MASK_WHOLE_NUMBERS && number.value == NO_STEP);
        if (mask == MASK_RANKS ? is_rank : is_past_lead && !stays) {
            text_format(&text, "%.*s%c", (int)(number.start - copied), copied, ANY_NUMBER);
            copied = number.end;
        }
    }
    text_add(&text, copied);
    return text.data;
}

const char *name_without_version(Arena *arena, const char *name) {
    const char *extension = name_checkpoint_extension(name), *at = extension;
    while (at && at > name && isdigit((unsigned char)at[-1]))
        at--;
    if (at == extension || at - name < 3 || !string_starts(at - 2, "-v"))
        return NULL;
    return arena_format(arena, "%.*s%s", (int)(at - 2 - name), name, extension);
}

/* "avg_loss=0.31", "avg_val_acc_0.9" */
static bool starts_metric(const char *rest) {
    size_t length = strspn(rest, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_");
    const char *value = rest + length + (rest[length] == '=' || rest[length] == '-');
    value += *value == '-';
    size_t digits = strspn(value, "0123456789");
    return string_matches(value + digits, ".[0-9]*") || (rest[length] == '=' && !digits);
}

bool name_says_average(const char *name) {
    for (size_t i = 0; i < COUNT_OF(average_words); i++) {
        for (const char *end = name; (end = name_after_word(name, end, average_words[i]));) {
            if (!isalpha((unsigned char)*end) && !starts_metric(end))
                return true;
        }
    }
    return false;
}

/* "01-03-2024" as a number that rises with time; 0 if it cannot be read that way round. */
static long read_date(const char *date, bool is_day_first) {
    long first = strtol(date, NULL, 10), second = strtol(date + 3, NULL, 10), month = is_day_first ? second : first;
    return month > 12 ? 0 : strtol(date + 6, NULL, 10) * 10000 + month * 100 + (is_day_first ? first : second);
}

static bool date_may_be_later(const char *a, const char *b) {
    for (int is_day_first = 0; is_day_first < 2; is_day_first++) {
        if (read_date(b, is_day_first) && read_date(a, is_day_first) > read_date(b, is_day_first))
            return true;
    }
    return false;
}

bool name_hides_order(const char *a, const char *b) {
    NameNumber left = {0}, right = {0};
    while (name_next_number(a, &left) && name_next_number(b, &right)) {
        size_t length = (size_t)(left.end - left.start);
        if (length == (size_t)(right.end - right.start) && !memcmp(left.start, right.start, length))
            continue;
        if (left.kind == NUMBER_DATE && right.kind == NUMBER_DATE)
            return !isdigit((unsigned char)left.start[2]) && date_may_be_later(left.start, right.start);
        return left.kind == NUMBER_OTHER && left.value == NO_STEP;
    }
    return false;
}
