#include "flow/decode/peft_config.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

enum { DEFAULT_RANK_AND_ALPHA = 8, MATCH_STEPS = 100000 };

/* A key of rank_pattern or alpha_pattern, which is a Python regular expression for the end of a module's name. */
typedef struct {
    const char *key;
    size_t length;
    pcre2_code *code; /* NULL for a plain name. A config may list thousands, and each module tries them in turn */
    double value;
} Pattern;

typedef struct {
    double usual;
    VEC(Pattern) patterns;
} Setting;

struct PeftConfig {
    Arena *arena;
    const cJSON *json;
    const char *prefix;
    Setting rank, alpha;
    pcre2_match_data *match;
    pcre2_match_context *limits;
};

const cJSON *peft_config_get(const PeftConfig *config, const char *key) {
    return json_get(config->json, *config->prefix ? arena_format(config->arena, "%s%s", config->prefix, key) : key);
}

static void free_code(void *code) {
    pcre2_code_free(code);
}

static void free_matcher(void *object) {
    PeftConfig *config = object;
    pcre2_match_data_free(config->match);
    pcre2_match_context_free(config->limits);
}

static bool is_plain(char letter) {
    return isalnum((unsigned char)letter) || letter == '_' || letter == '.' || letter == '-';
}

static Error *compile(Arena *arena, Pattern *pattern) {
    const char *at = pattern->key;
    while (is_plain(*at))
        at++;
    if (!*at)
        return NULL;
    int status;
    PCRE2_SIZE place;
    pattern->code = pcre2_compile((PCRE2_SPTR)arena_format(arena, "(.*\\.)?(%s)$", pattern->key), PCRE2_ZERO_TERMINATED,
                                  PCRE2_ANCHORED, &status, &place, NULL);
    if (!pattern->code)
        return status == PCRE2_ERROR_HEAP_FAILED ? error_no_memory()
                                                 : error_new("\"%s\" is no regular expression", pattern->key);
    arena_defer(arena, free_code, pattern->code);
    return NULL;
}

static bool is_finite_number(const cJSON *item) {
    return cJSON_IsNumber(item) && isfinite(item->valuedouble);
}

static Error *read_setting(PeftConfig *config, const char *key, const char *pattern_key, Setting *setting) {
    const cJSON *usual = peft_config_get(config, key), *patterns = peft_config_get(config, pattern_key);
    if (usual && !cJSON_IsNull(usual) && !is_finite_number(usual))
        return error_new("%s is not a number", key);
    setting->usual = usual && cJSON_IsNumber(usual) ? usual->valuedouble : DEFAULT_RANK_AND_ALPHA;
    for (const cJSON *item = cJSON_IsObject(patterns) ? patterns->child : NULL; item; item = item->next) {
        /* AdaLoRA keeps lists here, and is refused as a variant. */
        if (cJSON_IsArray(item))
            continue;
        if (!is_finite_number(item))
            return error_new("%s: \"%s\" is not a number", pattern_key, item->string);
        Pattern pattern = {item->string, strlen(item->string), NULL, item->valuedouble};
        TRY_IN(compile(config->arena, &pattern), "%s", pattern_key);
        VEC_PUSH(config->arena, &setting->patterns, pattern);
    }
    return NULL;
}

Error *peft_config_open(Arena *arena, const cJSON *json, const char *prefix, const PeftConfig **opened) {
    if (!cJSON_IsObject(json))
        return error_new("it is not a JSON object");
    PeftConfig *config = NEW(arena, PeftConfig);
    *opened = config;
    *config = (PeftConfig){.arena = arena, .json = json, .prefix = prefix};
    arena_defer(arena, free_matcher, config);
    config->match = pcre2_match_data_create(1, NULL);
    config->limits = pcre2_match_context_create(NULL);
    if (!config->match || !config->limits)
        return error_no_memory();
    pcre2_set_match_limit(config->limits, MATCH_STEPS);
    TRY(read_setting(config, "r", "rank_pattern", &config->rank));
    return read_setting(config, "lora_alpha", "alpha_pattern", &config->alpha);
}

/* As Python sees it. */
static bool is_truthy(const cJSON *item) {
    if (!item)
        return false;
    return cJSON_IsTrue(item) || item->child || (cJSON_IsString(item) && *item->valuestring) ||
           (cJSON_IsNumber(item) && item->valuedouble != 0);
}

const char *peft_config_variant(const PeftConfig *config) {
    for (const cJSON *item = config->json->child; item; item = item->next) {
        if (!string_starts(item->string, config->prefix) || !is_truthy(item))
            continue;
        const char *key = item->string + strlen(config->prefix), *word = cJSON_GetStringValue(item);
        /* PiSSA, OLoRA and the like also alter the base model. */
        if (word && ((string_equal(key, "init_lora_weights") && !string_matches(word, "[gG]aussian eva orthogonal")) ||
                     (string_equal(key, "peft_type") && !string_equal(word, "LORA"))))
            return arena_format(config->arena, "%s \"%s\"", key, word);
        /* PEFT gives each new variant a key of one of the first two forms. */
        if (string_matches(key, "use_* *_config lora_bias target_parameters trainable_token_indices layer_replication "
                                "alora_invocation_tokens") &&
            !string_matches(key, "use_rslora eva_config runtime_config"))
            return key;
    }
    return NULL;
}

static bool ends_plainly(const char *module, size_t length, const Pattern *pattern) {
    if (length < pattern->length || (length > pattern->length && module[length - pattern->length - 1] != '.'))
        return false;
    const char *end = module + length - pattern->length;
    for (size_t i = pattern->length; i-- > 0;)
        if (pattern->key[i] != '.' && pattern->key[i] != end[i])
            return false;
    return true;
}

static Error *look_up(const PeftConfig *config, const Setting *setting, const char *module, double *value) {
    size_t length = strlen(module);
    *value = setting->usual;
    FOR_EACH (pattern, setting->patterns) {
        int status = pattern->code
                         ? pcre2_match(pattern->code, (PCRE2_SPTR)module, length, 0, 0, config->match, config->limits)
                     : ends_plainly(module, length, pattern) ? 0
                                                             : PCRE2_ERROR_NOMATCH;
        if (status == PCRE2_ERROR_NOMEMORY)
            return error_no_memory();
        if (status < 0 && status != PCRE2_ERROR_NOMATCH)
            return error_new("the pattern \"%s\" takes too long to match", pattern->key);
        if (status >= 0) {
            *value = pattern->value;
            return NULL;
        }
        /* PEFT falls back on a key that is the very name, whatever it means as an expression. */
        if (pattern->code && string_equal(pattern->key, module))
            *value = pattern->value;
    }
    return NULL;
}

Error *peft_config_scaling(const PeftConfig *config, const char *module, PeftScaling *scaling) {
    scaling->is_rank_stabilised = is_truthy(peft_config_get(config, "use_rslora"));
    TRY(look_up(config, &config->rank, module, &scaling->rank));
    return look_up(config, &config->alpha, module, &scaling->alpha);
}

/* The first key that matches holds, and a key also matches longer names, and any letter where it has a dot. */
static int compare_for_patterns(const void *left, const void *right) {
    const char *a = ((const ModuleRank *)left)->module, *b = ((const ModuleRank *)right)->module;
    return strlen(a) != strlen(b) ? (strlen(a) > strlen(b) ? -1 : 1) : strcmp(b, a);
}

static const char *as_pattern(Arena *arena, const char *module) {
    Text pattern = {.arena = arena};
    for (const char *at = module; *at; at++)
        text_format(&pattern, ispunct((unsigned char)*at) && !is_plain(*at) ? "\\%c" : "%c", *at);
    return text_string(&pattern);
}

/* A JSON object of ranks, or an array of names. */
static const char *list_modules(Arena *arena, const ModuleRanks *modules, bool with_ranks) {
    Text text = {.arena = arena};
    text_add(&text, with_ranks ? "{" : "[");
    FOR_EACH (module, *modules) {
        if (module != modules->items && string_equal(module[-1].module, module->module))
            continue;
        text_add(&text, module == modules->items ? "\n    " : ",\n    ");
        json_quote(&text, with_ranks ? as_pattern(arena, module->module) : module->module);
        if (with_ranks)
            text_format(&text, ": %" PRIu64, module->rank);
    }
    text_add(&text, with_ranks ? "\n  }" : "\n  ]");
    return text.data;
}

Error *peft_config_rewrite(Arena *arena, const char *prefix, ModuleRanks *modules, bool sets_targets, Span *text) {
    qsort(modules->items, modules->count, sizeof *modules->items, compare_for_patterns);
    uint64_t largest = 0, least = UINT64_MAX;
    FOR_EACH (module, *modules) {
        largest = max_u64(largest, module->rank);
        least = min_u64(least, module->rank);
    }
    /* vLLM and llama.cpp read no patterns: they need the largest rank, and the scale from these two. */
    const char *rank = arena_format(arena, "%" PRIu64, largest);
    const char *ranks = least == largest ? "{}" : list_modules(arena, modules, true);
    const struct {
        const char *key, *value;
        bool is_needed; /* or else only replaced, as an older PEFT refuses keys that it does not know */
    } edits[] = {
        {"r", rank, true},
        {"lora_alpha", rank, true},
        {"rank_pattern", ranks, least != largest},
        {"alpha_pattern", ranks, least != largest},
        {"use_rslora", "false", false},
        /* Other ways to initialise put conditions on the rank, or fill a module that is targeted by accident. */
        {"init_lora_weights", "true", false},
        {"eva_config", "null", false},
        {"target_modules", sets_targets ? list_modules(arena, modules, false) : NULL, true},
        {"exclude_modules", sets_targets ? "null" : NULL, false},
        {"layers_to_transform", sets_targets ? "null" : NULL, false},
        {"layers_pattern", sets_targets ? "null" : NULL, false},
    };
    for (size_t i = 0; i < COUNT_OF(edits); i++) {
        const char *key = arena_format(arena, "%s%s", prefix, edits[i].key);
        Span old;
        TRY(json_find_member(arena, *text, key, &old));
        if (edits[i].value && (old.start || edits[i].is_needed))
            TRY(json_set_member(arena, *text, key, edits[i].value, text));
    }
    return NULL;
}
