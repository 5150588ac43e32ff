#include "checkpoint/naming/numbers.h"
#include "checkpoint/naming/gguf_names.h"
#include "checkpoint/naming/steps.h"
#include "core/base/text.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DIGITS "0123456789"
#define JOINERS "-_="
enum { LONGEST_STEP = 18, WORD_BYTES = 16, GROUP = 3, SHORTEST_HASH = 7 };

/* Words in lower case. The earlier row is the step. */
static const struct {
    const char *words;
    StepUnit unit;
    bool is_sure;
} counters[] = {
    {"step", UNIT_UPDATES, true},      {"steps", UNIT_UPDATES, true},
    {"iter", UNIT_UPDATES, true},      {"iteration", UNIT_UPDATES, true},
    {"gs ba", UNIT_UPDATES, true}, /* NeMo, Composer */
    {"checkpoint", UNIT_SAVES, true},  {"ckpt", UNIT_SAVES, true},
    {"epoch", UNIT_EPOCHS, true},      {"it iters iterations update updates", UNIT_UPDATES, false},
    {"ep epochs", UNIT_EPOCHS, false},
};
static const char variant_words[] = "v version seed fold split run trial exp";
static const char rank_words[] = "rank shard part consolidated tp pp mp dp";

static size_t digits_at(const char *at) {
    return strspn(at, DIGITS);
}

static bool is_letter(char character) {
    return isalpha((unsigned char)character);
}

static bool is_one_of(char character, const char *set) {
    return character && strchr(set, character);
}

static void copy_word(const char *start, const char *end, char word[WORD_BYTES]) {
    snprintf(word, WORD_BYTES, "%.*s", (int)(end - start), start);
    for (; *word; word++)
        *word = (char)tolower((unsigned char)*word);
}

static void word_before(const char *name, const char *at, const char *joiners, char word[WORD_BYTES]) {
    const char *end = at - (at > name && is_one_of(at[-1], joiners)), *start = end;
    while (start > name && is_letter(start[-1]))
        start--;
    copy_word(start, end, word);
}

/* "" where the word has a number of its own, as in "lr1_step100". */
static void word_after(const char *at, char word[WORD_BYTES]) {
    const char *start = at + is_one_of(*at, "-_"), *end = start;
    while (is_letter(*end))
        end++;
    copy_word(start, digits_at(end + is_one_of(*end, JOINERS)) ? start : end, word);
}

static bool take_counter(const char *word, NameNumber *number) {
    for (size_t i = 0; i < COUNT_OF(counters); i++) {
        if (string_matches(word, counters[i].words)) {
            number->kind = NUMBER_COUNTER;
            number->unit = counters[i].unit;
            number->precedence = i;
            number->is_sure = counters[i].is_sure;
            return true;
        }
    }
    return false;
}

static bool is_year_last(const char *at) {
    return string_matches(at, "[0-3][0-9]-[0-3][0-9]-20[0-9][0-9]* [0-3][0-9]_[0-3][0-9]_20[2-3][0-9]* "
                              "[0-3][0-9].[0-3][0-9].20[0-9][0-9]*") &&
           digits_at(at + 6) == 4 && !string_starts(at + 8, "00");
}

/* "2024-03-01" or "01-03-2024", with or without a time such as "+09-00-00+00"; and "20240301_090000". */
static bool take_date(NameNumber *number) {
    const char *at = number->start;
    if ((string_matches(at, "20[0-9][0-9][-_][01][0-9][-_][0-3][0-9]*") && digits_at(at + 8) == 2) || is_year_last(at))
        at += 10;
    else if (string_matches(at, "20[0-9][0-9][01][0-9][0-3][0-9][-_T]*") && digits_at(at + 9) == 6)
        at += 8;
    else
        return false;
    size_t time_digits = 0;
    const char *end = at;
    for (size_t length; is_one_of(*end, "-_+T:") && ((length = digits_at(end + 1)) == 2 || length == 6);) {
        /* What follows a whole time is a zone, or a number of its own. */
        if (time_digits >= 6 && *end == '_' && length == 2)
            break;
        time_digits += length;
        end += 1 + length;
    }
    number->end = time_digits > 2 ? end : at;
    number->kind = NUMBER_DATE;
    return true;
}

static bool is_fraction(const char *end) {
    return *end == '.' && digits_at(end + 1);
}

static bool is_group(const char *at) {
    return is_one_of(*at, "_,") && digits_at(at + 1) == GROUP && !is_letter(at[1 + GROUP]) &&
           !is_fraction(at + 1 + GROUP);
}

/* "step_10_000". After "checkpoint" it may as well be an epoch and a batch. */
static void take_groups(NameNumber *number) {
    if (number->unit == UNIT_SAVES && is_group(number->end) && string_starts(number->end + 1, "000"))
        number->value = NO_STEP;
    if (number->unit != UNIT_UPDATES || !is_group(number->end))
        return;
    number->is_ungrouped = number->end - number->start > GROUP;
    for (; is_group(number->end) && number->end - number->start < LONGEST_STEP - GROUP; number->end += 1 + GROUP) {
        if (!number->is_ungrouped)
            number->value = number->value * 1000 + strtoll(number->end + 1, NULL, 10);
    }
}

/* "500", "10k", "1.5M", "0.31", "1e-5". */
static void take_value(NameNumber *number) {
    const char *at = number->start;
    size_t whole = digits_at(at), fraction = is_fraction(at + whole) ? digits_at(at + whole + 1) : 0;
    const char *end = at + whole + (fraction ? 1 + fraction : 0);
    size_t zeros = is_one_of(*end, "kK") ? 3 : *end == 'M' ? 6 : *end == 'B' ? 9 : 0;
    if (number->kind == NUMBER_COUNTER && is_one_of(*end, "mb"))
        zeros = *end == 'm' ? 6 : 9;
    zeros = zeros && !is_letter(end[1]) ? zeros : 0;
    bool has_exponent = number->kind != NUMBER_COUNTER && string_matches(end, "e[-+][0-9]*");
    number->end = has_exponent ? end + 2 + digits_at(end + 2) : end + (zeros != 0);
    if (has_exponent || fraction > zeros || whole + zeros > LONGEST_STEP)
        return;
    number->value = 0;
    for (; at < end; at++)
        number->value = *at == '.' ? number->value : number->value * 10 + (*at - '0');
    for (; zeros > fraction; zeros--)
        number->value *= 10;
    number->first_group = number->value;
    if (number->end == number->start + whole)
        take_groups(number);
}

/* fairseq: checkpoint_EPOCH_UPDATES.pt */
static void take_fairseq_counter(const char *name, NameNumber *number) {
    if (!string_matches(name, "checkpoint_[0-9]*_[1-9]*.pt"))
        return;
    const char *epoch = name + strlen("checkpoint_"), *updates = epoch + digits_at(epoch) + 1;
    if (updates[-1] == '_' && digits_at(updates) && string_matches(updates + digits_at(updates), ".pt -[a-z]*.pt") &&
        (number->start == epoch || number->start == updates))
        take_counter(number->start == epoch ? "epoch" : "step", number);
}

static void classify_by_what_follows(const char *name, NameNumber *number) {
    char word[WORD_BYTES];
    word_after(number->end, word);
    if (string_matches(number->end, "-of-[0-9]* _of_[0-9]*")) {
        number->kind = NUMBER_RANK;
    } else if (!string_matches(word, "ba gs it checkpoint ckpt") && take_counter(word, number)) {
        /* ESPnet: 10epoch.pth */
        number->is_sure &= number->start == name && !string_ends(word, "s");
        number->precedence += COUNT_OF(counters);
    } else if (number->value == NO_STEP || is_letter(*number->end)) {
        number->kind = NUMBER_OTHER;
    }
}

/* A metric may be negative, or no number at all. */
static size_t odd_metric_at(const char *name, const char *at) {
    if (at == name || !is_one_of(at[-1], JOINERS))
        return 0;
    size_t sign = *at == '-';
    if ((string_starts(at + sign, "nan") || string_starts(at + sign, "inf")) && !is_letter(at[sign + 3]))
        return sign + 3;
    const char *end = at + sign + digits_at(at + sign);
    return sign && end > at + sign && is_fraction(end) ? (size_t)(end - at) + 1 + digits_at(end + 1) : 0;
}

/* "5f3a9c1e", in which no part is a number. */
static size_t hash_at(const char *name, const char *at) {
    size_t length = at == name || !isalnum((unsigned char)at[-1]) ? strspn(at, DIGITS "abcdef") : 0;
    size_t letters = strspn(at, "abcdef");
    bool is_mixed = letters < length && letters + digits_at(at + letters) < length;
    return length >= SHORTEST_HASH && is_mixed && !is_letter(at[length]) && !string_starts(at + length - 1, "e-")
               ? length
               : 0;
}

bool name_next_number(const char *name, NameNumber *number) {
    const char *at = number->end ? number->end : name;
    while (*at && !digits_at(at) && !odd_metric_at(name, at) && !hash_at(name, at))
        at++;
    const char *ending = gguf_name_ending(name);
    if (ending && at >= ending)
        at += strlen(at);
    *number = (NameNumber){.start = at, .end = at, .value = NO_STEP, .first_group = NO_STEP};
    if (!digits_at(at) || hash_at(name, at)) {
        number->kind = NUMBER_OTHER;
        number->end += max_u64(odd_metric_at(name, at), hash_at(name, at));
        return *at;
    }
    char word[WORD_BYTES], dotted_word[WORD_BYTES];
    word_before(name, at, JOINERS, word);
    word_before(name, at, JOINERS ".", dotted_word);
    if (take_date(number))
        return true;
    if (!take_counter(word, number))
        number->kind = string_matches(word, variant_words)       ? NUMBER_VARIANT
                       : string_matches(dotted_word, rank_words) ? NUMBER_RANK
                                                                 : NUMBER_BARE;
    take_fairseq_counter(name, number);
    take_value(number);
    if (number->kind == NUMBER_BARE)
        classify_by_what_follows(name, number);
    return true;
}
