/* Views that differ only in their weights keep one plan and one set of files: the lender's. Each is first made in full,
 * as a draft, and compared with the lender, so nothing here needs to know what weights may influence. */
#include "flow/view/view_private.h"

#include <stdlib.h>
#include <string.h>

struct Loan {
    Arena *scratch;
    const View *draft;
    View *lender;
    VEC(Coefficients) coefficients; /* the draft's, for the lender's mixes */
};

static uint64_t hash_on(uint64_t hash, const void *data, size_t length) {
    const uint64_t both[] = {hash, hash_bytes(data, length)};
    return hash_bytes(both, sizeof both);
}

uint64_t view_hash_layout(const View *view) {
    uint64_t hash = hash_on(view->size, view->load_path, strlen(view->load_path));
    FOR_EACH (ingredient, view->recipe.ingredients)
        hash = hash_on(hash, &ingredient->candidate.source, sizeof(Source *));
    FOR_EACH (each, view->plan.outputs) {
        const Mix *mix = (*each)->mix;
        const uint64_t facts[] = {hash, (*each)->fate, mix ? mix->op : 0, mix ? mix->dtype : 0};
        hash = hash_bytes(facts, sizeof facts);
        if (mix && (*each)->term_sources)
            hash = hash_on(hash, (*each)->term_sources, mix->term_count * sizeof *(*each)->term_sources);
    }
    return hash;
}

bool view_may_share(const View *view, const View *other) {
    return view->layout_hash == other->layout_hash;
}

static bool same_bytes(const void *a, const void *b, size_t length) {
    return a == b || !length || (a && b && memcmp(a, b, length) == 0);
}

static bool match_mixes(Loan *loan, const Mix *own, const Mix *shared) {
    if (!own || !shared)
        return own == shared;
    const Coefficients *last =
        loan->coefficients.count ? &loan->coefficients.items[loan->coefficients.count - 1] : NULL;
    if (!last || last->shared != shared || last->weights != own->weights || last->divisor != own->divisor)
        VEC_PUSH(loan->scratch, &loan->coefficients, (Coefficients){shared, own->weights, own->divisor});
    return mixes_differ_only_in_weights(own, shared);
}

static bool match_outputs(Loan *loan, const Output *own, const Output *shared) {
    Output rest;
    memcpy(&rest, own, sizeof rest);
    rest.id = shared->id;
    rest.name = shared->name;
    rest.root = shared->root;
    rest.reason = shared->reason;
    rest.file = shared->file;
    rest.mix = shared->mix;
    rest.term_sources = shared->term_sources;
    size_t terms = own->mix ? own->mix->term_count : 0;
    return same_bytes(&rest, shared, sizeof rest) && string_equal(own->id, shared->id) &&
           string_equal(own->name, shared->name) && string_equal(own->root, shared->root) &&
           string_equal(own->reason, shared->reason) && string_equal(own->file, shared->file) &&
           match_mixes(loan, own->mix, shared->mix) &&
           same_bytes(own->term_sources, shared->term_sources, terms * sizeof *own->term_sources);
}

static bool match_plans(Loan *loan) {
    const View *own = loan->draft, *shared = loan->lender;
    bool same = own->plan.outputs.count == shared->plan.outputs.count &&
                own->recipe.ingredients.count == shared->recipe.ingredients.count &&
                string_equal(own->load_path, shared->load_path) && string_equal(view_format(own), view_format(shared));
    for (size_t i = 0; same && i < own->recipe.ingredients.count; i++)
        same =
            own->recipe.ingredients.items[i].candidate.source == shared->recipe.ingredients.items[i].candidate.source;
    for (size_t i = 0; same && i < own->plan.outputs.count; i++)
        same = match_outputs(loan, own->plan.outputs.items[i], shared->plan.outputs.items[i]);
    return same;
}

static bool match_files(Loan *loan, const VFile *own, const VFile *shared) {
    bool same = own->extents.count == shared->extents.count && own->shows_checksums == shared->shows_checksums &&
                own->checksums.count == shared->checksums.count &&
                same_bytes(own->checksums.items, shared->checksums.items, own->checksums.count * sizeof(LateChecksum));
    for (size_t i = 0; same && i < own->extents.count; i++) {
        const Extent *a = &own->extents.items[i], *b = &shared->extents.items[i];
        same = a->length == b->length && a->bytes == b->bytes && a->offset == b->offset && a->box == b->box &&
               same_bytes(a->literal, b->literal, a->length) && match_mixes(loan, a->mix, b->mix);
    }
    return same;
}

/* A computed folder has no table of files to share, and there may be millions to compare. */
static bool match_nodes(Loan *loan, Node own, Node shared) {
    const Tree *a = loan->draft->files.tree, *b = loan->lender->files.tree;
    if (tree_is_computed(a, own) || tree_is_computed(b, shared) || tree_is_folder(a, own) != tree_is_folder(b, shared))
        return false;
    if (!tree_is_folder(a, own))
        return string_equal(tree_link(a, own), tree_link(b, shared)) &&
               match_files(loan, tree_file(a, own, loan->scratch), tree_file(b, shared, loan->scratch));
    char own_name[NAME_MAX + 1], shared_name[NAME_MAX + 1];
    for (uint64_t index = 0;; index++) {
        Node own_child, shared_child;
        bool has_own = tree_child(a, own, index, own_name, &own_child);
        bool has_shared = tree_child(b, shared, index, shared_name, &shared_child);
        if (!has_own || !has_shared)
            return has_own == has_shared;
        if (!string_equal(own_name, shared_name) || !match_nodes(loan, own_child, shared_child))
            return false;
    }
}

/* False if tensors that the lender ties are not tied in the draft. */
static bool keep_one_for_each_mix(Loan *loan) {
    if (!loan->coefficients.count)
        return false;
    Coefficients *items = loan->coefficients.items, *kept = items;
    qsort(items, loan->coefficients.count, sizeof *items, coefficients_compare);
    FOR_EACH (item, loan->coefficients) {
        if (item->shared != kept->shared)
            *++kept = *item;
        else if (item->divisor != kept->divisor ||
                 !same_bytes(item->weights, kept->weights, item->shared->term_count * sizeof(double)))
            return false;
    }
    loan->coefficients.count = (size_t)(kept - items) + 1;
    return true;
}

const Loan *view_find_loan(Arena *scratch, const View *draft, View *other) {
    Loan *loan = NEW(scratch, Loan);
    *loan = (Loan){.scratch = scratch, .draft = draft, .lender = other->lender ? other->lender : other};
    return match_plans(loan) && match_nodes(loan, ROOT_NODE, ROOT_NODE) && keep_one_for_each_mix(loan) ? loan : NULL;
}

/* Nearly all mixes have the same weights, which are copied once. */
static const Coefficients *copy_coefficients(Arena *arena, const Loan *loan) {
    Map copies = {0};
    Coefficients *own = arena_copy(arena, loan->coefficients.items, loan->coefficients.count * sizeof *own);
    for (size_t i = 0; i < loan->coefficients.count; i++) {
        size_t size = own[i].shared->term_count * sizeof(double);
        if (!own[i].weights)
            continue;
        const double *copy = map_get_bytes(&copies, own[i].weights, size);
        if (!copy) {
            copy = arena_copy(arena, own[i].weights, size);
            map_put_bytes(loan->scratch, &copies, copy, size, copy);
        }
        own[i].weights = copy;
    }
    return own;
}

void view_borrow(View *view, const Loan *loan) {
    View *lender = view->lender = loan->lender;
    view_keep_memory(view->arena, lender);
    view->plan = lender->plan;
    view->load_path = lender->load_path;
    tree_copy_listed(view->files.tree, lender->files.tree);
    view->files.reweighting =
        (Reweighting){copy_coefficients(view->arena, loan), loan->coefficients.count, view_witness(view)};
}
