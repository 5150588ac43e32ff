/* A check as one page. Its look is in report.css. */
#include "checkpoint/naming/steps.h"
#include "flow/view/check_private.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

__asm__(".pushsection .rodata\n"
        ".globl report_stylesheet\n"
        ".hidden report_stylesheet\n"
        "report_stylesheet: .incbin \"src/flow/view/report.css\"\n"
        ".byte 0\n"
        ".popsection");
extern const char report_stylesheet[] __attribute__((visibility("hidden")));

enum { SHADES = 9, MOST_COLUMNS = 64, COLUMNS_WITH_FIGURES = 12, LISTED_TENSORS = 10 };

typedef struct {
    const Check *check;
    Text *text;
    size_t shared_folder; /* the length of what all labels start with */
} Page;

/* Shares of a norm, in rows of one cell for each source. */
typedef struct {
    const char **rows;
    bool numbers_rows;
    size_t row_count;
    double *shares;
    double least, most; /* the ends of the scale of shades */
} HeatMap;

/* Fit for an element or a quoted attribute. */
static void add_name(Text *text, const char *untrusted) {
    Text printable = {.arena = text->arena};
    text_escaped(&printable, untrusted);
    for (const char *at = text_string(&printable); *at; at++)
        text_format(text, strchr("&<>\"'", *at) ? "&#%d;" : "%c", *at);
}

static size_t measure_shared_folder(const Check *check) {
    const char *first = check->sources.items[0].label;
    size_t length = (size_t)(path_base(first) - first);
    FOR_EACH (source, check->sources)
        while (length && (first[length - 1] != '/' || strncmp(source->label, first, length) != 0))
            length--;
    return length;
}

static const char *short_label(const Page *page, size_t source) {
    return page->check->sources.items[source].label + page->shared_folder;
}

static void add_heading(const Page *page, const char *title, const char *explanation) {
    text_format(page->text, "<section><h2>%s</h2><p class=note>%s</p>\n", title, explanation);
}

static void add_bar(const Page *page, double share, double most) {
    text_format(page->text, "<td class=number>%s<td class=bar>", check_percent(page->text->arena, share));
    if (share > 0)
        text_format(page->text, "<i style=\"width:%.0f%%\"></i>", share < most ? 100 * share / most : 100);
}

static void add_findings(const Page *page) {
    Text *text = page->text;
    text_add(text, "<ul class=findings>\n");
    FOR_EACH (finding, page->check->findings) {
        text_format(text, "<li class=%s>", verdict_name(finding->verdict));
        add_name(text, finding->text);
        text_add(text, "\n");
    }
    text_add(text, "</ul>\n");
    if (!page->check->advice)
        return;
    AUTO(error) Error *advice = error_new("%s", page->check->advice);
    text_add(text, "<p class=note>To leave out the sources at fault: <code>");
    for (const char *at = error_message(advice); *at; at++)
        text_format(text, strchr("&<>", *at) ? "&#%d;" : "%c", *at);
    text_add(text, "</code></p>\n");
}

static void add_sources(const Page *page) {
    const Check *check = page->check;
    Text *text = page->text;
    double most = 0;
    FOR_EACH (source, check->sources)
        most = fmax(most, share_of(source->from_average, check->norm));
    add_heading(page, "Sources", "Distances are L2, in percent of the norm of the average.");
    text_add(text, "<div class=scroll><table class=list><tr><th class=number>#<th>Source<th class=number>Step"
                   "<th class=number>Weight<th colspan=2>From the average<th>Verdict\n");
    for (size_t i = 0; i < check->sources.count; i++) {
        const CheckedSource *source = &check->sources.items[i];
        text_format(text, "<tr><td class=\"number note\">%zu<td class=name>", i);
        add_name(text, short_label(page, i));
        text_format(text, source->step == NO_STEP ? "<td>" : "<td class=number>%" PRId64, source->step);
        text_format(text, "<td class=number>%.3g", source->weight);
        add_bar(page, share_of(source->from_average, check->norm), most);
        text_format(text, "<td><b class=\"tag %s\">%s</b>\n", verdict_name(source->verdict),
                    verdict_name(source->verdict));
    }
    text_add(text, "</table></div></section>\n");
}

static HeatMap heat_map_new(const Page *page, size_t row_count) {
    Arena *arena = page->text->arena;
    return (HeatMap){.rows = NEW_ARRAY(arena, const char *, row_count),
                     .row_count = row_count,
                     .shares = NEW_ARRAY(arena, double, row_count * page->check->sources.count)};
}

/* Logarithmic, so that one stranger does not bleach the rest; and wide enough that equal figures look equal. */
static void choose_scale(Arena *arena, HeatMap *map, size_t cell_count) {
    double *shown = NEW_ARRAY(arena, double, cell_count);
    size_t count = 0;
    for (size_t i = 0; i < cell_count; i++)
        if (map->shares[i] > 0 && isfinite(map->shares[i]))
            shown[count++] = map->shares[i];
    if (!count)
        return;
    double median = median_of(shown, count);
    map->most = shown[count - 1];
    map->least = fmin(fmax(shown[0], median / 3), map->most / 2);
}

static int shade_of(const HeatMap *map, double share) {
    if (share <= map->least || share >= map->most)
        return share == 0 ? 0 : share >= map->most ? SHADES : 1;
    return 1 + (int)(SHADES * log(share / map->least) / log(map->most / map->least));
}

/* Where there are too many sources, a cell shows the worst of several. */
static void add_cell(const Page *page, const HeatMap *map, size_t row, size_t first, size_t span) {
    size_t count = page->check->sources.count, worst = first;
    const double *shares = map->shares + row * count;
    for (size_t i = first; i < min_u64(first + span, count); i++)
        worst = isnan(shares[i]) || shares[i] > shares[worst] ? i : worst;
    Text *text = page->text;
    if (shares[worst] < 0) {
        text_add(text, "<td>");
        return;
    }
    const char *figure = isnan(shares[worst]) ? "NaN" : check_percent(text->arena, shares[worst]);
    if (isnan(shares[worst]))
        text_add(text, "<td class=void title=\"");
    else
        text_format(text, "<td class=h%d title=\"", shade_of(map, shares[worst]));
    add_name(text, short_label(page, worst));
    text_format(text, ": %s\">%.*s", figure, count <= COLUMNS_WITH_FIGURES ? (int)strcspn(figure, "%") : 0, figure);
}

static void add_legend(const Page *page, const HeatMap *map) {
    Text *text = page->text;
    if (map->most == 0)
        return;
    text_format(text, "<p class=legend>&le; %s ", check_percent(text->arena, map->least));
    for (int shade = 1; shade <= SHADES; shade++)
        text_format(text, "<i class=h%d></i>", shade);
    text_format(text, " %s</p>", check_percent(text->arena, map->most));
}

/* A negative share leaves its cell empty. */
static void add_heat_map(const Page *page, HeatMap *map) {
    Text *text = page->text;
    size_t count = page->check->sources.count, span = divide_up(count, MOST_COLUMNS);
    size_t numbered = count <= 2 * COLUMNS_WITH_FIGURES ? 1 : 4;
    choose_scale(text->arena, map, map->row_count * count);
    text_format(text, "<div class=scroll><table class=\"heat%s\"><tr><td>",
                count <= COLUMNS_WITH_FIGURES ? "" : " dense");
    for (size_t i = 0; i < count; i += span * numbered)
        text_format(text, "<th colspan=%" PRIu64 ">%zu", min_u64(numbered, divide_up(count - i, span)), i);
    for (size_t row = 0; row < map->row_count; row++) {
        text_add(text, "\n<tr><th class=name>");
        add_name(text, map->rows[row]);
        if (map->numbers_rows)
            text_format(text, " <span class=index>%zu</span>", row);
        for (size_t i = 0; i < count; i += span)
            add_cell(page, map, row, i, span);
    }
    text_add(text, "</table></div>");
    add_legend(page, map);
    text_add(text, "</section>\n");
}

static void add_distances(const Page *page) {
    const Check *check = page->check;
    size_t count = check->sources.count;
    HeatMap map = heat_map_new(page, count);
    map.numbers_rows = true;
    for (size_t a = 0; a < count; a++) {
        map.rows[a] = short_label(page, a);
        for (size_t b = 0; b < count; b++)
            map.shares[a * count + b] = a == b ? -1 : share_of(check_distance(check, a, b), check->norm);
    }
    add_heading(page, "Distances between sources",
                "Along a run they grow away from the diagonal. A source that does not belong is a dark cross.");
    add_heat_map(page, &map);
}

static void add_layers(const Page *page, bool from_previous) {
    const Check *check = page->check;
    size_t count = check->sources.count;
    HeatMap map = heat_map_new(page, check->layers.count);
    for (size_t row = 0; row < check->layers.count; row++) {
        const CheckedLayer *layer = &check->layers.items[row];
        map.rows[row] = layer->name;
        for (size_t i = 0; i < count; i++)
            map.shares[row * count + i] = !from_previous ? share_of(layer->from_average[i], layer->norm)
                                          : i            ? share_of(layer->from_previous[i], layer->norm)
                                                         : -1;
    }
    add_heading(page, from_previous ? "Layers: change since the previous source" : "Layers: distance from the average",
                "One column for each source, in percent of the layer's norm.");
    add_heat_map(page, &map);
}

static void add_tensors(const Page *page) {
    const Check *check = page->check;
    Text *text = page->text;
    add_heading(page, "Tensors that differ most",
                "Spread is the sources' root mean square distance from the average, in percent of the tensor's norm.");
    text_add(text, "<div class=scroll><table class=list><tr><th>Tensor<th colspan=2>Spread<th>Farthest source\n");
    for (size_t i = 0; i < min_u64(check->tensors.count, LISTED_TENSORS); i++) {
        const CheckedTensor *tensor = &check->tensors.items[i];
        text_add(text, "<tr><td class=name>");
        add_name(text, tensor->id);
        add_bar(page, tensor->spread, check->tensors.items[0].spread);
        text_add(text, "<td class=name>");
        add_name(text, short_label(page, tensor->farthest));
        text_add(text, "\n");
    }
    text_add(text, "</table></div></section>\n");
}

static void add_header(const Page *page) {
    const Check *check = page->check;
    Text *text = page->text;
    size_t count = check->sources.count, faults = 0;
    FOR_EACH (source, check->sources)
        faults += source->verdict != VERDICT_SOUND;
    text_format(text, "<header><p class=note>avgfs check &middot; %zu tensor%s &middot; %s read", check->tensor_count,
                check->tensor_count == 1 ? "" : "s", size_to_string(text->arena, check->source_bytes));
    if (page->shared_folder) {
        text_add(text, " from ");
        add_name(text, arena_substring(text->arena, check->sources.items[0].label, page->shared_folder));
    }
    if (faults)
        text_format(text, "</p><h1>%zu of %zu sources need%s a look</h1>", faults, count, faults == 1 ? "s" : "");
    else
        text_format(text, "</p><h1>%zu source%s checked</h1>", count, count == 1 ? "" : "s");
    add_findings(page);
    text_add(text, "</header>\n");
}

void check_add_html(const Check *check, Text *text) {
    Page page = {check, text, measure_shared_folder(check)};
    size_t count = check->sources.count;
    text_format(text,
                CHECK_HTML_START
                "\n<html lang=en><meta charset=utf-8><title>avgfs check</title>\n"
                "<meta name=viewport content=\"width=device-width, initial-scale=1\">\n"
                "<meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
                "<style>\n%s</style>\n<body>\n",
                report_stylesheet);
    add_header(&page);
    text_format(text, "<main%s>\n", count <= 2 * COLUMNS_WITH_FIGURES ? " class=columns" : "");
    add_sources(&page);
    if (count > 1 && count <= CHECK_ALL_PAIRS)
        add_distances(&page);
    if (count > 1) {
        add_layers(&page, false);
        add_layers(&page, true);
    }
    if (check->tensors.count)
        add_tensors(&page);
    text_add(text, "</main>\n");
}
