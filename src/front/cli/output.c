#include "front/cli/cli.h"

Error *cli_print(FILE *stream, const Text *text) {
    if (fwrite(text_string(text), 1, text->length, stream) != text->length || fflush(stream))
        return error_system("cannot print");
    return NULL;
}

void cli_describe(const Invocation *invocation, const View *view) {
    Text text = {.arena = invocation->arena};
    if (!invocation->flags[FLAG_QUIET])
        view_describe(view, &text);
    view_describe_warnings(view, &text);
    fputs(text_string(&text), stderr);
}

void cli_announce(const Invocation *invocation, const char *label, const char *path) {
    Text text = {.arena = invocation->arena};
    text_escaped(&text, path);
    if (!invocation->flags[FLAG_QUIET])
        fprintf(stderr, "%s %s\n", label, text_string(&text));
}

void cli_offer_retyping(Invocation *invocation) {
    const char *verb = arena_format(invocation->arena, "avgfs %s%s", command_info(invocation->command)->name,
                                    invocation->flags[FLAG_FORCE] ? " --force" : "");
    if (invocation->flags[FLAG_PART])
        verb = arena_format(invocation->arena, "%s --part %s", verb, invocation->flags[FLAG_PART]);
    if (invocation->flags[FLAG_VIA])
        verb = arena_format(invocation->arena, "%s --via %s", verb, invocation->flags[FLAG_VIA]);
    invocation->request.command_verb = verb;
}

Error *cli_complete_refusal(const Invocation *invocation, View *view, Error *error) {
    Progress progress = progress_new(invocation, "Found NaN or infinity; looking for more");
    error = check_complete_refusal(invocation->arena, view, &(CheckWatch){progress_show, &progress}, error);
    progress_clear(&progress);
    return error;
}
