/* One iteration of a legacy Megatron run. Each rank's file is a model of its own, so nothing is merged. */
#include "checkpoint/format/megatron/megatron.h"
#include "checkpoint/naming/files.h"

#include <inttypes.h>

/* A rank folder's numbers: tensor rank, then stage and expert rank where those degrees are over 1. */
#define MAX_AXES 3

typedef struct {
    unsigned axes;
    uint64_t degrees[MAX_AXES];
} RankGrid;

/* How many numbers the name of a rank folder has; 0 for any other item. */
static unsigned parse_rank(const StoreItem *item, uint64_t numbers[MAX_AXES]) {
    static const char *const patterns[MAX_AXES] = {"mp_rank_#", "mp_rank_#_#", "mp_rank_#_#_#"};
    for (unsigned i = 0; i < MAX_AXES && item->is_folder; i++)
        if (name_has_numbers(item->name, patterns[i], numbers))
            return i + 1;
    return 0;
}

/* Some releases keep the optimiser apart, and then give the model's file a shorter name. */
static const char *find_weight_file(Arena *arena, Store *store, const char *rank_folder) {
    static const char *const names[] = {MEGATRON_WEIGHT_FILE, "model_rng.pt"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const char *path = path_join(arena, rank_folder, names[i]);
        if (store_has_file(store, path))
            return path;
    }
    return NULL;
}

static bool is_iteration(Store *store, const char *folder, const Listing *listing) {
    if (*folder)
        return false;
    AUTO(arena) Arena *scratch = arena_new();
    FOR_EACH (item, *listing) {
        if (parse_rank(item, NULL) && find_weight_file(scratch, store, item->name))
            return true;
    }
    return false;
}

static RankGrid measure_grid(const Listing *listing, const Pickle *args) {
    uint64_t stages = pickle_count(args, "pipeline_model_parallel_size");
    RankGrid grid = {.axes = stages > 1 ? 2 : 1, .degrees = {pickle_count(args, "tensor_model_parallel_size"), stages}};
    FOR_EACH (item, *listing) {
        uint64_t numbers[MAX_AXES] = {0};
        unsigned axes = parse_rank(item, numbers);
        for (unsigned axis = 0; axis < axes; axis++)
            grid.degrees[axis] = max_u64(grid.degrees[axis], numbers[axis] + 1);
        grid.axes = max_u64(grid.axes, axes);
    }
    return grid;
}

/* Steps through the grid, and returns false after its last cell. */
static bool next_rank(const RankGrid *grid, uint64_t numbers[MAX_AXES]) {
    for (unsigned axis = 0; axis < grid->axes; axis++) {
        if (++numbers[axis] < grid->degrees[axis])
            return true;
        numbers[axis] = 0;
    }
    return false;
}

static Error *check_ranks(Scan *scan, const Listing *listing, const Pickle *args) {
    AUTO(arena) Arena *scratch = arena_new();
    RankGrid grid = measure_grid(listing, args);
    uint64_t numbers[MAX_AXES] = {0};
    do {
        Text name = {.arena = scratch};
        text_format(&name, "mp_rank_%02" PRIu64, numbers[0]);
        for (unsigned axis = 1; axis < grid.axes; axis++)
            text_format(&name, "_%03" PRIu64, numbers[axis]);
        if (!listing_find(listing, name.data))
            return error_new("%s: the rank folder %s is missing", scan->catalog->path, name.data);
    } while (next_rank(&grid, numbers));
    return NULL;
}

static Error *read_rank(Scan *scan, const char *rank_folder) {
    const char *weights = find_weight_file(scan->arena, scan->store, rank_folder);
    if (!weights)
        return error_new("%s: %s/" MEGATRON_WEIGHT_FILE " is missing", scan->catalog->path, rank_folder);
    Model *model = NULL;
    TRY(scan_weight_file(scan, weights, &model));
    if (model->format != &torch_format)
        return error_new("%s: %s is not a PyTorch file", scan->catalog->path, weights);

    Listing listing = {0};
    TRY(store_list(scan->store, scan->arena, rank_folder, &listing));
    FOR_EACH (item, listing) {
        const char *path = path_join(scan->arena, rank_folder, item->name);
        if (name_is(item->name, NAME_TRAIN_STATE) && !string_equal(path, weights))
            TRY(scan_side_files(scan, path, item->is_folder, true, NULL));
        else if (!string_equal(path, weights))
            catalog_hide(scan->catalog, path, "not one of a rank's files");
    }
    return NULL;
}

/* The folder keeps its name where Megatron could load it by that name. */
static int64_t find_iteration(const char *path, const Pickle *state) {
    uint64_t iteration = 0;
    if (string_equal(path_base(path), MEGATRON_RELEASE_FOLDER))
        return 0;
    if (!name_has_numbers(path_base(path), "iter_#", &iteration))
        iteration = pickle_count(state, "iteration");
    return (int64_t)iteration;
}

/* The view is the run folder with this one iteration in it. */
static void move_into_run(Catalog *catalog, int64_t iteration) {
    size_t own_files = catalog->side_files.count;
    const char *folder = megatron_add_tracker(catalog, iteration, NULL);
    for (size_t i = 0; i < own_files; i++)
        catalog->side_files.items[i].path = path_join(catalog->arena, folder, catalog->side_files.items[i].path);
    FOR_EACH (model, catalog->models)
        megatron_place_model(catalog, *model, folder, (*model)->folder);
}

/* Versions order the rows of the query, key and value weights differently. */
static const char *make_signature(const Catalog *catalog, const Pickle *state) {
    double version = 0;
    (void)pickle_to_double(pickle_get(state, "checkpoint_version"), &version);
    const Model *last = catalog->models.items[catalog->models.count - 1];
    return arena_format(catalog->arena, "checkpoint_version %g, ranks up to %s", version, path_base(last->folder));
}

static Error *read_iteration(Scan *scan, const char *folder, Listing *listing) {
    (void)folder;
    Catalog *catalog = scan->catalog;
    FOR_EACH (item, *listing) {
        if (!parse_rank(item, NULL))
            continue;
        item->claimed = true;
        TRY(read_rank(scan, item->name));
    }
    const Pickle *state = torch_root(catalog->models.items[0]->files.items[0]->detail);
    TRY(check_ranks(scan, listing, pickle_get(state, "args")));

    int64_t iteration = find_iteration(catalog->path, state);
    move_into_run(catalog, iteration);
    catalog->layout = &megatron_format;
    catalog->step = iteration ? iteration : NO_STEP;
    catalog->hides_train_state = true;
    catalog->signature = make_signature(catalog, state);
    return NULL;
}

const Format megatron_format = {.name = "megatron", .is_folder = is_iteration, .read_folder = read_iteration};
