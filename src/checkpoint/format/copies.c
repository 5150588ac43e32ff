/* Telling a copy of a model from a second model. Names do not settle it: a copy may use another runtime's names, and a
 * teacher or an EMA has the model's own. So some of the model's tensors are looked for, by size and first values. */
#include "checkpoint/format/scan_private.h"
#include "checkpoint/naming/keys.h"

#include <math.h>
#include <string.h>

enum { MAX_PROBES = 32, SAMPLE_VALUES = 16, PACKED_BYTES = 1024 };

typedef struct {
    size_t count; /* 0 until it is read */
    double values[SAMPLE_VALUES];
} Sample;

typedef struct {
    Reading *reading;
    const Model *model;
    Sample *samples; /* by entry */
    size_t found, named, contradicted;
} Search;

static bool is_float(const Entry *entry) {
    return entry->tensor && entry->tensor->size && dtype_info(entry->tensor->dtype)->kind == KIND_FLOAT;
}

bool entry_is_float_weight(const Entry *entry) {
    return entry->tensor && dtype_is_averaged(entry->tensor->dtype) && !entry->is_train_state &&
           !key_is(entry->top, KEY_TRAIN_STATE);
}

static uint64_t element_count(const Tensor *tensor) {
    return tensor->size / dtype_size(tensor->dtype);
}

static Error *read_sample(Reading *reading, const Tensor *tensor, Sample *sample) {
    if (sample->count)
        return NULL;
    uint8_t raw[SAMPLE_VALUES * sizeof(double)];
    size_t width = dtype_size(tensor->dtype), count = min_u64(element_count(tensor), SAMPLE_VALUES);
    TRY(tensor_read(tensor, reading, NULL, 0, count * width, raw));
    for (sample->count = 0; sample->count < count; sample->count++)
        sample->values[sample->count] = dtype_load(tensor->dtype, raw + sample->count * width);
    return NULL;
}

/* A copy in another dtype was rounded, at worst to the 8 bits of bfloat16 or to a subnormal float16. */
static bool samples_agree(const Sample *a, const Sample *b, bool is_cast) {
    for (size_t i = 0; i < a->count; i++) {
        double x = a->values[i], y = b->values[i];
        if (x != y && !(isnan(x) && isnan(y)) && !(is_cast && fabs(x - y) <= fabs(x) * 0x1p-7 + 0x1p-24))
            return false;
    }
    return true;
}

static bool is_constant(const Sample *sample) {
    bool is_same = true;
    for (size_t i = 1; i < sample->count; i++)
        is_same &= sample->values[i] == sample->values[0];
    return is_same;
}

/* "state_dict.fc.weight" and "fc.weight" are. */
static bool are_namesakes(const char *a, const char *b) {
    size_t length = strlen(a), other = strlen(b);
    if (length < other)
        return are_namesakes(b, a);
    return string_ends(a, b) && (length == other || a[length - other - 1] == '.');
}

/* Among the wanted tensor's namesakes, or else among the rest. */
static Error *look_among(Search *search, const Entry *wanted, const Sample *sample, bool namesakes, bool *has_any,
                         bool *agrees) {
    FOR_EACH (entry, search->model->entries) {
        if (*agrees || !is_float(entry) || element_count(entry->tensor) != element_count(wanted->tensor) ||
            are_namesakes(entry->name, wanted->name) != namesakes)
            continue;
        Sample *own = &search->samples[entry - search->model->entries.items];
        TRY(read_sample(search->reading, entry->tensor, own));
        *has_any = true;
        *agrees = samples_agree(sample, own, entry->tensor->dtype != wanted->tensor->dtype);
    }
    return NULL;
}

static Error *look_for(Search *search, const Entry *wanted) {
    Sample sample = {0};
    bool has_namesake = false, has_other = false, agrees = false;
    TRY(read_sample(search->reading, wanted->tensor, &sample));
    TRY(look_among(search, wanted, &sample, true, &has_namesake, &agrees));
    /* Any two models have zeros and ones in common. */
    if (!has_namesake && !is_constant(&sample))
        TRY(look_among(search, wanted, &sample, false, &has_other, &agrees));
    search->found += agrees;
    search->named += has_namesake;
    search->contradicted += has_namesake && !agrees;
    return NULL;
}

static bool is_quantised(const Model *model) {
    FOR_EACH (entry, model->entries) {
        if (entry->is_quantised ||
            (entry->tensor && !dtype_is_averaged(entry->tensor->dtype) && entry->tensor->size > PACKED_BYTES))
            return true;
    }
    return false;
}

Error *model_is_copy(Reading *reading, const Model *model, const Model *original, bool trusts_names, bool *is_copy) {
    AUTO(arena) Arena *scratch = arena_new();
    VEC(const Entry *) weights = {0};
    FOR_EACH (entry, original->entries) {
        if (is_float(entry) && entry_is_float_weight(entry))
            VEC_PUSH(scratch, &weights, entry);
    }
    Search search = {.reading = reading, .model = model, .samples = NEW_ARRAY(scratch, Sample, model->entries.count)};
    size_t probes = min_u64(weights.count, MAX_PROBES);
    for (size_t i = 0; i < probes; i++)
        TRY(look_for(&search, weights.items[i * (weights.count - 1) / max_u64(probes - 1, 1)]));
    /* Quantising leaves only norms and embeddings as they were. */
    bool has_values = search.found && (2 * search.found >= probes || is_quantised(model)) && !search.contradicted;
    *is_copy = has_values || (trusts_names && 2 * search.named >= probes);
    return NULL;
}
