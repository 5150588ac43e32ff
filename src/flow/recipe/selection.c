/* Opening what the options choose. What proves to be no checkpoint of the run, or a save in progress, is left out, and
 * the choice is made again. Anything else that does not open is refused, so that damage never shifts a window. */
#include "checkpoint/naming/files.h"
#include "checkpoint/naming/steps.h"
#include "core/base/disk.h"
#include "core/io/json.h"
#include "flow/recipe/select_private.h"

#include <inttypes.h>
#include <unistd.h>

enum { LISTED_NOTES = 10 };

typedef struct {
    Arena *arena;
    const Options *options;
    const Command *command;
    Selection *selection;
    bool follow;
    const Save *base; /* if the base is among the set's sources */

    /* Of one round, by position among the available. */
    Opened *opened; /* save is NULL until it is opened */
    bool *is_out, has_left_out;
    Error *refusal;
    Text skips;
} Window;

static bool is_mounts_pattern(const Search *search, const char *pattern) {
    FOR_EACH (own, search->skip) {
        if (string_equal(*own, pattern))
            return true;
    }
    return false;
}

/* The search has applied the mount's own patterns. */
static Error *apply_skips(Window *window) {
    const SourceSet *set = window->selection->set;
    bool *is_skipped = NEW_ARRAY(window->arena, bool, set->candidates.count);
    FOR_EACH (pattern, window->options->given[OPTION_SKIP]) {
        if (is_mounts_pattern(set->search, *pattern))
            continue;
        bool is_used = window->follow;
        for (size_t i = 0; i < set->candidates.count; i++) {
            const Candidate *candidate = &set->candidates.items[i];
            if (skip_matches(window->arena, *pattern, candidate->label, save_path(candidate->save)))
                is_used = is_skipped[i] = true;
        }
        if (!is_used)
            return skip_refuse_unused(*pattern);
    }
    Candidates *available = &window->selection->available;
    for (size_t i = 0; i < set->candidates.count; i++) {
        for (size_t j = 0; is_skipped[i] && j < available->count; j++)
            available->items[j].has_successor |= available->items[j].run == set->candidates.items[i].run;
        /* Where sources are named by position or step, the base keeps its place until they have been chosen. */
        bool is_named = options_has(window->options, OPTION_PICK) || options_has(window->options, OPTION_STEPS);
        if (!is_skipped[i] && (is_named || set->candidates.items[i].save != window->base))
            VEC_PUSH(window->arena, available, set->candidates.items[i]);
    }
    return NULL;
}

static const Candidate *candidate_at(const Window *window, size_t position) {
    return &window->selection->available.items[position];
}

static Error *open_positions(Window *window, const Positions *positions, Need need) {
    VEC(Opened) items = {0};
    Positions asked = {0};
    FOR_EACH (position, *positions) {
        if (window->opened[*position].save)
            continue;
        window->opened[*position].save = candidate_at(window, *position)->save;
        VEC_PUSH(window->arena, &items, window->opened[*position]);
        VEC_PUSH(window->arena, &asked, *position);
    }
    TRY(saves_open(window->arena, items.items, items.count, need));
    for (size_t i = 0; i < asked.count; i++)
        window->opened[asked.items[i]] = items.items[i];
    return NULL;
}

/* The Trainer writes its state last. The others in the window show whether it wrote this run, or else the one before.
 */
static bool lacks_trainer_state(const Window *window, size_t position) {
    const Candidate *own = candidate_at(window, position), *before = NULL;
    const SaveFacts *facts = &window->opened[position].facts;
    if (facts->has_trainer_state || name_step(path_base(own->label)) == NO_STEP)
        return false;
    if (facts->has_trainer_arguments && name_is(path_base(own->label), NAME_TRAINER_CHECKPOINT))
        return true;
    bool has_witness = false;
    for (size_t i = 0; own->run && i < window->selection->available.count; i++) {
        const Opened *other = &window->opened[i];
        if (i == position || candidate_at(window, i)->run != own->run)
            continue;
        before = i < position ? candidate_at(window, i) : before;
        if (other->save && other->facts.has_trainer_state)
            return true;
        has_witness |= other->save && other->facts.state == SAVE_WHOLE;
    }
    return !has_witness && before && !name_extension(before->label) &&
           access(path_join(window->arena, save_path(before->save), TRAINER_STATE_FILE), F_OK) == 0;
}

/* NULL if it is whole. */
static Error *find_damage(const Window *window, size_t position) {
    const Candidate *candidate = candidate_at(window, position);
    const Opened *opened = &window->opened[position];
    if (opened->failure)
        return error_copy(opened->failure);
    if (!candidate->is_discovered)
        return NULL;
    if (candidate->defect)
        return error_new("%s: %s", candidate->label, candidate->defect);
    if (opened->facts.state == SAVE_WEIGHTLESS)
        return error_new("%s: holds no weights", candidate->label);
    if (lacks_trainer_state(window, position))
        return error_new("%s: is unfinished: it has no " TRAINER_STATE_FILE, candidate->label);
    return NULL;
}

/* Only a save that is newer than every whole one of its run can be in progress. */
static Error *is_in_progress(Window *window, size_t position, bool *answer) {
    const Candidate *own = candidate_at(window, position);
    *answer = window->follow;
    for (size_t i = 0; i < position; i++)
        *answer |= candidate_at(window, i)->run == own->run;
    *answer &= own->run && !own->has_successor && window->opened[position].facts.state != SAVE_LOST;
    for (size_t i = position + 1; *answer && i < window->selection->available.count; i++) {
        if (candidate_at(window, i)->run != own->run)
            continue;
        TRY(open_positions(window, &(Positions){&i, 1, 1}, NEED_FACTS));
        AUTO(error) Error *damage = find_damage(window, i);
        *answer = window->opened[i].facts.is_view || (damage && window->opened[i].facts.state != SAVE_LOST);
    }
    return NULL;
}

static void leave_out(Window *window, size_t position, const char *reason) {
    if (!window->is_out[position])
        VEC_PUSH(window->arena, &window->selection->notes,
                 skip_note(window->arena, candidate_at(window, position)->label, reason));
    window->has_left_out = window->is_out[position] = true;
}

static Error *examine(Window *window, size_t position) {
    const Candidate *candidate = candidate_at(window, position);
    const Opened *opened = &window->opened[position];
    if (candidate->is_discovered && opened->facts.is_view) {
        leave_out(window, position, "an earlier average");
        return NULL;
    }
    AUTO(error) Error *damage = find_damage(window, position);
    if (!damage || !candidate->is_discovered)
        return STEAL(damage);
    window->selection->is_provisional = true;
    bool is_harmless = window->follow && opened->facts.state == SAVE_LOST;
    if (!is_harmless)
        TRY(is_in_progress(window, position, &is_harmless));
    if (is_harmless) {
        leave_out(window, position, error_message(damage));
        return NULL;
    }
    skip_add_option(&window->skips, candidate->label);
    window->refusal = window->refusal ? error_hint(window->refusal, "%s does not open either.", candidate->label)
                                      : error_with_cause(STEAL(damage), CAUSE_BAD_DATA);
    return NULL;
}

static Error *examine_choice(Window *window, const Choice *choice) {
    FOR_EACH (position, choice->counted) {
        const Candidate *candidate = candidate_at(window, *position);
        if (candidate->is_discovered && !name_extension(candidate->label) && save_is_view(candidate->save))
            leave_out(window, *position, "an earlier average");
    }
    if (window->has_left_out)
        return NULL;
    TRY(open_positions(window, &choice->chosen, NEED_SOURCE));
    TRY(open_positions(window, &choice->decisive, NEED_PRESENCE));
    FOR_EACH (position, choice->chosen) {
        if (position == choice->chosen.items || position[-1] != *position)
            TRY(examine(window, *position));
    }
    FOR_EACH (position, choice->decisive)
        TRY(examine(window, *position));
    return NULL;
}

static Error *list_choices(const Window *window, Error *error) {
    const Selection *selection = window->selection;
    Text steps = {.arena = window->arena};
    FOR_EACH (candidate, selection->available) {
        if (candidate->step != NO_STEP)
            text_format(&steps, " %" PRId64, candidate->step);
    }
    if (steps.length)
        error = error_hint(error, "The sources' steps are:%.1000s%s", steps.data, steps.length > 1000 ? "..." : "");
    const Strings *lists[] = {&selection->notes, &selection->set->notes};
    for (size_t list = 0; list < COUNT_OF(lists); list++) {
        for (size_t i = 0; i < lists[list]->count && i < LISTED_NOTES; i++)
            error = error_hint(error, "  %s", lists[list]->items[i]);
    }
    return error;
}

static Error *try_once(Window *window, Choice *choice) {
    Candidates *available = &window->selection->available;
    window->opened = NEW_ARRAY(window->arena, Opened, available->count);
    window->is_out = NEW_ARRAY(window->arena, bool, available->count);
    window->has_left_out = false;
    window->skips = (Text){.arena = window->arena};
    Error *error = select_by_options(window->arena, available, window->options, choice);
    if (error)
        return error_cause(error) == CAUSE_TOO_FEW_SOURCES ? list_choices(window, error) : error;
    error = examine_choice(window, choice);
    AUTO(error) Error *refusal = STEAL(window->refusal);
    if (error)
        return error;
    if (refusal && !window->has_left_out)
        return skip_hint(STEAL(refusal), window->command, window->skips.data);
    size_t kept = 0;
    for (size_t i = 0; i < available->count; i++) {
        if (!window->is_out[i])
            available->items[kept++] = available->items[i];
    }
    available->count = kept;
    return NULL;
}

static Error *check_order(const SourceSet *set, const Options *options) {
    WeightsKind weights = options->weighting.kind;
    bool weighs_by_age = weights != WEIGHTS_UNIFORM && weights != WEIGHTS_LIST && !options->source_ema.count;
    bool takes_some = options->last && (uint64_t)options->last < set->candidates.count;
    if (!set->doubt || !(takes_some || options->every || weighs_by_age))
        return NULL;
    return error_hint(error_new("the option %s needs the order in which the sources were saved, but %s",
                                takes_some       ? "last"
                                : options->every ? "every"
                                                 : "weights",
                                set->doubt),
                      "Name one run, by its folder or a quoted glob, or leave the odd ones out with --skip.\n"
                      "Or choose with --pick, and give a list of --weights.");
}

static Error *select_sources(Window window) {
    Arena *arena = window.arena;
    Selection *selection = window.selection;
    const SourceSet *set = selection->set;
    const Options *options = window.options;
    TRY(check_order(set, options));
    TRY(apply_skips(&window));
    Choice choice;
    do
        TRY(try_once(&window, &choice));
    while (window.has_left_out);
    selection->warnings = choice.warnings;
    FOR_EACH (position, choice.chosen) {
        Candidate candidate = *candidate_at(&window, *position);
        candidate.source = window.opened[*position].source;
        candidate.has_trainer_state = window.opened[*position].facts.has_trainer_state;
        if (candidate.save != window.base)
            VEC_PUSH(arena, &selection->chosen, candidate);
    }
    TRY(select_check_reruns(arena, selection, options, window.command));
    return selection->chosen.count ? NULL : error_because(CAUSE_TOO_FEW_SOURCES, "no source is left beside the base");
}

static Error *select_base(Window *window) {
    const SourceSet *set = window->selection->set;
    const Options *options = window->options;
    if (options->base && !string_equal(options->base, set->search->base.path))
        return error_usage(
            "a base is named when the sources are opened; later it can only be one of them, as in @base:0");
    Options picking = {0};
    if (!options->base)
        picking.given[OPTION_SKIP] = options->given[OPTION_SKIP];
    TRY(options_set(window->arena, &picking, OPTION_PICK,
                    arena_format(window->arena, "%" PRId64, options->base ? 0 : options->base_position)));
    Selection picked = {.set = options->base ? set->base : set};
    TRY(select_sources((Window){window->arena, &picking, NULL, &picked, .follow = picked.set->search->follow}));
    Candidate *base = &window->selection->base;
    *base = picked.chosen.items[0];
    window->base =
        options->base ? map_get(&set->saves, disk_resolve(window->arena, save_path(base->save))) : base->save;
    return NULL;
}

Error *selection_make(Arena *arena, const SourceSet *set, const Options *options, const Command *command,
                      Selection *selection) {
    *selection = (Selection){.set = set};
    Window window = {arena, options, command, selection, .follow = set->search->follow};
    if (options_has(options, OPTION_BASE))
        TRY_IN(select_base(&window), "the base");
    return select_sources(window);
}

Error *selection_list_json(const SourceSet *set, const Options *options, Text *text) {
    AUTO(arena) Arena *scratch = arena_new();
    Options all = *options;
    for (OptionId id = OPTION_LAST; id <= OPTION_BEST; id++)
        all.given[id] = (Strings){0};
    /* A base among the sources keeps its position. */
    all.given[OPTION_BASE] = (Strings){0};
    all.last = all.best = 0;
    all.pick = all.steps = (Counts){0};
    all.weighting = (Weighting){0};
    Selection selection;
    AUTO(error) Error *error = selection_make(scratch, set, &all, NULL, &selection);
    if (error && error_cause(error) == CAUSE_NO_RESOURCES)
        return STEAL(error);
    /* A damaged source is listed: only the views that take it are refused. */
    Choice choice = {0};
    if (error)
        error_free(select_by_options(scratch, &selection.available, &all, &choice));
    FOR_EACH (position, choice.chosen)
        VEC_PUSH(scratch, &selection.chosen, selection.available.items[*position]);
    text_add(text, "[");
    FOR_EACH (candidate, selection.chosen) {
        text_format(text, "%s\n  {\"path\": ", candidate == selection.chosen.items ? "" : ",");
        json_quote_path(text, candidate->source ? candidate->source->catalog->path : save_path(candidate->save));
        if (candidate->step == NO_STEP)
            text_add(text, ", \"step\": null}");
        else
            text_format(text, ", \"step\": %" PRId64 "}", candidate->step);
    }
    text_add(text, "\n]\n");
    return NULL;
}

uint64_t selection_identity(const Selection *selection) {
    uint64_t identity = selection->base.save ? save_identity(selection->base.save) : 1;
    FOR_EACH (candidate, selection->chosen) {
        uint64_t facts[] = {identity, save_identity(candidate->save)};
        identity = hash_bytes(facts, sizeof facts);
    }
    return identity;
}
