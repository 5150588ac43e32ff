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
