#include "core/io/codec.h"

/* Bit-reversed. */
#define CASTAGNOLI 0x82F63B78U
#define SLICES 8

/* table[k][b] is the remainder of byte b followed by k zero bytes. Making it costs about as much as 8 KiB of data. */
static void make_table(uint32_t table[SLICES][256]) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1 ? CASTAGNOLI : 0);
        table[0][byte] = crc;
    }
    for (int slice = 1; slice < SLICES; slice++)
        for (int byte = 0; byte < 256; byte++)
            table[slice][byte] = table[slice - 1][byte] >> 8 ^ table[0][table[slice - 1][byte] & 0xFF];
}

uint32_t codec_crc32c(const void *data, size_t size) {
    uint32_t table[SLICES][256];
    make_table(table);
    const uint8_t *at = data;
    uint32_t crc = UINT32_MAX;
    for (; size >= SLICES; size -= SLICES, at += SLICES)
        crc = table[7][at[0] ^ (crc & 0xFF)] ^ table[6][at[1] ^ (crc >> 8 & 0xFF)] ^
              table[5][at[2] ^ (crc >> 16 & 0xFF)] ^ table[4][at[3] ^ crc >> 24] ^ table[3][at[4]] ^ table[2][at[5]] ^
              table[1][at[6]] ^ table[0][at[7]];
    for (; size; size--, at++)
        crc = crc >> 8 ^ table[0][(crc ^ *at) & 0xFF];
    return ~crc;
}
