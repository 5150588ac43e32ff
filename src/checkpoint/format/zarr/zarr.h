/* Zarr stores: lone arrays, groups, flat Megatron folders and zip stores. */
#pragma once

#include "checkpoint/format/format.h"

extern const Format zarr2_format, zarr3_format, zarr_zip_format;

/* Whether a folder is one array. It may hold millions of chunks, so do not list it: the zarr formats accept an empty
 * listing for it. */
bool zarr_is_array(Store *store, const char *folder);
