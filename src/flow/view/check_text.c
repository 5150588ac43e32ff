/* A check for a terminal, and for programs. */
#include "checkpoint/naming/steps.h"
#include "core/io/json.h"
#include "flow/view/check_private.h"

#include <inttypes.h>
#include <math.h>

enum { LISTED_SOURCES = 40, LISTED_TENSORS = 5, LISTED_FAULTS = 20 };

const char *check_percent(Arena *arena, double share) {
    double percent = 100 * share;
    if (isnan(percent))
        return "-";
    return arena_format(arena, percent >= 9.95 && percent < 1e5 ? "%.0f%%" : "%.2g%%", percent);
}

static void add_source_row(const Check *check, size_t index, Text *text) {
    Arena *arena = text->arena;
    const CheckedSource *source = &check->sources.items[index];
    text_format(text, "%10s  %8.4g  %9s  %12s  %13s  %-9s  ",
                source->step == NO_STEP ? "-" : arena_format(arena, "%" PRId64, source->step), source->weight,
                isnan(source->norm) ? "-" : arena_format(arena, "%.5g", source->norm),
                check_percent(arena, share_of(source->from_average, check->norm)),
                check_percent(arena, share_of(check_distance(check, index - 1, index), check->norm)),
                verdict_name(source->verdict));
    text_escaped(text, source->label);
    text_add(text, "\n");
}

void check_add_table(const Check *check, Text *text) {
    size_t count = check->sources.count;
    text_format(text, "%10s  %8s  %9s  %12s  %13s  %-9s  %s\n", "step", "weight", "norm", "from average",
                "from previous", "verdict", "source");
    for (size_t i = 0; i < count; i++) {
        if (count <= LISTED_SOURCES || i < LISTED_SOURCES / 2 || i >= count - LISTED_SOURCES / 2)
            add_source_row(check, i, text);
        else if (i == LISTED_SOURCES / 2)
            text_format(text, "%10s  and %zu more\n", "...", count - LISTED_SOURCES);
    }
    if (check->tensors.count)
        text_format(text, "\n%10s  tensors that differ most, and the farthest source\n", "spread");
    for (size_t i = 0; i < min_u64(check->tensors.count, LISTED_TENSORS); i++) {
        const CheckedTensor *tensor = &check->tensors.items[i];
        text_format(text, "%10s  ", check_percent(text->arena, tensor->spread));
        text_escaped(text, tensor->id);
        text_add(text, "  ");
        text_escaped(text, check->sources.items[tensor->farthest].label);
        text_add(text, "\n");
    }
    text_add(text, "\n");
}

void check_add_findings(const Check *check, Text *text) {
    size_t faults = 0;
    FOR_EACH (finding, check->findings) {
        if (finding->verdict != VERDICT_SOUND && ++faults > LISTED_FAULTS)
            continue;
        text_escaped(text, finding->text);
        text_add(text, "\n");
    }
    if (faults > LISTED_FAULTS)
        text_format(text, "%zu more sources are at fault; --json lists all\n", faults - LISTED_FAULTS);
    if (!check->advice)
        return;
    /* As in any message, where backslashes stay, so that the words can be pasted. */
    AUTO(error) Error *advice = error_new("To leave %s out: %s", faults == 1 ? "it" : "them", check->advice);
    text_format(text, "%s\n", error_message(advice));
}

/* JSON has no NaN or infinity. */
static void add_number(Text *text, const char *before, double value) {
    text_add(text, before);
    text_format(text, isfinite(value) ? "%.7g" : "null", value);
}

static void add_string(Text *text, const char *before, const char *string) {
    text_add(text, before);
    if (string)
        json_quote(text, string);
    else
        text_add(text, "null");
}

static void add_numbers(Text *text, const char *key, const double *values, size_t count) {
    text_format(text, ", \"%s\": [", key);
    for (size_t i = 0; i < count; i++)
        add_number(text, i ? ", " : "", values[i]);
    text_add(text, "]");
}

static void add_source(const Check *check, size_t index, Text *text) {
    const CheckedSource *source = &check->sources.items[index];
    add_string(text, "{\"path\": ", source->path);
    text_format(text, source->step == NO_STEP ? ", \"step\": null" : ", \"step\": %" PRId64, source->step);
    add_number(text, ", \"weight\": ", source->weight);
    add_string(text, ", \"verdict\": ", verdict_name(source->verdict));
    text_format(text, source->verdict == VERDICT_DUPLICATE ? ", \"duplicate_of\": %zu" : ", \"duplicate_of\": null",
                source->other);
    text_format(text, ", \"nan\": %" PRIu64 ", \"infinite\": %" PRIu64 ", \"unshared_non_finite\": %" PRIu64,
                source->non_finite.nans, source->non_finite.infinities, source->non_finite.unshared);
    add_string(text, ", \"first_non_finite_tensor\": ", source->first_flawed);
    add_number(text, ", \"norm\": ", source->norm);
    add_number(text, ", \"from_average\": ", source->from_average);
    add_number(text, ", \"from_previous\": ", check_distance(check, index - 1, index));
    add_number(text, ", \"from_next\": ", check_distance(check, index, index + 1));
    text_add(text, "}");
}

static void add_distances(const Check *check, size_t index, Text *text) {
    for (size_t other = 0; other < check->sources.count; other++)
        add_number(text, other ? ", " : "[", check_distance(check, index, other));
    text_add(text, "]");
}

static void add_layer(const Check *check, size_t index, Text *text) {
    const CheckedLayer *layer = &check->layers.items[index];
    add_string(text, "{\"name\": ", layer->name);
    add_number(text, ", \"norm\": ", layer->norm);
    add_number(text, ", \"movement\": ", layer->movement);
    add_numbers(text, "from_average", layer->from_average, check->sources.count);
    add_numbers(text, "from_previous", layer->from_previous, check->sources.count);
    text_add(text, "}");
}

static void add_tensor(const Check *check, size_t index, Text *text) {
    const CheckedTensor *tensor = &check->tensors.items[index];
    add_string(text, "{\"name\": ", tensor->id);
    add_number(text, ", \"norm\": ", tensor->norm);
    add_number(text, ", \"spread\": ", tensor->spread);
    text_format(text, ", \"farthest\": %zu}", tensor->farthest);
}

static void add_finding(const Check *check, size_t index, Text *text) {
    json_quote(text, check->findings.items[index].text);
}

static void add_list(const Check *check, Text *text, const char *key, size_t count,
                     void (*add)(const Check *, size_t, Text *)) {
    text_format(text, ",\n  \"%s\": [", key);
    for (size_t i = 0; i < count; i++) {
        text_add(text, i ? ",\n    " : "\n    ");
        add(check, i, text);
    }
    text_add(text, count ? "\n  ]" : "]");
}

void check_add_json(const Check *check, Text *text) {
    size_t count = check->sources.count;
    text_format(text, "{\n  \"finite\": %s", check->is_finite ? "true" : "false");
    add_number(text, ",\n  \"norm\": ", check->norm);
    add_number(text, ",\n  \"lora_factors_error\": ", check->factors_error);
    add_list(check, text, "findings", check->findings.count, add_finding);
    add_list(check, text, "sources", count, add_source);
    add_list(check, text, "distances", count <= CHECK_ALL_PAIRS ? count : 0, add_distances);
    add_list(check, text, "layers", check->layers.count, add_layer);
    add_list(check, text, "tensors", check->tensors.count, add_tensor);
    text_add(text, "\n}\n");
}
