#include "checkpoint/naming/gguf_names.h"
#include "core/base/text.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define FIVE_DIGITS "[0-9][0-9][0-9][0-9][0-9]"
#define PART_ENDING_LENGTH strlen("-00001-of-00002" GGUF_EXTENSION)
/* In lower case. */
#define TYPE_WORDS "f16 f32 bf16 fp16 fp32 q[1-8]_[01k] q[1-8]_k_[sml] q[1-8]_k_xl [it]q[1-4]_? iq[1-4]_?? iq[1-4]_xxs"

enum { LONGEST_TYPE_WORD = 7 };

/* Small or delicate, or read by an operation that takes only float32. */
static const char *const wide_tensors[] = {
    "*_norm.weight *ffn_gate_inp*.weight position_embd.weight token_types.weight *attn_rel_b.weight",
    /* Gemma 3n */
    "*altup* *laurel* *per_layer_model_proj*",
    /* Mamba, LFM2 */
    "*ssm_conv1d* *shortconv.conv.weight",
    /* RWKV */
    "*time_mix_first.weight *time_mix_[wvag][012].weight *time_mix_decay_w[12].weight *time_mix_lerp_fused.weight",
    /* Images and sound */
    "*.position_embd* *.patch_embd* *.patch_merger* *pos_embd* *.rel_pos* *.conv1d.* *.conv_dw.* *.neck.*",
};

/* The first row that matches holds. */
static const struct {
    GgufKeyKind kind;
    const char *patterns;
} keys[] = {
    {GGUF_KEY_VOCABULARY, "tokenizer.ggml.tokens tokenizer.ggml.merges"},
    {GGUF_KEY_MATTERS, "general.architecture adapter.type adapter.lora.alpha adapter.alora.*"},
    {GGUF_KEY_COUNTS, "general.type"},
    /* Names, credits, sampling defaults, and how the file was made */
    {GGUF_KEY_HARMLESS, "general.* split.* quantize.* imatrix.* training.* *.rope.scaling.finetuned"},
    /* The tokens and tensors show these, and are compared themselves. */
    {GGUF_KEY_HARMLESS, "*.vocab_size tokenizer.ggml.scores tokenizer.ggml.token_type tokenizer.huggingface.json"},
    {GGUF_KEY_HARMLESS, "tokenizer.ggml.padding_token_id tokenizer.chat_template*"},
    {GGUF_KEY_MATTERS, "*.rope.freq_base* *.rope.scaling.* *.rope.scale_linear *.attention.sliding_window"},
    {GGUF_KEY_MATTERS, "*softcapping *.attention.causal *.pooling_type *.classifier.output_labels"},
    {GGUF_KEY_MATTERS, "tokenizer.ggml.[be]os_token_id *.decoder_start_token_id"},
};

static const struct {
    const char *pattern, *value;
} defaults[] = {
    {"*.rope.freq_base", "10000"}, {"*.rope.scaling.type", "none"}, {"*.rope.scaling.factor", "1"},
    {"*.rope.scale_linear", "1"},  {"*.attention.causal", "true"},  {"*.attention.sliding_window", "0"},
};

/* Where the part's numbers start, or else the extension. */
static const char *part_ending(const char *name) {
    const char *end = name + strlen(name);
    if (!string_ends(name, GGUF_EXTENSION))
        return end;
    bool is_part = string_matches(name, "*-" FIVE_DIGITS "-of-" FIVE_DIGITS GGUF_EXTENSION);
    return end - (is_part ? PART_ENDING_LENGTH : strlen(GGUF_EXTENSION));
}

NamePart name_part(const char *name) {
    const char *ending = part_ending(name);
    if (*ending != '-')
        return (NamePart){0};
    return (NamePart){strtoull(ending + 1, NULL, 10), strtoull(ending + strlen("-00001-of-"), NULL, 10)};
}

const char *name_of_part(Arena *arena, const char *name, uint64_t number, uint64_t count) {
    return arena_format(arena, "%.*s-%05" PRIu64 "-of-%05" PRIu64 GGUF_EXTENSION, (int)(part_ending(name) - name), name,
                        number, count);
}

const char *name_of_first_part(Arena *arena, const char *name) {
    NamePart part = name_part(name);
    return part.number > 1 && part.number <= part.count ? name_of_part(arena, name, 1, part.count) : NULL;
}

const char *gguf_name_ending(const char *name) {
    const char *ending = part_ending(name);
    if (!*ending)
        return NULL;
    char word[LONGEST_TYPE_WORD + 1] = {0}, *start = word + LONGEST_TYPE_WORD;
    for (const char *at = ending - 1; at > name && start > word; at--) {
        *--start = (char)tolower((unsigned char)*at);
        if (strchr("-._", at[-1]) && string_matches(start, TYPE_WORDS))
            return at - 1;
    }
    return ending;
}

bool gguf_name_is_matrix(const char *name) {
    for (size_t i = 0; i < COUNT_OF(wide_tensors); i++) {
        if (string_matches(name, wide_tensors[i]))
            return false;
    }
    return string_ends(name, "weight");
}

bool gguf_name_is_setting(const char *name) {
    return string_starts(name, "rope_") && string_matches(name, "rope_freqs.weight rope_factors_*.weight");
}

GgufKeyKind gguf_key_kind(const char *name) {
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        if (string_matches(name, keys[i].patterns))
            return keys[i].kind;
    }
    return GGUF_KEY_COUNTS;
}

bool gguf_key_is_default(const char *name, const char *value) {
    for (size_t i = 0; i < COUNT_OF(defaults); i++) {
        if (string_matches(name, defaults[i].pattern))
            return string_equal(value, defaults[i].value);
    }
    return false;
}
