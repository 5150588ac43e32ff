#include "core/base/disk.h"
#include "flow/recipe/mergekit_private.h"
#include "flow/recipe/portable.h"
#include "flow/source/hub.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define METHODS                                                                                                    \
    "linear slerp nuslerp multislerp karcher model_stock task_arithmetic ties dare_linear dare_ties della_linear " \
    "della breadcrumbs breadcrumbs_ties sce passthrough"
#define LARGEST_FILE (4 * MIB)

enum { MOST_VALUES = 200000 };

static Error *set(MergeFile *file, OptionId id, const char *value) {
    return options_set(file->arena, file->options, id, value);
}

static Error *set_method(MergeFile *file) {
    const DocumentMember *member = mergekit_member(file->root, "merge_method");
    if (!member)
        return error_new("not a mergekit recipe: it needs a \"merge_method\"");
    file->method = member->value->text ? member->value->text : "";
    if (!string_matches(file->method, METHODS))
        return REFUSE_LINE(member->line, "the merge_method \"%s\" is not supported\nThese are: " METHODS, file->method);
    /* It is the sum of one model, times its scale. */
    if (string_equal(file->method, "passthrough"))
        return set(file, OPTION_NORMALIZE, "false");
    return set(file, OPTION_METHOD, file->method);
}

static Error *set_dtype(MergeFile *file, const char *key) {
    const DocumentMember *member = mergekit_member(file->root, key);
    if (!member)
        return NULL;
    const char *name = member->value->text ? member->value->text : "";
    name += string_starts(name, "torch.") ? strlen("torch.") : 0;
    if (!string_matches(name, "float64 float32 float16 bfloat16"))
        return REFUSE_LINE(member->line, "\"%s\" must be float64, float32, float16 or bfloat16", key);
    return set(file, OPTION_DTYPE, name);
}

/* As the options template and tokenizer name a model; NULL if it takes no part. */
static const char *position_of(const MergeFile *file, const char *model) {
    for (size_t i = 0; i < file->sources.count; i++) {
        if (string_equal(file->sources.items[i], model))
            return arena_format(file->arena, "%zu", i);
    }
    return string_equal(model, file->base) ? "base" : NULL;
}

static const char *template_of(const MergeFile *file) {
    return file->base ? file->base : file->sources.items[0];
}

/* The vocabularies must be equal, so the template's is their union. */
static Error *set_tokenizer(MergeFile *file) {
    const DocumentMember *member = mergekit_member(file->root, "tokenizer_source");
    if (!member)
        return NULL;
    const char *model;
    TRY(mergekit_model_name(file->arena, member, &model));
    if (string_equal(model, "base") && !file->base)
        return REFUSE_LINE(member->line, "\"tokenizer_source: base\" needs a \"base_model\"");
    const char *position = position_of(file, string_matches(model, "base union") ? template_of(file) : model);
    if (!position)
        return REFUSE_LINE(member->line,
                           "a \"tokenizer_source\" that is not one of the merged models is not supported\n"
                           "Remove it, and give the tokenizer's files with --assets.");
    return set(file, OPTION_TOKENIZER, position);
}

static Error *set_slice(MergeFile *file, const Slice *slice) {
    size_t count = file->sources.count + file->subtracts_base;
    bool is_shared = slice->shares.count == count;
    FOR_EACH (share, slice->shares)
        is_shared &= share->layers.start == slice->shares.items[0].layers.start;
    Text list = {.arena = file->arena};
    for (size_t i = 0; i < (is_shared ? 1 : count); i++) {
        const Share *share = mergekit_share(slice, i < file->sources.count ? file->sources.items[i] : file->base);
        text_add(&list, i ? "," : "");
        if (share)
            text_format(&list, "%" PRId64 ":%" PRId64, share->layers.start, share->layers.end);
        else
            text_add(&list, "-");
    }
    return set(file, OPTION_SLICE, list.data);
}

static Error *translate(MergeFile *file, Span text) {
    TRY(document_parse_strict_yaml(file->arena, text, &file->root));
    if (file->root->size > MOST_VALUES)
        return error_new("with its aliases, it passes the limit of 200,000 values for a mergekit recipe");
    TRY(mergekit_check_keys(file->root, max_u64(file->root->line, 1), "a mergekit recipe",
                            "merge_method models slices base_model parameters dtype out_dtype tokenizer_source"));
    TRY(set_method(file));
    TRY(mergekit_read_models(file));
    TRY(mergekit_set_parameters(file));
    for (size_t i = 0; mergekit_member(file->root, "slices") && i < file->slices.count; i++)
        TRY(set_slice(file, &file->slices.items[i]));
    TRY(set_dtype(file, "dtype"));
    TRY(set_dtype(file, "out_dtype"));
    TRY(set(file, OPTION_TEMPLATE, position_of(file, template_of(file))));
    return set_tokenizer(file);
}

static uint32_t line_of(const MergeFile *file, const char *model) {
    FOR_EACH (slice, file->slices) {
        if (mergekit_share(slice, model))
            return mergekit_share(slice, model)->line;
    }
    return file->slices.items[0].line;
}

/* mergekit counts a path from the working folder. The file's own comes next, and then the Hugging Face cache. */
static Error *locate(const MergeFile *file, const Search *search, const char *folder, const char *model,
                     Wanted *wanted) {
    Arena *arena = file->arena;
    *wanted = (Wanted){model, NO_STEP, .as_written = model};
    if (!folder)
        return NULL;
    const char *home = getenv("HOME"), *found = portable_find(arena, search->sources_in, model);
    if (!found && home && string_starts(model, "~/"))
        found = path_join(arena, home, model + 2);
    if (found)
        wanted->path = found;
    else if (*model != '/' && access(model, F_OK) != 0)
        wanted->path = path_join(arena, folder, model);
    TRY_IN(hub_locate(arena, access(wanted->path, F_OK) == 0 ? "" : folder,
                      access(wanted->path, F_OK) == 0 ? wanted->path : model, &found),
           "line %u", line_of(file, model));
    return NULL;
}

/* mergekit would count it as one more source, which was hardly meant. */
static Error *check_base_is_no_source(const MergeFile *file, const Search *search) {
    const char *base = disk_resolve(file->arena, search->base.path);
    FOR_EACH (wanted, search->wanted) {
        if (string_equal(disk_resolve(file->arena, wanted->path), base))
            return REFUSE_LINE(line_of(file, wanted->as_written),
                               "\"%s\" is the base_model \"%s\" under another name; write both alike",
                               wanted->as_written, file->base);
    }
    return NULL;
}

/* What comes along when a recipe is copied from a web page, and which the parser's message does not show. */
static Error *explain_pasted(Error *error, Span text) {
    static const char no_break_space[] = "\xC2\xA0", fence[] = "```";
    if (error && memmem(text.start, text.length, no_break_space, strlen(no_break_space)))
        return error_hint(error,
                          "The file holds no-break spaces (U+00A0), which YAML takes for letters. Replace them.");
    if (error && memmem(text.start, text.length, fence, strlen(fence)))
        return error_hint(error, "The file holds Markdown's %s. Keep only the lines between those marks.", fence);
    return error;
}

/* Without a folder, the models are not looked for. */
static Error *parse(Arena *arena, Span text, const char *folder, Search *search, Options *options) {
    MergeFile file = {.arena = arena, .options = options, .warnings = &search->warnings};
    TRY(explain_pasted(translate(&file, text), text));
    search->is_final = true;
    FOR_EACH (model, file.sources) {
        Wanted wanted;
        TRY(locate(&file, search, folder, *model, &wanted));
        VEC_PUSH(arena, &search->wanted, wanted);
    }
    if (!file.subtracts_base)
        return NULL;
    TRY(locate(&file, search, folder, file.base, &search->base));
    if (folder)
        TRY(check_base_is_no_source(&file, search));
    /* The option would take "@1" for a position. */
    if (string_starts(search->base.path, "@"))
        search->base.path = path_join(arena, ".", search->base.path);
    return set(&file, OPTION_BASE, search->base.path);
}

Error *mergekit_parse(Arena *arena, Span text, Search *search, Options *options) {
    return parse(arena, text, NULL, search, options);
}

bool mergekit_recognise(const char *path) {
    struct stat status;
    return string_matches(path, "*.[yY][aA][mM][lL] *.[yY][mM][lL]") && stat(path, &status) == 0 &&
           S_ISREG(status.st_mode);
}

static Error *load(Arena *arena, const char *path, Span *span) {
    struct stat status;
    if (stat(path, &status) == 0 && (uint64_t)status.st_size > LARGEST_FILE)
        return error_new("%s: is over the limit of 4 MiB for a mergekit recipe", path);
    Text text = {.arena = arena};
    TRY(disk_read(AT_FDCWD, path, &text));
    *span = (Span){text_string(&text), text.length};
    return NULL;
}

bool mergekit_names_method(const char *path) {
    AUTO(arena) Arena *scratch = arena_new();
    Span text = {0};
    const Document *root = NULL;
    AUTO(error) Error *error = load(scratch, path, &text);
    error = error ? error : document_parse_yaml(scratch, text, &root);
    return !error && document_get(root, "merge_method");
}

Error *mergekit_read(Arena *arena, const char *path, Search *search, Options *options) {
    Span text = {0};
    TRY(load(arena, path, &text));
    TRY_IN(parse(arena, text, path_folder(arena, path_absolute(arena, path)), search, options), "%s", path);
    FOR_EACH (warning, search->warnings)
        *warning = arena_format(arena, "%s: %s", path, *warning);
    return NULL;
}
