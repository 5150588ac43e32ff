/* What trainers call their settings, and the files that hold them. A new convention is a new row in settings.c. */
#pragma once

#include "core/base/arena.h"

typedef enum {
    SETTINGS_NONE,
    SETTINGS_OF_MODEL,   /* every key counts, unless it is harmless */
    SETTINGS_OF_TRAINER, /* a key counts if it is known to matter */
    SETTINGS_PICKLED,    /* the same, saved by torch.save */
    SETTINGS_UNNAMED,    /* JSON or YAML that may be settings, or data */
} SettingsFile;

SettingsFile settings_file_kind(const char *name);
/* The file beside it that loaders consult where this one is absent, or NULL. */
const char *settings_file_stand_in(const char *name);

typedef enum {
    TOKENS_NONE,
    TOKENS_OF_TOKENIZER, /* one of the files in which a transformers tokenizer numbers its tokens */
    TOKENS_BY_LINE,
    TOKENS_BY_FIRST_WORD, /* a line for each token, followed by its frequency */
    TOKENS_OPAQUE,
} TokensFile;

TokensFile tokens_file_kind(const char *name);
/* A row that a vocabulary keeps free, which a fine-tune may give a name. */
bool token_is_placeholder(const char *token);

enum {
    SETTING_HARMLESS = 1 << 0, /* though what lies under it may be known to matter */
    SETTING_IGNORED = 1 << 1,  /* with all that lies under it */
    SETTING_MATTERS = 1 << 2,
    SETTING_MATTERS_AS_LIST = 1 << 3, /* a list or a map; the name is too common to go by otherwise */
    SETTING_LABELS = 1 << 4,
    SETTING_VOCABULARY = 1 << 5,
    SETTING_HOLDER = 1 << 6,        /* holds a trainer's settings, and adds nothing to their names */
    SETTING_MODEL_SECTION = 1 << 7, /* a model's config inside a trainer's file */
    SETTING_GROUP = 1 << 8,         /* its members are named "group.member" */
    SETTING_UNORDERED = 1 << 9,
    SETTING_DERIVED = 1 << 10, /* null leaves it to the library */
    SETTING_VERSION = 1 << 11,
    SETTING_CLASS = 1 << 12, /* a Python class, whose module moves between versions */
    SETTING_SIDES = 1 << 13, /* a number, or a map of sides that may all be that number */
    SETTING_RATE = 1 << 14,  /* matters in hertz, but not as the share of the data that is sampled */
};

/* The one spelling of a key, which the rest take. group is NULL outside one. */
const char *setting_name(Arena *arena, const char *group, const char *key);
/* SETTING_ flags. */
unsigned setting_traits(const char *name);
/* The one spelling of a value. */
const char *setting_value(const char *text);
/* Whether libraries are known to have a default for it; and whether that may be this value. */
bool setting_has_default(const char *name);
bool setting_is_default(const char *name, const char *value);
/* The key beside it that, where it is false, leaves this setting unused; or NULL. */
const char *setting_switch(const char *name);
/* Where a true flag is another spelling of a choice, that setting, with *choice its value; else NULL. */
const char *setting_chosen_by(const char *flag, const char **choice);
/* The labels that transformers makes up where it is given none. */
bool label_is_placeholder(const char *label);
/* Whether a tensor's name suggests that it has a row for each token. */
bool tensor_may_hold_tokens(const char *name);

/* A size in a transformers config, and the tensors that show it. */
typedef struct {
    const char *settings, *tensors; /* patterns */
    unsigned axis;
} SizeSetting;

/* NULL past the end. */
const SizeSetting *size_setting_at(size_t index);
#define LAYER_COUNT_SETTINGS "num_hidden_layers n_layer n_layers num_layers"
