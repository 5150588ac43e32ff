/* One tensor in a few lines. Every number has a fixed width, so that the size is known without computing any. */
#include "flow/view/view_private.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { FIRST_VALUES = 8, STEP_VALUES = 8192 };
#define NUMBER "%16.9g"

typedef struct {
    double first[FIRST_VALUES];
    double min, max, sum, squares;
    uint64_t nans;
    double *distances; /* squared, for each term */
} Figures;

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

/* Complex numbers count by component; quantised codes have no value. */
static uint64_t value_count(const Mix *mix) {
    const DTypeInfo *info = dtype_info(mix->dtype);
    return info->kind == KIND_QUANTISED ? 0 : mix_size(mix, NULL) / dtype_size(info->component);
}

static void put_summary(Page *page, const View *view, const Output *output, const Figures *figures) {
    const Mix *mix = output->mix;
    uint64_t count = value_count(mix);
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
    bool has_numbers = figures->nans < count;
    put(page, "\nmin    " NUMBER "\nmax    " NUMBER "\n", has_numbers ? figures->min : NAN,
        has_numbers ? figures->max : NAN);
    put(page, "mean   " NUMBER "\n", has_numbers ? figures->sum / (double)(count - figures->nans) : NAN);
    put(page, "norm   " NUMBER "\nnan    %16.16g\n", sqrt(figures->squares), (double)(figures->nans % (1ULL << 53)));
    put(page, "\ndistance of each source from the average (L2):\n");
    for (size_t term = 0; term < mix->term_count; term++) {
        put(page, "       " NUMBER "  ", figures->distances ? sqrt(figures->distances[term]) : 0);
        put_name(page, view->recipe.ingredients.items[output->term_sources[term]].candidate.label);
    }
}

size_t summary_size(const View *view, const Output *output) {
    Page page = {0};
    put_summary(&page, view, output, &(Figures){0});
    return page.length;
}

static void load_values(DType dtype, const uint8_t *raw, size_t count, double *values) {
    DType component = dtype_info(dtype)->component;
    for (size_t i = 0, size = dtype_size(component); i < count; i++)
        values[i] = dtype_load(component, raw + i * size);
}

/* NaNs are counted, and left out of the other figures. */
static Error *add_step(const View *view, const Mix *mix, Reading *reading, uint64_t start, size_t count,
                       Figures *figures) {
    _Alignas(double) uint8_t raw[STEP_VALUES * sizeof(double)];
    double average[STEP_VALUES], term_values[STEP_VALUES];
    size_t size = dtype_size(dtype_info(mix->dtype)->component);
    TRY(engine_compute(view->setting.engine, mix, reading, NULL, start * size, count * size, raw));
    load_values(mix->dtype, raw, count, average);
    if (start == 0)
        memcpy(figures->first, average, min_u64(count, FIRST_VALUES) * sizeof(double));
    for (size_t i = 0; i < count; i++) {
        figures->nans += isnan(average[i]) != 0;
        figures->min = fmin(figures->min, average[i]);
        figures->max = fmax(figures->max, average[i]);
        figures->sum += isnan(average[i]) ? 0 : average[i];
        figures->squares += isnan(average[i]) ? 0 : average[i] * average[i];
    }
    for (size_t term = 0; term < mix->term_count; term++) {
        const Tensor *tensor = mix->terms[term];
        size = dtype_size(dtype_info(tensor->dtype)->component);
        TRY(reading_use_slot(reading, term));
        TRY(tensor_read(tensor, reading, NULL, start * size, count * size, raw));
        load_values(tensor->dtype, raw, count, term_values);
        for (size_t i = 0; i < count; i++) {
            double difference = isnan(average[i]) || term_values[i] == average[i] ? 0 : term_values[i] - average[i];
            figures->distances[term] += difference * difference;
        }
    }
    return NULL;
}

Error *summary_compute(const View *view, const Output *output, Reading *reading, char *text, size_t size) {
    const Mix *mix = output->mix;
    Figures figures = {.min = INFINITY, .max = -INFINITY, .distances = calloc(mix->term_count, sizeof(double))};
    Error *error = figures.distances ? NULL : error_no_memory();
    for (uint64_t start = 0, count = value_count(mix); start < count && !error; start += STEP_VALUES)
        error = add_step(view, mix, reading, start, min_u64(count - start, STEP_VALUES), &figures);
    if (!error)
        put_summary(&(Page){text, size, 0}, view, output, &figures);
    free(figures.distances);
    return error;
}
