/* A view as tensors rather than files. What these return lives as long as the view. */
#pragma once

#include "checkpoint/format/format.h"
#include "core/engine/direct.h"
#include "flow/recipe/recipe.h"
#include "flow/view/view.h"

const Recipe *view_recipe(const View *view);
/* May hold repeats. */
const Strings *view_warnings(const View *view);
/* Whether its LoRA factors go with another scale than the sources' do. */
bool view_rescales_adapters(const View *view);
/* Dropped ones too. NULL past the last. */
const Output *view_output(const View *view, size_t index);
/* Whether a flat file would hold it: a weight in the first root, or beside it. */
bool output_is_in_state_dict(const Output *output);
/* The mix, rounded to another dtype in place of its own. Both must be floats, or both complex. */
MUST_USE Error *output_mix_as(Arena *arena, const Output *output, DType dtype, const Mix **mix);
/* As direct_compute. */
MUST_USE Error *view_compute(Arena *arena, View *view, const DirectJob *job);
