/* Comparing the settings and vocabularies of the sources: equal shapes do not make two models the same model. */
#pragma once

#include "checkpoint/naming/settings.h"
#include "core/io/document.h"
#include "flow/plan/plan_private.h"

/* A file, or the inside of a weight file, as it recurs in each source. */
typedef struct {
    const char *name; /* for people */
    SettingsFile kind;
    bool is_inside;
    const SideFile **files; /* the rest are for each source */
    bool *has_settings;
    uint64_t *versions; /* of the libraries that wrote it */
} Scope;

typedef struct {
    uint64_t hash;     /* 0 for null, false and whatever is empty */
    const char *shown; /* a scalar in its usual spelling, or the start of a list */
} Value;

typedef struct {
    size_t source;
    Value value;
} Statement;

typedef struct {
    const Scope *scope;
    const char *path; /* as the first source spells it */
    const char *name;
    unsigned traits;
    bool is_nested;
    bool counts_alone; /* where some sources do not state it */
    VEC(Statement) statements;
} Setting;

typedef struct {
    Planner *planner;
    const Catalog *assets;
    Arena *arena;
    VEC(Setting *) settings;
    Map settings_by_key, traits_by_name;
    Map stated; /* every name and value that matters in a source's scope, at whatever depth */
    Map vocabularies, orders, first_axes;
} Comparison;

static inline const Catalog *source_catalog(const Planner *planner, size_t source) {
    return planner->recipe->ingredients.items[source].candidate.source->catalog;
}

/* A source of weight 0 gives nothing to the average, unless it is the template or may give the tokenizer. */
static inline bool source_counts(const Planner *planner, size_t source) {
    return planner_weight(planner, source) != 0 || source == planner->recipe->template ||
           options_has(planner->options, OPTION_TOKENIZER);
}

static inline uint64_t hash_pair(uint64_t a, uint64_t b) {
    return hash_bytes((uint64_t[]){a, b}, 2 * sizeof a);
}

/* Of a side file's bytes. It is remembered, since every view of a sweep asks again. */
MUST_USE Error *digest_file(Planner *planner, size_t source, const SideFile *file, uint64_t *digest);
/* *document is NULL where the file is malformed. */
MUST_USE Error *try_document(Arena *arena, Planner *planner, const SideFile *file, const Document **document);

/* Equal hashes for two spellings of one value. */
Value value_of(Arena *arena, const Document *document, unsigned traits);
/* Notes what a source's document states. A stand-in only adds values: what it lacks says nothing. */
void note_settings(Comparison *comparison, const Scope *scope, size_t source, const Document *document,
                   bool is_stand_in);
/* For Comparison.stated. */
const char *stated_key(Arena *arena, const Setting *setting, size_t source, Value value);

typedef struct {
    uint64_t id;
    const char *text;
} Token;
typedef VEC(Token) Tokens;

/* Adds the tokens of a list, or of a map from tokens to numbers or back. False if it is none of those. */
bool tokens_of(Arena *arena, const Document *document, Tokens *tokens);
/* Refuses a source that gives a number to another token than an earlier source did under the same subject. */
void note_vocabulary(Comparison *comparison, const char *subject, size_t source, const Tokens *tokens);
/* For what is not named as a vocabulary: refuses the same words in another order, if a tensor has a row for each. */
void note_order(Comparison *comparison, const char *subject, size_t source, const Tokens *tokens);
/* count is the number of tokens, or 0. */
void refuse_vocabulary(Comparison *comparison, const char *subject, const char *const *values, uint64_t count);
MUST_USE Error *compare_token_files(Comparison *comparison);

/* It lacks only a subject and values. */
Mismatch mismatch_of_settings(Comparison *comparison, bool assets_settle_it);
MUST_USE Error *compare_gguf_keys(Comparison *comparison);

/* Refuses a config among the assets whose sizes are not the tensors'. */
MUST_USE Error *check_asset_configs(Planner *planner, const Catalog *assets);
