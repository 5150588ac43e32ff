/* The two kinds of tag folder, and the names of their files as name_has_numbers spells them. */
#pragma once

#include "checkpoint/format/deepspeed/deepspeed.h"

#define STATE_FILE "mp_rank_#_model_states.pt"
#define STAGE_3_STATE_FILE "zero_pp_rank_#_mp_rank_#_model_states.pt"

/* numbers gets the position and the tensor-parallel rank. */
bool is_layer_file(const char *name, uint64_t numbers[2]);
/* numbers gets the data-parallel and the model-parallel rank. */
bool is_optimizer_file(const char *name, uint64_t numbers[2]);

MUST_USE Error *pipeline_read(Scan *scan, Listing *listing);
MUST_USE Error *zero_read(Scan *scan, const char *folder, Listing *listing);
