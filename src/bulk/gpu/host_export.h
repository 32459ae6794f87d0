/* Memory from tow_allocate() as the source of a transfer on TOW_IPC. Its export names its file,
 * which the receiver maps and registers with CUDA. The sender needs no driver. */
#ifndef TOW_BULK_GPU_HOST_EXPORT_H
#define TOW_BULK_GPU_HOST_EXPORT_H

#include "gpu/gpu.h"
#include "link/link.h"

/* Like tow_gpu_export_at(), but false for other memory. */
bool tow_host_export_at(const void *address, tow_gpu_export *made);

/* Like tow_gpu_import_open(), but false if the memory cannot be mapped. */
bool tow_host_import_open(tow_link *link, tow_gpu_import *import);
tow_status tow_host_import_poll(tow_gpu_import *import);
void tow_host_import_free(tow_gpu_import *import);

#endif
