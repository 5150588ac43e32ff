/* The template's graph with other tensors in it. The containers on the way to a tensor are copied, and all else is
 * the template's own. What two paths share stays shared, unless their tensors have different fates. */
#include "checkpoint/format/torch/torch_private.h"
#include "checkpoint/naming/keys.h"

#include <string.h>

typedef struct {
    const Place *place;
    const Pickle *node;
} Edited;

typedef struct {
    const WriteJob *job;
    TorchArchive *archive;
    const Output **outputs; /* by the tensor's number in the file */
    Map edited;             /* a node of the template to its Edited */
    Map added;              /* a root, without its dot, to its Additions */
    size_t added_count;
    const Pickle *top; /* the root, if its training state is hidden */
    Map kept;          /* the values in it that hold a tensor that is shown */
} Editor;

typedef VEC(const Output *) Additions;

static bool is_dropped(const Output *output) {
    return !output || output->fate == FATE_DROPPED;
}

static bool same_fates(const Editor *editor, const Place *a, const Place *b) {
    if (a->tensor_count != b->tensor_count)
        return false;
    for (size_t i = 0; i < a->tensor_count; i++) {
        const Output *first = editor->outputs[a->first_tensor + i], *second = editor->outputs[b->first_tensor + i];
        if (is_dropped(first) != is_dropped(second) || (!is_dropped(first) && first->mix != second->mix))
            return false;
    }
    return true;
}

static bool holds_weights(const Editor *editor, const Place *place) {
    for (size_t i = 0; i < place->tensor_count; i++) {
        const Output *output = editor->outputs[place->first_tensor + i];
        if (!is_dropped(output) && output->role == ROLE_WEIGHT)
            return true;
    }
    return false;
}

/* Of two copies of a container, a reference back up should lead to the one with the weights. */
static bool is_better_target(const Editor *editor, const Place *place, const Edited *known) {
    return !known || (place->child && holds_weights(editor, place) && !holds_weights(editor, known->place));
}

static Error *edit_tensor(Editor *editor, const Place *place, const Pickle **node) {
    const Output *output = editor->outputs[place->first_tensor];
    *node = is_dropped(output) ? NULL : place->node;
    if (is_dropped(output) || !output->mix)
        return NULL;
    TRY_IN(torch_archive_tensor(editor->archive, output->mix, NULL, torch_requires_grad(place->node), node),
           "cannot show \"%s\"", output->id);
    *node = torch_wrap_like(editor->archive->scratch, place->node, *node);
    return NULL;
}

static Error *add_tensors(Editor *editor, Pickle *dict, Additions *additions) {
    Arena *scratch = editor->archive->scratch;
    for (size_t i = 0; additions && i < additions->count; i++) {
        const Output *output = additions->items[i];
        const Pickle *node;
        TRY_IN(torch_archive_tensor(editor->archive, output->mix, NULL, false, &node), "cannot show \"%s\"",
               output->id);
        pickle_add(scratch, dict, pickle_new_string(scratch, output->name), node);
        editor->added_count--;
    }
    if (additions)
        additions->count = 0;
    return NULL;
}

static Additions *additions_at(const Editor *editor, const Place *place) {
    const char *name = editor->archive->source->names.items[place->first_tensor];
    return editor->added_count ? map_get_bytes(&editor->added, name, place->name_length) : NULL;
}

static Error *edit(Editor *editor, const Place *place, bool is_attributes, const Pickle **node);

static Error *edit_container(Editor *editor, const Place *place, bool is_attributes, const Pickle **node) {
    Arena *scratch = editor->archive->scratch;
    const Pickle *original = place->node;
    Pickle *copy = pickle_new_items(scratch, original->kind, original->items, original->count);
    copy->call = original->call;
    for (const Place *child = place->child; child; child = child->next) {
        const Pickle **slot = &copy->items[child->slot];
        TRY(edit(editor, child, is_attributes || (copy->kind == PICKLE_OBJECT && child->slot != PART_DICT), slot));
        /* The writer leaves out a dict's NULL. Elsewhere None keeps the positions of the rest. */
        if (!*slot && copy->kind != PICKLE_DICT)
            *slot = pickle_new(scratch, PICKLE_NONE);
    }
    *node = copy;
    return copy->kind == PICKLE_DICT && !is_attributes ? add_tensors(editor, copy, additions_at(editor, place)) : NULL;
}

static Error *edit(Editor *editor, const Place *place, bool is_attributes, const Pickle **node) {
    const Edited *known = pickle_map_get(&editor->edited, place->node);
    const Additions *additions = additions_at(editor, place);
    if (known && !(additions && additions->count) && same_fates(editor, known->place, place)) {
        *node = known->node;
        return NULL;
    }
    TRY(place->child ? edit_container(editor, place, is_attributes, node) : edit_tensor(editor, place, node));
    if (!*node || *node == place->node)
        return NULL;
    if (place->node->is_unshared) {
        ((Pickle *)*node)->is_unshared = true;
    } else if (is_better_target(editor, place, known)) {
        Edited edited = {place, *node};
        Arena *scratch = editor->archive->scratch;
        pickle_map_put(scratch, &editor->edited, place->node, arena_copy(scratch, &edited, sizeof edited));
    }
    return NULL;
}

/* References that have no place still lead to the template's nodes: those that close a cycle, and a dict's keys. */
static Error *redirect(void *context, const Pickle *parent, const Pickle *key, const Pickle **node) {
    Editor *editor = context;
    if (parent == editor->top && pickle_string(key) &&
        (key_is(pickle_string(key), KEY_TRAIN_STATE) || torch_is_optimiser(*node)) &&
        !pickle_map_get(&editor->kept, *node)) {
        *node = NULL;
        return NULL;
    }
    const Edited *edited =
        pickle_has_items(*node) && !(*node)->is_unshared ? pickle_map_get(&editor->edited, *node) : NULL;
    if (edited)
        *node = edited->node;
    return torch_archive_adopt(editor->archive, node);
}

static void note_addition(Editor *editor, const Output *output) {
    Arena *scratch = editor->archive->scratch;
    const char *root = output->root ? output->root : "";
    size_t length = strlen(root) - string_ends(root, ".");
    Additions *additions = map_get_bytes(&editor->added, root, length);
    if (!additions) {
        additions = NEW(scratch, Additions);
        map_put_bytes(scratch, &editor->added, root, length, additions);
    }
    VEC_PUSH(scratch, additions, output);
    editor->added_count++;
}

static void sort_outputs(Editor *editor) {
    editor->outputs = NEW_ARRAY(editor->archive->scratch, const Output *, editor->archive->source->names.count);
    for (size_t i = 0; i < editor->job->output_count; i++) {
        const Output *output = editor->job->outputs[i];
        if (!output->is_added)
            editor->outputs[((const Place *)output->entry->origin)->first_tensor] = output;
        else if (output->mix)
            note_addition(editor, output);
    }
}

/* A key whose tensors are shown stays, whatever its name: the root option may have chosen it. */
static void keep_shown_keys(Editor *editor, const Place *place, const Pickle *copy) {
    for (const Place *child = place->child; child; child = child->next) {
        bool is_shown = false;
        for (size_t i = 0; i < child->tensor_count && !is_shown; i++)
            is_shown = !is_dropped(editor->outputs[child->first_tensor + i]);
        if (is_shown && copy->kind == PICKLE_OBJECT)
            keep_shown_keys(editor, child, copy->items[child->slot]);
        else if (is_shown)
            pickle_map_put(editor->archive->scratch, &editor->kept, copy->items[child->slot], child);
    }
}

Error *torch_write_native(const WriteJob *job, TorchArchive *archive) {
    const TorchFile *file = archive->source;
    Editor editor = {.job = job, .archive = archive};
    sort_outputs(&editor);
    const Pickle *root = file->root;
    if (file->places)
        TRY(edit(&editor, file->places, false, &root));
    if (editor.added_count)
        return error_new("tensors that the template lacks cannot be added, as its weights are not in a dict\n"
                         "To show them in a plain state dict: --bare");
    if (job->hide_train_state && root && !torch_is_module(root)) {
        editor.top = root;
        if (file->places)
            keep_shown_keys(&editor, file->places, root);
    }
    return torch_archive_finish(archive, root, redirect, &editor, NULL);
}
