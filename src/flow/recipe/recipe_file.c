/* Reading recipes, saved or written by hand. avgfs-recipe(5) describes them. */
#include "flow/recipe/portable.h"
#include "flow/recipe/recipe.h"

#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

bool recipe_file_recognise(const char *path) {
    char head[64] = {0};
    struct stat status;
    if (stat(path, &status) != 0 || !S_ISREG(status.st_mode))
        return false;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t length = descriptor < 0 ? 0 : read(descriptor, head, sizeof head - 1);
    if (descriptor >= 0)
        close(descriptor);
    /* A safetensors file may start with "{" too, but as the low byte of a number whose high bytes are NUL. */
    if (length <= 0 || strlen(head) != (size_t)length)
        return string_ends(path, ".json");
    const char *text = head;
    while (*text && (*text <= ' ' || *text > '~'))
        text++;
    return *text == '{' || string_ends(path, ".json");
}

typedef struct {
    Arena *arena;
    const char *folder;
    Search *search;
    Options *options;
    Text weights;
    size_t weight_count;
} Parser;

static const char *resolve(const Parser *parser, const char *path) {
    const char *home = getenv("HOME"), *found = portable_find(parser->arena, parser->search->sources_in, path);
    if (found)
        return found;
    if (home && string_starts(path, "~/"))
        return path_join(parser->arena, home, path + 2);
    return path_join(parser->arena, *path == '/' ? "" : parser->folder, path);
}

/* As it would be typed on the command line; NULL if it could not be. */
static const char *scalar_text(Arena *arena, const cJSON *item) {
    if (cJSON_IsString(item))
        return item->valuestring;
    if (cJSON_IsBool(item))
        return cJSON_IsTrue(item) ? "true" : "false";
    if (!cJSON_IsNumber(item))
        return NULL;
    uint64_t count;
    if (json_to_count(item, &count))
        return arena_format(arena, "%" PRIu64, count);
    Text text = {.arena = arena};
    text_double(&text, item->valuedouble);
    return text.data;
}

static Error *set_option(Parser *parser, OptionId id, const char *value) {
    bool is_path = option_info(id)->flags & OPTION_NAMES_FILE;
    bool names_base = id == OPTION_BASE && *value && *value != '@';
    TRY(options_set(parser->arena, parser->options, id,
                    (is_path && *value) || names_base ? resolve(parser, value) : value));
    if (names_base)
        parser->search->base = (Wanted){parser->options->base, NO_STEP, NULL, arena_string(parser->arena, value)};
    return NULL;
}

static Error *parse_option(Parser *parser, const cJSON *item) {
    OptionId id;
    TRY(option_find(item->string, &id));
    if (options_has(parser->options, id))
        return error_usage("the option %s is given twice", item->string);
    if (cJSON_IsNull(item) && !item->valuestring)
        return NULL;
    Text list = {.arena = parser->arena};
    bool is_list = cJSON_IsArray(item);
    for (const cJSON *element = is_list ? item->child : item; element; element = is_list ? element->next : NULL) {
        const char *value = scalar_text(parser->arena, element);
        if (!value)
            return error_usage("the option %s takes text, a number, or a list of those", item->string);
        if (option_info(id)->flags & OPTION_REPEATS)
            TRY(set_option(parser, id, value));
        else
            text_format(&list, "%s%s", list.data ? "," : "", value);
    }
    return option_info(id)->flags & OPTION_REPEATS ? NULL : set_option(parser, id, text_string(&list));
}

static Error *check_keys_differ(const cJSON *object) {
    AUTO(arena) Arena *scratch = arena_new();
    Map seen = {0};
    for (const cJSON *item = object->child; item; item = item->next) {
        if (map_put(scratch, &seen, item->string, item))
            return error_new("\"%s\" is given twice", item->string);
    }
    return NULL;
}

static Error *parse_source_field(Parser *parser, const cJSON *field, Wanted *wanted) {
    const char *value = scalar_text(parser->arena, field);
    if (!string_matches(field->string, "path step weight fingerprint"))
        return error_new("unknown key \"%s\"; a source has path, step, weight and fingerprint", field->string);
    if (cJSON_IsNull(field) && !string_equal(field->string, "weight"))
        return NULL;
    bool is_valid = value != NULL;
    if (is_valid && string_equal(field->string, "weight")) {
        is_valid = !strpbrk(value, ",_:") && !string_matches(value, "uniform ramp");
        text_format(&parser->weights, "%s%s", parser->weight_count++ ? "," : "", value);
    } else if (is_valid && string_equal(field->string, "step")) {
        is_valid = string_to_count(value, &wanted->step);
    } else if (string_equal(field->string, "fingerprint")) {
        wanted->fingerprint = value;
    }
    return is_valid ? NULL : error_new("its %s is not valid", field->string);
}

static Error *parse_source(Parser *parser, const cJSON *item) {
    const char *path = cJSON_IsString(item) ? item->valuestring : json_get_string(item, "path");
    Wanted wanted = {.step = NO_STEP};
    if (cJSON_IsObject(item)) {
        TRY(check_keys_differ(item));
        for (const cJSON *field = item->child; field; field = field->next)
            TRY(parse_source_field(parser, field, &wanted));
    }
    if (!path || !*path)
        return error_new("it needs a \"path\"");
    wanted.path = resolve(parser, path);
    wanted.as_written = arena_string(parser->arena, path);
    for (size_t i = 0; parser->search->sources_in.count && i < parser->search->wanted.count; i++) {
        const Wanted *other = &parser->search->wanted.items[i];
        if (string_equal(other->path, wanted.path) && !string_equal(other->as_written, path))
            return error_new("%s and %s would both be %s\nGive --sources-in a folder further up.", other->as_written,
                             path, wanted.path);
    }
    VEC_PUSH(parser->arena, &parser->search->wanted, wanted);
    return NULL;
}

/* Weights beside the sources are a list of weights, which options override and selection drops like any other. */
static Error *settle_weights(Parser *parser, const cJSON *divisor) {
    if (parser->weight_count && parser->weight_count != parser->search->wanted.count)
        return error_new("some sources have a \"weight\" and some have none; give one for each");
    if (parser->weight_count && options_has(parser->options, OPTION_WEIGHTS))
        return error_new("it has both the option weights and a \"weight\" for each source; remove one");
    /* A recipe that was saved with a gradient for alpha has that in place of weights. */
    bool has_saved_alpha = options_has(parser->options, OPTION_ALPHA) && parser->search->wanted.items[0].fingerprint;
    parser->search->is_final = parser->weight_count > 0 || has_saved_alpha;
    if (parser->weight_count)
        TRY(options_set(parser->arena, parser->options, OPTION_WEIGHTS, parser->weights.data));
    if (!divisor)
        return NULL;
    if (!cJSON_IsNumber(divisor) || !isfinite(divisor->valuedouble) || divisor->valuedouble == 0)
        return error_new("\"divisor\" must be a number other than 0");
    Options *options = parser->options;
    options->weighting.divisor = divisor->valuedouble;
    /* Beside a saved divisor, no-normalize only says more about it, and must go when that goes. */
    if (parser->weight_count && options->no_normalize && divisor->valuedouble == 1) {
        options->weighting.is_fixed = true;
        options->no_normalize = false;
        options->given[OPTION_NO_NORMALIZE] = (Strings){0};
    }
    return NULL;
}

/* A recipe with no version gets today's defaults. */
static Error *parse_version(Arena *arena, const cJSON *item, int *version) {
    const char *text = item ? scalar_text(arena, item) : NULL;
    int64_t number = RECIPE_VERSION;
    if (item && (!text || !string_to_count(text, &number) || number < 1))
        return error_new("\"avgfs\" must be the recipe's version, such as %d", RECIPE_VERSION);
    if (number > RECIPE_VERSION)
        return error_new("this avgfs reads recipes up to version %d; a later version needs a later avgfs",
                         RECIPE_VERSION);
    *version = (int)number;
    return NULL;
}

Error *recipe_file_parse(Arena *arena, Span text, const char *folder, Search *search, Options *options) {
    Parser parser = {arena, folder, search, options, {.arena = arena}, 0};
    const cJSON *root, *item;
    TRY(json_parse(arena, json_restore_bytes(arena, text), &root));
    const cJSON *sources = json_get(root, "sources"), *assets = json_get(root, "assets-fingerprint");
    int version = 0;
    TRY(parse_version(arena, json_get(root, "avgfs"), &version));
    if (!sources || !cJSON_IsArray(sources) || !sources->child)
        return error_new("not a recipe: it needs a list of \"sources\", each with a \"path\"");
    TRY(check_keys_differ(root));
    cJSON_ArrayForEach (item, sources)
        TRY_IN(parse_source(&parser, item), "source %zu", search->wanted.count + 1);
    const cJSON *given = json_get(root, "options");
    if (given && !cJSON_IsObject(given) && !cJSON_IsNull(given))
        return error_new("\"options\" must map names to values");
    cJSON_ArrayForEach (item, given)
        TRY(parse_option(&parser, item));
    cJSON_ArrayForEach (item, root) {
        if (!string_matches(item->string, "avgfs sources divisor assets-fingerprint base-fingerprint options"))
            TRY(parse_option(&parser, item));
    }
    if (assets && !cJSON_IsNull(assets) && !cJSON_IsString(assets))
        return error_new("\"assets-fingerprint\" is not valid");
    search->assets_fingerprint = options_has(options, OPTION_ASSETS) && assets ? assets->valuestring : NULL;
    const cJSON *base = json_get(root, "base-fingerprint");
    if (base && !cJSON_IsNull(base) && !cJSON_IsString(base))
        return error_new("\"base-fingerprint\" is not valid");
    search->base.fingerprint = json_get_string(root, "base-fingerprint");
    TRY(recipe_migrate(arena, version, options));
    return settle_weights(&parser, json_get(root, "divisor"));
}

Error *recipe_file_read(Arena *arena, const char *path, Search *search, Options *options) {
    /* The file is closed again at once, so that a recipe inside another mount does not keep that busy. */
    AUTO(arena) Arena *scratch = arena_new();
    AUTO(reading) Reading *reading = reading_new(search->cache);
    if (!reading)
        return error_no_memory();
    const char *folder = path_folder(arena, path_absolute(scratch, path));
    Store *store;
    const Bytes *bytes;
    char *text;
    TRY(store_on_disk(scratch, folder, (StoreRules){0}, &store));
    TRY(store_open(store, path_base(path), &bytes));
    TRY(bytes_load(scratch, bytes, reading, MAX_JSON_BYTES, &text));
    TRY_IN(recipe_file_parse(arena, (Span){text, bytes->size}, folder, search, options), "%s", path);
    return NULL;
}
