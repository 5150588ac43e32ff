/* What the stages of a search share. The checkpoints of one folder are a group, which goes through them in order:
 *
 *     sift.c     leaves out what names show to be no checkpoint of the run
 *     series.c   splits the rest by the pattern of their names, and orders each series
 *     order.c    mends or doubts an order that names only seem to give
 *     merge.c    makes one run of the series, or refuses
 *     extras.c   places or leaves out what belongs to no series, such as last.ckpt
 *
 * typed.c does the little of this that is right for checkpoints that were named one by one. */
#pragma once

#include "checkpoint/naming/series.h"
#include "checkpoint/naming/steps.h"
#include "flow/source/find.h"

typedef struct {
    Candidate candidate;
    const char *name;   /* the part of its path that tells it from the others of its group */
    const char *series; /* that name with its numbers masked */
    NamePlace place;
    size_t position; /* in its group, as it was found */
    bool is_link, is_alias, is_out;
    bool is_probed;
    SaveFacts facts;
    const Error *failure;
} Member;
typedef VEC(Member *) Members;

typedef struct {
    Members members; /* oldest first */
    bool is_soup;    /* they are of one step, or of several runs, and so in no order */
} Series;
typedef VEC(Series *) SeriesList;

typedef struct {
    const Search *search;
    const SourceSet *previous;
    SourceSet *set;
    Arena *arena;
    Members members; /* of all arguments, in their order */
    Map stale;       /* by path: the saves of the last look that were written again */
    Map listings;    /* by path */
    Map inspected;   /* series of folders of which one has proved to be a checkpoint */
    bool *is_skip_used;
    size_t typed_at, run_count, skip_count;
} Finder;

typedef struct {
    Finder *finder;
    const char *folder; /* as the user would type it */
    const char *suffix; /* what follows each name: "/model.safetensors", or "" */
    const Listing *listing;
    Members members; /* in natural order */
    Members skipped; /* by the option skip */
    bool is_run_folder;
    int64_t last_step;    /* from a tracker file, which is written last; else INT64_MAX */
    int64_t skipped_step; /* the newest that skip left out, or NO_STEP */
} Group;

/* finder.c */
const char *finder_absolute(const Finder *finder, const char *label);
/* The folder whose name may give it a step: its parent, or for "step_5/actor/adapter" one further up. */
const char *folder_of_step(Arena *arena, const char *label);
/* real is the path with its links resolved. */
Member *finder_new_member(Finder *finder, const char *label, const char *name, const char *path, const char *real);
/* Whether a pattern of skip leaves it out. */
bool finder_skips(Finder *finder, Member *member);
void finder_leave_out(Finder *finder, Member *member, const char *reason);
void finder_doubt(Finder *finder, const Member *a, const Member *b);
/* Fills in facts and failure. */
MUST_USE Error *finder_probe(Finder *finder, Member *const *members, size_t count);
/* The newest of the last few that is whole, or NULL. */
MUST_USE Error *finder_probe_newest(Finder *finder, const Members *members, Member **newest);
MAKES_ERROR Error *finder_refuse_damaged(const Finder *finder, const Member *member);
/* Adds a line: the command, with other sources in place of the argument at hand. */
MAKES_ERROR Error *finder_advise(const Finder *finder, Error *error, const Strings *sources, const char *options);
void members_drop_out(Members *members);
bool member_is_whole(const Member *member);

/* skip.c */
const char *pattern_of_literal(Arena *arena, const char *text);
void skip_add_pattern(Text *options, const char *pattern);

/* glob.c */
MUST_USE Error *glob_add_matches(Finder *finder, const char *pattern);

/* group.c */
Group *group_new(Finder *finder, const char *folder, const char *suffix, const Listing *listing);
void group_add(Group *group, const char *real_folder, const StoreItem *item);
/* Adds to the finder those that are sources. */
MUST_USE Error *group_settle(Group *group);
/* Notes whether a folder with a step in its name is a checkpoint, so that its like need not be looked into. */
MUST_USE Error *group_note_checkpoint(Finder *finder, const char *label);
/* Adds the checkpoints in the folder, if it is a run. */
MUST_USE Error *group_add_run(Finder *finder, const char *label, bool stands_alone, bool *is_run,
                              bool *has_final_model);

/* sift.c */
void sift_by_names(Group *group);
/* Of those from the first on: beside checkpoints of another kind, NumPy's files are predictions or statistics. */
void sift_arrays(Finder *finder, Members *members, size_t first);
/* Why it is no checkpoint of the run that the others form, or NULL. */
const char *sift_reason(Arena *arena, const Member *member, const Members *others);
/* Refuses the parts of one save. */
MUST_USE Error *sift_check_ranks(Group *group);
/* Two names that differ only by Lightning's "-v1", and so come from two runs; or NULL. */
const Member *sift_find_version(Arena *arena, const Members *members, const Member **original);

/* series.c */
SeriesList series_split(Arena *arena, const Members *members);
/* Puts them in order by their names alone. False if their steps do not then rise. */
bool series_sort(Members *members);
MUST_USE Error *series_order(Group *group, Series *series, bool *is_several_runs);
/* Gives each the step that its own files state. If not all state one, nothing changes. */
MUST_USE Error *series_take_stated(Group *group, Members *members, bool is_progress, bool *is_stated);
void members_sort_by_step(Members *members);
/* The text before the first number of its name. */
const char *member_lead(Arena *arena, const Member *member);
/* When it was last written; 0 if it is gone. */
int64_t member_modified_ns(const Member *member);

/* order.c */
/* Casts doubt on an order that rests on metrics, or on dates that can be read in two ways. */
void order_doubt_names(Finder *finder);
/* Where a few numbered files are overwritten in turn, puts them in order of the steps that they state. */
MUST_USE Error *order_slots(Group *group, Members *members);

/* deeper.c */
/* Ends a refusal of a folder with a command for each run that lies deeper in it. */
MAKES_ERROR Error *deeper_advise(Finder *finder, const char *label, Error *error);

/* merge.c */
MUST_USE Error *merge_series(Group *group, const SeriesList *all, Series *run);
/* Ends with a command for each. */
MAKES_ERROR Error *merge_refuse(const Group *group, const SeriesList *all, const char *why);

/* extras.c */
MUST_USE Error *extras_join_run(Group *group, const Members *extras, Series *run);
/* For a folder of checkpoints that form no series. */
MUST_USE Error *extras_settle_soup(Group *group, Members *members);
/* Whether one that does not open is a damaged checkpoint, rather than something else. */
bool extras_is_damaged(const Finder *finder, const Member *member);

/* typed.c */
void typed_add(Finder *finder, const Wanted *wanted, const char *label, const char *path, const char *note);
MUST_USE Error *typed_settle(Finder *finder);
