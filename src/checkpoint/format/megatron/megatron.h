/* Megatron's legacy tree: a tracker file beside iter_NNNNNNN/mp_rank_TT[_PPP][_EEE]/model_optim_rng.pt. */
#pragma once

#include "checkpoint/format/torch/torch.h"

extern const Format megatron_format;

#define MEGATRON_WEIGHT_FILE "model_optim_rng.pt"

/* Adds the tracker file for an iteration, where 0 is a release, and returns the folder that it names. */
const char *megatron_add_tracker(Catalog *catalog, int64_t iteration);
/* Puts a rank's model in the view. Its ids leave out the iteration's folder, so that it pairs across steps. */
void megatron_place_model(Catalog *catalog, Model *model, const char *iteration_folder, const char *rank_folder);
