/* What the readers and the layouts of Megatron's family share. */
#include "checkpoint/format/megatron/megatron.h"

void megatron_place_model(Catalog *catalog, Model *model, const char *iteration_folder, const char *rank_folder) {
    model->folder = path_join(catalog->arena, iteration_folder, rank_folder);
    model->qualifier = arena_format(catalog->arena, "%s/", rank_folder);
}
