/* The safetensors file format. */
#pragma once

#include "avgfs/format.h"

extern const Format safetensors_format;
