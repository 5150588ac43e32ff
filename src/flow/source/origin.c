/* Which training run wrote a checkpoint of the Hugging Face Trainer. Each trainer_state.json holds the whole log so
 * far, even after a resume, so the checkpoints of one run all begin with the same record. */
#include "checkpoint/naming/files.h"
#include "checkpoint/naming/steps.h"
#include "core/io/json.h"
#include "flow/source/save_private.h"

#include <string.h>

typedef struct {
    Save *save;
    Arena *scratch;
    Reading *reading;
} Question;

static uint64_t hash_numbers(const cJSON *record) {
    uint64_t hash = 0;
    const cJSON *item;
    cJSON_ArrayForEach (item, record) {
        uint64_t facts[] = {hash_bytes(item->string, strlen(item->string)),
                            hash_bytes(&item->valuedouble, sizeof item->valuedouble)};
        hash += cJSON_IsNumber(item) ? hash_bytes(facts, sizeof facts) : 0;
    }
    return hash;
}

static Error *read_origin(void *context) {
    Question *question = context;
    Arena *scratch = question->scratch = arena_new();
    Store *store;
    const Bytes *bytes;
    const cJSON *state;
    TRY(store_on_disk(scratch, question->save->path, (StoreRules){0}, &store));
    TRY(store_open(store, TRAINER_STATE_FILE, &bytes));
    TRY(reading_finish(question->reading, json_read(scratch, bytes, question->reading, &state, NULL)));
    const cJSON *first = cJSON_GetArrayItem(json_get(state, "log_history"), 0);
    uint64_t step;
    if (json_to_count(json_get(first, "step"), &step))
        question->save->origin = (LogStart){(int64_t)step, hash_numbers(first)};
    return NULL;
}

Error *save_origin(Save *save, bool asks_again, LogStart *origin) {
    AUTO(reading) Reading *reading = reading_new(save->rules.cache);
    if (!reading)
        return error_no_memory();
    Question question = {save, NULL, reading};
    AUTO(error) Error *error = NULL;
    pthread_mutex_lock(&save->asking);
    if (asks_again || !save->knows_origin) {
        save->origin = (LogStart){.step = NO_STEP};
        error = arena_guard(read_origin, &question);
        save->knows_origin = !error;
    }
    *origin = save->origin;
    pthread_mutex_unlock(&save->asking);
    arena_free(question.scratch);
    return error && error_cause(error) == CAUSE_NO_RESOURCES ? STEAL(error) : NULL;
}
