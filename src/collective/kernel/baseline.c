/* What every processor of the architecture has: SSE2 on x86-64, NEON on AArch64. */
#define KERNELS tow_baseline_kernels
#define NAME "baseline"
#define WIDTH 16
#define TARGET

#ifdef __aarch64__
#include <arm_neon.h>
#define F16 float16x4_t
#define FROM_F16(h) ((f32)vcvt_f32_f16(h))
#define TO_F16(f) vcvt_f16_f32((float32x4_t)(f))
#endif

#include "collective/kernel/vectors.h"
