/* The option tokenizer: another source's tokenizer files take the place of the template's. */
#include "checkpoint/naming/files.h"
#include "flow/decode/revise.h"
#include "flow/plan/plan_private.h"

#include <inttypes.h>

static bool is_tokenizers(const SideFile *file) {
    return name_is(file->path, NAME_TOKENIZER) || string_matches(file->path, "chat_template.* *chat_templates/*");
}

Error *choose_tokenizer(Planner *planner) {
    const Recipe *recipe = planner->recipe;
    int64_t wanted = planner->options->tokenizer;
    if (!options_has(planner->options, OPTION_TOKENIZER))
        return NULL;
    if (wanted == TEMPLATE_BASE && !recipe->has_base)
        return error_usage("the tokenizer cannot be the base's, as there is none; name a source with --tokenizer N");
    size_t source = wanted == TEMPLATE_BASE ? recipe_source_count(recipe) : (size_t)wanted;
    if (source >= planner->source_count)
        return error_usage("there is no tokenizer %" PRId64 ": %zu sources are selected, counted from 0", wanted,
                           recipe_source_count(recipe));
    const char **note = &planner->plan->source_notes[source];
    *note = *note ? arena_format(planner->arena, "%s; tokenizer", *note) : "tokenizer";
    if (source == recipe->template)
        return NULL;
    Catalog *template = revise_catalog(planner->arena, planner->plan->template);
    template->side_files.count = 0;
    FOR_EACH (file, planner->plan->template->side_files) {
        if (!is_tokenizers(file))
            VEC_PUSH(planner->arena, &template->side_files, *file);
    }
    size_t others = template->side_files.count;
    FOR_EACH (file, planner->catalogs[source]->side_files) {
        if (is_tokenizers(file))
            VEC_PUSH(planner->arena, &template->side_files, *file);
    }
    if (template->side_files.count == others)
        return error_new("%s: has no tokenizer to show", planner_label(planner, source));
    planner->plan->template = planner->catalogs[recipe->template] = template;
    return NULL;
}
