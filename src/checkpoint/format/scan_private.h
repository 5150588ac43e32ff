/* The steps of reading a checkpoint folder that follow the walk in scan.c. */
#pragma once

#include "checkpoint/format/format.h"

#define UNAVERAGED "another copy of the weights, not averaged"

/* scan.c */
MAKES_ERROR Error *scan_unknown_format(const Scan *scan, const Bytes *bytes);
/* *bytes is NULL for a dangling link, a pipe and the like, which are hidden. */
MUST_USE Error *scan_open_side_file(Scan *scan, const char *path, const Bytes **bytes);
/* A weight file, or the shards of an index. */
MUST_USE Error *scan_model(Scan *scan, const char *path, Model **model);
/* A scan of the same files whose findings are thrown away with the arena. */
Scan scan_for_trial(const Scan *scan, Arena *scratch);

/* named_files.c: files that name a folder's weights. *name is NULL where they name nothing. */
MUST_USE Error *scan_name_in_config(Scan *scan, const char *folder, const Listing *listing, const Strings *usual,
                                    const char **name);
MUST_USE Error *scan_tracked_tag(Scan *scan, const Listing *listing, const char **name);

/* further_files.c: files that may hold weights, under names that no stock loader looks for. A .nemo needs them all. */
MUST_USE Error *scan_further_files(Scan *scan, const Strings *paths, bool is_nemo);

/* copies.c: whether a model holds the weights of another. With trusts_names, their values may differ. */
MUST_USE Error *model_is_copy(Reading *reading, const Model *model, const Model *original, bool trusts_names,
                              bool *is_copy);
bool entry_is_float_weight(const Entry *entry);

/* master_weights.c: hides the training state by default if resuming from it would undo the average. */
MUST_USE Error *scan_master_weights(Scan *scan);

/* manifests.c: hides the side files that record hashes of the template's weights. */
MUST_USE Error *scan_manifests(Scan *scan);
