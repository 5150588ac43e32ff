/* Row n of an embedding must mean the same token in every source. One vocabulary may extend another. */
#include "checkpoint/naming/keys.h"
#include "flow/plan/settings_private.h"

#include <string.h>

enum { SHOWN_BYTES = 60 };

typedef struct {
    uint64_t id;
    const char *text;
    size_t source;
} Row;

/* What the sources so far say under one subject. */
typedef struct {
    Map rows;       /* by id */
    uint64_t words; /* a hash that ignores their order */
    bool is_refused;
} Vocabulary;

/* A scalar, a pair of a token and its score, or a map with the token's flags. */
static const Document *token_in(const Document *item) {
    const DocumentMember *pair = item->kind == DOCUMENT_LIST && item->members.count == 2 ? item->members.items : NULL;
    if (pair && pair[0].value->kind == DOCUMENT_STRING && pair[1].value->kind == DOCUMENT_NUMBER)
        return pair[0].value;
    return document_is_scalar(item) ? item : document_get(item, "content");
}

static bool token_of_member(Arena *arena, const DocumentMember *member, size_t index, Token *token, bool *has_word) {
    *token = (Token){index, member->key};
    if (member->key && document_to_count(member->value, &token->id)) {
        *has_word = true;
        return true;
    }
    const Document *word = token_in(member->value);
    int64_t id = (int64_t)index;
    if (member->key && !string_to_count(member->key, &id))
        return false;
    *token = (Token){(uint64_t)id, document_text(arena, word)};
    (void)document_to_count(document_get(member->value, "id"), &token->id);
    *has_word |= document_is(word, DOCUMENT_STRING);
    return token->text != NULL;
}

bool tokens_of(Arena *arena, const Document *document, Tokens *tokens) {
    size_t before = tokens->count;
    bool has_word = false, is_valid = true;
    for (size_t i = 0; document && is_valid && i < document->members.count; i++) {
        Token token;
        is_valid = token_of_member(arena, &document->members.items[i], i, &token, &has_word);
        VEC_PUSH(arena, tokens, token);
    }
    tokens->count = is_valid && has_word ? tokens->count : before;
    return is_valid && has_word;
}

static uint64_t first_axis(const Slot *slot) {
    const Tensor *tensor = slot->exposed.entry->tensor;
    bool is_weight = slot->exposed.role == ROLE_WEIGHT && tensor && dtype_is_averaged(tensor->dtype);
    return is_weight && tensor->rank ? tensor->shape[0] : 0;
}

/* 2 by its name, 1 by its size alone, else 0. Embeddings are often padded, and a CTC head has a blank. */
static unsigned evidence_of_tokens(const Slot *slot, uint64_t count) {
    const char *name = slot->exposed.name;
    uint64_t rows = first_axis(slot);
    if (rows && (key_is(name, KEY_EMBEDDING) || key_is(name, KEY_HEAD)))
        return 2;
    if (!count || rows < count || rows > count + count / 16 + 1)
        return 0;
    return tensor_may_hold_tokens(name) ? 2 : 1;
}

void refuse_vocabulary(Comparison *comparison, const char *subject, const char *const *values, uint64_t count) {
    Planner *planner = comparison->planner;
    Mismatch mismatch = {.heading = "These vocabularies differ, so one row of an embedding means different tokens",
                         .subject = subject,
                         .values = values,
                         .advice = "--keep takes the tensors with a row for each token from the template. If the rows "
                                   "do agree, supply the tokenizer: --assets FOLDER"};
    unsigned best = 0;
    FOR_EACH (slot, planner->slots)
        best = (unsigned)max_u64(best, evidence_of_tokens(*slot, count));
    bool is_listed = false;
    FOR_EACH (slot, planner->slots) {
        if (!best || evidence_of_tokens(*slot, count) != best || (*slot)->is_kept || (*slot)->is_dropped)
            continue;
        if (!is_listed) {
            mismatch.slot = *slot;
            mismatch.option = OPTION_KEEP;
            planner_refuse(planner, mismatch);
        }
        is_listed = true;
        planner_refuse(planner, (Mismatch){"These tensors have a row for each token", *slot, .option = OPTION_KEEP});
    }
    if (!best)
        planner_refuse(planner, mismatch);
}

static Vocabulary *vocabulary_named(Comparison *comparison, Map *map, const char *subject) {
    Vocabulary *vocabulary = map_get(map, subject);
    if (!vocabulary) {
        vocabulary = NEW(comparison->arena, Vocabulary);
        map_put(comparison->arena, map, arena_string(comparison->arena, subject), vocabulary);
    }
    return vocabulary;
}

static uint64_t count_rows(const Tokens *tokens) {
    uint64_t count = 0;
    FOR_EACH (token, *tokens)
        count = max_u64(count, token->id + 1);
    return count;
}

static const char *describe_row(Arena *arena, uint64_t id, const char *text) {
    return arena_format(arena, "number %llu is \"%.*s\"", (unsigned long long)id, SHOWN_BYTES, text);
}

static void add_tokens(Comparison *comparison, Vocabulary *vocabulary, const char *subject, size_t source,
                       const Tokens *tokens) {
    Arena *arena = comparison->arena;
    for (size_t i = 0; i < tokens->count && !vocabulary->is_refused; i++) {
        const Token *token = &tokens->items[i];
        const Row *known = map_get_bytes(&vocabulary->rows, &token->id, sizeof token->id);
        if (known &&
            (known->source == source || string_equal(known->text, token->text) || token_is_placeholder(token->text)))
            continue;
        if (!known || token_is_placeholder(known->text)) {
            Row *row = arena_copy(arena, &(Row){token->id, arena_string(arena, token->text), source}, sizeof *row);
            map_put_bytes(arena, &vocabulary->rows, &row->id, sizeof row->id, row);
            continue;
        }
        const char **values = NEW_ARRAY(arena, const char *, comparison->planner->source_count);
        values[known->source] = describe_row(arena, token->id, known->text);
        values[source] = describe_row(arena, token->id, token->text);
        refuse_vocabulary(comparison, subject, values, count_rows(tokens));
        vocabulary->is_refused = true;
    }
}

static bool assets_settle_vocabularies(const Catalog *assets) {
    return assets_supply_tokenizer(assets) || catalog_side_file(assets, "model_config.yaml");
}

void note_vocabulary(Comparison *comparison, const char *subject, size_t source, const Tokens *tokens) {
    if (!assets_settle_vocabularies(comparison->assets))
        add_tokens(comparison, vocabulary_named(comparison, &comparison->vocabularies, subject), subject, source,
                   tokens);
}

static bool is_first_axis(Comparison *comparison, uint64_t rows) {
    if (!comparison->first_axes.count) {
        FOR_EACH (slot, comparison->planner->slots) {
            uint64_t own = first_axis(*slot);
            bool is_table = own && (*slot)->exposed.entry->tensor->rank > 1;
            if (is_table && !map_get_bytes(&comparison->first_axes, &own, sizeof own))
                map_put_bytes(comparison->arena, &comparison->first_axes,
                              arena_copy(comparison->arena, &own, sizeof own), sizeof own, *slot);
        }
    }
    return map_get_bytes(&comparison->first_axes, &rows, sizeof rows);
}

/* Each word has a number of its own, and they count from 0 or 1. */
static bool is_numbering(const Tokens *tokens) {
    uint64_t count = tokens->count, rows = count_rows(tokens);
    AUTO(arena) Arena *scratch = arena_new();
    bool *is_taken = NEW_ARRAY(scratch, bool, count + 1), is_valid = count > 1 && rows <= count + 1;
    for (size_t i = 0; is_valid && i < count; i++) {
        is_valid = !is_taken[tokens->items[i].id];
        is_taken[tokens->items[i].id] = true;
    }
    return is_valid;
}

void note_order(Comparison *comparison, const char *subject, size_t source, const Tokens *tokens) {
    /* The words may as well be labels, which a template settles. */
    if (options_has(comparison->planner->options, OPTION_TEMPLATE) || !is_numbering(tokens) ||
        !is_first_axis(comparison, count_rows(tokens)) || assets_settle_vocabularies(comparison->assets))
        return;
    uint64_t words = 0;
    FOR_EACH (token, *tokens)
        words += hash_bytes(token->text, strlen(token->text));
    Vocabulary *vocabulary = vocabulary_named(comparison, &comparison->orders, subject);
    vocabulary->words = vocabulary->words ? vocabulary->words : words;
    if (vocabulary->words == words)
        add_tokens(comparison, vocabulary, subject, source, tokens);
}
