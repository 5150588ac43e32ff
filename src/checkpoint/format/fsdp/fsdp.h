/* The state dict of each FSDP rank in a file of its own, as verl saves it. It is shown as a Hugging Face folder. */
#pragma once

#include "checkpoint/format/format.h"

extern const Format fsdp_format;
