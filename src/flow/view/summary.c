/* One tensor in a few lines. Every number has a fixed width, so that the size is known without computing any. */
#include "core/tensor/statistics.h"
#include "flow/view/view_private.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NUMBER "%16.9g"

/* Counts what it is given, and keeps what fits. */
typedef struct {
    char *data;
    size_t size, length;
} Page;

static PRINTF(2) void put(Page *page, const char *format, ...) {
    char line[128];
    va_list arguments;
    va_start(arguments, format);
    size_t length = (size_t)vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    if (page->data && range_within(page->length, length, page->size))
        memcpy(page->data + page->length, line, length);
    page->length += length;
}

static void put_name(Page *page, const char *name) {
    for (size_t length; *name; name += length ? length : 1) {
        length = *name == '\\' ? 0 : utf8_printable(name);
        if (length)
            put(page, "%.*s", (int)length, name);
        else
            put(page, "\\x%02x", (unsigned char)*name);
    }
    put(page, "\n");
}

/* Of a tensor that is longer in some sources, the rows that they all have. */
static const Output *common_rows(const Output *output) {
    while (output->first_rows)
        output = output->first_rows;
    return output;
}

static void put_summary(Page *page, const View *view, const Output *output, const Statistics *figures,
                        const double *distances) {
    const Mix *mix = output->mix;
    uint64_t count = statistics_value_count(mix);
    put(page, "name   ");
    put_name(page, output->id);
    put(page, "dtype  %s\nshape  [", dtype_info(mix->dtype)->name);
    for (unsigned axis = 0; axis < mix_rank(mix); axis++)
        put(page, "%s%" PRIu64, axis ? ", " : "", mix_shape(mix)[axis]);
    put(page, "]\nfate   %s\n", output->fate == FATE_AVERAGED ? "averaged" : "copied");
    if (!count)
        return;
    for (size_t i = 0; i < min_u64(count, FIRST_VALUES); i++)
        put(page, "%s " NUMBER, i % 4 ? "" : i ? "\n      " : "first ", figures->first[i]);
    uint64_t finite = count - figures->nans - figures->infinities;
    put(page, "\nmin    " NUMBER "\nmax    " NUMBER "\n", figures->min, figures->max);
    put(page, "mean   " NUMBER "\n", finite ? figures->sum / (double)finite : NAN);
    put(page, "norm   " NUMBER "\n", sqrt(figures->squares));
    put(page, "nan    %16.16g\ninf    %16.16g\n", (double)(figures->nans % (1ULL << 53)),
        (double)(figures->infinities % (1ULL << 53)));
    put(page, "\ndistance of each source from the average (L2), or the nan or inf that it brings in:\n");
    const Output *common = common_rows(output);
    for (size_t term = 0; term < common->mix->term_count; term++) {
        put(page, "       " NUMBER "  ", distances ? fabs(sqrt(distances[term])) : 0);
        put_name(page, view->recipe.ingredients.items[common->term_sources[term]].candidate.label);
    }
}

size_t summary_size(const View *view, const Output *output) {
    Page page = {0};
    put_summary(&page, view, output, &(Statistics){0}, NULL);
    return page.length;
}

/* The terms of later rows are some of those of the common rows, in the same order. */
static void move_distances(const Output *rows, double *own, const Output *common, double *distances) {
    for (size_t term = 0, from = 0; term < common->mix->term_count && from < rows->mix->term_count; term++) {
        if (common->term_sources[term] == rows->term_sources[from]) {
            distances[term] += own[from];
            own[from++] = 0;
        }
    }
}

Error *summary_compute(const View *view, const Output *output, Reading *reading, char *text, size_t size) {
    const Output *common = common_rows(output);
    double *distances = calloc(2 * common->mix->term_count, sizeof(double));
    if (!distances)
        return error_no_memory();
    double *own = distances + common->mix->term_count;
    Statistics figures = NO_STATISTICS;
    Error *error = NULL;
    for (const Output *rows = output; rows && !error; rows = rows->first_rows) {
        error = statistics_add(rows->mix, engine_kernel(view->setting.engine), reading, &figures, own);
        move_distances(rows, own, common, distances);
    }
    if (!error)
        put_summary(&(Page){text, size, 0}, view, output, &figures, distances);
    free(distances);
    return error;
}
