#include "checkpoint/naming/files.h"
#include "checkpoint/naming/keys.h"
#include "checkpoint/naming/steps.h"
#include "core/base/parallel.h"
#include "flow/source/hub.h"
#include "flow/source/save_private.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum {
    /* At the first look there is nothing to compare with, so age has to show that a save is over. */
    SETTLED_SECONDS = 3,
    KEPT_OPEN = 64,
    /* Each opens its own files in parallel too. */
    OPENED_AT_ONCE = 16,
};

static void release(void *object) {
    Save *save = object;
    if (atomic_fetch_sub(&save->references, 1) != 1)
        return;
    error_free(save->failure);
    arena_free(save->settled.arena);
    arena_free(save->arena);
}

void save_hold(Arena *arena, Save *save) {
    atomic_fetch_add(&save->references, 1);
    arena_defer(arena, release, save);
}

Save *save_new(Arena *arena, const char *path, SaveRules rules, uint64_t look) {
    Arena *own = arena_new();
    Save *save = NEW(own, Save);
    *save = (Save){.arena = own,
                   .rules = rules,
                   .look = look,
                   .asking = PTHREAD_MUTEX_INITIALIZER,
                   .lock = PTHREAD_MUTEX_INITIALIZER};
    save_hold(arena, save);
    save->path = arena_string(own, path);
    return save;
}

const char *save_path(const Save *save) {
    return save->path;
}

uint64_t save_look(const Save *save) {
    return save->look;
}

uint64_t save_identity(const Save *save) {
    uint64_t facts[] = {hash_bytes(save->path, strlen(save->path)), save->look};
    return hash_bytes(facts, sizeof facts);
}

bool save_is_view(Save *save) {
    char path[PATH_MAX];
    if (!save->knows_if_view && snprintf(path, sizeof path, "%s/.avgfs/recipe.json", save->path) < (int)sizeof path)
        save->is_view = access(path, F_OK) == 0;
    save->knows_if_view = true;
    return save->is_view;
}

Source *save_share_source(Save *save) {
    pthread_mutex_lock(&save->lock);
    unsigned count = save->source ? atomic_load(&save->source->references) : 0;
    while (count && !atomic_compare_exchange_weak(&save->source->references, &count, count + 1))
        continue;
    Source *source = count ? save->source : NULL;
    pthread_mutex_unlock(&save->lock);
    return source;
}

static void forget_source(void *object) {
    const Source *source = object;
    pthread_mutex_lock(&source->save->lock);
    if (source->save->source == source)
        source->save->source = NULL;
    pthread_mutex_unlock(&source->save->lock);
}

static void adopt_source(Save *save, Source *source) {
    source->save = save;
    save_hold(source->arena, save);
    arena_defer(source->arena, forget_source, source);
    pthread_mutex_lock(&save->lock);
    save->source = source;
    pthread_mutex_unlock(&save->lock);
}

bool entry_may_be_weight(const Entry *entry) {
    return !entry->is_train_state && !key_is(entry->top, KEY_TRAIN_STATE);
}

static SaveFacts facts_of(Save *save, const Catalog *catalog) {
    bool has_weights = false;
    FOR_EACH (model, catalog->models) {
        for (size_t i = 0; i < (*model)->entries.count && !has_weights; i++)
            has_weights = entry_may_be_weight(&(*model)->entries.items[i]);
    }
    return (SaveFacts){.state = has_weights ? SAVE_WHOLE : SAVE_WEIGHTLESS,
                       .step = catalog->step,
                       .progress = catalog->progress != NO_STEP ? catalog->progress : catalog->step,
                       .has_trainer_state = catalog_side_file(catalog, TRAINER_STATE_FILE),
                       .has_trainer_arguments = catalog_side_file(catalog, TRAINER_ARGUMENTS_FILE),
                       .is_view = !catalog->file_name && save_is_view(save)};
}

typedef struct {
    Opened *item;
    Need need;
    bool keeps_open, is_answered;
    bool needs_wait; /* under follow: only a second look can show that it has stopped changing */
    Signature seen;
} Job;

static void fail(Job *job, SaveState state, Error *failure) {
    job->item->facts = (SaveFacts){.state = state, .step = NO_STEP, .progress = NO_STEP};
    job->item->failure = failure;
    job->is_answered = true;
}

static void answer_from_memory(Job *job) {
    Save *save = job->item->save;
    if (!save->has_facts)
        return;
    job->item->facts = save->facts;
    job->item->source = job->keeps_open ? save_share_source(save) : NULL;
    job->is_answered =
        job->item->source || (job->need != NEED_SOURCE && (job->need != NEED_PRESENCE || stamp_version(save->path)));
}

static Error *look_before_opening(void *context) {
    Job *job = context;
    Save *save = job->item->save;
    answer_from_memory(job);
    if (job->is_answered || !save->rules.follow)
        return NULL;
    TRY(signature_take(save->path, &job->seen));
    bool is_old = !save->look && !save->settled.arena && job->seen.newest_seconds + SETTLED_SECONDS < time(NULL);
    job->needs_wait = job->seen.hash != save->settled.hash && !is_old;
    return NULL;
}

static Error *check_unchanged(const Job *job) {
    const Save *save = job->item->save;
    Signature now = {0};
    Error *error = save->rules.follow ? signature_take(save->path, &now) : NULL;
    arena_free(now.arena);
    if (!error && now.hash != job->seen.hash)
        return error_because(CAUSE_SOURCE_CHANGED, "%s: is still being written", save->path);
    return error;
}

static Error *explain(const Save *save, Error *failure) {
    AUTO(arena) Arena *scratch = arena_new();
    HubModel model = hub_model_at(scratch, save->path);
    if (!model.id)
        return failure;
    return error_hint(failure, "If its download is incomplete:\n  hf download %s --revision %s", model.id,
                      model.commit);
}

static Error *record_failure(Job *job, Error *failure) {
    Save *save = job->item->save;
    int number = error_number(failure);
    if (error_is_from_system(failure) && number != ENOENT && number != ENOTDIR)
        return failure;
    struct stat status;
    bool is_lost = (save->has_facts && !save->rules.follow) || (number && lstat(save->path, &status) != 0);
    fail(job, is_lost ? SAVE_LOST : SAVE_BROKEN, explain(save, failure));
    if (!is_lost && error_cause(job->item->failure) != CAUSE_SOURCE_CHANGED)
        save->failure = error_copy(job->item->failure);
    return NULL;
}

/* Its place in the run may rest on what it stated before. */
static Error *check_same_step(const Save *save, const SaveFacts *facts) {
    if (save->has_facts && save->facts.progress != facts->progress)
        return error_because(CAUSE_SOURCE_CHANGED, "%s: holds another step than it did when it was found", save->path);
    return NULL;
}

static void take_settled(Job *job) {
    Save *save = job->item->save;
    if (job->seen.hash == save->settled.hash)
        return;
    error_free(STEAL(save->failure));
    /* Once it has facts, save_has_changed must compare with the files that those came from. */
    if (!save->has_facts) {
        arena_free(save->settled.arena);
        save->settled = job->seen;
        job->seen.arena = NULL;
    }
}

static Error *open_save(void *context) {
    Job *job = context;
    Save *save = job->item->save;
    answer_from_memory(job);
    if (job->is_answered)
        return NULL;
    Error *failure = job->needs_wait ? check_unchanged(job) : NULL;
    if (!failure)
        take_settled(job);
    if (!failure && save->failure) {
        fail(job, SAVE_BROKEN, error_copy(save->failure));
        return NULL;
    }
    AUTO(source) Source *source = NULL;
    failure = failure ? failure : source_open(save->path, save->rules.rules, save->rules.cache, &source);
    failure = failure ? failure : check_unchanged(job);
    SaveFacts facts = failure ? (SaveFacts){0} : facts_of(save, source->catalog);
    failure = failure ? failure : check_same_step(save, &facts);
    if (failure) {
        error_free(STEAL(save->failure));
        return record_failure(job, failure);
    }
    adopt_source(save, source);
    job->item->facts = save->facts = facts;
    save->has_facts = true;
    job->item->source = job->keeps_open ? STEAL(source) : NULL;
    return NULL;
}

static Error *ask(Job *job, Error *(*work)(void *)) {
    if (job->is_answered)
        return NULL;
    pthread_mutex_lock(&job->item->save->asking);
    Error *error = arena_guard(work, job);
    pthread_mutex_unlock(&job->item->save->asking);
    return error;
}

static Error *look_at(void *jobs, size_t index) {
    return ask((Job *)jobs + index, look_before_opening);
}

static Error *open_at(void *jobs, size_t index) {
    return ask(((Job **)jobs)[index], open_save);
}

typedef struct {
    Opened *items;
    Job *jobs;
    size_t count;
} Batch;

static void release_batch(void *object) {
    const Batch *batch = object;
    for (size_t i = 0; i < batch->count; i++) {
        source_cleanup(&batch->items[i].source);
        error_free(batch->items[i].failure);
        arena_free(batch->jobs[i].seen.arena);
    }
}

Error *saves_open(Arena *arena, Opened *items, size_t count, Need need) {
    Batch *batch = NEW(arena, Batch);
    *batch = (Batch){NEW_ARRAY(arena, Opened, count), NEW_ARRAY(arena, Job, count), count};
    arena_defer(arena, release_batch, batch);
    for (size_t i = 0; i < count; i++) {
        batch->items[i].save = items[i].save;
        batch->jobs[i] =
            (Job){&batch->items[i], need,
                  .keeps_open = need == NEED_SOURCE || (need == NEED_FACTS_FIRST && count - i <= KEPT_OPEN)};
    }
    TRY(parallel_for(count, count && items->save->rules.follow ? OPENED_AT_ONCE : 1, look_at, batch->jobs));
    VEC(Job *) left = {0};
    bool needs_wait = false;
    for (size_t i = 0; i < count; i++) {
        needs_wait |= batch->jobs[i].needs_wait;
        if (!batch->jobs[i].is_answered)
            VEC_PUSH(arena, &left, &batch->jobs[i]);
    }
    /* Network filesystems send no notifications, so a save counts as over when two looks find it the same. */
    if (needs_wait)
        sleep(1);
    TRY(parallel_for(left.count, OPENED_AT_ONCE, open_at, left.items));
    if (left.count)
        store_wait_for_clock();
    for (size_t i = 0; i < count; i++)
        items[i] = batch->items[i];
    return NULL;
}
