#pragma once

#include "checkpoint/container/tar/tar.h"

/* Numbers are octal text. */
typedef struct {
    char name[100], mode[8], owner[8], group[8], size[12], time[12], checksum[8];
    char type;
    char link[100], magic[6], version[2], owner_name[32], group_name[32], device[16], prefix[155], padding[12];
} TarHeader;
_Static_assert(sizeof(TarHeader) == TAR_BLOCK, "a header is one block");

enum { TAR_FILE = '0', TAR_FOLDER = '5', TAR_PAX = 'x', TAR_LONG_NAME = 'L' };

/* The sum of the bytes, with spaces in place of the checksum. */
uint64_t tar_checksum(const TarHeader *header);

static inline uint64_t tar_padding(uint64_t size) {
    return -size % TAR_BLOCK;
}
