/* The metrics that the Hugging Face Trainer logs in a checkpoint's trainer_state.json. */
#include "checkpoint/naming/files.h"
#include "core/io/json.h"
#include "flow/source/save_private.h"

#include <math.h>
#include <stdio.h>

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

typedef struct {
    Save *save;
    const char *name;
    Arena *scratch;
    Reading *reading;
} Question;

static Error *read_metric(void *context) {
    Question *question = context;
    Save *save = question->save;
    Arena *scratch = question->scratch = arena_new();
    *save->metric_name = '\0';
    save->metric = NAN;
    save->state_version = stamp_version(path_join(scratch, save->path, TRAINER_STATE_FILE));
    AUTO(source) Source *source = save->state_version ? NULL : save_share_source(save);
    /* A deleted checkpoint that a view still holds keeps its score. */
    const SideFile *held = source ? catalog_side_file(source->catalog, TRAINER_STATE_FILE) : NULL;
    const Bytes *bytes = held ? held->bytes : NULL;
    if (!save->state_version && !held)
        return NULL;
    Store *store;
    const cJSON *state;
    if (!held) {
        TRY(store_on_disk(scratch, save->path, (StoreRules){0}, &store));
        TRY(store_open(store, TRAINER_STATE_FILE, &bytes));
    }
    TRY(reading_finish(question->reading, json_read(scratch, bytes, question->reading, &state, NULL)));
    save->metric = metric_in_history(state, question->name, question->name);
    if (isnan(save->metric))
        save->metric = metric_in_history(state, question->name, arena_format(scratch, "eval_%s", question->name));
    snprintf(save->metric_name, sizeof save->metric_name, "%s", question->name);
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
