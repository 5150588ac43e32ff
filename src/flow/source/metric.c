/* The metrics that trainers save with a checkpoint. */
#include "checkpoint/naming/files.h"
#include "core/io/json.h"
#include "flow/source/save_private.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

static double metric_in_history(const cJSON *state, const char *name, const char *eval_name) {
    const cJSON *step = json_get(state, "global_step"), *record;
    double value = NAN;
    cJSON_ArrayForEach (record, json_get(state, "log_history")) {
        const cJSON *found = json_get(record, name) ? json_get(record, name) : json_get(record, eval_name);
        if (cJSON_IsNumber(found) && cJSON_Compare(json_get(record, "step"), step, true))
            value = found->valuedouble;
    }
    return value;
}

static double trainer_metric(Arena *arena, const cJSON *state, const char *name) {
    double value = metric_in_history(state, name, name);
    return isnan(value) ? metric_in_history(state, name, arena_format(arena, "eval_%s", name)) : value;
}

/* Orbax saves whatever tree it was given; dots lead into it. */
static double orbax_metric(Arena *arena, const cJSON *tree, const char *name) {
    for (const char *dot; !json_get(tree, name) && (dot = strchr(name, '.')); name = dot + 1)
        tree = json_get(tree, arena_substring(arena, name, (size_t)(dot - name)));
    return cJSON_IsNumber(json_get(tree, name)) ? json_get(tree, name)->valuedouble : NAN;
}

static const struct {
    const char *file;
    const char *sign; /* a file that the checkpoint must hold, or NULL */
    double (*find)(Arena *arena, const cJSON *root, const char *name);
} logs[] = {
    {TRAINER_STATE_FILE, NULL, trainer_metric},
    {"metrics/metrics", "_CHECKPOINT_METADATA", orbax_metric}, /* a step */
    {"../metrics/metrics", "_METADATA", orbax_metric},         /* one item of a step */
};

typedef struct {
    Save *save;
    const char *name;
    Arena *scratch;
    Reading *reading;
} Question;

static Error *read_log(Question *question, size_t log, const Bytes *bytes) {
    Save *save = question->save;
    const cJSON *root;
    TRY(reading_finish(question->reading, json_read(question->scratch, bytes, question->reading, &root, NULL)));
    save->metric = logs[log].find(question->scratch, root, question->name);
    save->metric_file = logs[log].file;
    snprintf(save->metric_name, sizeof save->metric_name, "%s", question->name);
    return NULL;
}

static Error *read_metric(void *context) {
    Question *question = context;
    Save *save = question->save;
    Arena *scratch = question->scratch = arena_new();
    *save->metric_name = '\0';
    save->metric = NAN;
    for (size_t i = 0; i < COUNT_OF(logs); i++) {
        if (logs[i].sign && !stamp_version(path_join(scratch, save->path, logs[i].sign)))
            continue;
        const char *path = path_join(scratch, save->path, logs[i].file);
        save->state_version = stamp_version(path);
        if (!save->state_version)
            continue;
        Store *store;
        const Bytes *bytes;
        TRY(store_on_disk(scratch, path_folder(scratch, path), (StoreRules){0}, &store));
        TRY(store_open(store, path_base(path), &bytes));
        return read_log(question, i, bytes);
    }
    /* A deleted checkpoint that a view still holds keeps its score. */
    AUTO(source) Source *source = save_share_source(save);
    for (size_t i = 0; source && i < COUNT_OF(logs); i++) {
        const SideFile *held = catalog_side_file(source->catalog, logs[i].file);
        if (held)
            return read_log(question, i, held->bytes);
    }
    return NULL;
}

Error *save_metric(Save *save, const char *name, double *value, bool *has_state) {
    AUTO(reading) Reading *reading = reading_new(save->rules.cache);
    if (!reading)
        return error_no_memory();
    Question question = {save, name, NULL, reading};
    pthread_mutex_lock(&save->asking);
    Error *error = string_equal(save->metric_name, name) ? NULL : arena_guard(read_metric, &question);
    *value = save->metric;
    *has_state = *save->metric_name;
    pthread_mutex_unlock(&save->asking);
    arena_free(question.scratch);
    return error;
}
