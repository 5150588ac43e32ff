/* The safetensors file format. */
#pragma once

#include "checkpoint/format/format.h"

extern const Format safetensors_format;
