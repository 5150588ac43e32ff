#include "flow/recipe/options.h"
#include "checkpoint/format/format.h"
#include "core/base/text.h"
#include "flow/recipe/parameters.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct Row Row;
typedef bool (*Parser)(Arena *arena, const Row *row, const char *value, Options *options);

struct Row {
    OptionInfo info;
    Parser parse;
    size_t field; /* its offset in Options */
    const char *expected;
};

static void *field_of(const Row *row, Options *options) {
    return (char *)options + row->field;
}

/* The position of a value among "a|b|c", or -1. */
static int choice_index(const char *choices, const char *value) {
    for (int index = 0; *choices; index++) {
        size_t length = strcspn(choices, "|");
        if (length == strlen(value) && !strncmp(choices, value, length))
            return index;
        choices += length + (choices[length] != '\0');
    }
    return -1;
}

static bool to_number(const char *text, double *number) {
    char *end;
    *number = strtod(text, &end);
    return *text && !*end && !text[strspn(text, "0123456789+-.eE")] && isfinite(*number);
}

static char *next_item(char **list) {
    char *item = strsep(list, ",_");
    if (!item)
        return NULL;
    for (size_t length = strlen(item); length && item[length - 1] == ' ';)
        item[--length] = '\0';
    return item + strspn(item, " ");
}

#define PARSER(name)                                                                                                  \
    static bool name(__attribute__((unused)) Arena *arena, __attribute__((unused)) const Row *row, const char *value, \
                     __attribute__((unused)) Options *options)

PARSER(parse_count) {
    return string_to_count(value, field_of(row, options));
}

PARSER(parse_positive) {
    int64_t *count = field_of(row, options);
    return string_to_count(value, count) && *count > 0;
}

PARSER(parse_template) {
    options->template = string_equal(value, "base") ? TEMPLATE_BASE : TEMPLATE_NEWEST;
    return choice_index("newest|base", value) >= 0 || string_to_count(value, &options->template);
}

PARSER(parse_tokenizer) {
    options->tokenizer = TEMPLATE_BASE;
    return string_equal(value, "base") || string_to_count(value, &options->tokenizer);
}

PARSER(parse_slice) {
    LayerRanges ranges = {0};
    char *list = arena_string(arena, value);
    for (char *item; (item = next_item(&list));) {
        LayerRange range = {0};
        const char *start = strsep(&item, ":");
        if (item
                ? !string_to_count(start, &range.start) || !string_to_count(item, &range.end) || range_length(range) < 1
                : !string_equal(start, "-"))
            return false;
        VEC_PUSH(arena, &ranges, range);
    }
    VEC_PUSH(arena, &options->slices, ranges);
    return options->slices.count <= MAX_SLICES;
}

PARSER(parse_threads) {
    return string_to_count(value, &options->threads) && options->threads > 0 && options->threads <= 1024;
}

PARSER(parse_counts) {
    Counts counts = {0};
    char *list = arena_string(arena, value);
    for (const char *item; (item = next_item(&list));) {
        int64_t count;
        if (!string_to_count(item, &count))
            return false;
        VEC_PUSH(arena, &counts, count);
    }
    *(Counts *)field_of(row, options) = counts;
    return true;
}

PARSER(parse_flag) {
    *(bool *)field_of(row, options) = string_equal(value, "true");
    return choice_index("true|false", value) >= 0;
}

PARSER(parse_opposite_flag) {
    *(bool *)field_of(row, options) = string_equal(value, "false");
    return choice_index("true|false", value) >= 0;
}

PARSER(parse_second_choice) {
    *(bool *)field_of(row, options) = choice_index(row->info.argument, value) == 1;
    return choice_index(row->info.argument, value) >= 0;
}

PARSER(parse_word) {
    *(const char **)field_of(row, options) = value;
    return choice_index(row->info.argument, value) >= 0;
}

/* mergekit writes "dare_ties". */
PARSER(parse_method) {
    char *name = arena_string(arena, value);
    for (char *joint; (joint = strchr(name, '_'));)
        *joint = '-';
    return parse_word(arena, row, name, options);
}

PARSER(parse_text) {
    return *value;
}

PARSER(parse_name) {
    options->name = value;
    return *value && *value != '.' && *value != '@' && !strchr(value, '/');
}

PARSER(parse_ints) {
    int index = choice_index(row->info.argument, value);
    options->ints = index < 0 ? INTS_TEMPLATE : (IntsMode)index;
    return index >= 0;
}

PARSER(parse_lora) {
    int index = choice_index(row->info.argument, value);
    options->lora = index < 0 ? LORA_EXACT : (LoraMode)index;
    return index >= 0;
}

PARSER(parse_dtype) {
    static const DType dtypes[] = {DTYPE_F64, DTYPE_F32, DTYPE_F16, DTYPE_BF16};
    options->quantises = choice_index("q8_0|Q8_0", value) >= 0;
    /* The last two sets are llama.cpp's spellings. */
    int index = choice_index("float64|float32|float16|bfloat16|fp64|fp32|fp16|bf16|f64|f32|f16|bf16|F64|F32|F16|BF16",
                             options->quantises ? "fp32" : value);
    options->dtype = index < 0 ? DTYPE_NONE : dtypes[(size_t)index % COUNT_OF(dtypes)];
    return index >= 0;
}

PARSER(parse_size) {
    static const char units[] = "KMGT";
    size_t digits = strspn(value, "0123456789.");
    const char *suffix = value + digits, *unit = *suffix ? strchr(units, toupper((unsigned char)*suffix)) : NULL;
    double size;
    if (!to_number(arena_substring(arena, value, digits), &size))
        return false;
    suffix += unit != NULL;
    size = ldexp(size, unit ? 10 * (int)(unit - units + 1) : 0);
    if (size > (double)MAX_FILE_BYTES || (*suffix && choice_index(unit ? "B|b|iB" : "B", suffix) < 0))
        return false;
    *(uint64_t *)field_of(row, options) = (uint64_t)size;
    return true;
}

PARSER(parse_shard_size) {
    options->shard_size = SHARD_BY_LAYER;
    return string_equal(value, "layer") || (parse_size(arena, row, value, options) && options->shard_size);
}

PARSER(parse_metric) {
    options->metric_is_max = string_ends(value, ":max");
    if (!string_matches(value, "?*:min ?*:max"))
        return false;
    options->metric = arena_substring(arena, value, strlen(value) - strlen(":min"));
    return true;
}

PARSER(parse_tp_rule) {
    return string_matches(value, "?*:replica ?*:dim0 ?*:dim1");
}

/* A recipe holds it as a JSON number. */
PARSER(parse_seed) {
    return string_to_count(value, &options->seed) && options->seed < 1LL << 53;
}

PARSER(parse_base) {
    bool is_position = *value == '@' && string_to_count(value + 1, &options->base_position);
    options->base = is_position ? NULL : value;
    return *value;
}

static bool to_gradients(Arena *arena, const char *text, ParameterId id, bool may_skip, Gradients *values) {
    bool is_share = id == PARAMETER_DENSITY || id == PARAMETER_GAMMA || id == PARAMETER_EPSILON;
    *values = (Gradients){0};
    char *list = arena_string(arena, text);
    for (char *item; (item = next_item(&list));) {
        Gradient gradient = {0};
        item = may_skip && string_equal(item, "-") ? NULL : item;
        for (const char *point; (point = strsep(&item, "~"));) {
            double number;
            if (!to_number(point, &number) || (is_share && (number < 0 || number > 1)))
                return false;
            VEC_PUSH(arena, &gradient, number);
        }
        VEC_PUSH(arena, values, gradient);
    }
    return true;
}

/* For this and the next, the row's field is a ParameterId. */
PARSER(parse_parameter) {
    return to_gradients(arena, value, (ParameterId)row->field, false, &options->parameters[row->field].values);
}

PARSER(parse_parameter_rule) {
    const char *colon = strrchr(value, ':');
    ParameterRule rule;
    if (!colon || colon == value || !to_gradients(arena, colon + 1, (ParameterId)row->field, true, &rule.values))
        return false;
    rule.pattern = arena_substring(arena, value, (size_t)(colon - value));
    VEC_PUSH(arena, &options->parameters[row->field].rules, rule);
    return true;
}

/* The widest is that of equal weights, the root of 1/12. */
static bool to_ema_width(const char *text, double *width) {
    return to_number(text, width) && *width >= 1e-6 && *width * *width <= 1.0 / 12;
}

PARSER(parse_source_ema) {
    options->source_ema = (Numbers){0};
    char *list = arena_string(arena, value);
    for (const char *item; (item = next_item(&list));) {
        double width;
        if (!to_ema_width(item, &width))
            return false;
        VEC_PUSH(arena, &options->source_ema, width);
    }
    return true;
}

PARSER(parse_weights) {
    Gradients *values = &options->parameters[PARAMETER_WEIGHT].values;
    *values = (Gradients){0};
    Weighting *weighting = &options->weighting;
    *weighting = (Weighting){.kind = string_equal(value, "ramp") ? WEIGHTS_RAMP : WEIGHTS_UNIFORM};
    if (choice_index("uniform|ramp", value) >= 0)
        return true;
    if (string_starts(value, "ema:")) {
        weighting->kind = WEIGHTS_EMA;
        return to_number(value + strlen("ema:"), &weighting->decay) && weighting->decay >= 0 && weighting->decay <= 1;
    }
    if (string_starts(value, "power-ema:")) {
        weighting->kind = WEIGHTS_POWER_EMA;
        return to_ema_width(value + strlen("power-ema:"), &weighting->width);
    }
    int curve = choice_index("wsm:linear|wsm:cosine|wsm:sqrt", value);
    if (curve >= 0) {
        *weighting = (Weighting){.kind = WEIGHTS_WSM, .curve = (WsmCurve)curve};
        return true;
    }
    weighting->kind = WEIGHTS_LIST;
    if (!to_gradients(arena, value, PARAMETER_WEIGHT, false, values))
        return false;
    FOR_EACH (weight, *values)
        VEC_PUSH(arena, &weighting->list, weight->items[0]);
    return true;
}

#define AT(field) offsetof(Options, field)
#define COUNT "a whole number"
#define POSITIVE "a whole number from 1 up"
#define COUNTS "whole numbers, separated by \",\" or \"_\""
#define EMA_WIDTHS "0.000001 to 0.2886"
#define FLAG "true or false"
#define NUMBER "a number, or a gradient such as 0~1"
#define SHARES "a number from 0 to 1 or a gradient such as 0.2~0.8, or one for each source"

// clang-format off
static const Row rows[OPTION_COUNT] = {
    [OPTION_SKIP] = {{"skip", "GLOB", "leave out the sources whose name or path matches",
        OPTION_SELECTS | OPTION_REPEATS},
        parse_text, 0, "a pattern"},
    [OPTION_MIN_STEP] = {{"min-step", "N", "only sources from step N on", OPTION_SELECTS},
        parse_count, AT(min_step), COUNT},
    [OPTION_MAX_STEP] = {{"max-step", "N", "only sources up to step N", OPTION_SELECTS},
        parse_count, AT(max_step), COUNT},
    [OPTION_EVERY] = {{"every", "N", "going back from the newest, sources at least N steps apart", OPTION_SELECTS},
        parse_positive, AT(every), POSITIVE},
    [OPTION_LAST] = {{"last", "N", "the newest N sources", OPTION_SELECTS},
        parse_positive, AT(last), POSITIVE},
    [OPTION_STEPS] = {{"steps", "LIST", "exactly these steps", OPTION_SELECTS},
        parse_counts, AT(steps), COUNTS},
    [OPTION_PICK] = {{"pick", "LIST", "these positions in recipe order, from 0", OPTION_SELECTS},
        parse_counts, AT(pick), COUNTS},
    [OPTION_BEST] = {{"best", "N", "the best N sources by --metric", OPTION_SELECTS},
        parse_positive, AT(best), POSITIVE},
    [OPTION_METRIC] = {{"metric", "NAME:min|max", "for --best: in the name, or as the trainer logged it", OPTION_SELECTS},
        parse_metric, 0, "NAME:min or NAME:max"},
    [OPTION_WEIGHTS] = {{"weights", "WEIGHTS", "uniform (default), LIST, ramp, ema:D, power-ema:S, wsm:linear|cosine|sqrt",
        OPTION_SELECTS},
        parse_weights, 0, "uniform, a list of numbers, ramp, ema:D with D from 0 to 1, power-ema:S with S from "
        EMA_WIDTHS ", or wsm:linear|cosine|sqrt"},
    [OPTION_SOURCE_EMA] = {{"source-ema", "LIST", "for power-ema: the sources are EMA snapshots of these widths",
        OPTION_SELECTS},
        parse_source_ema, 0, "numbers from " EMA_WIDTHS},
    [OPTION_ALPHA] = {{"alpha", "A", "weigh two sources 1-A and A; 0~1 is a gradient over the layers", OPTION_SELECTS},
        parse_parameter, PARAMETER_ALPHA, NUMBER},
    [OPTION_NORMALIZE] = {{"normalize", NULL, "divide by the sum of the weights (default for linear)", OPTION_SELECTS},
        parse_opposite_flag, AT(no_normalize), FLAG},
    [OPTION_NO_NORMALIZE] = {{"no-normalize", NULL, "do not divide by the sum of the weights", OPTION_SELECTS},
        parse_flag, AT(no_normalize), FLAG},
    [OPTION_INTS] = {{"ints", "template|sum|mean|error", "integer tensors that differ (default: template)", 0},
        parse_ints, 0, NULL},
    [OPTION_MISSING] = {{"missing", "error|present", "tensors that some sources lack (default: error)", 0},
        parse_second_choice, AT(missing_present), NULL},
    [OPTION_RESIZED] = {{"resized", "error|present", "tensors with more rows in some sources (default: error)", 0},
        parse_second_choice, AT(resized_present), NULL},
    [OPTION_NON_FINITE] = {{"non-finite", "error|allow", "NaN or infinity that not all sources share (default: error)", 0},
        parse_second_choice, AT(allow_non_finite), NULL},
    [OPTION_LORA] = {{"lora", "exact|factors", "join LoRA adapters exactly (default), or average each factor", 0},
        parse_lora, 0, NULL},
    [OPTION_DEQUANTIZE] = {{"dequantize", NULL, "decode FP8, int8, MXFP4, nf4 and GGUF weights before averaging", 0},
        parse_flag, AT(dequantize), FLAG},
    [OPTION_KEEP] = {{"keep", "GLOB", "take these tensors from the template, unaveraged", OPTION_REPEATS},
        parse_text, 0, "a pattern"},
    [OPTION_DROP] = {{"drop", "GLOB", "leave these tensors out", OPTION_REPEATS},
        parse_text, 0, "a pattern"},
    [OPTION_UNMATCHED] = {{"unmatched", "error|ignore", "a keep or drop that matches nothing (default: error)", 0},
        parse_second_choice, AT(ignore_unmatched), NULL},
    [OPTION_ROOT] = {{"root", "KEY", "a subtree that holds weights", OPTION_REPEATS},
        parse_text, 0, "a key"},
    [OPTION_BESIDE_ROOT] = {{"beside-root", "average|keep", "weights outside the default root (default: average)", 0},
        parse_second_choice, AT(keep_beside_root), NULL},
    [OPTION_BARE] = {{"bare", NULL, "show only the first root, as a flat state dict", 0},
        parse_flag, AT(bare), FLAG},
    [OPTION_TRAIN_STATE] = {{"train-state", "keep|hide", "optimiser, scheduler and RNG state; never averaged",
        OPTION_NO_DEFAULT},
        parse_second_choice, AT(hide_train_state), NULL},
    [OPTION_TEMPLATE] = {{"template", "N|newest|base", "the source, from 0, that supplies all else (default: base, or newest)",
        OPTION_NO_DEFAULT},
        parse_template, 0, COUNT ", newest or base"},
    [OPTION_FORMAT] = {{"format", "safetensors|torch|zarr2|zarr3|nemo|flax|gguf|npz|npy",
        "the format shown (default: the template's)",
        OPTION_NO_DEFAULT},
        parse_word, AT(format), NULL},
    [OPTION_DTYPE] = {{"dtype", "float64|float32|float16|bfloat16|q8_0", "for float tensors; also fp32, fp16, bf16",
        OPTION_NO_DEFAULT},
        parse_dtype, 0, NULL},
    [OPTION_SHARD_SIZE] = {{"shard-size", "SIZE|layer", "the largest weight file",
        OPTION_NO_DEFAULT},
        parse_shard_size, AT(shard_size), "a size such as 500M or 5G, or layer"},
    [OPTION_NAME] = {{"name", "STEM", "the name of a single file (default: averaged)", 0},
        parse_name, 0, "a file name with no \"/\" that does not start with \".\" or \"@\""},
    [OPTION_ASSETS] = {{"assets", "PATH", "a config, folder or .nemo whose non-weight files join the view",
        OPTION_REPEATS | OPTION_NAMES_FILE},
        parse_text, 0, "a path"},
    [OPTION_LAYOUT] = {{"layout", "megatron|bloom", "show a DeepSpeed checkpoint in this layout",
        OPTION_NO_DEFAULT},
        parse_word, AT(layout), NULL},
    [OPTION_TP] = {{"tp", "N", "the tensor-parallel degree", 0},
        parse_positive, AT(tp), POSITIVE},
    [OPTION_PP] = {{"pp", "N", "the pipeline-parallel degree", 0},
        parse_positive, AT(pp), POSITIVE},
    [OPTION_RELEASE] = {{"release", NULL, "zero the consumed-sample counts of layout megatron", 0},
        parse_flag, AT(release), FLAG},
    [OPTION_TP_RULE] = {{"tp-rule", "GLOB:RULE", "how an unknown tensor is cut over ranks: replica, dim0 or dim1",
        OPTION_REPEATS},
        parse_tp_rule, 0, "GLOB:replica, GLOB:dim0 or GLOB:dim1"},
    [OPTION_SOURCES_IN] = {{"sources-in", "FOLDER", "where to look for a recipe's sources, by the ends of their paths",
        OPTION_REPEATS | OPTION_NAMES_FILE | OPTION_MOUNT_WIDE},
        parse_text, 0, "a folder"},
    [OPTION_METHOD] = {{"method", METHOD_NAMES, "linear (default), slerp, ties, dare-ties or another of avgfs-methods(7)", OPTION_MERGES},
        parse_method, AT(method), NULL},
    [OPTION_BASE] = {{"base", "SOURCE", "the model that the sources were trained from; in a path, its position",
        OPTION_MERGES},
        parse_base, 0, "a checkpoint"},
    [OPTION_DENSITY] = {{"density", "P", "the share of each difference from the base that is kept (default: 1)",
        OPTION_MERGES},
        parse_parameter, PARAMETER_DENSITY, SHARES},
    [OPTION_SCALE] = {{"scale", "X", "multiplies the merged difference (default: 1)", OPTION_MERGES},
        parse_parameter, PARAMETER_SCALE, NUMBER},
    [OPTION_SEED] = {{"seed", "N", "for the random masks of dare and della (default: 0)", OPTION_MERGES},
        parse_seed, 0, COUNT " below 2^53"},
    [OPTION_GAMMA] = {{"gamma", "P", "the share of largest differences that breadcrumbs drops (default: 0.01)",
        OPTION_MERGES},
        parse_parameter, PARAMETER_GAMMA, SHARES},
    [OPTION_EPSILON] = {{"epsilon", "P", "how far della's chances reach around the density (default: 0.15)",
        OPTION_MERGES},
        parse_parameter, PARAMETER_EPSILON, SHARES},
    [OPTION_RESCALE] = {{"rescale", NULL, "enlarge what is kept of a difference to the size of all of it", OPTION_MERGES},
        parse_opposite_flag, AT(no_rescale), FLAG},
    [OPTION_NO_RESCALE] = {{"no-rescale", NULL, "leave what is kept as it is", OPTION_MERGES},
        parse_flag, AT(no_rescale), FLAG},
    [OPTION_WEIGHTS_FOR] = {{"weights-for", "GLOB:LIST", "weights for the tensors that match; the first match wins",
        OPTION_MERGES | OPTION_REPEATS},
        parse_parameter_rule, PARAMETER_WEIGHT, "a pattern, a colon and a weight for each source"},
    [OPTION_ALPHA_FOR] = {{"alpha-for", "GLOB:A", "alpha for the tensors that match", OPTION_MERGES | OPTION_REPEATS},
        parse_parameter_rule, PARAMETER_ALPHA, "a pattern, a colon and " NUMBER},
    [OPTION_DENSITY_FOR] = {{"density-for", "GLOB:P", "the density for the tensors that match",
        OPTION_MERGES | OPTION_REPEATS},
        parse_parameter_rule, PARAMETER_DENSITY, "a pattern, a colon and " SHARES},
    [OPTION_SCALE_FOR] = {{"scale-for", "GLOB:X", "the scale for the tensors that match", OPTION_MERGES | OPTION_REPEATS},
        parse_parameter_rule, PARAMETER_SCALE, "a pattern, a colon and " NUMBER},
    [OPTION_SLICE] = {{"slice", "START:END", "stack these layers next; or a range, or -, for each source",
        OPTION_MERGES | OPTION_REPEATS},
        parse_slice, 0, "layers such as 0:24, or a range or \"-\" for each source and then the base; up to 1,024 times"},
    [OPTION_TOKENIZER] = {{"tokenizer", "N|base", "show this source's tokenizer; the vocabularies must be equal",
        OPTION_MERGES | OPTION_NO_DEFAULT},
        parse_tokenizer, 0, COUNT " or base"},
    [OPTION_CACHE] = {{"cache", "SIZE", "memory for computed blocks (default: 256M)", OPTION_MOUNT_WIDE},
        parse_size, AT(cache), "a size such as 64M or 2G"},
    [OPTION_THREADS] = {{"threads", "N", "computing threads (default: the usable CPUs)", OPTION_MOUNT_WIDE},
        parse_threads, 0, "a whole number from 1 to 1024"},
    [OPTION_CPU] = {{"cpu", "auto|portable|avx2|avx512|neon", "which kernel; all give the same bits", OPTION_MOUNT_WIDE},
        parse_word, AT(cpu), NULL},
    [OPTION_FOLLOW] = {{"follow", NULL, "watch run folders for new checkpoints", OPTION_MOUNT_WIDE},
        parse_flag, AT(follow), FLAG},
    [OPTION_VIEW_IDLE] = {{"view-idle", "SECONDS", "how long an unused @ view is kept (default: 600)",
        OPTION_MOUNT_WIDE},
        parse_positive, AT(view_idle), POSITIVE},
};
// clang-format on

const OptionInfo *option_info(OptionId id) {
    return &rows[id].info;
}

const char *option_spell_default(OptionId id, char buffer[LONGEST_DEFAULT]) {
    const OptionInfo *info = option_info(id);
    if (!info->argument)
        return "false";
    if (id == OPTION_NAME)
        return "averaged";
    const char *bar = strchr(info->argument, '|');
    if (!bar || info->flags & (OPTION_NO_DEFAULT | OPTION_REPEATS | OPTION_SELECTS))
        return NULL;
    snprintf(buffer, LONGEST_DEFAULT, "%.*s", (int)(bar - info->argument), info->argument);
    return buffer;
}

const char *option_default(Arena *arena, OptionId id) {
    return option_spell_default(id, NEW_ARRAY(arena, char, LONGEST_DEFAULT));
}

static Error *apply(Arena *arena, Options *options, OptionId id, const char *value) {
    const Row *row = &rows[id];
    if (!value && row->info.argument)
        return error_usage("the option %s needs a value: %s", row->info.name, row->info.argument);
    value = arena_string(arena, value ? value : "true");
    if (!row->parse(arena, row, value, options))
        return error_usage("the option %s cannot be \"%s\": it takes %s", row->info.name, value,
                           row->expected ? row->expected : row->info.argument);
    if (!(row->info.flags & OPTION_REPEATS))
        options->given[id] = (Strings){0};
    VEC_PUSH(arena, &options->given[id], value);
    return NULL;
}

static bool is_selector(OptionId id) {
    return id >= OPTION_LAST && id <= OPTION_BEST;
}

/* The option that says the same thing in another way; or itself. */
static OptionId rival_of(OptionId id) {
    static const OptionId pairs[][2] = {
        {OPTION_WEIGHTS, OPTION_ALPHA}, {OPTION_NORMALIZE, OPTION_NO_NORMALIZE}, {OPTION_RESCALE, OPTION_NO_RESCALE}};
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        if (pairs[i][0] == id || pairs[i][1] == id)
            return pairs[i][pairs[i][0] == id];
    }
    return id;
}

Error *options_set(Arena *arena, Options *options, OptionId id, const char *value) {
    if (rival_of(id) != id && options_has(options, rival_of(id)))
        return error_usage("the options %s and %s exclude each other", rows[rival_of(id)].info.name,
                           rows[id].info.name);
    for (OptionId other = OPTION_LAST; is_selector(id) && is_selector(other); other++) {
        if (other != id && options_has(options, other))
            return error_usage("the options %s and %s exclude each other: give one of last, steps, pick and best",
                               rows[other].info.name, rows[id].info.name);
    }
    return apply(arena, options, id, value);
}

static bool takes_base_from_sources(const Options *options) {
    return options_has(options, OPTION_BASE) && !options->base;
}

static bool changes_weights(const Options *overrides, bool has_list) {
    bool changes = takes_base_from_sources(overrides);
    for (OptionId id = 0; id < OPTION_COUNT; id++) {
        /* What merely narrows a selection leaves a list as it was, or is refused for the list's length. */
        bool counts = has_list
                          ? is_selector(id) || id == OPTION_WEIGHTS || id == OPTION_ALPHA
                          : rows[id].info.flags & OPTION_SELECTS && id != OPTION_NORMALIZE && id != OPTION_NO_NORMALIZE;
        changes |= counts && options_has(overrides, id);
    }
    return changes;
}

/* A rule for all of one slice stands in for the parameter's own value there, and so goes when that is replaced. */
static bool is_replaced_rule(const Options *overrides, OptionId id, const char *value) {
    if (rows[id].parse != parse_parameter_rule || !string_matches(value, SLICE_SCOPE "[0-9]*/[*]:*"))
        return false;
    OptionId own = parameter_option((ParameterId)rows[id].field);
    return options_has(overrides, own) || options_has(overrides, rival_of(own));
}

Error *options_merge(Arena *arena, const Options *base, const Options *overrides, Options *merged) {
    bool selects = false;
    for (OptionId id = OPTION_LAST; is_selector(id); id++)
        selects |= options_has(overrides, id);
    Options result = {0};
    for (OptionId id = 0; id < OPTION_COUNT; id++) {
        bool is_list = id == OPTION_WEIGHTS && base->weighting.kind == WEIGHTS_LIST;
        bool is_dropped = (selects && (is_selector(id) || is_list)) ||
                          (is_list && takes_base_from_sources(overrides)) || options_has(overrides, rival_of(id)) ||
                          method_leaves_behind(base, overrides, id);
        const Options *from = options_has(overrides, id) || is_dropped ? overrides : base;
        FOR_EACH (value, from->given[id]) {
            if (from == overrides || !is_replaced_rule(overrides, id, *value))
                TRY(apply(arena, &result, id, *value));
        }
    }
    if (!changes_weights(overrides, base->weighting.kind == WEIGHTS_LIST)) {
        result.weighting.divisor = base->weighting.divisor;
        result.weighting.is_fixed = base->weighting.is_fixed;
    }
    result.weighting.is_from_path = (options_has(overrides, OPTION_WEIGHTS) ? overrides : base)->weighting.is_from_path;
    result.has_lists_from_path = base->has_lists_from_path || overrides->has_lists_from_path;
    result.is_base_inherited =
        !options_has(overrides, OPTION_BASE) && (base->is_base_inherited || options_has(overrides, OPTION_METHOD));
    *merged = result;
    return NULL;
}
