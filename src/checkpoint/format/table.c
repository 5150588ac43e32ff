
#include "checkpoint/format/dcp/dcp.h"
#include "checkpoint/format/deepspeed/deepspeed.h"
#include "checkpoint/format/flax/flax.h"
#include "checkpoint/format/format.h"
#include "checkpoint/format/fsdp/fsdp.h"
#include "checkpoint/format/gguf/gguf.h"
#include "checkpoint/format/megatron/megatron.h"
#include "checkpoint/format/numpy/numpy.h"
#include "checkpoint/format/orbax/orbax.h"
#include "checkpoint/format/safetensors/safetensors.h"
#include "checkpoint/format/torch/torch.h"
#include "checkpoint/format/zarr/zarr.h"

/* GGUF is first, since its count of tensors may look like the start of a safetensors header. */
static const Format *const formats[] = {
    &gguf_format,     &safetensors_format, &zarr_zip_format, &torch_format, &nemo_format,
    &orbax_format,    &zarr2_format,       &zarr3_format,    &dcp_format,   &deepspeed_format,
    &megatron_format, &fsdp_format,        &npy_format,      &npz_format,   &flax_format,
};

const Format *format_at(size_t index) {
    return index < COUNT_OF(formats) ? formats[index] : NULL;
}

const Format *format_named(const char *name) {
    const Format *format;
    for (size_t i = 0; (format = format_at(i)) && !string_equal(format->name, name);)
        i++;
    return format;
}

Error *format_list_folder(Store *store, Arena *arena, const char *folder, Listing *listing) {
    *listing = (Listing){0};
    for (size_t i = 0; i < COUNT_OF(formats); i++) {
        if (formats[i]->holds_chunks && formats[i]->holds_chunks(store, folder))
            return NULL;
    }
    return store_list(store, arena, folder, listing);
}

const Format *format_of_folder(Store *store, const char *folder, const Listing *listing) {
    const Format *format;
    for (size_t i = 0; (format = format_at(i)) && !(format->is_folder && format->is_folder(store, folder, listing));)
        i++;
    return format;
}

Error *format_of_file(Scan *scan, const Bytes *bytes, const Format **format) {
    uint8_t head[PROBE_BYTES] = {0};
    TRY(bytes_read(bytes, scan->reading, 0, min_u64(bytes->size, sizeof head), head));
    for (size_t i = 0; (*format = format_at(i)) && !((*format)->recognise && (*format)->recognise(scan, bytes, head));)
        i++;
    return NULL;
}
