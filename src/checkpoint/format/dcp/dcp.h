/* torch.distributed.checkpoint: a pickle, .metadata, that says where in the *.distcp files each record lies. A record
 * is what torch.save makes of one chunk of a tensor, or of some other object. */
#pragma once

#include "checkpoint/format/format.h"

extern const Format dcp_format;
