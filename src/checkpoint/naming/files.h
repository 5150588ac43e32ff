/* What trainers call their files and folders. A new convention is a new row in files.c. */
#pragma once

#include "core/io/store.h"

#define TRAINER_STATE_FILE "trainer_state.json"
#define TRAINER_ARGUMENTS_FILE "training_args.bin"
#define MEGATRON_TRACKER_FILE "latest_checkpointed_iteration.txt"
#define MEGATRON_RELEASE_FOLDER "release"
#define DEEPSPEED_TRACKER_FILE "latest"
/* In a universal checkpoint, each parameter has a folder with this file beside the optimiser's. */
#define UNIVERSAL_WEIGHT_FILE "fp32.pt"
/* verl's, for name_has_numbers: the world size and the rank. */
#define FSDP_RANK_FILE "model_world_size_#_rank_#.pt"
/* Lightning and NeMo keep a run's checkpoints one folder down. */
#define CHECKPOINTS_FOLDER "checkpoints"

typedef enum {
    /* Inside a checkpoint. */
    NAME_TRAIN_STATE,
    NAME_LIKELY_TRAIN_STATE, /* unless it holds weights */
    NAME_DEEPSPEED_MARK,     /* shows that the training state holds master weights */
    NAME_TRAINER_MARK,       /* shows that the Hugging Face Trainer wrote the folder */
    NAME_MODEL_MARK,         /* shows that the folder is a model, wherever its weights lie */
    NAME_ONE_MODEL_MARK,     /* shows that the folder's numbered files are parts of one model, not steps */
    NAME_INDEX,              /* of shards */
    NAME_SHARD,              /* that needs an index */
    NAME_PIECE,              /* a shard of any name */
    NAME_RANK_PIECE,         /* of a model that is also saved whole */
    NAME_FURTHER_MODEL,      /* never a copy, even of equal weights */
    NAME_WEIGHT_COPY,        /* always one; asked of a path in the checkpoint */
    NAME_MANIFEST,           /* of hashes */
    NAME_MAY_BE_MANIFEST,
    NAME_NO_MANIFEST,
    NAME_FOREIGN_WEIGHTS, /* in a form that avgfs does not read */
    NAME_FOREIGN_FOLDER,
    NAME_SAVED_OBJECT,  /* may hold weights that are no tensors */
    NAME_PICKLED_MODEL, /* surely does */
    NAME_ARRAYS,        /* NumPy's: a checkpoint only where there is no other */
    NAME_ARRAY_WEIGHTS, /* one of those that is named like a model */
    NAME_TOKENIZER,
    NAME_VOCABULARY,
    NAME_ZERO_STATE,  /* DeepSpeed's folder inside a Trainer checkpoint */
    NAME_TOOL_FOLDER, /* of git, a download or avgfs */
    /* Inside a run. */
    NAME_TRACKER, /* a file that names the newest whole save */
    NAME_UNFINISHED,
    NAME_RESUME,           /* another form of a checkpoint, or one that was saved out of turn */
    NAME_NO_STEP,          /* though it seems to have one */
    NAME_PLAIN_CHECKPOINT, /* a checkpoint file with no extension */
    NAME_TRAINER_CHECKPOINT,
    NAME_WHOLE_STORE, /* a checkpoint, rather than one array of it */
    /* Asked of a name without its checkpoint extension. */
    NAME_EMA_SIBLING,
    NAME_AVERAGE,
    NAME_BARE_AVERAGE, /* one, even where the others form no series */
    NAME_ROLLING,      /* beside numbered checkpoints: the file that each save replaces */
    NAME_START,        /* beside numbered checkpoints: the weights that the run began with */
    /* Asked of an export's destination, in lower case. */
    NAME_FILE_ENDING, /* that no one would give a folder */
} NameKind;

bool name_is(const char *name, NameKind kind);
/* The first item of that kind, or NULL. */
const StoreItem *listing_find_kind(const Listing *listing, NameKind kind);
/* "last.ckpt", "model_best.pt": likely another name for a numbered checkpoint. */
bool name_is_alias(const char *name);
/* Just after the next place, from `from` on, where a word of the name starts with `word`, in any case; or NULL. */
const char *name_after_word(const char *name, const char *from, const char *word);
/* Whether the word stands in the name with no letter beside it, in any case. */
bool name_has_word(const char *name, const char *word);

typedef struct {
    const char *text;    /* ".pth.tar" */
    const char *formats; /* what has this extension, by the names that the format option uses, separated by spaces */
    bool is_folder;
} Extension;

/* The checkpoint extension that ends the name, or NULL. */
const Extension *name_extension(const char *name);
/* The same, as a place in the name. For GGUF it takes in the type and the part before it. */
const char *name_checkpoint_extension(const char *name);
/* Whether a file of this name in a run folder may be a checkpoint, as "model.pt.ep3" may. NAME_ARRAYS are not. */
bool name_may_be_checkpoint(const char *name);
char *name_without_extension(Arena *arena, const char *name);
/* The usual extension of a format; "" if it has none. */
const char *extension_of_format(const char *format);

/* NeMo puts 32 random hexadecimal digits before the name of an artifact. */
const char *name_without_nemo_prefix(const char *name);

/* The files that stock loaders look for: for each kind of model in a folder, the one that they prefer. */
Strings names_of_models(Arena *arena, const Listing *listing);
/* Equal for files of which a loader takes only one, and -1 for a name that none looks for. */
int name_model_kind(const char *name);
/* What such a file is called in another format, whose usual name is folder_file. */
const char *name_in_format(Arena *arena, const char *name, const char *folder_file);
