/* Where the symbolic links under a folder lead. */
#pragma once

#include <stdbool.h>

/* Whether a link at any depth of the folder leads to target or into it. Links to folders are followed. target has no
 * links in it. Also true where a folder cannot be searched for want of resources. */
bool links_lead_into(const char *folder, const char *target);
