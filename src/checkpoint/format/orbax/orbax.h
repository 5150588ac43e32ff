/* Orbax checkpoints: items that each hold a pytree of zarr arrays, in an OCDBT database or in folders. */
#pragma once

#include "checkpoint/format/format.h"

extern const Format orbax_format;
