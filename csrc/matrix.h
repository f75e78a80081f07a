// Matrix views, copies and the dense product.
#pragma once

#include <algorithm>

#include "simd.h"

namespace pukan {

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
  // Calls body with consecutive pieces of at most `step`.
  template <class Body>
  void split(Index step, Body&& body) const {
    for (Index at = begin; at < end; at += step) body(Range{at, std::min(at + step, end)});
  }
};

template <class T>
struct Matrix {
  T* data;
  Index pitch;
  T* operator[](Index row) const { return data + row * pitch; }
  Matrix from(Index row, Index column) const { return {data + row * pitch + column, pitch}; }
  operator Matrix<const T>() const { return {data, pitch}; }
};

// A caller's tensor, whose columns need not be adjacent.
template <class T>
struct Strided {
  const T* data;
  Index pitch, step;
  Strided(const T* data, Index pitch, Index step = 1) : data(data), pitch(pitch), step(step) {}
  Strided(Matrix<T> matrix) : Strided(matrix.data, matrix.pitch) {}
  Strided(Matrix<const T> matrix) : Strided(matrix.data, matrix.pitch) {}
  T at(Index row, Index column) const { return data[row * pitch + column * step]; }
  Strided from(Index row, Index column) const { return {data + row * pitch + column * step, pitch, step}; }
};

// to = from, with the widest vectors that fit in a row. The last one may overlap the one before.
template <class T, int Bytes = kVectorBytes>
void copy(Strided<T> from, Matrix<T> to, Index rows, Index columns) {
  constexpr Index kCount = Bytes / sizeof(T);
  if constexpr (kCount > 1) {
    if (columns < kCount || from.step > 1) return copy<T, Bytes / 2>(from, to, rows, columns);
  }
  for (Index r = 0; r < rows; ++r) {
    for (Index next = 0; next < columns; next += kCount) {
      const Index c = std::min(next, columns - kCount);
      const T* source = from.from(r, c).data;
      store<T, Bytes>(to[r] + c, from.step ? load<T, Bytes>(source) : *source - Vec<T, Bytes>{});
    }
  }
}

// to[c][r] = from[r][c], or += if Add.
template <bool Add = false, class T>
void transpose(Strided<T> from, Matrix<T> to, Index rows, Index columns) {
  constexpr int kBytes = 4 * sizeof(T);
  using Four = Vec<T, kBytes>;
  const Index whole_rows = from.step == 1 ? rows & ~3 : 0, whole_columns = columns & ~3;
  const auto square = [&](Index r, Index c) __attribute__((always_inline)) {
    Four block[4];
    PUKAN_UNROLL for (int k = 0; k < 4; ++k) block[k] = load<T, kBytes>(from.data + (r + k) * from.pitch + c);
    PUKAN_UNROLL for (int pass = 0; pass < 2; ++pass) {  // interleaving twice transposes
      const Four p = block[0], q = block[1], u = block[2], w = block[3];
      block[0] = Four{p[0], u[0], p[1], u[1]}, block[1] = Four{p[2], u[2], p[3], u[3]};
      block[2] = Four{q[0], w[0], q[1], w[1]}, block[3] = Four{q[2], w[2], q[3], w[3]};
    }
    PUKAN_UNROLL for (int k = 0; k < 4; ++k) {
      store<T, kBytes>(to[c + k] + r, Add ? block[k] + load<T, kBytes>(to[c + k] + r) : block[k]);
    }
  };
  // Stream along the side with the longer rows: that is the one in main memory.
  if (to.pitch > from.pitch) {
    for (Index c = 0; c < whole_columns; c += 4) {
      for (Index r = 0; r < whole_rows; r += 4) square(r, c);
    }
  } else {
    for (Index band = 0; band < whole_rows; band += 16) {  // fills a cache line of `to` before moving on
      for (Index c = 0; c < whole_columns; c += 4) {
        for (Index r = band; r < std::min(band + 16, whole_rows); r += 4) square(r, c);
      }
    }
  }
  for (Index c = whole_rows < rows ? 0 : whole_columns; c < columns; ++c) {
    for (Index r = c < whole_columns ? whole_rows : 0; r < rows; ++r) {
      to[c][r] = Add ? to[c][r] + from.at(r, c) : from.at(r, c);
    }
  }
}

// Rows x Vectors of the product, held in registers.
template <int Rows, int Vectors, class T>
void multiply_block(Matrix<const T> a, Matrix<const T> b, Matrix<T> c, Index depth, bool add) {
  Vec<T> sum[Rows][Vectors] = {};
#pragma GCC unroll 4  // the loop's own instructions count when two threads share a core
  for (Index k = 0; k < depth; ++k) {
    Vec<T> right[Vectors];
    PUKAN_UNROLL for (int v = 0; v < Vectors; ++v) right[v] = load(b[k] + v * kLanes<T>);
    PUKAN_UNROLL for (int r = 0; r < Rows; ++r) {
      PUKAN_UNROLL for (int v = 0; v < Vectors; ++v) sum[r][v] += a[r][k] * right[v];
    }
  }
  PUKAN_UNROLL for (int r = 0; r < Rows; ++r) {
    PUKAN_UNROLL for (int v = 0; v < Vectors; ++v) {
      T* to = c[r] + v * kLanes<T>;
      store(to, add ? sum[r][v] + load(to) : sum[r][v]);
    }
  }
}

// c = a b, or += if `add`. Rows of b and c are padded to whole vectors.
template <class T>
void multiply(Matrix<const T> a, Matrix<const T> b, Matrix<T> c, Index rows, Index columns, Index depth, bool add) {
  constexpr int kWidest = kRegisters / 8;
  constexpr Index kDeepest = 256;  // keeps the panel of b that all rows of a meet close to the core
  for (Index k = 0; k < depth; k += kDeepest) {
    for (Index column = 0; column < columns; column += kWidest * kLanes<T>) {
      with_constant<1, kWidest>(ceil_div(columns - column, kLanes<T>), [&](auto vectors) {
        constexpr int kVectors = vectors;
        for_blocks<(2 * kVectors > kWidest ? 6 : 8)>(rows, [&](Index row, auto height) {
          multiply_block<height, kVectors>(a.from(row, k), b.from(k, column), c.from(row, column),
                                           std::min(kDeepest, depth - k), add || k > 0);
        });
      });
    }
  }
}

// The sum of a * b down one vector of columns.
template <class T>
PUKAN_INLINE Vec<T> column_dots(Matrix<const T> a, Matrix<const T> b, Index rows) {
  Vec<T> even = {}, odd = {};
  for (Index r = 0; r + 1 < rows; r += 2) even += load(a[r]) * load(b[r]), odd += load(a[r + 1]) * load(b[r + 1]);
  return rows % 2 ? even + odd + load(a[rows - 1]) * load(b[rows - 1]) : even + odd;
}

// Rows x Columns dot products, with lanes along the depth.
template <int Rows, int Columns, class T>
void add_dots_block(Matrix<const T> a, Matrix<const T> b, Matrix<T> c, Index depth) {
  Vec<T> sum[Rows][Columns] = {};
  for (Index k = 0; k < depth; k += kLanes<T>) {
    Vec<T> left[Rows];
    PUKAN_UNROLL for (int r = 0; r < Rows; ++r) left[r] = load(a[r] + k);
    PUKAN_UNROLL for (int j = 0; j < Columns; ++j) {
      const Vec<T> right = load(b[j] + k);
      PUKAN_UNROLL for (int r = 0; r < Rows; ++r) sum[r][j] += left[r] * right;
    }
  }
  PUKAN_UNROLL for (int r = 0; r < Rows; ++r) {
    PUKAN_UNROLL for (int j = 0; j < Columns; ++j) c[r][j] += sum_lanes<T>(sum[r][j]);
  }
}

// c += a transpose(b), for a depth of whole vectors.
template <class T>
void add_dots(Matrix<const T> a, Matrix<const T> b, Matrix<T> c, Index rows, Index columns, Index depth) {
  constexpr int kRows = kRegisters == 32 ? 4 : 3;
  for (Index row = 0; row < rows; row += kRows) {
    with_constant<1, kRows>(rows - row, [&](auto height) {
      Index column = 0;
      for (; column + 4 <= columns; column += 4) {
        add_dots_block<height, 4>(a.from(row, 0), b.from(column, 0), c.from(row, column), depth);
      }
      for (; column < columns; ++column) {
        add_dots_block<height, 1>(a.from(row, 0), b.from(column, 0), c.from(row, column), depth);
      }
    });
  }
}

}  // namespace pukan
