/* Megatron's legacy tree: a tracker file beside iter_NNNNNNN/mp_rank_TT[_PPP][_EEE]/model_optim_rng.pt. */
#pragma once

#include "checkpoint/format/mcore.h"
#include "checkpoint/format/torch/torch.h"

extern const Format megatron_format;

#define MEGATRON_WEIGHT_FILE "model_optim_rng.pt"

/* Puts a rank's model in the view. Its ids leave out the iteration's folder, so that it pairs across steps. */
void megatron_place_model(Catalog *catalog, Model *model, const char *iteration_folder, const char *rank_folder);
