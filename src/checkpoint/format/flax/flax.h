/* flax's serialisation: one MessagePack map, whose arrays are extensions. */
#pragma once

#include "checkpoint/format/format.h"

extern const Format flax_format;
