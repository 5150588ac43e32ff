#include "checkpoint/naming/files.h"
#include "checkpoint/format/catalog.h"
#include "core/base/text.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#define DIGITS "0123456789"
enum { LONGEST_STEP = 18 };

/* Each row is one model, in the order in which loaders look. */
static const char *const model_files[] = {
    "model.safetensors model.safetensors.index.json pytorch_model.bin pytorch_model.bin.index.json "
    "model.*.safetensors model.safetensors.index.*.json pytorch_model.*.bin",
    "diffusion_pytorch_model.safetensors diffusion_pytorch_model.safetensors.index.json diffusion_pytorch_model.bin "
    "diffusion_pytorch_model.bin.index.json diffusion_pytorch_model.safetensors.index.*.json "
    "diffusion_pytorch_model.*.safetensors diffusion_pytorch_model.*.bin",
    "adapter_model.safetensors adapter_model.bin",
    "model_weights.ckpt model_weights.safetensors",
};

static const char *find_word_start(const char *name, const char *from, const char *word) {
    for (const char *at = from; (at = strcasestr(at, word)); at++) {
        if (at == name || !isalpha((unsigned char)at[-1]))
            return at + strlen(word);
    }
    return NULL;
}

bool name_has_word(const char *name, const char *word) {
    for (const char *end = name; (end = find_word_start(name, end, word));) {
        if (!isalpha((unsigned char)*end))
            return true;
    }
    return false;
}

static int64_t whole_number_at(const char *at) {
    size_t length = strspn(at, DIGITS);
    bool is_fraction = at[length] == '.' && isdigit((unsigned char)at[length + 1]);
    return length && length <= LONGEST_STEP && !is_fraction ? strtoll(at, NULL, 10) : NO_STEP;
}

static int64_t number_after(const char *name, const char *word) {
    for (const char *at = name; (at = find_word_start(name, at, word));) {
        const char *digits = at + (*at && strchr("-_=", *at));
        /* fairseq: checkpoint_EPOCH_STEP.pt */
        const char *next = digits + strspn(digits, DIGITS);
        if (string_starts(name, "checkpoint_") && string_matches(next, "_[0-9]*.pt") &&
            next[1 + strspn(next + 1, DIGITS)] == '.' && whole_number_at(next + 1) != NO_STEP)
            digits = next + 1;
        if (whole_number_at(digits) != NO_STEP)
            return whole_number_at(digits);
    }
    return NO_STEP;
}

int64_t name_step(const char *name) {
    static const char *const words[] = {"step", "steps", "iter", "iteration", "gs", "checkpoint", "ckpt", "epoch"};
    int64_t step = NO_STEP;
    for (size_t i = 0; i < COUNT_OF(words) && step == NO_STEP; i++)
        step = number_after(name, words[i]);
    return step;
}

int64_t name_trailing_number(const char *name) {
    const char *end = name_checkpoint_extension(name);
    end = end ? end : name + strlen(name);
    const char *start = end;
    while (start > name && isdigit((unsigned char)start[-1]))
        start--;
    bool ends_fraction = start - name >= 2 && start[-1] == '.' && isdigit((unsigned char)start[-2]);
    bool is_version = start - name >= 2 && start[-1] == 'v' && start[-2] == '-';
    bool is_hash = strspn(name, DIGITS "abcdef") >= 32;
    return ends_fraction || is_version || is_hash ? NO_STEP : whole_number_at(start);
}

const char *name_checkpoint_extension(const char *name) {
    static const char *const extensions[] = {".safetensors", ".pt",   ".pth",      ".pth.tar", ".ckpt",
                                             ".bin",         ".nemo", ".zarr.zip", ".zarr"};
    for (size_t i = 0; i < COUNT_OF(extensions); i++) {
        if (string_ends(name, extensions[i]))
            return name + strlen(name) - strlen(extensions[i]);
    }
    return NULL;
}

bool name_is_alias(const char *name) {
    return name_has_word(name, "last") || name_has_word(name, "best") || name_has_word(name, "latest") ||
           name_has_word(name, "final");
}

bool name_is_train_state(const char *name) {
    return string_matches(name, "optimizer optimizer.* optimizer_[0-9]* *-optimizer.pt optim.pt scheduler.pt "
                                "scheduler.bin scheduler_[0-9]*.bin scaler.pt rng_state*.pth random_states_*.pkl "
                                "sampler*.bin training_args.bin trainer_state.json *_optim_states.pt distrib_optim.pt "
                                "latest zero_to_fp32.py");
}

bool name_is_index(const char *name) {
    return string_matches(name, "*.safetensors.index.json *.safetensors.index.*.json *.bin.index.json "
                                "*.bin.index.*.json");
}

bool name_is_foreign_weights(const char *name) {
    return string_matches(name, "*.onnx *.onnx_data *.onnx.data *.ort *.gguf *.ggml ggml*.bin *.h5 *.h5.index.json "
                                "*.msgpack *.msgpack.index.json *.ot *.tflite *.keras *.mlmodel *.mlpackage *.mlmodelc "
                                "*.pdparams *.engine *.pte *.pb *.distcp *.ckpt.data-* *model*.bin model*.npz "
                                "weights*.npz");
}

bool name_is_tokenizer(const char *name) {
    return string_matches(name, "tokenizer* vocab.* merges.txt added_tokens.json special_tokens_map.json spiece.model "
                                "sentencepiece*.model spm.model *.spm *.tiktoken");
}

Strings names_of_models(Arena *arena, const Listing *listing) {
    Strings found = {0};
    for (size_t kind = 0; kind < COUNT_OF(model_files); kind++) {
        char *rest = arena_string(arena, model_files[kind]);
        const char *best = NULL;
        for (const char *pattern; !best && (pattern = strsep(&rest, " "));) {
            FOR_EACH (item, *listing) {
                if (!best && item->name[0] == pattern[0] && !item->is_folder && !item->claimed &&
                    string_matches(item->name, pattern) && !strstr(item->name, "-of-"))
                    best = item->name;
            }
        }
        if (best)
            VEC_PUSH(arena, &found, best);
    }
    return found;
}

const char *name_in_format(Arena *arena, const char *name, const char *folder_file) {
    if (string_matches(name, "diffusion_pytorch_model.* adapter_model.*"))
        return arena_format(arena, "%.*s%s", (int)strcspn(name, "."), name, path_extension(folder_file));
    return folder_file;
}
