// Lets the kernels' AVX-512 code run with AVX2, by giving each intrinsic that they call a plain definition.
#include <immintrin.h>

#include <cmath>

#define __AVX512F__ 1
#define EACH_LANE for (int i = 0; i < 16; i++)

namespace emulated {

using Floats = __m512;
using Integers = __v16si;

inline Floats load(unsigned mask, const float* from) {
    Floats result{};
    EACH_LANE if (mask >> i & 1) result[i] = from[i];
    return result;
}
inline void store(float* to, unsigned mask, Floats value) { EACH_LANE if (mask >> i & 1) to[i] = value[i]; }
inline Floats multiply_add(Floats a, Floats b, Floats c) {
    EACH_LANE c[i] = std::fma(a[i], b[i], c[i]);
    return c;
}
inline Floats root(Floats a) {
    EACH_LANE a[i] = std::sqrt(a[i]);
    return a;
}

}  // namespace emulated

#undef _mm512_setr_epi32
#define _mm512_set1_ps(value) ((value) - emulated::Floats{})
#define _mm512_fmadd_ps emulated::multiply_add
#define _mm512_sqrt_ps emulated::root
#define _mm512_loadu_ps(from) emulated::load(0xFFFF, from)
#define _mm512_maskz_loadu_ps emulated::load
#define _mm512_storeu_ps(to, value) emulated::store(to, 0xFFFF, value)
#define _mm512_mask_storeu_ps emulated::store
#define _mm512_setr_epi32(...) (__m512i) emulated::Integers{__VA_ARGS__}
#define _mm512_set1_epi32(value) (__m512i)(emulated::Integers{} + (value))
#define _mm512_add_epi32(a, b) (__m512i)((emulated::Integers)(a) + (emulated::Integers)(b))
#define _mm512_permutex2var_ps(a, index, b) __builtin_shuffle(a, b, (emulated::Integers)(index))
