// The band route's matrix products. Lanes run along a strip of outputs, and rows are picked from a list.
#pragma once

#include "matrix.h"

namespace pukan {

template <class T, int Lanes, int Vectors>
struct Strip {
  static constexpr int kBytes = Lanes * sizeof(T), kVectors = Vectors;
  static constexpr int kRows = Vectors == 1 ? 8 : 4;  // at a time, enough to hide the latency of a multiply-add
  using Vector = Vec<T, kBytes>;
  Index column;

  PUKAN_INLINE Vector at(const T* row, int vector) const { return load<T, kBytes>(row + column + vector * Lanes); }
  PUKAN_INLINE void set(T* row, int vector, Vector value) const {
    store<T, kBytes>(row + column + vector * Lanes, value);
  }
  PUKAN_INLINE void add(T* row, int vector, Vector value) const { set(row, vector, at(row, vector) + value); }
};

template <class T>
constexpr int kStripLanes = std::max<int>(4, kLanes<T>);

// Few outputs get short vectors, which keeps the packed weight small.
template <class T>
Index padded_outputs(Index outputs) {
  return round_up(outputs, outputs <= 4 ? 4 : outputs <= 8 ? std::min(8, kStripLanes<T>) : kStripLanes<T>);
}

// Calls body with strips of up to MostVectors that cover `width` padded outputs.
template <class T, int MostVectors, class Body>
PUKAN_INLINE void for_strips(Index width, Body&& body) {
  constexpr int kFull = kStripLanes<T>;
  if constexpr (kFull > 4) {
    if (width == 4) return body(Strip<T, 4, 1>{0});
  }
  if constexpr (kFull > 8) {
    if (width == 8) return body(Strip<T, 8, 1>{0});
  }
  for (Index column = 0; column < width; column += MostVectors * kFull) {
    with_constant<1, MostVectors>((width - column) / kFull,
                                  [&](auto vectors) { body(Strip<T, kFull, vectors>{column}); });
  }
}

// `for_sums` may go this many rows past the end, and ignore what they give.
constexpr Index kOverrun = 8;

// The sums over k of factors[k][r] * table[k], for r below `count`. Calls use(strip, r, rows, sums) with several rows'
// at a time, of which the first `rows` are real.
template <class T, class Use>
PUKAN_INLINE void for_sums(Matrix<const T> factors, Matrix<const T> table, Index depth, Index count, Index width,
                           Use use) {
  for_strips<T, kRegisters / 8>(width, [=](const auto strip) {
    using S = decltype(strip);
    constexpr int kRows = S::kRows;
    for (Index first = 0; first < count; first += kRows) {
      typename S::Vector sums[kRows][S::kVectors] = {};
      for (Index k = 0; k < depth; ++k) {
        PUKAN_UNROLL for (int r = 0; r < kRows; ++r) {
          PUKAN_UNROLL for (int j = 0; j < S::kVectors; ++j) sums[r][j] +=
              factors[k][first + r] * strip.at(table[k], j);
        }
      }
      use(strip, first, count - first, sums);
    }
  });
}

// The transpose: table[k] = the sum over r of factors[k][r] * value(strip, r, vector), or += if `add`.
template <class T, class Value>
PUKAN_INLINE void sum_rows(Matrix<const T> factors, Matrix<T> table, Index depth, Index count, Index width, bool add,
                           Value value) {
  for_strips<T, 2>(width, [=](const auto strip) {
    using S = decltype(strip);
    for_blocks<(S::kVectors * 16 > kRegisters ? 4 : 8)>(
        depth, [&](Index first, auto height) __attribute__((always_inline)) {
          constexpr int kHeight = height;
          typename S::Vector sums[kHeight][S::kVectors] = {};
          for (Index r = 0; r < count; ++r) {
            PUKAN_UNROLL for (int j = 0; j < S::kVectors; ++j) {
              const auto right = value(strip, r, j);
              PUKAN_UNROLL for (int k = 0; k < kHeight; ++k) sums[k][j] += factors[first + k][r] * right;
            }
          }
          PUKAN_UNROLL for (int k = 0; k < kHeight; ++k) {
            PUKAN_UNROLL for (int j = 0; j < S::kVectors; ++j) {
              strip.set(table[first + k], j, add ? strip.at(table[first + k], j) + sums[k][j] : sums[k][j]);
            }
          }
        });
  });
}

}  // namespace pukan
