/* The pass over the sources. Threads take stretches of the subjects in order, and add what they find under one lock. */
#include "core/base/parallel.h"
#include "flow/view/check_private.h"

#include <math.h>
#include <pthread.h>
#include <string.h>

#define STRETCH_BYTES (2 * MIB)

/* The sums of a subject that is being read. There is one for each thread, however many subjects there are. */
typedef struct {
    size_t users;
    double squares;       /* of the average */
    double *from_average; /* for each source */
    bool *is_flawed;
} Tally;

typedef struct {
    Subject *subject;
    uint64_t first, count;
    Tally *tally;
} Stretch;

typedef struct {
    Survey *survey;
    const CheckWatch *watch;
    pthread_t caller;
    Comparison *comparisons;
    pthread_mutex_t lock; /* for the rest, and the check */
    Tally *tallies;
    Stretch next;
    const Subject **first_flawed, *first_shared_nan;
    uint64_t done_bytes;
    bool is_stopped;
} Pass;

static uint64_t element_bytes(const Subject *subject) {
    uint64_t size = 0;
    for (size_t term = 0; term < subject->mix->term_count; term++)
        size += dtype_size(subject->mix->terms[term]->dtype);
    return size;
}

static size_t source_of(const Pass *pass, const Subject *subject, size_t term) {
    return pass->survey->source_at[subject->term_sources[term]];
}

/* A source's further terms are replicas from other ranks. They are searched for NaN, but add to no distance. */
static bool is_first_of_source(const Subject *subject, size_t term) {
    return term == 0 || subject->term_sources[term] != subject->term_sources[term - 1];
}

/* For n terms: n pairs with the average, n with zero, the average with zero, and then the terms with each other. */
static void list_pairs(const Pass *pass, const Subject *subject, Comparison *comparison) {
    uint32_t n = (uint32_t)subject->mix->term_count;
    RowPair *pair = comparison->pairs;
    for (uint32_t row = 0; row < n; row++)
        *pair++ = (RowPair){row, n};
    for (uint32_t row = 0; row <= n; row++)
        *pair++ = (RowPair){row, n + 1};
    for (uint32_t a = 0; a < n; a++) {
        size_t last = source_of(pass, subject, a) + pass->survey->check->reach;
        for (uint32_t b = a + 1; is_first_of_source(subject, a) && b < n && source_of(pass, subject, b) <= last; b++)
            if (is_first_of_source(subject, b))
                *pair++ = (RowPair){a, b};
    }
    comparison->pair_count = (size_t)(pair - comparison->pairs);
}

static bool take_stretch(Pass *pass, Stretch *stretch) {
    Stretch *next = &pass->next;
    if (pass->is_stopped || next->subject == pass->survey->subjects.items + pass->survey->subjects.count)
        return false;
    if (!next->tally) {
        next->first = next->subject->first;
        for (next->tally = pass->tallies; next->tally->users;)
            next->tally++;
        next->tally->users = 1; /* until the subject's last stretch is taken */
    }
    const Mix *mix = next->subject->mix;
    uint64_t block = mix_block_size(mix, NULL), left = next->subject->end - next->first;
    next->count = min_u64(left, divide_up(STRETCH_BYTES, block) * block / dtype_size(mix->dtype));
    *stretch = *next;
    next->first += next->count;
    if (next->count < left)
        next->tally->users++;
    else
        *next = (Stretch){.subject = next->subject + 1};
    return true;
}

static void finish_subject(Pass *pass, Subject *subject, Tally *tally) {
    Check *check = pass->survey->check;
    CheckedTensor *result = &subject->result;
    double sum = 0, largest = -1, count = 0;
    for (size_t term = 0; term < subject->mix->term_count; term++) {
        size_t source = source_of(pass, subject, term);
        double squares = tally->from_average[source];
        if (!is_first_of_source(subject, term) || isnan(squares))
            continue;
        sum += squares;
        count++;
        result->farthest = squares > largest ? source : result->farthest;
        largest = fmax(largest, squares);
    }
    result->id = subject->id;
    result->norm = sqrt(tally->squares);
    result->spread = share_of(sqrt(share_of(sum, count)), result->norm);
    for (size_t source = 0; source < check->sources.count; source++) {
        const Subject **first = &pass->first_flawed[source];
        check->sources.items[source].flawed_tensors += tally->is_flawed[source];
        if (tally->is_flawed[source] && (!*first || subject < *first))
            *first = subject;
        tally->is_flawed[source] = false;
        tally->from_average[source] = 0;
    }
    tally->squares = 0;
}

/* Comparison put other values in the place of those that a term is to blame for, so its distances would mislead. */
static void void_distances_of_flawed_terms(Comparison *comparison, size_t term_count) {
    for (size_t i = 0; i < comparison->pair_count; i++) {
        RowPair pair = comparison->pairs[i];
        if ((pair.a < term_count && comparison->counts[pair.a].unshared) ||
            (pair.b < term_count && comparison->counts[pair.b].unshared))
            comparison->squares[i] = NAN;
    }
}

static void add_term(Pass *pass, const Stretch *stretch, const Comparison *comparison, size_t term) {
    const Subject *subject = stretch->subject;
    size_t index = source_of(pass, subject, term);
    CheckedSource *source = &pass->survey->check->sources.items[index];
    NonFiniteCount count = comparison->counts[term];
    source->non_finite.nans += count.nans;
    source->non_finite.infinities += count.infinities;
    source->non_finite.unshared += count.unshared;
    stretch->tally->is_flawed[index] |= count.unshared > 0;
    if (count.nans > count.unshared && (!pass->first_shared_nan || subject < pass->first_shared_nan))
        pass->first_shared_nan = subject;
    if (!is_first_of_source(subject, term))
        return;
    source->value_count += stretch->count;
    source->norm += comparison->squares[subject->mix->term_count + term];
    source->from_average += comparison->squares[term];
    subject->layer->from_average[index] += comparison->squares[term];
    stretch->tally->from_average[index] += comparison->squares[term];
}

static void add_stretch(Pass *pass, const Stretch *stretch, Comparison *comparison) {
    Subject *subject = stretch->subject;
    Check *check = pass->survey->check;
    size_t n = subject->mix->term_count;
    void_distances_of_flawed_terms(comparison, n);
    for (size_t term = 0; term < n; term++)
        add_term(pass, stretch, comparison, term);
    check->norm += comparison->squares[2 * n];
    subject->layer->norm += comparison->squares[2 * n];
    stretch->tally->squares += comparison->squares[2 * n];
    for (size_t i = 2 * n + 1; i < comparison->pair_count; i++) {
        size_t a = source_of(pass, subject, comparison->pairs[i].a),
               b = source_of(pass, subject, comparison->pairs[i].b);
        *check_distance_slot(check, a, b) += comparison->squares[i];
        if (b == a + 1)
            subject->layer->from_previous[b] += comparison->squares[i];
    }
    pass->done_bytes += stretch->count * element_bytes(subject);
    if (--stretch->tally->users == 0)
        finish_subject(pass, subject, stretch->tally);
}

static Error *read_stretch(const Pass *pass, const Stretch *stretch, Comparison *comparison, Reading *reading) {
    const Mix *mix = stretch->subject->mix;
    size_t size = dtype_size(mix->dtype);
    Engine *engine = pass->survey->engine;
    AUTO(fetch) Fetch *fetch = engine_fetch(engine, mix, NULL, stretch->first * size, stretch->count * size);
    list_pairs(pass, stretch->subject, comparison);
    reading_use_fetch(reading, fetch);
    Error *error = comparison_run(comparison, mix, engine_kernel(engine), reading, stretch->first, stretch->count);
    reading_use_fetch(reading, NULL);
    return reading_finish(reading, error);
}

static Error *report_progress(const Pass *pass, uint64_t done) {
    const CheckWatch *watch = pass->watch;
    bool goes_on = !watch->on_progress || !pthread_equal(pthread_self(), pass->caller) ||
                   watch->on_progress(watch->context, done, pass->survey->check->source_bytes);
    return goes_on ? NULL : error_because(CAUSE_CANCELLED, "the check was cancelled");
}

static Error *work(void *context, size_t index) {
    Pass *pass = context;
    Comparison *comparison = &pass->comparisons[index];
    AUTO(reading) Reading *reading = reading_new(engine_cache(pass->survey->engine));
    if (!reading)
        return error_no_memory();
    Error *error = NULL;
    pthread_mutex_lock(&pass->lock);
    for (Stretch stretch; take_stretch(pass, &stretch);) {
        uint64_t done = pass->done_bytes;
        pthread_mutex_unlock(&pass->lock);
        error = report_progress(pass, done);
        error = error ? error : read_stretch(pass, &stretch, comparison, reading);
        pthread_mutex_lock(&pass->lock);
        if (error)
            pass->is_stopped = true;
        else
            add_stretch(pass, &stretch, comparison);
    }
    pthread_mutex_unlock(&pass->lock);
    engine_count_reading(pass->survey->engine, reading);
    return error;
}

static void prepare(Pass *pass, size_t threads) {
    Arena *arena = pass->survey->arena;
    Check *check = pass->survey->check;
    size_t sources = check->sources.count, terms = 0;
    FOR_EACH (subject, pass->survey->subjects) {
        terms = max_u64(terms, subject->mix->term_count);
        check->source_bytes += (subject->end - subject->first) * element_bytes(subject);
    }
    pass->first_flawed = NEW_ARRAY(arena, const Subject *, sources);
    pass->comparisons = NEW_ARRAY(arena, Comparison, threads);
    pass->tallies = NEW_ARRAY(arena, Tally, threads);
    for (size_t i = 0; i < threads; i++) {
        pass->comparisons[i] = comparison_new(arena, terms, 2 * terms + 1 + sources * check->reach);
        pass->tallies[i].from_average = NEW_ARRAY(arena, double, sources);
        pass->tallies[i].is_flawed = NEW_ARRAY(arena, bool, sources);
    }
}

Error *check_measure(Survey *survey, const CheckWatch *watch) {
    if (!survey->subjects.count)
        return NULL;
    Pass pass = {.survey = survey,
                 .watch = watch,
                 .caller = pthread_self(),
                 .lock = PTHREAD_MUTEX_INITIALIZER,
                 .next.subject = survey->subjects.items};
    size_t threads = min_u64(engine_thread_count(survey->engine), PARALLEL_WAITS);
    prepare(&pass, threads);
    TRY(parallel_for(threads, threads, work, &pass));
    Check *check = survey->check;
    for (size_t i = 0; i < check->sources.count; i++)
        check->sources.items[i].first_flawed = pass.first_flawed[i] ? pass.first_flawed[i]->id : NULL;
    check->shared_nan = pass.first_shared_nan ? pass.first_shared_nan->id : NULL;
    return NULL;
}
