#ifdef __x86_64__
#include <immintrin.h>

#define KERNELS tow_avx2_kernels
#define NAME "avx2"
#define WIDTH 32
#define TARGET __attribute__((target("avx2,f16c")))
#define F16 __m128i
#define FROM_F16(h) ((f32)_mm256_cvtph_ps(h))
#define TO_F16(f) _mm256_cvtps_ph((__m256)(f), _MM_FROUND_TO_NEAREST_INT)

#include "collective/kernel/vectors.h"
#endif
