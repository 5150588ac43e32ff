#include "front/cli/cli.h"

Error *command_plan(Invocation *invocation) {
    AUTO(session) Session *session = NULL;
    TRY(session_open(&invocation->request, &session));
    AUTO(view) View *view = session_root(session);
    Text plan = {.arena = invocation->arena}, warnings = {.arena = invocation->arena};
    if (invocation->flags[FLAG_JSON]) {
        TRY(view_recipe_json(view, &plan));
    } else {
        if (!invocation->flags[FLAG_QUIET]) {
            view_describe(view, &plan);
            text_add(&plan, "\n");
        }
        view_tensor_table(view, &plan);
    }
    TRY(cli_print(stdout, &plan));
    view_describe_warnings(view, &warnings);
    return cli_print(stderr, &warnings);
}
