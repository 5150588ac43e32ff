/* Opening the checkpoints that arguments name or lead to, and putting them in recipe order. */
#include "checkpoint/naming/files.h"
#include "core/base/text.h"
#include "flow/source/run_private.h"
#include "flow/source/source.h"

#include <errno.h>
#include <glob.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

/* At the first look there is nothing to compare with, so age has to show that a save is over. */
enum { SETTLED_SECONDS = 3 };

typedef struct {
    uint64_t signature;
    Source *source;
    const char *failure;
} Watched;

typedef struct {
    const Search *search;
    const SourceSet *previous;
    SourceSet *set;
    Arena *arena;
    Map opened; /* by real path, so that one checkpoint is one source */
    size_t typed_at;
} Finder;

static const char *absolute(const Finder *finder, const char *label) {
    return path_absolute(finder->arena,
                         path_join(finder->arena, *label == '/' ? "" : finder->search->working_folder, label));
}

static void skip(Finder *finder, const char *label, const char *reason) {
    VEC_PUSH(finder->arena, &finder->set->notes,
             arena_format(finder->arena, "skipped %s: %.*s", label, (int)strcspn(reason, "\n"), reason));
}

static Error *open_once(Finder *finder, const char *path, Source **source) {
    char real[PATH_MAX];
    if (!realpath(path, real))
        return error_system("%s", path);
    *source = map_get(&finder->opened, real);
    if (*source)
        return NULL;
    AUTO(source) Source *opened = NULL;
    TRY(source_open(path, finder->search->rules, finder->search->cache, &opened));
    source_hold(finder->arena, opened);
    map_put(finder->arena, &finder->opened, arena_string(finder->arena, real), opened);
    *source = opened;
    return NULL;
}

/* What is wrong with the checkpoint itself is a reason to skip it; a want of memory or descriptors is not. */
static Error *try_open(Finder *finder, const char *path, Watched *result) {
    AUTO(error) Error *error = open_once(finder, path, &result->source);
    if (error && error_is_from_system(error) && error_number(error) != ENOENT && error_number(error) != ENOTDIR)
        return STEAL(error);
    if (error)
        result->failure = arena_string(finder->arena, error_message(error));
    return NULL;
}

/* Network filesystems send no notifications, so a save counts as over when two looks find it the same. */
static Error *watch(Finder *finder, const char *path, Watched *result) {
    Signature signature = run_signature(path);
    const Watched *before = finder->previous ? map_get(&finder->previous->watched, path) : NULL;
    bool is_same = before && before->signature == signature.hash;
    result->signature = signature.hash;
    if (is_same && before->source) {
        source_hold(finder->arena, result->source = before->source);
    } else if (is_same && before->failure) {
        result->failure = arena_string(finder->arena, before->failure);
    } else if (is_same || (!finder->previous && signature.newest_seconds + SETTLED_SECONDS < time(NULL))) {
        TRY(try_open(finder, path, result));
        if (run_signature(path).hash != signature.hash)
            *result = (Watched){0};
    }
    finder->set->has_unsettled |= !result->source && !result->failure;
    map_put(finder->arena, &finder->set->watched, path, arena_copy(finder->arena, result, sizeof *result));
    return NULL;
}

static int64_t step_in_name(const Source *source, bool is_discovered) {
    const char *name = path_base(source->catalog->path);
    int64_t step = name_step(name);
    return step == NO_STEP && is_discovered && !name_is_alias(name) ? name_trailing_number(name) : step;
}

static Candidate make_candidate(Finder *finder, Source *source, const char *label, bool is_discovered) {
    int64_t step = name_step(path_base(label));
    step = step != NO_STEP ? step : step_in_name(source, is_discovered);
    step = step != NO_STEP ? step : source->catalog->step;
    /* As in checkpoint-500/model.safetensors. */
    step = step != NO_STEP ? step : name_step(path_base(path_folder(finder->arena, source->catalog->path)));
    return (Candidate){source, arena_string(finder->arena, label), NULL, step, finder->typed_at};
}

static Error *add(Finder *finder, Candidate candidate) {
    if (finder->search->follow && candidate.step == NO_STEP) {
        skip(finder, candidate.label, "follow needs a step, in the name or the checkpoint");
        return NULL;
    }
    if (finder->set->candidates.count >= MAX_SOURCES)
        return error_new("more than the limit of 4,096 sources");
    VEC_PUSH(finder->arena, &finder->set->candidates, candidate);
    return NULL;
}

/* Of two names for one step, "last" or "best" yields to the other, and else the later name to the earlier. */
static bool is_duplicate(const Candidates *found, const bool *aliases, size_t index) {
    const Candidate *own = &found->items[index];
    int64_t own_step = own->source->catalog->step;
    for (size_t i = 0; i < found->count; i++) {
        const Candidate *other = &found->items[i];
        if (!other->source || (aliases[i] == aliases[index] ? i >= index : aliases[i]))
            continue;
        bool is_same_step = (own->step != NO_STEP && other->step == own->step) ||
                            (own_step != NO_STEP && other->source->catalog->step == own_step);
        if (other->source == own->source || (aliases[index] && is_same_step))
            return true;
    }
    return false;
}

static void leave_out_extras(Finder *finder, Candidates *found) {
    bool *aliases = NEW_ARRAY(finder->arena, bool, found->count), any_step = false, any_named_step = false;
    FOR_EACH (candidate, *found) {
        any_step |= candidate->step != NO_STEP;
        any_named_step |= name_step(path_base(candidate->label)) != NO_STEP;
    }
    /* Beside "checkpoint_10.pt", a plain "checkpoint.pt" is another name for the newest. */
    for (size_t i = 0; i < found->count; i++) {
        const char *label = found->items[i].label;
        aliases[i] = name_is_alias(path_base(label)) || (any_named_step && name_step(path_base(label)) == NO_STEP);
    }
    for (size_t i = 0; i < found->count; i++) {
        Candidate *candidate = &found->items[i];
        if (is_duplicate(found, aliases, i))
            skip(finder, candidate->label, "a duplicate of another checkpoint");
        else if (candidate->step == NO_STEP && (aliases[i] ? any_step : any_named_step))
            skip(finder, candidate->label, "it has no step, and the others do");
        else
            continue;
        candidate->source = NULL;
    }
}

/* Names may count epochs while "last.ckpt" knows only its step; then the checkpoints' own steps are the one scale. */
static void unify_steps(Candidates *found) {
    bool is_mixed = false;
    FOR_EACH (candidate, *found) {
        if (candidate->source && candidate->source->catalog->step == NO_STEP)
            return;
        is_mixed |= candidate->source && step_in_name(candidate->source, true) == NO_STEP;
    }
    FOR_EACH (candidate, *found) {
        if (is_mixed && candidate->source)
            candidate->step = candidate->source->catalog->step;
    }
}

static Error *discover(Finder *finder, const Strings *labels, int64_t last_step) {
    Arena *arena = finder->arena;
    if (labels->count > 2 * (size_t)MAX_SOURCES)
        return error_new("more than the limit of 4,096 sources");
    bool is_trainer_run = false;
    FOR_EACH (label, *labels)
        is_trainer_run |=
            name_step(path_base(*label)) != NO_STEP && run_has_trainer_state(arena, absolute(finder, *label));
    Candidates found = {0};
    FOR_EACH (label, *labels) {
        const char *path = absolute(finder, *label);
        Watched result = {.failure = run_reason_to_skip(arena, path)};
        int64_t step = name_step(path_base(path));
        if (!result.failure && is_trainer_run && step != NO_STEP && !run_has_trainer_state(arena, path))
            result.failure = "unfinished: it has no trainer_state.json";
        if (!result.failure && step > last_step)
            result.failure = "unfinished: the run's tracker file has not reached it";
        if (!result.failure)
            TRY(finder->search->follow ? watch(finder, path, &result) : try_open(finder, path, &result));
        if (result.source)
            VEC_PUSH(arena, &found, make_candidate(finder, result.source, *label, true));
        else
            skip(finder, *label, result.failure ? result.failure : "still being written");
    }
    leave_out_extras(finder, &found);
    unify_steps(&found);
    FOR_EACH (candidate, found) {
        if (candidate->source)
            TRY(add(finder, *candidate));
    }
    return NULL;
}

static Error *inspect(Finder *finder, const char *label, bool stands_alone, RunFolder *run) {
    struct stat status;
    const char *path = absolute(finder, label);
    *run = (RunFolder){0};
    if (finder->search->is_final || stat(path, &status) != 0 || !S_ISDIR(status.st_mode))
        return NULL;
    return run_inspect(finder->arena, path, finder->search->rules, stands_alone || finder->search->follow, run);
}

static Error *add_run(Finder *finder, const char *label, RunFolder *run) {
    if (run->has_final_model)
        VEC_PUSH(finder->arena, &finder->set->notes,
                 arena_format(finder->arena, "%s is taken as a run: its final model is left out", label));
    TRY(run_check_one_series(label, &run->members));
    FOR_EACH (member, run->members)
        *member = path_join(finder->arena, label, *member);
    size_t before = finder->set->candidates.count;
    TRY(discover(finder, &run->members, run->last_step));
    if (finder->set->candidates.count == before && !finder->search->follow)
        return error_new(
            "%s: holds no finished checkpoint that avgfs reads\nIf they lie deeper, name the folder that holds them.",
            label);
    return NULL;
}

static int compare_labels(const void *a, const void *b) {
    return string_compare_natural(*(const char *const *)a, *(const char *const *)b);
}

/* A folder that cannot be listed for want of memory or descriptors must not pass for an empty one. */
static int stops_glob(const char *path, int number) {
    (void)path;
    return number != ENOENT && number != ENOTDIR && number != EACCES;
}

static Error *expand(Finder *finder, const char *pattern, Strings *found) {
    Text full = {.arena = finder->arena};
    size_t prefix = 0;
    for (const char *at = finder->search->working_folder; *pattern != '/' && *at; at++, prefix++)
        text_format(&full, "%s%c", strchr("*?[\\{", *at) ? "\\" : "", *at);
    text_format(&full, "%s%s", prefix > 1 ? "/" : "", pattern);
    prefix += prefix > 1;
    glob_t matches;
    Strings labels = {0};
    int result = glob(full.data, GLOB_NOSORT | GLOB_BRACE, stops_glob, &matches);
    if (result != 0)
        return result == GLOB_NOMATCH ? NULL : error_system("%s: cannot expand", pattern);
    for (size_t i = 0; i < matches.gl_pathc; i++) {
        char *label = arena_string(finder->arena, matches.gl_pathv[i] + prefix);
        if (string_ends(label, "/") && label[1])
            label[strlen(label) - 1] = '\0';
        if (!string_equal(absolute(finder, label), finder->search->rules.avoid))
            VEC_PUSH(finder->arena, &labels, label);
    }
    globfree(&matches);
    if (labels.count)
        qsort(labels.items, labels.count, sizeof(char *), compare_labels);
    *found = labels;
    return NULL;
}

static Error *add_matches(Finder *finder, const char *pattern) {
    Strings labels = {0}, checkpoints = {0};
    TRY(expand(finder, pattern, &labels));
    if (!labels.count)
        VEC_PUSH(finder->arena, &finder->set->warnings, arena_format(finder->arena, "%s matches nothing", pattern));
    FOR_EACH (label, labels) {
        RunFolder run;
        TRY(inspect(finder, *label, labels.count == 1 && finder->search->wanted.count == 1, &run));
        if (run.is_run && run.members.count)
            TRY(add_run(finder, *label, &run));
        else
            VEC_PUSH(finder->arena, &checkpoints, *label);
    }
    return discover(finder, &checkpoints, INT64_MAX);
}

static Error *check_fingerprint(Finder *finder, const Wanted *wanted, const Source *source) {
    const char *now = source_fingerprint(finder->arena, source);
    if (!wanted->fingerprint || string_equal(wanted->fingerprint, now))
        return NULL;
    if (strncmp(wanted->fingerprint, now, strcspn(now, "@") + 1) != 0)
        return error_hint(
            error_because(CAUSE_SOURCE_CHANGED, "%s: its size has changed since the recipe was saved", wanted->path),
            "To use it anyway, remove its \"fingerprint\" from the recipe.");
    VEC_PUSH(
        finder->arena, &finder->set->warnings,
        arena_format(finder->arena, "%s: its modification time has changed since the recipe was saved", wanted->path));
    return NULL;
}

static Error *add_wanted(Finder *finder, const Wanted *wanted) {
    char *label = arena_string(finder->arena, wanted->path);
    for (size_t length = strlen(label); length > 1 && label[length - 1] == '/';)
        label[--length] = '\0';
    const char *path = absolute(finder, label);
    struct stat status;
    if (!*label || stat(path, &status) != 0) {
        if (!finder->search->is_final && strpbrk(label, "*?[{"))
            return add_matches(finder, wanted->path);
        if (!finder->search->follow || errno != ENOENT)
            return finder->previous ? NULL : error_system("%s", label);
        VEC_PUSH(finder->arena, &finder->set->warnings, arena_format(finder->arena, "%s does not exist yet", label));
        return NULL;
    }
    RunFolder run;
    TRY(inspect(finder, label, finder->search->wanted.count == 1, &run));
    if (run.is_run)
        return add_run(finder, label, &run);
    if (finder->search->follow)
        return discover(finder, &(Strings){(const char *[]){label}, 1, 1}, INT64_MAX);
    Source *source = NULL;
    TRY(open_once(finder, path, &source));
    TRY(check_fingerprint(finder, wanted, source));
    Candidate candidate = make_candidate(finder, source, label, false);
    candidate.note = run.has_final_model ? "its final model" : NULL;
    candidate.step = wanted->step != NO_STEP ? wanted->step : candidate.step;
    return add(finder, candidate);
}

static int compare_steps(const void *left, const void *right) {
    const Candidate *a = left, *b = right;
    if (a->step != b->step)
        return a->step < b->step ? -1 : 1;
    return (a->typed_at > b->typed_at) - (a->typed_at < b->typed_at);
}

/* Steps that repeat or lack are normal in a soup, but not where a shell's order then becomes the order of a run. */
static void warn_of_order(Arena *arena, SourceSet *set, const char *cause, bool is_suspect) {
    int64_t newest = NO_STEP;
    FOR_EACH (candidate, set->candidates) {
        is_suspect |= candidate->step != NO_STEP && candidate->step < newest;
        newest = candidate->step > newest ? candidate->step : newest;
    }
    if (is_suspect)
        VEC_PUSH(arena, &set->warnings,
                 arena_format(arena,
                              "%s, so sources stay in the order given, not by step; a run folder or a quoted "
                              "glob is put in order and skips duplicates",
                              cause));
}

static void put_in_order(Arena *arena, SourceSet *set) {
    Candidates *candidates = &set->candidates;
    if (!candidates->count)
        return;
    Candidate *sorted = arena_copy(arena, candidates->items, candidates->count * sizeof *sorted);
    qsort(sorted, candidates->count, sizeof *sorted, compare_steps);
    if (sorted[0].step == NO_STEP) {
        warn_of_order(arena, set, arena_format(arena, "%s has no step", sorted[0].label), false);
        return;
    }
    for (const Candidate *a = sorted, *b = a + 1; b < sorted + candidates->count; a++, b++) {
        if (a->step == b->step && a->source != b->source) {
            warn_of_order(arena, set, arena_format(arena, "%s and %s have the same step", a->label, b->label),
                          name_is_alias(path_base(a->label)) != name_is_alias(path_base(b->label)));
            return;
        }
    }
    memcpy(candidates->items, sorted, candidates->count * sizeof *sorted);
}

static Error *find_all(void *context) {
    Finder *finder = context;
    const Search *search = finder->search;
    if (search->wanted.count > MAX_SOURCES)
        return error_new("more than the limit of 4,096 sources");
    for (; finder->typed_at < search->wanted.count; finder->typed_at++)
        TRY(add_wanted(finder, &search->wanted.items[finder->typed_at]));
    if (!finder->set->candidates.count && !search->follow)
        return error_new("no checkpoint was found");
    if (!search->is_final)
        put_in_order(finder->arena, finder->set);
    return NULL;
}

Error *sources_find(const Search *search, const SourceSet *previous, SourceSet **set) {
    AUTO(arena) Arena *arena = arena_new();
    Finder finder = {.search = search, .previous = previous, .set = NEW(arena, SourceSet), .arena = arena};
    Error *error = arena_guard(find_all, &finder);
    if (error) {
        FOR_EACH (line, finder.set->warnings)
            error = error_hint(error, "  %s", *line);
        for (size_t i = 0; i < finder.set->notes.count && i < 20; i++)
            error = error_hint(error, "  %s", finder.set->notes.items[i]);
        return error;
    }
    store_wait_for_clock();
    *set = finder.set;
    (*set)->arena = STEAL(arena);
    return NULL;
}

void source_set_free(SourceSet *set) {
    if (set)
        arena_free(set->arena);
}
