#include "flow/export/export.h"
#include "core/base/disk.h"
#include "core/io/json.h"
#include "front/cli/cli.h"

#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#define MAX_PARTS 100000

static Error *parse_part(Arena *arena, const char *value, Export *export) {
    size_t length = strcspn(value, "/");
    int64_t part, count;
    if (!value[length] || !string_to_count(arena_substring(arena, value, length), &part) ||
        !string_to_count(value + length + 1, &count) || part >= count || count > MAX_PARTS)
        return error_usage("--part needs I/N, with I from 0 to N - 1 and N at most %d, not \"%s\"", MAX_PARTS, value);
    export->part = (uint64_t)part;
    export->part_count = (uint64_t)count;
    return NULL;
}

static void report(const Invocation *invocation, const Export *export, const ExportResult *result) {
    FOR_EACH (path, result->foreign_parts) {
        AUTO(error)
        Error *warning = error_new("%s holds parts of another recipe or count, or of sources that have since changed, "
                                   "which will not join these\n"
                                   "If that export was given up, delete the folder.",
                                   *path);
        fprintf(stderr, "avgfs: warning: %s\n", error_message(warning));
    }
    const char *label = result->was_complete ? "Already complete, so not written again without --force:" : "Wrote";
    if (result->parts_missing)
        label = arena_format(invocation->arena, "Part %" PRIu64 "/%" PRIu64 " %s; %" PRIu64 " more will complete",
                             export->part, export->part_count, result->had_share ? "was done before" : "is done",
                             result->parts_missing);
    cli_announce(invocation, label, export->destination);
}

static Error *run_until_stopped(const Invocation *invocation, Export export) {
    signal(SIGXFSZ, SIG_IGN);
    signal(SIGPIPE, SIG_IGN);
    StopWatch watch;
    stop_watch_start(&watch, invocation, &export);
    ExportResult result;
    Error *error = export_run(invocation->arena, &export, &result);
    progress_clear(&watch.progress);
    /* With all cleaned up, a pending signal may now end the program, so that the caller sees which. */
    sigprocmask(SIG_UNBLOCK, &watch.signals, NULL);
    /* Not in each task of a shared export, where each would read all the sources. */
    if (!export.part_count)
        error = cli_complete_refusal(invocation, export.view, error);
    if (error)
        return error_context(error, "cannot export to %s", invocation->target);
    report(invocation, &export, &result);
    return NULL;
}

static Error *read_scores(Arena *arena, const char *path, Card *card) {
    Text text = {.arena = arena};
    const cJSON *root, *item;
    TRY(disk_read(AT_FDCWD, path, &text));
    TRY_IN(json_parse(arena, (Span){text_string(&text), text.length}, &root), "%s", path);
    bool is_valid = cJSON_IsObject(root);
    cJSON_ArrayForEach (item, root) {
        is_valid &= cJSON_IsNumber(item);
        VEC_PUSH(arena, &card->scores, (CardScore){item->string, item->valuedouble});
    }
    return is_valid ? NULL : error_new("%s: scores are a JSON object of numbers, such as {\"loss\": 3.5}", path);
}

static Error *ask_for_card(Invocation *invocation) {
    const char *scores = invocation->flags[FLAG_SCORES];
    if (!invocation->flags[FLAG_CARD])
        return scores ? error_usage("--scores needs --card") : NULL;
    Card *card = NEW(invocation->arena, Card);
    invocation->request.card = card;
    return scores ? read_scores(invocation->arena, scores, card) : NULL;
}

Error *command_export(Invocation *invocation) {
    Arena *arena = invocation->arena;
    Export export = {.force = invocation->flags[FLAG_FORCE]};
    if (invocation->flags[FLAG_PART])
        TRY(parse_part(arena, invocation->flags[FLAG_PART], &export));
    TRY(ask_for_card(invocation));
    cli_offer_retyping(invocation);
    AUTO(session) Session *session = NULL;
    Error *error = export_open(arena, invocation->target, &invocation->request, &session, &export);
    AUTO(view) View *view = export.view;
    TRY(error);
    cli_describe(invocation, view);
    return run_until_stopped(invocation, export);
}
