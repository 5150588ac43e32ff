/* One tensor's name under wrappers, and in other versions of a library. */
#include "checkpoint/naming/keys.h"
#include "core/base/text.h"

#include <ctype.h>
#include <string.h>

static const struct {
    const char *prefix;
    bool is_leading_only; /* further in, it may be a module's own name */
} wrappers[] = {
    {"module.", true},                      /* DistributedDataParallel */
    {"_orig_mod.", false},                  /* torch.compile */
    {"_checkpoint_wrapped_module.", false}, /* activation checkpointing */
    {"_fsdp_wrapped_module.", false},       /* FSDP */
    {"_forward_module.", true},             /* Lightning under DeepSpeed */
};

/* transformers renames these as it loads. */
static const struct { const char *old, *new; } last_parts[] = {{"gamma", "weight"}, {"beta", "bias"}};

/* PyTorch's two weight norms: "parametrizations.weight.original0" is the older "weight_g". */
#define PARAMETRIZATIONS "parametrizations."
static const struct { const char *new, *old; } weight_norm_parts[] = {{".original0", "_g"}, {".original1", "_v"}};

static bool starts_with_wrapper(const char *rest, bool is_leading) {
    for (size_t i = 0; i < COUNT_OF(wrappers); i++) {
        if ((is_leading || !wrappers[i].is_leading_only) && string_starts(rest, wrappers[i].prefix))
            return true;
    }
    return false;
}

static const char *unwrapped(Arena *arena, const char *name) {
    bool has_wrapper = false;
    for (size_t i = 0; i < COUNT_OF(wrappers); i++)
        has_wrapper |= strstr(name, wrappers[i].prefix) != NULL;
    if (!has_wrapper)
        return name;
    Text plain = {.arena = arena};
    for (size_t length; *name; name += length) {
        length = strcspn(name, ".") + (strchr(name, '.') != NULL);
        if (!starts_with_wrapper(name, !plain.length))
            text_append(&plain, name, length);
    }
    return text_string(&plain);
}

const char *key_last_part(const char *name) {
    const char *dot = strrchr(name, '.');
    return dot ? dot + 1 : name;
}

const char *key_plain(Arena *arena, const char *name) {
    name = unwrapped(arena, name);
    const char *last = key_last_part(name), *folder = strstr(name, PARAMETRIZATIONS);
    for (size_t i = 0; last != name && i < COUNT_OF(last_parts); i++) {
        if (string_equal(last, last_parts[i].old))
            return arena_format(arena, "%.*s%s", (int)(last - name), name, last_parts[i].new);
    }
    for (size_t i = 0; folder && i < COUNT_OF(weight_norm_parts); i++) {
        const char *parameter = folder + strlen(PARAMETRIZATIONS);
        if (string_ends(parameter, weight_norm_parts[i].new))
            return arena_format(arena, "%.*s%.*s%s", (int)(folder - name), name, (int)(last - 1 - parameter), parameter,
                                weight_norm_parts[i].old);
    }
    return name;
}

const char *key_with_ending(Arena *arena, const char *name, const char *ending) {
    size_t length = strlen(name);
    while (length && isalnum((unsigned char)name[length - 1]))
        length--;
    return arena_format(arena, "%.*s%s", (int)length, name, ending);
}

const char *key_of_tied_bias(Arena *arena, const char *name) {
    static const char own[] = "decoder.bias";
    return string_ends(name, own) ? arena_format(arena, "%.*sbias", (int)(strlen(name) - strlen(own)), name) : NULL;
}

static size_t part_length(const char *part) {
    return strcspn(part, ".");
}

static const char *next_part(const char *part) {
    part += part_length(part);
    return part + (*part != '\0');
}

static bool same_part(const char *a, const char *b) {
    return part_length(a) == part_length(b) && !strncmp(a, b, part_length(a));
}

/* "q.weight" in "q.base_layer.weight". */
static bool is_within(const char *shorter, const char *longer) {
    if (!string_equal(key_last_part(shorter), key_last_part(longer)))
        return false;
    for (; *shorter && *longer; longer = next_part(longer))
        shorter = same_part(shorter, longer) ? next_part(shorter) : shorter;
    return !*shorter;
}

static bool same_letters(const char *a, const char *b) {
    for (;; a++, b++) {
        a += strspn(a, "._/-");
        b += strspn(b, "._/-");
        if (!*a || tolower((unsigned char)*a) != tolower((unsigned char)*b))
            return !*a && !*b;
    }
}

/* "fc.kernel" and "fc.weight", or "layers.0.attn.weight" and "layers.0.self_attn.weight". Outside a numbered layer,
 * "pooler.dense.weight" and "classifier.dense.weight" are two heads. */
static bool differ_in_one_word(const char *a, const char *b) {
    size_t parts = 0, differences = 0;
    bool is_in_layer = false, is_last = false;
    for (; *a && *b; a = next_part(a), b = next_part(b), parts++) {
        bool is_number = isdigit((unsigned char)*a) || isdigit((unsigned char)*b);
        if (same_part(a, b)) {
            is_in_layer |= is_number;
            continue;
        }
        if (is_number || string_equal(a, "bias") || string_equal(b, "bias"))
            return false;
        differences++;
        is_last = !*next_part(a);
    }
    return !*a && !*b && differences == 1 && (is_in_layer || (is_last && parts > 1));
}

bool keys_look_alike(const char *a, const char *b) {
    return is_within(a, b) || is_within(b, a) || same_letters(a, b) || differ_in_one_word(a, b);
}
