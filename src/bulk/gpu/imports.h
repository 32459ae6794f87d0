/* The allocations of a local peer that this side has mapped.
 *
 * Mapping is slow, and programs use their buffers again, so an import is kept after its use. But
 * not for long: what the exporter frees stays allocated while it is mapped.
 *
 * An import is in use while a window holds a reference, or an inbound transfer's `remote` names it.
 */
#ifndef TOW_BULK_GPU_IMPORTS_H
#define TOW_BULK_GPU_IMPORTS_H

#include "core/engine.h"
#include "gpu/gpu.h"

struct tow_gpu_pipeline;

typedef struct tow_imports {
    tow_list all;
    size_t count;
    tow_timer sweep;
    tow_gpu_import
        *asked;   /* The block whose descriptor is on its way, or NULL. It is referenced. */
    bool mapping; /* That descriptor has come, and the GPU thread has it. */
} tow_imports;

void tow_imports_init(struct tow_gpu_pipeline *pipeline);

/* Gives a reference. TOW_PENDING while the GPU thread maps it: ask again. TOW_IMPORT_LATER if other
 * imports must be unmapped first. A block of a virtual mapping has no `data` yet. Later it gets
 * that, or has `failed`. */
tow_status tow_imports_get(struct tow_gpu_pipeline *pipeline, int device,
                           const tow_gpu_export *theirs, tow_gpu_import **import);
void tow_imports_put(struct tow_gpu_pipeline *pipeline, tow_gpu_import *import);

/* The peer is ending: each import is unmapped as soon as it has no reference. */
void tow_imports_end(struct tow_gpu_pipeline *pipeline);

#endif
