// The plain layer's polynomials for outputs that fit in a few vectors, where sorting the rows would cost more than it
// saves. Each row reads its own cell's: a table is (cells, powers, padded outputs), highest power first.
#pragma once

#include "strips.h"

namespace pukan {

// Where a tile's rows stand on one input. A row whose key is not among the `used` cells is left out.
template <class T>
struct Located {
  Index count;
  const std::int32_t* keys;
  const T* u;  // from the middle of the cell, in spacings
  Range used;
};

template <class T, class S, int Powers>
struct CellTable {
  using Vector = typename S::Vector;
  static constexpr int kLanesUsed = S::kBytes / sizeof(T), kWidth = S::kVectors * kLanesUsed;
  // With four outputs, a vector holds two powers, and the steps go by u².
  static constexpr bool kIsPaired = kWidth == 4 && kLanes<T> > 4;
  static constexpr int kSteps = kIsPaired ? Powers / 2 : Powers, kStep = Powers * kWidth / kSteps;
  static constexpr int kStepLanes = kStep / S::kVectors, kStepBytes = kStepLanes * sizeof(T);
  T* data;

  // The j-th vector of outputs.
  PUKAN_INLINE Vector at(Index cell, T u, int j) const {
    const T *polynomial = data + cell * Powers * kWidth + j * kStepLanes, base = kIsPaired ? u * u : u;
    auto sum = load<T, kStepBytes>(polynomial);
    PUKAN_UNROLL for (int k = 1; k < kSteps; ++k) sum = sum * base + load<T, kStepBytes>(polynomial + k * kStep);
    Vector parts[1 + kIsPaired];
    std::memcpy(parts, &sum, kStepBytes);
    return kIsPaired ? parts[0] * u + parts[kIsPaired] : parts[0];
  }

  // y += each row's polynomial.
  void add_values(const Located<T> rows, const Matrix<T> y) const {
    for (Index r = 0; r < rows.count; ++r) {
      if (rows.keys[r] >= rows.used.end) continue;
      Vector values[S::kVectors];
      PUKAN_UNROLL for (int j = 0; j < S::kVectors; ++j) values[j] = at(rows.keys[r], rows.u[r], j);
      PUKAN_UNROLL for (int j = 0; j < S::kVectors; ++j) S{}.add(y[r], j, values[j]);
    }
  }

  // dx = gain * each row's polynomial · v.
  void set_dots(const Located<T> rows, const Matrix<const T> v, T gain, T* dx) const {
    for (Index first = 0; first < rows.count; first += 4) {
      Vector products[4] = {};
      PUKAN_UNROLL for (int own = 0; own < 4; ++own) {
        const Index r = first + own;
        if (rows.keys[r] >= rows.used.end) continue;
        PUKAN_UNROLL for (int j = 0; j < S::kVectors; ++j) {
          const Vector product = at(rows.keys[r], rows.u[r], j) * S{}.at(v[r], j);
          products[own] = j ? products[own] + product : product;
        }
      }
      store<T, 4 * sizeof(T)>(dx + first, gain * sum_lanes_of_four<T, S::kBytes>(products));
    }
  }

  // The transpose of `add_values`. It may read one more row of v.
  void add_moments(const Located<T> rows, const Matrix<const T> v) const {
    for (Index r = 0; r < rows.count; ++r) {
      if (rows.keys[r] >= rows.used.end) continue;
      T* const moments = data + Index(rows.keys[r]) * Powers * kWidth;
      const T u = rows.u[r], base = kIsPaired ? u * u : u;
      Vec<T, kStepBytes> terms[S::kVectors];
      PUKAN_UNROLL for (int j = 0; j < S::kVectors; ++j) terms[j] = load<T, kStepBytes>(v[r] + j * kStepLanes);
      if constexpr (kIsPaired) {  // v u and v, side by side
        const auto halves = [](int lane) { return lane < kWidth ? lane : lane - kWidth + kStep; };
        terms[0] = shuffled(terms[0] * u, terms[0], halves, std::make_integer_sequence<int, kStep>());
      }
      PUKAN_UNROLL for (int k = kSteps - 1; k >= 0; --k) {
        PUKAN_UNROLL for (int j = 0; j < S::kVectors; ++j) {
          T* const to = moments + k * kStep + j * kStepLanes;
          store<T, kStepBytes>(to, load<T, kStepBytes>(to) + terms[j]);
          terms[j] *= base;
        }
      }
    }
  }
};

constexpr int kMostCellVectors = 4;

// Calls body with the `CellTable` at `data`.
template <class T, class Body>
void with_cell_table(T* data, Index powers, Index width, Body body) {
  if constexpr (sizeof(T) == 4) {  // no other dtype has pieces
    for_strips<T, kMostCellVectors>(width, [&](auto strip) {
      with_constant<2, 6>(powers / 2, [&](auto half) { body(CellTable<T, decltype(strip), 2 * half>{data}); });
    });
  }
}

}  // namespace pukan
