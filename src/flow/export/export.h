/* Writing a view to disk. It is built in a hidden staging folder beside its destination, and then renamed. */
#pragma once

#include "core/io/store.h"
#include "flow/session/session.h"

#define RECIPE_SUFFIX ".recipe.json"
/* Inside a staging folder. */
#define STAGED_DATA "data"
#define STAGED_RECIPE "recipe.json"

typedef struct {
    View *view;
    const char *destination; /* absolute */
    Strings sources;         /* never replaced */
    Strings typed_sources;   /* likewise, as the user named them */
    bool is_file, force, has_card;
    bool repeats_own_recipe;       /* the source is DEST.recipe.json, and no option changes it */
    uint64_t part, part_count;     /* the count is 0 for a whole export */
    const VisitTimes *visit_times; /* of the view's sources */
    size_t threads;
    /* Either may be NULL. They are called on the caller's thread, every few MiB. */
    bool (*is_cancelled)(void *context);
    void (*show_progress)(void *context, uint64_t done, uint64_t total);
    void *context;
} Export;

typedef struct {
    uint64_t parts_missing;       /* the destination is complete if this is 0 */
    Strings foreign_parts;        /* staging folders for the same destination, but another recipe or count */
    bool was_complete, had_share; /* the destination or this part was there, and was not written again */
} ExportResult;

/* Fits the request to what the destination's extension implies, opens its session, and fills in the export. The caller
 * releases export->view and closes the session, after a failure too. */
MUST_USE Error *export_open(Arena *arena, const char *destination, SessionRequest *request, Session **session,
                            Export *export);
/* The same for sources that are chosen already, and a whole export. It leaves typed_sources to the caller. */
MUST_USE Error *export_open_choice(Arena *arena, const char *destination, Session *session, const Choice *choice,
                                   Export *export);
MUST_USE Error *export_run(Arena *arena, const Export *export, ExportResult *result);

MUST_USE Error *export_check_cancelled(const Export *export);
/* The text for DEST.recipe.json. The first call samples the sources. */
MUST_USE Error *export_recipe(Arena *arena, const Export *export, const char **recipe);

/* The files of an export, cut into units of work. Every part derives the same manifest. */
typedef struct {
    const char *path; /* from the staging folder */
    Node node;
    uint64_t size;
    uint64_t position; /* in the work of all files, by which parts are shared out */
    uint64_t first_unit, first_crc;
    bool is_folder;
    Readers readers;
} ManifestItem;

typedef struct {
    const char *path, *target;
} ManifestLink;

typedef struct {
    VEC(ManifestItem) items; /* a folder before its contents */
    VEC(ManifestLink) links;
    uint64_t work, unit_count;
    /* A CRC for each overlap of a unit and a LateChecksum; 0 until that unit is written. */
    uint32_t *crcs;
    uint64_t crc_count;
    /* A part's first and last file may be shared. If one is deleted and another part creates it again, what was
     * there reads as zeros. So each has a witness: the position of a byte that this part wrote as nonzero, plus 1. */
    _Atomic uint64_t witnesses[2];
    bool is_temporary; /* nothing waits for the disk, and a file may be a link to where its bytes go */
} Manifest;

MUST_USE Error *manifest_build(Arena *arena, const Export *export, Manifest *manifest);
/* Writes this part's units under the staging folder, and waits until they are on disk. */
MUST_USE Error *manifest_write_share(Manifest *manifest, const Export *export, int staging);
/* 0 stands for no witness. */
MUST_USE Error *manifest_check_witness(const Manifest *manifest, int staging, uint64_t witness);
/* With all CRCs at hand: checks each file's size, and fills them in. Doing it twice does no harm. */
MUST_USE Error *manifest_seal(const Manifest *manifest, View *view, int staging);

/* Gives an export's files and its recipe one modification time, made from the recipe's text. That tells them from
 * other files even when the sources are gone. */
void earlier_stamp(const char *data_path, const char *recipe_path, const char *recipe);
/* recipe is the file's text, or NULL. */
bool earlier_wrote_recipe(const char *recipe);
/* Refuses unless each file has that time, or else the very bytes that the recipe gives. */
MUST_USE Error *earlier_check_files(const char *destination, const char *recipe_path, const char *recipe);

/* Refuses a destination that may not be written or replaced. */
MUST_USE Error *destination_check(Arena *arena, const Export *export);
/* Whether it exists, and was exported from this very recipe. */
bool destination_is_current(Arena *arena, const Export *export, const char *recipe);
/* Moves the staged data and recipe into place. What they replace is left in the staging folder.
 * The caller sees to it that no other export does so at the same time. */
MUST_USE Error *destination_publish(Arena *arena, const Export *export, const char *recipe, const char *staging);
