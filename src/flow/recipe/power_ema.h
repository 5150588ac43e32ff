/* Post-hoc EMA (Karras et al., "Analyzing and Improving the Training Dynamics of Diffusion Models"): the weights that
 * stand in for a running average in which step t counts as t to the power g. */
#pragma once

#include "flow/recipe/selection.h"

/* Fills in a weight for each chosen source. */
MUST_USE Error *power_ema_weights(const Selection *selection, const Options *options, double *weights);
