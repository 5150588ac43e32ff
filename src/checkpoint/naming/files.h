/* What the names of files and folders say about checkpoints. */
#pragma once

#include "core/io/store.h"

/* "checkpoint-500", "step=500", "iter_0000500", else "epoch-5". NO_STEP without one. */
int64_t name_step(const char *name);
/* The number that ends a name, before any checkpoint extension. NO_STEP without one. */
int64_t name_trailing_number(const char *name);
/* Whether the word stands in the name with no letter beside it, in any case. */
bool name_has_word(const char *name, const char *word);
/* The checkpoint extension that ends the name, such as ".pt" or ".pth.tar"; or NULL. */
const char *name_checkpoint_extension(const char *name);
/* "last.ckpt", "model_best.pt": likely another name for a numbered checkpoint. */
bool name_is_alias(const char *name);
bool name_is_train_state(const char *name);
bool name_is_index(const char *name);
/* Weights in a form that avgfs does not read. */
bool name_is_foreign_weights(const char *name);
bool name_is_tokenizer(const char *name);

/* The files that stock loaders look for: for each kind of model in a folder, the one that they prefer. */
Strings names_of_models(Arena *arena, const Listing *listing);
/* What such a file is called in another format, whose usual name is folder_file. */
const char *name_in_format(Arena *arena, const char *name, const char *folder_file);
