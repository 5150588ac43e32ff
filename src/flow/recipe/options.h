/* One table of options for four spellings: --last 5, -o last=5, "last": 5 in a recipe, and @last:5 in a path. */
#pragma once

#include "core/base/arena.h"
#include "core/kernel/dtype.h"

typedef enum {
    OPTION_SKIP,
    OPTION_MIN_STEP,
    OPTION_MAX_STEP,
    OPTION_EVERY,
    OPTION_LAST,
    OPTION_STEPS,
    OPTION_PICK,
    OPTION_BEST,
    OPTION_METRIC,
    OPTION_WEIGHTS,
    OPTION_SOURCE_EMA,
    OPTION_ALPHA,
    OPTION_NORMALIZE,
    OPTION_NO_NORMALIZE,
    OPTION_INTS,
    OPTION_MISSING,
    OPTION_RESIZED,
    OPTION_NON_FINITE,
    OPTION_LORA,
    OPTION_DEQUANTIZE,
    OPTION_KEEP,
    OPTION_DROP,
    OPTION_UNMATCHED,
    OPTION_ROOT,
    OPTION_BESIDE_ROOT,
    OPTION_BARE,
    OPTION_TRAIN_STATE,
    OPTION_TEMPLATE,
    OPTION_FORMAT,
    OPTION_DTYPE,
    OPTION_SHARD_SIZE,
    OPTION_NAME,
    OPTION_ASSETS,
    OPTION_LAYOUT,
    OPTION_TP,
    OPTION_PP,
    OPTION_RELEASE,
    OPTION_TP_RULE,
    OPTION_SOURCES_IN,
    OPTION_METHOD,
    OPTION_BASE,
    OPTION_DENSITY,
    OPTION_SCALE,
    OPTION_SEED,
    OPTION_GAMMA,
    OPTION_EPSILON,
    OPTION_RESCALE,
    OPTION_NO_RESCALE,
    OPTION_WEIGHTS_FOR,
    OPTION_ALPHA_FOR,
    OPTION_DENSITY_FOR,
    OPTION_SCALE_FOR,
    OPTION_SLICE,
    OPTION_TOKENIZER,
    OPTION_CACHE,
    OPTION_THREADS,
    OPTION_CPU,
    OPTION_FOLLOW,
    OPTION_VIEW_IDLE,
    OPTION_COUNT
} OptionId;

enum {
    OPTION_SELECTS = 1, /* settled by a saved recipe's list of sources and weights */
    OPTION_REPEATS = 2,
    OPTION_NAMES_FILE = 4, /* not accepted in a view path, nor is the next */
    OPTION_MOUNT_WIDE = 8,
    /* Without it the sources decide. Any other option with choices has the first as its default. */
    OPTION_NO_DEFAULT = 16,
    OPTION_MERGES = 32, /* a method, or one of its parameters */
};

typedef struct {
    const char *name;
    const char *argument; /* for help: "N", or choices as "a|b". NULL for a flag */
    const char *help;
    unsigned flags;
} OptionInfo;

typedef enum { INTS_TEMPLATE, INTS_SUM, INTS_MEAN, INTS_ERROR } IntsMode;
/* The last is for check, which compares each source's own factors or, where they do not line up, their products. */
typedef enum { LORA_EXACT, LORA_FACTORS, LORA_INSPECT } LoraMode;
typedef enum { WEIGHTS_UNIFORM, WEIGHTS_LIST, WEIGHTS_RAMP, WEIGHTS_EMA, WEIGHTS_WSM, WEIGHTS_POWER_EMA } WeightsKind;
typedef enum { WSM_LINEAR, WSM_COSINE, WSM_SQRT } WsmCurve;
typedef VEC(int64_t) Counts;
typedef VEC(double) Numbers;
/* Values that are evenly spaced over the layers: one for a constant, and none where a rule leaves a source to others.
 */
typedef Numbers Gradient;
typedef VEC(Gradient) Gradients;

typedef enum {
    PARAMETER_WEIGHT,
    PARAMETER_ALPHA,
    PARAMETER_DENSITY,
    PARAMETER_SCALE,
    PARAMETER_GAMMA,
    PARAMETER_EPSILON,
    PARAMETER_COUNT
} ParameterId;

typedef struct {
    const char *pattern;
    Gradients values;
} ParameterRule;

/* Each list has one value for all the sources, or one for each. */
typedef struct {
    Gradients values;
    VEC(ParameterRule) rules; /* the first that matches a tensor and has a value for a source comes before values */
} Parameter;

/* The layers from start up to, but without, end. It is empty for a source that takes no part in a slice. */
typedef struct {
    int64_t start, end;
} LayerRange;
typedef VEC(LayerRange) LayerRanges; /* one for all, or one for each source and then the base */
typedef VEC(LayerRanges) Slices;
enum { MAX_SLICES = 1024 };
/* A pattern that starts "slice2/" is for the tensors of that slice alone. */
#define SLICE_SCOPE "slice"

static inline int64_t range_length(LayerRange range) {
    return range.end - range.start;
}

enum { TEMPLATE_NEWEST = -1, TEMPLATE_BASE = -2 };

typedef struct {
    WeightsKind kind;
    Numbers list;
    double decay;
    double width; /* of a power EMA: its standard deviation, as a share of the run */
    WsmCurve curve;
    double divisor;    /* a recipe's own, for its list; 0 for the usual one */
    bool is_fixed;     /* that divisor holds also for a tensor that some sources lack */
    bool is_from_path; /* so nothing has yet checked a list against the order in which sources were typed */
} Weighting;

/* {0} gives no option. A field is 0 or NULL unless its option was given. */
typedef struct {
    Strings given[OPTION_COUNT]; /* each option's values, as spelled */
    int64_t min_step, max_step, every, last, best;
    Counts steps, pick;
    const char *metric;
    bool metric_is_max;
    Weighting weighting;
    Numbers source_ema;            /* widths */
    bool no_normalize, no_rescale; /* set also by normalize and rescale, if those are false */
    Parameter parameters[PARAMETER_COUNT];
    bool has_lists_from_path; /* as a Weighting's is_from_path, for the other parameters */
    const char *method;
    int64_t seed;
    const char *base;       /* a SOURCE; NULL if there is none, or it is given by position */
    int64_t base_position;  /* among the sources, before any is selected */
    bool is_base_inherited; /* by another method than it was given for */
    Slices slices;
    int64_t tokenizer; /* a position or TEMPLATE_BASE */
    IntsMode ints;
    bool missing_present, resized_present, ignore_unmatched, keep_beside_root, bare, hide_train_state;
    bool allow_non_finite, dequantize;
    LoraMode lora;
    int64_t template; /* a position, TEMPLATE_NEWEST or TEMPLATE_BASE */
    const char *format, *name, *layout, *cpu;
    DType dtype;
    bool quantises; /* as q8_0, from a dtype of float32 */
    uint64_t shard_size, cache;
    int64_t tp, pp, threads, view_idle;
    bool release, follow;
} Options;

static inline bool options_has(const Options *options, OptionId id) {
    return options->given[id].count > 0;
}

/* Whether tensors outside the root may be weights. */
static inline bool options_look_beside_root(const Options *options) {
    return !options_has(options, OPTION_ROOT) && !options->bare && !options->keep_beside_root;
}

const OptionInfo *option_info(OptionId id);
/* The value that means the same as leaving the option out, or NULL if there is none. */
const char *option_default(Arena *arena, OptionId id);
enum { LONGEST_DEFAULT = 32 };
const char *option_spell_default(OptionId id, char buffer[LONGEST_DEFAULT]);
/* An unknown name is a usage error that suggests the nearest. "_" may stand for "-". */
MUST_USE Error *option_find(const char *name, OptionId *id);
/* value is NULL for a flag, or "true" or "false". It is copied. */
MUST_USE Error *options_set(Arena *arena, Options *options, OptionId id, const char *value);
/* base with overrides on top. last, steps, pick and best replace one another, and drop an inherited list of weights.
 * Another method leaves behind the options that it does not use. A recipe's divisor goes with the weights, or the
 * selection, that it was meant for. */
MUST_USE Error *options_merge(Arena *arena, const Options *base, const Options *overrides, Options *merged);
/* One folder name such as "@last:5@weights:ema:0.9". */
MUST_USE Error *options_from_path(Arena *arena, const char *name, Options *options);
