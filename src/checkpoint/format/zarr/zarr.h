/* Zarr stores: lone arrays, groups, flat Megatron folders and zip stores. */
#pragma once

#include "checkpoint/format/format.h"

extern const Format zarr2_format, zarr3_format, zarr_zip_format;

/* For formats that keep their arrays as zarr. This fills in the tensor and the origin of an entry that has its name. */
MUST_USE Error *zarr_read_array(Scan *scan, const char *folder, bool needs_every_chunk, Entry *entry);
/* One raw array in a folder, on the grid of the output's entry. */
MUST_USE Error *zarr_write_array(Arena *arena, Tree *tree, const char *folder, int version, Output *output);
