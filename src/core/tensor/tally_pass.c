/* Threads take stretches of blocks in any order. Each block's sums wait in a table until its round is over, and are
 * then added in order, so that the result depends on no thread and memory on no tensor's size. */
#include "core/base/cancellation.h"
#include "core/base/parallel.h"
#include "core/io/fetch.h"
#include "core/tensor/merge_private.h"

#include <stdlib.h>
#include <string.h>

enum { ROUND_BLOCKS = 4096, LOCAL_STRETCH = 4, MOST_HELPERS = 15 };
#define TABLE_BYTES (2 * MIB)
#define FETCH_BYTES (8 * MIB)
/* For the sums and bins of all the helpers together. */
#define HELPER_BYTES (16 * MIB)

typedef struct {
    const Pass *pass;
    Tallies *tallies;
    uint64_t first, end, stretch; /* in blocks */
    atomic_uint_fast64_t next;
    double *table;
    pthread_mutex_t lock; /* for the pass's bins and figures */
} Round;

typedef struct {
    const Pass *pass;
    Tiler tiler;
    Lanes *sums;
    uint64_t *bins;
} Worker;

static Error *walk_block(Tiler *tiler, uint64_t block, bool sifts, TileVisit visit, void *context) {
    uint64_t first = block * SUM_BLOCK;
    return tiler_walk_span(tiler, first, min_u64(SUM_BLOCK, mix_element_count(tiler->mix) - first), sifts, visit,
                           context);
}

static Error *add_tile(Tiler *tiler, void *context) {
    const Worker *worker = context;
    worker->pass->add_tile(worker->pass, tiler, worker->sums, worker->bins);
    return NULL;
}

static Error *add_stretch(const Round *round, Worker *worker, uint64_t first, uint64_t end) {
    const Pass *pass = round->pass;
    for (uint64_t block = first; block < end; block++) {
        memset(worker->sums, 0, pass->sum_count * sizeof(Lanes));
        TRY(walk_block(&worker->tiler, block, pass->sifts, add_tile, worker));
        double *sums = round->table + (block - round->first) * pass->sum_count;
        for (size_t i = 0; i < pass->sum_count; i++) {
            sums[i] = 0;
            for (size_t lane = 0; lane < ROW_LANES; lane++)
                sums[i] += worker->sums[i][lane];
        }
    }
    return NULL;
}

static Error *read_stretch(const Round *round, Worker *worker, uint64_t first, uint64_t end) {
    TRY(cancellation_check());
    if (tallies_are_stopped(round->tallies))
        return error_because(CAUSE_CANCELLED, "interrupted");
    const Mix *mix = round->pass->mix;
    Reading *reading = worker->tiler.reading;
    AUTO(fetch) Fetch *fetch = mix->merge->state->is_remote ? fetch_new(round->pass->cache) : NULL;
    if (fetch) {
        uint64_t block_size = SUM_BLOCK * dtype_size(mix->dtype);
        mix_advise(mix, fetch_advisor(fetch), NULL, first * block_size, (end - first) * block_size);
        tallies_count(round->tallies, fetch_run(fetch, 2 * FETCH_BYTES));
    }
    reading_use_fetch(reading, fetch);
    Error *error = add_stretch(round, worker, first, end);
    reading_use_fetch(reading, NULL);
    tallies_count(round->tallies, reading_take_count(reading));
    return reading_finish(reading, error);
}

static Error *take_stretches(Round *round, Worker *worker, Reading *reading) {
    const Pass *pass = round->pass;
    TRY(tiler_open(&worker->tiler, pass->mix, pass->kernel, reading, false));
    for (uint64_t first; (first = atomic_fetch_add(&round->next, round->stretch)) < round->end;)
        TRY(read_stretch(round, worker, first, min_u64(first + round->stretch, round->end)));
    pthread_mutex_lock(&round->lock);
    for (size_t i = 0; i < pass->bin_count; i++)
        pass->bins[i] += worker->bins[i];
    pass->figures->first_flaw = min_u64(pass->figures->first_flaw, worker->tiler.first_flaw);
    pthread_mutex_unlock(&round->lock);
    return NULL;
}

static size_t worker_size(const Pass *pass) {
    return pass->sum_count * sizeof(Lanes) + (pass->bin_count + 1) * sizeof(uint64_t);
}

static Error *work(void *context, size_t index) {
    (void)index;
    Round *round = context;
    const Pass *pass = round->pass;
    AUTO(reading) Reading *reading = reading_new(pass->cache);
    Lanes *sums = calloc(1, worker_size(pass));
    Error *error =
        reading && sums
            ? take_stretches(round, &(Worker){pass, {0}, sums, (uint64_t *)(sums + pass->sum_count)}, reading)
            : error_no_memory();
    free(sums);
    if (error)
        round->next = round->end;
    return error;
}

static Error *run_round(Round *round) {
    uint64_t stretches = divide_up(round->end - round->first, round->stretch);
    size_t affordable = min_u64(MOST_HELPERS, divide_up(HELPER_BYTES, worker_size(round->pass)));
    size_t helpers = tallies_borrow_helpers(round->tallies, min_u64(stretches - 1, affordable));
    round->next = round->first;
    Error *error = helpers ? parallel_for(helpers + 1, helpers + 1, work, round) : work(round, 0);
    tallies_return_helpers(round->tallies, helpers);
    return error;
}

static void add_round(const Round *round) {
    const Pass *pass = round->pass;
    for (uint64_t block = round->first; block < round->end; block++) {
        const double *sums = round->table + (block - round->first) * pass->sum_count;
        if (pass->add_block)
            pass->add_block(pass, block, sums);
        for (size_t i = 0; !pass->add_block && i < pass->sum_count; i++)
            pass->totals[i] += sums[i];
    }
}

static uint64_t stretch_of(const Mix *mix) {
    uint64_t block_bytes = mix->term_count * SUM_BLOCK * dtype_size(mix->terms[0]->dtype);
    return mix->merge->state->is_remote ? divide_up(FETCH_BYTES, block_bytes) : LOCAL_STRETCH;
}

Error *pass_run(const Pass *pass) {
    uint64_t blocks = divide_up(mix_element_count(pass->mix), SUM_BLOCK);
    size_t row_size = max_u64(pass->sum_count, 1) * sizeof(double);
    uint64_t length = min_u64(min_u64(blocks, ROUND_BLOCKS), divide_up(TABLE_BYTES, row_size));
    Round round = {.pass = pass,
                   .tallies = pass->mix->merge->state->tallies,
                   .stretch = stretch_of(pass->mix),
                   .table = calloc(length, row_size),
                   .lock = PTHREAD_MUTEX_INITIALIZER};
    if (!round.table)
        return error_no_memory();
    Error *error = NULL;
    for (; !error && round.end < blocks; round.first = round.end) {
        round.end = min_u64(round.first + length, blocks);
        error = run_round(&round);
        if (!error)
            add_round(&round);
    }
    free(round.table);
    return error;
}

Error *pass_visit_block(const Pass *pass, uint64_t block, TileVisit visit, void *context) {
    TRY(cancellation_check());
    AUTO(reading) Reading *reading = reading_new(pass->cache);
    if (!reading)
        return error_no_memory();
    Tiler tiler;
    TRY(tiler_open(&tiler, pass->mix, pass->kernel, reading, false));
    Error *error = walk_block(&tiler, block, false, visit, context);
    tallies_count(pass->mix->merge->state->tallies, reading_take_count(reading));
    return reading_finish(reading, error);
}
