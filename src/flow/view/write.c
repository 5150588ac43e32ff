/* Giving each model of a plan a place in the tree, and handing it to its format's writer. */
#include "checkpoint/naming/files.h"
#include "checkpoint/naming/gguf_names.h"
#include "flow/view/view_private.h"

#include <string.h>

typedef struct {
    View *view;
    Reading *reading;
    Tree *tree;
    size_t shown_count;
    bool is_one_file; /* the view is "averaged.EXT" */
} Writer;

static bool is_shown(const ModelPlan *model) {
    if (!model->model->is_extra)
        return model->is_native || model->outputs.count;
    FOR_EACH (output, model->outputs) {
        if ((*output)->fate != FATE_DROPPED)
            return true;
    }
    return false;
}

static const char *single_name(const View *view, const Format *format, bool keeps_format) {
    const char *stem = view->recipe.options.name ? view->recipe.options.name : "averaged";
    const char *file_name = view->plan.template->file_name, *extension = extension_of_format(format->name);
    if (keeps_format && file_name && name_extension(file_name))
        extension = name_extension(file_name)->text;
    return string_ends(stem, extension) ? stem : arena_format(view->arena, "%s%s", stem, extension);
}

static const char *first_name(const Model *model) {
    return model->index_name ? model->index_name : model->files.count ? model->files.items[0]->name : "";
}

/* Whether a converted model needs a name of its own, since the usual one is also another model's. */
static bool shares_folder(const Plan *plan, const ModelPlan *own) {
    FOR_EACH (other, plan->models) {
        if (other != own && !other->model->is_extra && is_shown(other) &&
            string_equal(other->model->folder, own->model->folder))
            return true;
    }
    return false;
}

/* NULL to follow the template's files. */
static const char *file_name_of(const Writer *writer, const ModelPlan *plan) {
    const View *view = writer->view;
    const Model *model = plan->model;
    const Format *archive = view->plan.archive;
    bool keeps_format = plan->format == model->format;
    if (model->is_extra)
        return NULL;
    if (archive && !view->plan.keeps_archive)
        return archive->inner_file;
    if (writer->is_one_file)
        return single_name(view, plan->format, keeps_format && !view->plan.template->archive);
    bool reshards = plan->is_one_file ? model->index_name != NULL : view->recipe.options.shard_size;
    if (keeps_format && model->files.count && !reshards)
        return NULL;
    if (shares_folder(&view->plan, plan))
        return arena_format(view->arena, "%s%s", path_stem(view->arena, first_name(model)),
                            extension_of_format(plan->format->name));
    return name_in_format(view->arena, first_name(model), plan->format->folder_file);
}

/* Its loaders are given this, and not its folder. */
static const char *first_part(Arena *arena, const ModelPlan *plan) {
    FOR_EACH (output, plan->outputs) {
        const char *file = (*output)->file, *first = file ? name_of_first_part(arena, file) : NULL;
        if (file)
            return first ? first : file;
    }
    return "";
}

static Error *write_model(Writer *writer, const ModelPlan *plan) {
    View *view = writer->view;
    const Model *model = plan->model;
    WriteJob job = {.arena = view->arena,
                    .reading = writer->reading,
                    .shard_size = plan->is_one_file ? 0 : view->recipe.options.shard_size,
                    .bare = view->recipe.options.bare,
                    .template = view->plan.template,
                    .model = model,
                    .is_native = plan->is_native,
                    .template_file = plan->format == model->format && model->files.count ? model->files.items[0] : NULL,
                    .outputs = plan->outputs.items,
                    .output_count = plan->outputs.count,
                    .hide_train_state = view->plan.hide_train_state,
                    .warnings = &view->warnings,
                    .dtype = view->recipe.options.dtype,
                    .quantises = view->recipe.options.quantises,
                    .kernel = engine_kernel(view->setting.engine),
                    .is_one_file = view->setting.single_file};
    bool is_new_archive = view->plan.archive && !view->plan.keeps_archive;
    const char *folder = writer->is_one_file || (is_new_archive && !model->is_extra) ? "" : model->folder;
    if (plan->format->write_folder) {
        if (model->files.count && shares_folder(&view->plan, plan))
            folder = path_join(view->arena, folder, path_stem(view->arena, first_name(model)));
        return plan->format->write_folder(&job, writer->tree, folder);
    }
    const char *name = file_name_of(writer, plan);
    TRY(shards_write(&job, plan->format, name, writer->tree, folder));
    if (writer->is_one_file && !view->plan.archive)
        view->load_path = name;
    if (plan->format->has_parts && writer->shown_count == 1 && !model->is_extra && !view->plan.archive)
        view->load_path = first_part(view->arena, plan);
    return NULL;
}

static Error *refuse_extra(const View *view, const Model *extra) {
    Text pattern = {.arena = view->arena};
    text_shell_word(&pattern, arena_format(view->arena, "%s*", extra->qualifier));
    return error_hint(error_new("%s holds further weights in %s, which do not fit in the model's file",
                                view->plan.template->path, first_name(extra)),
                      "Export to a folder, or leave them out: --drop %s", pattern.data);
}

static Error *choose_shape(Writer *writer) {
    const View *view = writer->view;
    const Plan *plan = &view->plan;
    bool all_files = true;
    const Model *extra = NULL;
    FOR_EACH (model, plan->models) {
        if (model->model->is_extra) {
            extra = is_shown(model) ? model->model : extra;
            continue;
        }
        writer->shown_count += is_shown(model);
        all_files &= !is_shown(model) || model->format->write_file;
    }
    bool needs_one = plan->archive ? !plan->keeps_archive : view->setting.single_file;
    if (needs_one && writer->shown_count > 1)
        return error_hint(error_new("%s holds %zu models or rank files, which do not fit in one file",
                                    plan->template->path, writer->shown_count),
                          "Use a folder, or join ranks with --layout.");
    if (extra && !plan->archive && view->setting.single_file)
        return refuse_extra(view, extra);
    if (view->recipe.options.shard_size && (plan->archive || view->setting.single_file))
        return error_usage("the option shard-size does not apply to a single file or an archive");
    writer->is_one_file = !plan->archive && !extra && all_files && writer->shown_count == 1 &&
                          !view->recipe.options.shard_size && (plan->template->file_name || view->setting.single_file);
    return NULL;
}

static Error *pack(View *view, const Tree *contents) {
    const Format *archive = view->plan.archive;
    VFile file = {.arena = view->arena};
    view->load_path = single_name(view, archive, view->plan.template->archive == archive);
    TRY(archive->pack(view->arena, contents, &file));
    return tree_add_file(view->files.tree, view->load_path, &file);
}

Error *view_write_checkpoint(View *view, Reading *reading) {
    const Plan *plan = &view->plan;
    Writer writer = {
        .view = view, .reading = reading, .tree = plan->archive ? tree_new(view->arena) : view->files.tree};
    TRY(choose_shape(&writer));
    if (plan->template->load_path)
        view->load_path = plan->template->load_path;
    FOR_EACH (model, plan->models) {
        if (is_shown(model))
            TRY(write_model(&writer, model));
    }
    if (view->setting.card)
        TRY(card_add_files(view, reading));
    if (!writer.is_one_file || !view->setting.single_file)
        TRY(view_add_side_files(view, reading, writer.tree, !writer.is_one_file));
    /* Megatron would not load another format. */
    if (plan->template->iteration_folder && plan->models.items[0].format == plan->models.items[0].model->format &&
        !plan->archive)
        TRY(tree_add_links(writer.tree, plan->template->iteration_folder, MEGATRON_TRACKER_FILE));
    return plan->archive ? pack(view, writer.tree) : NULL;
}
