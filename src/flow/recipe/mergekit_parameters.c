/* mergekit's parameters as options. A filter becomes a pattern, and a value without one goes in the option's list. */
#include "flow/recipe/mergekit_private.h"
#include "flow/recipe/parameters.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define SPARSE "ties dare_* della* breadcrumbs*"
#define ON_DIFFERENCES "task_arithmetic " SPARSE
/* What the file says once is spelled out for each slice and source. */
#define MOST_SPELLED (4 * MIB)

typedef enum { FOR_EACH_MODEL, FOR_ALL_MODELS, FLAG, FIXED, IDLE } Kind;

typedef struct {
    const char *name, *methods;
    Kind kind;
    ParameterId id;
    bool is_needed;
    OptionId flag;
    double fixed; /* the only value that is supported */
} Known;

static const Known known[] = {
    {"weight", "linear nuslerp multislerp " ON_DIFFERENCES, FOR_EACH_MODEL, PARAMETER_WEIGHT, .is_needed = true},
    {"scale", "passthrough", FOR_EACH_MODEL, .id = PARAMETER_WEIGHT},
    {"density", SPARSE, FOR_EACH_MODEL, .id = PARAMETER_DENSITY},
    {"gamma", "breadcrumbs*", FOR_EACH_MODEL, .id = PARAMETER_GAMMA},
    {"epsilon", "della*", FOR_EACH_MODEL, .id = PARAMETER_EPSILON},
    {"t", "slerp", FOR_ALL_MODELS, PARAMETER_ALPHA, .is_needed = true},
    {"lambda", ON_DIFFERENCES, FOR_ALL_MODELS, .id = PARAMETER_SCALE},
    {"select_topk", "sce", FOR_ALL_MODELS, .id = PARAMETER_DENSITY},
    {"normalize", "linear " ON_DIFFERENCES, FLAG, .flag = OPTION_NORMALIZE},
    {"rescale", SPARSE, FLAG, .flag = OPTION_RESCALE},
    {"normalize_weights", "multislerp", FIXED, .fixed = 1},
    {"eps", "multislerp", FIXED, .fixed = 1e-8},
    {"filter_wise", "model_stock", FIXED, .fixed = 0},
    {"nuslerp_flatten", "nuslerp", FIXED, .fixed = 1},
    {"nuslerp_row_wise", "nuslerp", FIXED, .fixed = 0},
    {"max_iter", "karcher", FIXED, .fixed = 10},
    {"tol", "karcher", FIXED, .fixed = 1e-5},
    {"int8_mask", "*", .kind = IDLE},
};

static bool to_number(const Document *value, double *number) {
    char *end = NULL;
    *number = value->kind == DOCUMENT_STRING ? strtod(value->text, &end) : value->number;
    return isfinite(*number) && (end ? end != value->text && !*end : value->kind == DOCUMENT_NUMBER);
}

static bool to_number_or_flag(const Document *value, double *number) {
    return to_number(value, number) || value->kind == DOCUMENT_BOOL;
}

static const Known *find_known(const char *name) {
    for (const Known *parameter = known; parameter < known + COUNT_OF(known); parameter++) {
        if (string_equal(parameter->name, name))
            return parameter;
    }
    return NULL;
}

bool mergekit_is_parameter(const char *name) {
    return find_known(name);
}

static Error *refuse_unknown(const MergeFile *file, const DocumentMember *member) {
    Text names = {.arena = file->arena};
    for (const Known *parameter = known; parameter < known + COUNT_OF(known); parameter++) {
        if (string_matches(file->method, parameter->methods))
            text_format(&names, " %s", parameter->name);
    }
    return REFUSE_LINE(member->line, "unknown parameter \"%s\"\nThose of %s are:%s", member->key, file->method,
                       names.data);
}

/* share is NULL for the parameters of a slice or of the file. */
static Error *check_names(MergeFile *file, const Document *parameters, const Share *share) {
    for (size_t i = 0; parameters && i < parameters->members.count; i++) {
        const DocumentMember *member = &parameters->members.items[i];
        const Known *parameter = find_known(member->key);
        if (!parameter)
            return refuse_unknown(file, member);
        if (member->value->kind == DOCUMENT_NULL)
            return REFUSE_LINE(member->line, "the parameter \"%s\" has no value", member->key);
        bool is_base = share && file->subtracts_base && string_equal(share->model, file->base);
        const char *where = !string_matches(file->method, parameter->methods) ? ""
                            : is_base                                         ? " of its base"
                            : share && parameter->kind != FOR_EACH_MODEL      ? " of a single model"
                                                                              : NULL;
        double number;
        if (where && parameter->kind != IDLE)
            VEC_PUSH(file->arena, file->warnings,
                     arena_format(file->arena, "line %u: %s ignores the parameter \"%s\"%s, in mergekit too",
                                  member->line, file->method, member->key, where));
        else if (parameter->kind == FIXED && !(to_number_or_flag(member->value, &number) && number == parameter->fixed))
            return REFUSE_LINE(member->line, "the parameter \"%s\" is supported only with its default value",
                               member->key);
    }
    return NULL;
}

static Error *set_flag(MergeFile *file, const Known *parameter) {
    MergeRule rule = method_of(file->options)->rule;
    bool usual = parameter->flag == OPTION_NORMALIZE ? rule.normalizes : rule.rescales, first = usual;
    FOR_EACH (slice, file->slices) {
        const DocumentMember *member = mergekit_member(slice->parameters, parameter->name);
        member = member ? member : mergekit_member(file->parameters, parameter->name);
        double number = usual;
        if (member && (!to_number_or_flag(member->value, &number) || (number != 0 && number != 1)))
            return REFUSE_LINE(member->line, "\"%s\" must be true or false, for all tensors", member->key);
        first = slice == file->slices.items ? number != 0 : first;
        if (first != (number != 0))
            return REFUSE_LINE(slice->line, "a \"%s\" that differs from slice to slice is not supported",
                               parameter->name);
    }
    /* mergekit divides a lone model's weight by itself, which avgfs does only when told to. */
    bool is_lone = parameter->flag == OPTION_NORMALIZE && file->subtracts_base && file->sources.count == 1;
    if (first == usual && !is_lone)
        return NULL;
    return options_set(file->arena, file->options, parameter->flag, first ? "true" : "false");
}

/* One numeric parameter. A column is a place in the option's list: a source, or all of them at once. */
typedef struct {
    MergeFile *file;
    const Known *parameter;
    size_t columns;
    const char **listed; /* each column's value without a filter, in the first slice that it is in */
    uint64_t spelled;

    /* Of the slice at hand. */
    const char *scope;
    const char **settled; /* each column's value without a filter, once that is found */
} Spelling;

static Error *spell_gradient(Spelling *spelling, const DocumentMember *member, const char **spelled) {
    const Known *parameter = spelling->parameter;
    bool is_list = member->value->kind == DOCUMENT_LIST && member->value->members.count;
    bool is_share =
        parameter->id != PARAMETER_WEIGHT && parameter->id != PARAMETER_ALPHA && parameter->id != PARAMETER_SCALE;
    Text text = {.arena = spelling->file->arena};
    for (size_t i = 0; i < (is_list ? member->value->members.count : 1); i++) {
        const DocumentMember *point = is_list ? &member->value->members.items[i] : member;
        double number;
        if (!to_number(point->value, &number) || (is_share && (number < 0 || number > 1)))
            return REFUSE_LINE(point->line, "\"%s\" must be a number%s, or a list of such numbers", parameter->name,
                               is_share ? " from 0 to 1" : "");
        text_add(&text, i ? "~" : "");
        text_double(&text, number);
    }
    *spelled = text.data;
    spelling->spelled += (text.length + strlen(spelling->scope) + 1) * spelling->columns;
    if (spelling->spelled > MOST_SPELLED)
        return REFUSE_LINE(member->line, "for all slices and models, \"%s\" passes the limit of 4 MiB",
                           parameter->name);
    return NULL;
}

static const char *spell_list(const Spelling *spelling, const char *const *values, const char *otherwise) {
    Text text = {.arena = spelling->file->arena};
    for (size_t i = 0; i < spelling->columns; i++)
        text_format(&text, "%s%s", i ? "," : "", values[i] ? values[i] : otherwise);
    return text.data;
}

/* A filter is a part of the name. values is NULL for the columns that the rule leaves alone. */
static Error *add_rule(Spelling *spelling, uint32_t line, const char *filter, const char *const *values) {
    MergeFile *file = spelling->file;
    OptionId option = parameter_pattern_option(spelling->parameter->id);
    if (option == OPTION_COUNT)
        return REFUSE_LINE(line, "\"%s\" that differs by filter or by slice is not supported",
                           spelling->parameter->name);
    Text rule = {.arena = file->arena};
    text_format(&rule, "%s*", spelling->scope);
    for (const char *letter = filter; *letter; letter++) {
        text_add(&rule, strchr("*?[\\", *letter) ? "\\" : "");
        text_append(&rule, letter, 1);
    }
    text_format(&rule, "%s:%s", *filter ? "*" : "", spell_list(spelling, values, "-"));
    spelling->spelled += rule.length;
    return options_set(file->arena, file->options, option, rule.data);
}

/* One value, with or without a filter, for those of the columns from first to end that are not settled. */
static Error *take_entry(Spelling *spelling, const DocumentMember *entry, size_t first, size_t end) {
    const DocumentMember *filter = NULL, *value = entry;
    if (entry->value->kind == DOCUMENT_MAP) {
        TRY(mergekit_check_keys(entry->value, entry->line, "a filtered value", "filter value"));
        filter = mergekit_member(entry->value, "filter");
        value = mergekit_member(entry->value, "value");
    }
    if (!value)
        return REFUSE_LINE(entry->line, "this entry needs a \"value\"");
    if (filter && !document_is_scalar(filter->value))
        return REFUSE_LINE(filter->line, "\"filter\" must be a part of a tensor's name");
    const char *spelled = NULL;
    TRY(spell_gradient(spelling, value, &spelled));
    bool is_for_all = !filter || !*filter->value->text || string_equal(filter->value->text, "*"), is_reached = false;
    const char **values =
        is_for_all ? spelling->settled : NEW_ARRAY(spelling->file->arena, const char *, spelling->columns);
    for (size_t i = first; i < end; i++) {
        is_reached |= !spelling->settled[i];
        values[i] = spelling->settled[i] ? values[i] : spelled;
    }
    return is_for_all || !is_reached ? NULL : add_rule(spelling, filter->line, filter->value->text, values);
}

static Error *take_setting(Spelling *spelling, const Document *parameters, size_t first, size_t end) {
    const DocumentMember *setting = mergekit_member(parameters, spelling->parameter->name);
    if (!setting)
        return NULL;
    const Document *list = setting->value;
    if (list->kind != DOCUMENT_LIST || !list->members.count || list->members.items[0].value->kind != DOCUMENT_MAP)
        return take_entry(spelling, setting, first, end);
    FOR_EACH (entry, list->members) {
        TRY(mergekit_check_keys(entry->value, entry->line, "a filtered value", "filter value"));
        TRY(take_entry(spelling, entry, first, end));
    }
    return NULL;
}

static const char *usual_value(const Known *parameter) {
    return parameter_default(parameter->id) ? parameter_default(parameter->id) : "1";
}

static Error *refuse_unsettled(const Spelling *spelling, const Slice *slice, const Share *share) {
    const char *name = spelling->parameter->name;
    return error_hint(REFUSE_LINE(share ? share->line : slice->line, "%s needs a \"%s\" for %s", spelling->file->method,
                                  name, share ? share->model : "these models"),
                      "Give \"%s\" under \"parameters\". A list of filters must end with a value that has none.", name);
}

/* A model's own parameters come first, then the slice's, then the file's. */
static Error *spell_slice(Spelling *spelling, const Slice *slice) {
    const MergeFile *file = spelling->file;
    bool is_for_each = spelling->parameter->kind == FOR_EACH_MODEL, differs = false;
    const Share **shares = NEW_ARRAY(file->arena, const Share *, spelling->columns);
    const char **settled = spelling->settled = NEW_ARRAY(file->arena, const char *, spelling->columns);
    for (size_t i = 0; is_for_each && i < spelling->columns; i++) {
        shares[i] = mergekit_share(slice, file->sources.items[i]);
        if (shares[i])
            TRY(take_setting(spelling, shares[i]->parameters, i, i + 1));
        else
            settled[i] = "-";
    }
    TRY(take_setting(spelling, slice->parameters, 0, spelling->columns));
    TRY(take_setting(spelling, file->parameters, 0, spelling->columns));
    for (size_t i = 0; i < spelling->columns; i++) {
        if (is_for_each && !shares[i])
            continue;
        if (!settled[i] && spelling->parameter->is_needed)
            return refuse_unsettled(spelling, slice, shares[i]);
        settled[i] = settled[i] ? settled[i] : usual_value(spelling->parameter);
        spelling->listed[i] = spelling->listed[i] ? spelling->listed[i] : settled[i];
        differs |= !string_equal(settled[i], spelling->listed[i]);
    }
    return differs ? add_rule(spelling, slice->line, "", settled) : NULL;
}

static Error *set_numbers(MergeFile *file, const Known *parameter) {
    Spelling spelling = {file, parameter, .columns = parameter->kind == FOR_EACH_MODEL ? file->sources.count : 1};
    spelling.listed = NEW_ARRAY(file->arena, const char *, spelling.columns);
    for (size_t i = 0; i < file->slices.count; i++) {
        spelling.scope = file->slices.count > 1 ? arena_format(file->arena, SLICE_SCOPE "%zu/", i) : "";
        TRY(spell_slice(&spelling, &file->slices.items[i]));
    }
    /* One value for all still fits when a path selects other sources. */
    bool is_shared = parameter->id != PARAMETER_WEIGHT;
    for (size_t i = 1; i < spelling.columns; i++)
        is_shared &= string_equal(spelling.listed[i], spelling.listed[0]);
    spelling.columns = is_shared ? 1 : spelling.columns;
    return options_set(file->arena, file->options, parameter_option(parameter->id),
                       spell_list(&spelling, spelling.listed, usual_value(parameter)));
}

Error *mergekit_set_parameters(MergeFile *file) {
    FOR_EACH (slice, file->slices) {
        FOR_EACH (share, slice->shares)
            TRY(check_names(file, share->parameters, share));
        TRY(check_names(file, slice->parameters, NULL));
    }
    TRY(check_names(file, file->parameters, NULL));
    for (const Known *parameter = known; parameter < known + COUNT_OF(known); parameter++) {
        if (parameter->kind <= FLAG && string_matches(file->method, parameter->methods))
            TRY(parameter->kind == FLAG ? set_flag(file, parameter) : set_numbers(file, parameter));
    }
    return NULL;
}
