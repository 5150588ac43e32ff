/* A plain state dict. From a PyTorch template it also takes what load_state_dict needs beside the tensors: the
 * modules' versions, and their extra state. */
#include "checkpoint/format/torch/torch_private.h"

#include <string.h>

/* The node of the template that is the root of these outputs, or NULL. */
static const Place *find_root(const WriteJob *job, const TorchFile *file) {
    const char *root = NULL;
    /* Weights beside the root have the root "". */
    for (size_t i = 0; i < job->output_count && !(root && *root); i++)
        root = job->outputs[i]->root;
    if (!file || !root)
        return NULL;
    size_t length = strlen(root) - string_ends(root, ".");
    const Place *place = file->places;
    while (place && (place->name_length != length || strncmp(file->names.items[place->first_tensor], root, length))) {
        bool leads_there = place->name_length < length && (!place->name_length || root[place->name_length] == '.') &&
                           !strncmp(file->names.items[place->first_tensor], root, place->name_length);
        place = leads_there ? place->child : place->next;
    }
    return place;
}

static void add_extra_state(Arena *scratch, const Place *root, Pickle *dict) {
    const Pickle *original = root->node, *items = pickle_dict(original);
    if (!items || items == pickle_part(original, PART_STATE))
        return;
    const Place *holder = root;
    if (items != original)
        for (holder = root->child; holder && holder->node != items;)
            holder = holder->next;
    const Place *with_tensors = holder ? holder->child : NULL;
    for (size_t slot = 1; slot < items->count; slot += 2) {
        const char *key = pickle_string(items->items[slot - 1]);
        if (with_tensors && with_tensors->slot == slot)
            with_tensors = with_tensors->next;
        else if (key && string_ends(key, "_extra_state"))
            pickle_add(scratch, dict, items->items[slot - 1], items->items[slot]);
    }
    const Pickle *versions = pickle_get(pickle_part(original, PART_STATE), "_metadata");
    if (versions) {
        Pickle *state = pickle_new(scratch, PICKLE_DICT);
        pickle_set(scratch, state, "_metadata", versions);
        dict->items[PART_STATE] = state;
    }
}

static Error *adopt(void *archive, const Pickle *parent, const Pickle *key, const Pickle **node) {
    (void)parent;
    (void)key;
    return torch_archive_adopt(archive, node);
}

Error *torch_write_flat(const WriteJob *job, TorchArchive *archive) {
    Arena *scratch = archive->scratch;
    Pickle *dict = pickle_new_ordered_dict(scratch);
    for (size_t i = 0; i < job->output_count; i++) {
        const Output *output = job->outputs[i];
        const Pickle *node;
        TRY_IN(torch_archive_tensor(archive, output->mix, NULL, false, &node), "cannot show \"%s\"", output->id);
        pickle_add(scratch, dict, pickle_new_string(scratch, output->name), node);
    }
    const Place *root = find_root(job, archive->source);
    if (root)
        add_extra_state(scratch, root, dict);
    return torch_archive_finish(archive, dict, adopt, archive, NULL);
}
