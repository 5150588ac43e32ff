#include "flow/session/choice.h"
#include "flow/recipe/parameters.h"
#include "flow/session/session_private.h"

Error *choice_of_session(Arena *arena, Session *session, Choice *choice) {
    *choice = (Choice){.options = session->options, .command = &session->command};
    TRY(selection_make(arena, session->set, &choice->options, choice->command, &choice->selection));
    source_set_let_go(session->set);
    return NULL;
}

Error *choice_derive(Arena *arena, Session *session, const Choice *base, const Options *overrides, Choice *choice) {
    for (OptionId id = 0; id < OPTION_COUNT; id++)
        if (options_has(overrides, id) && option_info(id)->flags & (OPTION_NAMES_FILE | OPTION_MOUNT_WIDE))
            return error_usage("the option %s can only be given when the sources are opened", option_info(id)->name);
    Options on_top = *overrides;
    on_top.weighting.is_from_path = true;
    on_top.has_lists_from_path = parameters_depend_on_order(&on_top);
    *choice = (Choice){0};
    TRY(options_merge(arena, &base->options, &on_top, &choice->options));
    return selection_make(arena, session->set, &choice->options, NULL, &choice->selection);
}

Error *choice_make_view(Session *session, const Choice *choice, ViewShape shape, View **view) {
    ViewSetting setting = session->setting;
    setting.plan_only = shape == SHAPE_PLAN;
    setting.single_file = shape == SHAPE_SINGLE_FILE;
    return view_make(&setting, true, &choice->selection, &choice->options, choice->command, view);
}
