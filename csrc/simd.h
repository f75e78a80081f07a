// Vectors of the instruction set's own width, through the vector extensions of GCC and Clang.
#pragma once

#include <cstdint>
#include <cstring>
#include <iterator>
#include <limits>
#include <type_traits>
#include <utility>
#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define PUKAN_INLINE inline __attribute__((always_inline))
#define PUKAN_UNROLL _Pragma("GCC unroll 16")

namespace pukan {

using Index = std::int64_t;

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T, int Bytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Bytes)));
};
template <class T, int Bytes = kVectorBytes>
using Vec = typename VectorOf<T, Bytes>::Type;
template <class T>
constexpr Index kLanes = kVectorBytes / sizeof(T);

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Calls body with `value`, which lies in Low..High, as a compile-time constant.
template <int Low, int High, class Body>
PUKAN_INLINE void with_constant(Index value, Body&& body) {
  if constexpr (Low < High) {
    if (value > Low) return with_constant<Low + 1, High>(value, body);
  }
  body(std::integral_constant<int, Low>());
}

// Calls body(first, count) over `size` things, with counts as compile-time constants: Most, and then 4, 2 and 1.
template <int Most, class Body>
PUKAN_INLINE void for_blocks(Index size, Body&& body, Index first = 0) {
  for (; first + Most <= size; first += Most) body(first, std::integral_constant<int, Most>());
  if constexpr (Most > 1) for_blocks<(Most > 4 ? 4 : Most / 2)>(size, body, first);
}

template <class T, int Bytes = kVectorBytes>
PUKAN_INLINE Vec<T, Bytes> load(const T* from) {
  typedef Vec<T, Bytes> Unaligned __attribute__((aligned(sizeof(T))));
  return *reinterpret_cast<const Unaligned*>(from);
}

template <class T, int Bytes = kVectorBytes>
PUKAN_INLINE void store(T* to, Vec<T, Bytes> value) {
  typedef Vec<T, Bytes> Unaligned __attribute__((aligned(sizeof(T))));
  *reinterpret_cast<Unaligned*>(to) = value;
}

template <class T>
PUKAN_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

// These two keep NaN.
template <class T>
PUKAN_INLINE Vec<T> at_least(Vec<T> x, T low) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm256_max_ps(splat(low), x);  // GCC would compare and blend
#endif
  return low > x ? splat(low) : x;
}

template <class T>
PUKAN_INLINE Vec<T> clamp(Vec<T> x, T low, T high) {
  x = at_least(x, low);
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm256_min_ps(splat(high), x);
#endif
  return high < x ? splat(high) : x;
}

// Adds a vector's halves until it is `To` bytes long.
template <class T, int Bytes, int To>
PUKAN_INLINE Vec<T, To> folded(Vec<T, Bytes> x) {
  if constexpr (Bytes == To) {
    return x;
  } else {
    Vec<T, Bytes / 2> halves[2];
    std::memcpy(halves, &x, Bytes);
    return folded<T, Bytes / 2, To>(halves[0] + halves[1]);
  }
}

template <class T>
PUKAN_INLINE T sum_lanes(Vec<T> x) {
  const auto pair = folded<T, kVectorBytes, 2 * sizeof(T)>(x);
  return pair[0] + pair[1];
}

// Lane k is lane pick(k) of a and b side by side. Compilers make this one shuffle.
template <class Vector, class Pick, int... Lanes>
PUKAN_INLINE Vector shuffled(Vector a, Vector b, Pick pick, std::integer_sequence<int, Lanes...>) {
  constexpr int kCount = sizeof...(Lanes);
  return Vector{(pick(Lanes) < kCount ? a : b)[pick(Lanes) % kCount]...};
}

// Each of four vectors' sum, at half the cost of four `sum_lanes`.
template <class T, int Bytes = kVectorBytes>
PUKAN_INLINE Vec<T, 4 * sizeof(T)> sum_lanes_of_four(const Vec<T, Bytes> (&x)[4]) {
  constexpr int kCount = Bytes / sizeof(T);
  const auto add_neighbours = [](auto a, auto b) __attribute__((always_inline)) {  // within each four lanes
    constexpr auto kAll = std::make_integer_sequence<int, kCount>();
    const auto even = [](int k) { return k / 4 * 4 + k % 2 * 2 + k / 2 % 2 * kCount; };
    return shuffled(a, b, even, kAll) + shuffled(a, b, [even](int k) { return even(k) + 1; }, kAll);
  };
  return folded<T, Bytes, 4 * sizeof(T)>(add_neighbours(add_neighbours(x[0], x[1]), add_neighbours(x[2], x[3])));
}

template <class T>
PUKAN_INLINE void store_integers(std::int32_t* to, Vec<T> whole) {
  constexpr int kBytes = 4 * kLanes<T>;
  store<std::int32_t, kBytes>(to, __builtin_convertvector(whole, Vec<std::int32_t, kBytes>));
}

// Adding this rounds a value of at most a third its size to an integer, held in the low mantissa bits.
template <class T>
constexpr T kRounder = T(1.5) / std::numeric_limits<T>::epsilon();

template <class T>
PUKAN_INLINE Vec<T> nearest(Vec<T> x) {
  return (x + kRounder<T>)-kRounder<T>;
}

template <class T>
PUKAN_INLINE Vec<T> floor(Vec<T> x) {
  const Vec<T> n = nearest<T>(x);
  return n > x ? n - T(1) : n;
}

// Chebyshev fits of 2^f on [-1/2, 1/2] that are exact at 0, highest power first.
// They add a relative error of 5e-9 and 9e-18 to the rounding.
template <class T>
constexpr T kExp2[] = {1.54531629e-4, 1.33908634e-3, 9.61808256e-3, 5.55035711e-2, 0.240226508, 0.693147188, 1};
template <>
constexpr double kExp2<double>[] = {4.4549605981865184e-10, 7.0725859492692237e-9, 1.0178062445845774e-7,
                                    1.321544258792169e-6,   1.5252733829836118e-5, 1.540353044173605e-4,
                                    1.3333558146416935e-3,  9.6181291076068885e-3, 5.5504108664821594e-2,
                                    0.24022650695910098,    0.69314718055994531,   1};

// z as its nearest integer, in a form of its own, and the rest.
template <class T>
struct SplitExponent {
  static constexpr T kBias = std::numeric_limits<T>::max_exponent - 1;
  Vec<T> biased, rest;

  PUKAN_INLINE void set(Vec<T> z) {
    z = at_least(z, -kBias);
    biased = z + (kRounder<T> + kBias), rest = z - (biased - (kRounder<T> + kBias));
  }
  PUKAN_INLINE Vec<T> times_power(Vec<T> x) const {
    using Bits = Vec<std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>>;
    return x * Vec<T>(Bits(biased) << (std::numeric_limits<T>::digits - 1));
  }
};

#if defined(__AVX512F__)
template <>
struct SplitExponent<float> {  // in three instructions for seven
  Vec<float> whole, rest;

  PUKAN_INLINE void set(Vec<float> z) { rest = _mm512_maskz_reduce_ps(0xFFFF, z, 0), whole = z - rest; }
  PUKAN_INLINE Vec<float> times_power(Vec<float> x) const { return _mm512_maskz_scalef_ps(0xFFFF, x, whole); }
};
#endif

// z = 2^z, for z < 100; 0 where that is subnormal, and NaN for NaN. The N chains are interleaved to hide their latency.
template <class T, int N>
PUKAN_INLINE void exp2(Vec<T> (&z)[N]) {
  SplitExponent<T> split[N];
  PUKAN_UNROLL for (int k = 0; k < N; ++k) split[k].set(z[k]), z[k] = splat(kExp2<T>[0]);
  constexpr int kTerms = std::size(kExp2<T>);
  PUKAN_UNROLL for (int power = 1; power < kTerms; ++power) {
    PUKAN_UNROLL for (int k = 0; k < N; ++k) z[k] = z[k] * split[k].rest + kExp2<T>[power];
  }
  PUKAN_UNROLL for (int k = 0; k < N; ++k) z[k] = split[k].times_power(z[k]);
}

// Chebyshev fits of sin(2πr) / r as a polynomial in r², for |r| <= 1/4, highest power first.
// They add an error of 7e-9 and 4e-19 to the rounding.
template <class T>
constexpr T kSine[] = {39.7598271, -76.5811726, 81.6024764, -41.3416806, 6.28318528};
template <>
constexpr double kSine<double>[] = {0.10089695501646811, -0.71773379214134533, 3.8199280942271642,
                                    -15.0946416761179,   42.058693925428682,   -76.705859752824919,
                                    81.605249276073615,  -41.341702240399757,  6.2831853071795865};

// z = sin(2πz). It stays within ±1 for any finite argument, and is NaN for others. The N chains are interleaved.
template <class T, int N>
PUKAN_INLINE void sine_of_turns(Vec<T> (&z)[N]) {
  Vec<T> square[N], sum[N];
  PUKAN_UNROLL for (int k = 0; k < N; ++k) {
    const Vec<T> r = clamp<T>(z[k] - nearest<T>(z[k]), -0.5, 0.5);
    z[k] = 2 * clamp<T>(r, -0.25, 0.25) - r;  // mirrored at the crest
    square[k] = z[k] * z[k], sum[k] = splat(kSine<T>[0]);
  }
  constexpr int kTerms = std::size(kSine<T>);
  PUKAN_UNROLL for (int power = 1; power < kTerms; ++power) {
    PUKAN_UNROLL for (int k = 0; k < N; ++k) sum[k] = sum[k] * square[k] + kSine<T>[power];
  }
  PUKAN_UNROLL for (int k = 0; k < N; ++k) z[k] *= sum[k];
}

// Flushes subnormals to zero in this thread while it lives. The features' tails are full of them, and x86 takes a
// microcode assist for each.
class FlushSubnormals {
#if defined(__x86_64__)
 public:
  FlushSubnormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#endif
};

}  // namespace pukan
