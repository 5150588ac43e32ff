/* The vocabularies in the files of tokenizers. */
#include "checkpoint/naming/files.h"
#include "flow/plan/settings_private.h"

#include <string.h>

typedef VEC(const SideFile *) Files;

/* A folder's transformers tokenizer, or one other file, as it recurs in each source. */
typedef struct {
    const char *subject;
    Files *files;      /* for each source */
    uint64_t *digests; /* 0 where a source has none */
} Tokenizer;

typedef struct {
    VEC(Tokenizer *) list;
    Map by_key;
} Tokenizers;

bool assets_supply_tokenizer(const Catalog *assets) {
    FOR_EACH (file, assets->side_files) {
        if (name_is(path_base(file->path), NAME_VOCABULARY) || string_ends(file->path, "_vocab.txt"))
            return true;
    }
    return false;
}

static const char *plain_name(const SideFile *file) {
    return name_without_nemo_prefix(path_base(file->path));
}

static Tokenizer *tokenizer_for(Comparison *comparison, Tokenizers *all, const SideFile *file, TokensFile kind) {
    Arena *arena = comparison->arena;
    const char *folder = path_folder(arena, file->path), *path = path_join(arena, folder, plain_name(file));
    const char *key = kind == TOKENS_OF_TOKENIZER ? arena_format(arena, "%s/", folder) : path;
    Tokenizer *tokenizer = map_get(&all->by_key, key);
    if (!tokenizer) {
        size_t count = comparison->planner->source_count;
        tokenizer = NEW(arena, Tokenizer);
        *tokenizer = (Tokenizer){path, NEW_ARRAY(arena, Files, count), NEW_ARRAY(arena, uint64_t, count)};
        map_put(arena, &all->by_key, key, tokenizer);
        VEC_PUSH(arena, &all->list, tokenizer);
    }
    if (string_matches(plain_name(file), "tokenizer.json vocab.*") &&
        !string_ends(tokenizer->subject, "tokenizer.json"))
        tokenizer->subject = path;
    return tokenizer;
}

static Error *find_files(Comparison *comparison, size_t source, Tokenizers *all) {
    const Catalog *catalog = source_catalog(comparison->planner, source);
    Arena *arena = comparison->arena;
    FOR_EACH (file, catalog->side_files) {
        TokensFile kind = file->is_train_state ? TOKENS_NONE : tokens_file_kind(plain_name(file));
        if (!kind || catalog_side_file(comparison->assets, file->path))
            continue;
        /* tokenizer.json holds all that the others do, and loaders prefer it. */
        const SideFile *whole =
            kind == TOKENS_OF_TOKENIZER
                ? catalog_side_file(catalog, path_join(arena, path_folder(arena, file->path), "tokenizer.json"))
                : NULL;
        if (whole && whole != file)
            continue;
        Tokenizer *tokenizer = tokenizer_for(comparison, all, file, kind);
        uint64_t digest;
        TRY(digest_file(comparison->planner, source, file, &digest));
        tokenizer->digests[source] += digest;
        VEC_PUSH(arena, &tokenizer->files[source], file);
    }
    return NULL;
}

static Error *read_lines(Arena *arena, Planner *planner, const SideFile *file, bool first_word, Tokens *tokens) {
    char *text;
    TRY(bytes_load(arena, file->bytes, planner->reading, MAX_JSON_BYTES, &text));
    text += string_starts(text, "\xef\xbb\xbf") ? 3 : 0;
    uint64_t id = 0;
    for (char *line; (line = strsep(&text, "\n"));) {
        line[strcspn(line, first_word ? " \t\r" : "\r")] = '\0';
        if (!id && string_starts(line, "#version"))
            continue;
        if (*line)
            VEC_PUSH(arena, tokens, (Token){id, line});
        id++;
    }
    return NULL;
}

/* *is_known is false where the file cannot be read as tokens. */
static Error *read_tokens(Arena *arena, Planner *planner, const SideFile *file, Tokens *tokens, bool *is_known) {
    const char *name = plain_name(file);
    TokensFile kind = tokens_file_kind(name);
    *is_known = kind != TOKENS_OPAQUE && file->bytes->size <= MAX_JSON_BYTES;
    if (!*is_known)
        return NULL;
    if (!string_ends(name, ".json"))
        return read_lines(arena, planner, file, kind == TOKENS_BY_FIRST_WORD, tokens);
    const Document *root;
    TRY(try_document(arena, planner, file, &root));
    if (string_equal(name, "tokenizer_config.json")) {
        tokens_of(arena, document_get(root, "added_tokens_decoder"), tokens);
    } else if (string_equal(name, "tokenizer.json")) {
        /* Added tokens come first, since they may rename a row. The rest, such as padding, changes with use. */
        tokens_of(arena, document_get(root, "added_tokens"), tokens);
        *is_known = tokens_of(arena, document_get(document_get(root, "model"), "vocab"), tokens);
    } else {
        *is_known = tokens_of(arena, root, tokens) || (root && !root->members.count);
    }
    return NULL;
}

/* Tokenizers that are saved with other settings have other bytes. What they come to is remembered with the source. */
static const char *meaning_key(Arena *arena, const Tokenizer *tokenizer) {
    return arena_format(arena, "/tokens/%s", tokenizer->subject);
}

static Source *source_at(const Planner *planner, size_t index) {
    return planner->recipe->ingredients.items[index].candidate.source;
}

static bool are_known_to_agree(const Comparison *comparison, const Tokenizer *tokenizer) {
    const char *key = meaning_key(comparison->arena, tokenizer);
    uint64_t digest = 0, meaning = 0;
    bool same_bytes = true, same_meaning = true;
    for (size_t source = 0; source < comparison->planner->source_count; source++) {
        if (!tokenizer->digests[source])
            continue;
        const uint64_t *own = source_digest(source_at(comparison->planner, source), key);
        digest = digest ? digest : tokenizer->digests[source];
        meaning = meaning || !own ? meaning : *own;
        same_bytes &= tokenizer->digests[source] == digest;
        same_meaning &= own && *own == meaning;
    }
    return same_bytes || same_meaning;
}

/* *opaque is a digest of the files that can only be compared byte for byte, or 0. */
static Error *note_source(Comparison *comparison, const Tokenizer *tokenizer, size_t index, uint64_t *opaque) {
    AUTO(arena) Arena *scratch = arena_new();
    Tokens tokens = {0};
    FOR_EACH (file, tokenizer->files[index]) {
        bool is_known;
        uint64_t digest;
        TRY(read_tokens(scratch, comparison->planner, *file, &tokens, &is_known));
        TRY(digest_file(comparison->planner, index, *file, &digest));
        *opaque += is_known ? 0 : digest;
    }
    note_vocabulary(comparison, tokenizer->subject, index, &tokens);
    uint64_t meaning = *opaque + 1;
    FOR_EACH (token, tokens)
        meaning += hash_pair(token->id, hash_bytes(token->text, strlen(token->text)));
    TRY(reading_verify(comparison->planner->reading));
    source_note_digest(source_at(comparison->planner, index), meaning_key(scratch, tokenizer), meaning);
    return NULL;
}

static Error *compare_tokenizer(Comparison *comparison, const Tokenizer *tokenizer) {
    size_t count = comparison->planner->source_count;
    const char **values = NEW_ARRAY(comparison->arena, const char *, count);
    uint64_t first = 0;
    bool differs = false;
    for (size_t source = 0; source < count; source++) {
        uint64_t opaque = 0;
        if (tokenizer->digests[source])
            TRY(note_source(comparison, tokenizer, source, &opaque));
        if (!opaque)
            continue;
        values[source] = arena_format(comparison->arena, "hash %08x", (unsigned)(opaque & 0xffffffff));
        first = first ? first : opaque;
        differs |= opaque != first;
    }
    if (differs)
        refuse_vocabulary(comparison, tokenizer->subject, values, 0);
    return NULL;
}

/* Elsewhere one vocabulary may extend another. mergekit would then take some rows from fewer models. */
static void check_equal(Comparison *comparison, const Tokenizer *tokenizer) {
    if (options_has(comparison->planner->options, OPTION_TOKENIZER) && !are_known_to_agree(comparison, tokenizer))
        planner_refuse(
            comparison->planner,
            (Mismatch){.heading = "A tokenizer can be chosen only among equal vocabularies, and these differ",
                       .subject = tokenizer->subject,
                       .advice = "Leave out tokenizer_source or --tokenizer. If one vocabulary only adds "
                                 "tokens, make its model the template, with --template N."});
}

Error *compare_token_files(Comparison *comparison) {
    Tokenizers all = {0};
    for (size_t source = 0; source < comparison->planner->source_count; source++) {
        if (source_counts(comparison->planner, source))
            TRY(find_files(comparison, source, &all));
    }
    FOR_EACH (tokenizer, all.list) {
        if (!are_known_to_agree(comparison, *tokenizer))
            TRY(compare_tokenizer(comparison, *tokenizer));
        check_equal(comparison, *tokenizer);
    }
    return NULL;
}
