#include "checkpoint/naming/files.h"
#include "checkpoint/naming/gguf_names.h"
#include "core/base/text.h"

#include <ctype.h>
#include <string.h>

static const struct {
    NameKind kind;
    const char *patterns;
} names[] = {
    /* The Hugging Face Trainer and accelerate */
    {NAME_TRAIN_STATE, "optimizer optimizer.* optimizer_[0-9]* scheduler.pt scheduler.bin scheduler_[0-9]*.bin"},
    {NAME_TRAIN_STATE, "scaler.pt rng_state*.pth random_states_*.pkl sampler*.bin"},
    {NAME_TRAIN_STATE, TRAINER_STATE_FILE " " TRAINER_ARGUMENTS_FILE},
    {NAME_TRAINER_MARK, TRAINER_STATE_FILE " " TRAINER_ARGUMENTS_FILE " rng_state*.pth"},
    {NAME_TRAINER_CHECKPOINT, "checkpoint-*"},
    {NAME_LIKELY_TRAIN_STATE, "custom_checkpoint_* dl_state_dict*"},
    {NAME_FURTHER_MODEL, "model_[0-9].safetensors pytorch_model_[0-9].bin"},
    /* DeepSpeed */
    {NAME_TRAIN_STATE, "*_optim_states.pt zero_to_fp32.py " DEEPSPEED_TRACKER_FILE},
    {NAME_TRACKER, DEEPSPEED_TRACKER_FILE},
    {NAME_ZERO_STATE, "global_step*"},
    {NAME_DEEPSPEED_MARK, "*_optim_states.pt *mp_rank_*_model_states.pt"},
    {NAME_TRAIN_STATE, "optimizer_state.pt"},
    /* Megatron */
    {NAME_TRAIN_STATE, "optim.pt distrib_optim*"},
    {NAME_TRACKER, MEGATRON_TRACKER_FILE},
    {NAME_MANIFEST, "integrity.json"},
    /* torch.distributed.checkpoint, writing safetensors */
    {NAME_RANK_PIECE, "shard-[0-9]*-of-[0-9]*.safetensors"},
    /* verl */
    {NAME_TRAIN_STATE, "optim_world_size_*.pt extra_state_world_size_*.pt fsdp_config.json"},
    /* NeMo */
    {NAME_MODEL_MARK, "model_config.yaml"},
    {NAME_UNFINISHED, "*-unfinished"},
    {NAME_EMA_SIBLING, "*-EMA"},
    /* diffusers, sentence-transformers */
    {NAME_MODEL_MARK, "model_index.json modules.json"},
    /* Meta's Llama */
    {NAME_ONE_MODEL_MARK, "params.json"},
    {NAME_WEIGHT_COPY, "original/* consolidated.* consolidated-*"},
    {NAME_MANIFEST, "checklist.chk"},
    /* transformers */
    {NAME_ONE_MODEL_MARK, "*.index.json *-of-0*"},
    {NAME_INDEX, "*.safetensors.index.json *.safetensors.index.*.json *.bin.index.json *.bin.index.*.json"},
    {NAME_SHARD, "*model[-_]0*-of-0*.safetensors *model[-_]0*-of-0*.bin"},
    {NAME_PIECE, "*[-_]0*-of-0*"},
    {NAME_NO_MANIFEST, "*config.json"},
    {NAME_TOKENIZER, "tokenizer* vocab.* merges.txt added_tokens.json special_tokens_map.json"},
    {NAME_TOKENIZER, "spiece.model sentencepiece*.model spm.model *.spm *.tiktoken"},
    {NAME_VOCABULARY, "tokenizer.json vocab.json vocab.txt added_tokens.json merges.txt *.model *.spm *.tiktoken"},
    /* Lightning, timm, icefall, kohya's scripts, DeepSpeed */
    {NAME_RESUME, "hpc_ckpt_* recovery[-_]* bad-model* batch-*-*-*-*-*.pt *-state *_universal"},
    /* timm, Orbax */
    {NAME_UNFINISHED, "tmp.* *_tmp.* *.orbax-checkpoint-tmp*"},
    /* FunASR, flax */
    {NAME_PLAIN_CHECKPOINT, "*.pt.*[0-9] *.pt.best *.pth.*[0-9] checkpoint[-_][0-9] checkpoint[-_]*[0-9][0-9]"},
    /* transformers with flax */
    {NAME_MODEL_MARK, "flax_model.msgpack flax_model.msgpack.index.json"},
    {NAME_TRAIN_STATE, "opt_state.msgpack"},
    /* SpeechBrain */
    {NAME_ONE_MODEL_MARK, "CKPT.yaml"},
    /* Marian */
    {NAME_TRAIN_STATE, "*.optimizer.npz"},
    /* LeRobot */
    {NAME_TRAIN_STATE, "training_state"},
    {NAME_NO_STEP, "*processor_step_*"},
    /* torchtune */
    {NAME_TRAIN_STATE, "recipe_state recipe_state.pt"},
    /* Other runtimes */
    {NAME_FOREIGN_WEIGHTS, "*.onnx *.onnx_data *.onnx.data *.ort *.gguf *.ggml ggml*.bin *.engine *.pte *.ot"},
    {NAME_FOREIGN_WEIGHTS, "*.h5 *.h5.index.json *.tflite *.keras *.pb *.ckpt.data-* *.msgpack *.msgpack.index.json"},
    {NAME_FOREIGN_WEIGHTS, "*.mlmodel *.mlpackage *.mlmodelc *.pdparams *.distcp *model*.bin model*.npz weights*.npz"},
    {NAME_FOREIGN_FOLDER, "onnx openvino coreml"},
    /* NumPy and scikit-learn; SetFit */
    {NAME_SAVED_OBJECT, "*.npy *.npz *.pkl *.pickle *.joblib *.skops *.pkl.gz"},
    {NAME_ARRAYS, "*.npy *.npz"},
    {NAME_ARRAY_WEIGHTS, "model*.npz weights*.npz params*.npz adapter*.npz checkpoint*.npz ckpt*.npz state.npz"},
    {NAME_ARRAY_WEIGHTS, "model.npy weights.npy params.npy"},
    {NAME_PICKLED_MODEL, "model_head.*"},
    /* Anyone */
    {NAME_TRAIN_STATE, "*-optimizer.pt"},
    {NAME_LIKELY_TRAIN_STATE, "*optim* *sched* *rng* *random_state* *loader* *sampler* train*_state.*"},
    {NAME_MANIFEST, "SHA*SUMS* MD5SUMS* *.sha1 *.sha256 *.sha512 *.sha256sum *.md5 *.md5sum *.sfv model.sig"},
    {NAME_MAY_BE_MANIFEST, "*.json *.jsonl *.txt *.tsv *.csv *.chk *[Mm]anifest* *MANIFEST* *sum* *SUM* *hash*"},
    {NAME_FILE_ENDING, "*.ggml *.onnx *.ort *.pte *.engine *.h5 *.hdf5 *.keras *.tflite *.pb *.msgpack"},
    {NAME_FILE_ENDING, "*.pkl *.pickle *.joblib *.pdparams *.mlmodel *.distcp *.safetensor *.sft *.pt2 *.json"},
    {NAME_FILE_ENDING, "*.tar *.zip *.gz *.tgz *.bz2 *.xz *.zst"},
    {NAME_TOOL_FOLDER, ".git .cache .avgfs"},
    {NAME_UNFINISHED, "tmp[-_]* *.tmp *.tmp.* *.part *.partial"},
    {NAME_AVERAGE, "*-averaged *_averaged averaged *.recipe.json"},
    {NAME_BARE_AVERAGE, "avg avg[-_][0-9]* avg[0-9]* avgmodel average swa soup *[-_.]swa *[-_.]soup model[-_.]avg"},
    {NAME_ROLLING, "checkpoint ckpt model weights resume* interrupt*"},
    {NAME_START, "init init[-_.]* initial* pretrained*"},
    {NAME_WHOLE_STORE, "*.zarr last latest best final *averaged"},
};

static const char *const alias_words[] = {"last", "latest", "best", "final"};

/* A format's first row is its usual extension. */
static const Extension extensions[] = {
    {".safetensors", "safetensors", false},
    {".pt", "torch", false},
    {".pth", "torch", false},
    {".pth.tar", "torch", false},
    {".ckpt", "torch", false},
    {".bin", "torch", false},
    {".nemo", "nemo", false},
    {".msgpack", "flax", false},
    {GGUF_EXTENSION, "gguf", false},
    {".npz", "npz", false},
    {".npy", "npy", false},
    {".zarr.zip", "zarr-zip", false},
    {".zarr", "zarr2 zarr3", true},
};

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

bool name_is(const char *name, NameKind kind) {
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (names[i].kind == kind && string_matches(name, names[i].patterns))
            return true;
    }
    return false;
}

const StoreItem *listing_find_kind(const Listing *listing, NameKind kind) {
    FOR_EACH (item, *listing) {
        if (name_is(item->name, kind))
            return item;
    }
    return NULL;
}

const char *name_after_word(const char *name, const char *from, const char *word) {
    for (const char *at = from; (at = strcasestr(at, word)); at++) {
        if (at == name || !isalpha((unsigned char)at[-1]))
            return at + strlen(word);
    }
    return NULL;
}

bool name_has_word(const char *name, const char *word) {
    for (const char *end = name; (end = name_after_word(name, end, word));) {
        if (!isalpha((unsigned char)*end))
            return true;
    }
    return false;
}

bool name_is_alias(const char *name) {
    for (size_t i = 0; i < COUNT_OF(alias_words); i++) {
        if (name_has_word(name, alias_words[i]))
            return true;
    }
    return false;
}

const Extension *name_extension(const char *name) {
    for (size_t i = 0; i < COUNT_OF(extensions); i++) {
        if (string_ends(name, extensions[i].text))
            return &extensions[i];
    }
    return NULL;
}

const char *name_checkpoint_extension(const char *name) {
    if (gguf_name_ending(name))
        return gguf_name_ending(name);
    const Extension *extension = name_extension(name);
    return extension ? name + strlen(name) - strlen(extension->text) : NULL;
}

bool name_may_be_checkpoint(const char *name) {
    if (name_is(name, NAME_ARRAYS))
        return false;
    return name_extension(name) || (name_is(name, NAME_PLAIN_CHECKPOINT) && !name_is(name, NAME_FOREIGN_WEIGHTS));
}

char *name_without_extension(Arena *arena, const char *name) {
    const char *extension = name_checkpoint_extension(name);
    return arena_substring(arena, name, extension ? (size_t)(extension - name) : strlen(name));
}

const char *extension_of_format(const char *format) {
    for (size_t i = 0; i < COUNT_OF(extensions); i++) {
        if (string_matches(format, extensions[i].formats))
            return extensions[i].text;
    }
    return "";
}

const char *name_without_nemo_prefix(const char *name) {
    enum { DIGITS = 32 };
    return strspn(name, "0123456789abcdef") == DIGITS && name[DIGITS] == '_' ? name + DIGITS + 1 : name;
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

int name_model_kind(const char *name) {
    for (size_t kind = 0; kind < COUNT_OF(model_files); kind++) {
        if (string_matches(name, model_files[kind]))
            return (int)kind;
    }
    return -1;
}

const char *name_in_format(Arena *arena, const char *name, const char *folder_file) {
    if (string_matches(name, "diffusion_pytorch_model.* adapter_model.*"))
        return arena_format(arena, "%.*s%s", (int)strcspn(name, "."), name, path_extension(folder_file));
    return folder_file;
}
