/* Zarr stores: lone arrays, groups, flat Megatron folders and zip stores. */
#pragma once

#include "checkpoint/format/format.h"

extern const Format zarr2_format, zarr3_format, zarr_zip_format;
