#ifdef __x86_64__
#include <immintrin.h>

#define KERNELS tow_avx512_kernels
#define NAME "avx512"
#define WIDTH 64
#define TARGET __attribute__((target("avx512bw,avx512dq")))
#define F16 __m256i
#define FROM_F16(h) ((f32)_mm512_cvtph_ps(h))
#define TO_F16(f) _mm512_cvtps_ph((__m512)(f), _MM_FROUND_TO_NEAREST_INT)

#include "collective/kernel/vectors.h"
#endif
