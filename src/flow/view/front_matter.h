/* The YAML between two lines of "---" that starts a model card. */
#pragma once

#include "core/base/text.h"

/* Adds the front matter of readme to text, with these among its base_model and tags, and with no absolute path in
 * either. All else in it is kept byte for byte. body is what follows it. */
MUST_USE Error *front_matter_extend(Text *text, const char *readme, Strings base_models, Strings tags,
                                    const char **body);
