/* Uncompressed tar archives: ustar, with the PAX and GNU ways of giving long names and large sizes. */
#pragma once

#include "core/io/store.h"
#include "core/tree/tree.h"

#define TAR_BLOCK 512

/* head is TAR_BLOCK bytes. */
bool tar_recognise(const uint8_t *head);
/* The regular files. Links and devices are left out, as NeMo leaves them out. An error names the source. */
MUST_USE Error *tar_read_store(Arena *arena, const Bytes *bytes, Reading *reading, Store **store);
/* Members are named "./path", and have no owner or time, so the bytes depend on the contents alone. */
MUST_USE Error *tar_write(Arena *arena, const Tree *contents, VFile *out);
