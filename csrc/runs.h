// One input's rows, sorted into runs that reach the same centres.
//
// A run's factors are the features of its window. Or, where the plan has `Pieces`, they are the powers of the place in
// a cell between two centres: an edge is a polynomial there, which takes fewer terms and no exponential.
#pragma once

#include <numeric>

#include "cells.h"
#include "tile.h"

namespace pukan {

// Of the centres that a cell's polynomials are made from.
inline Index first_centre(const Plan& plan, Index cell) {
  return std::clamp<Index>(cell - plan.pieces.margin + 1 - plan.pieces.span / 2, 0, plan.centres - plan.pieces.span);
}

template <class T>
struct Run {
  const std::int32_t* rows;  // of the tile
  Index count, first_centre;
  Index cell;               // or -1 for a window
  Index depth, order_step;  // the factors are (depth, count), and the next order's start that much further on
  Matrix<const T> lowest;

  Matrix<const T> factors(Index order) const { return lowest.from(0, order * order_step); }
};

template <class T>
class Runs {
 public:
  explicit Runs(Tile<T>& tile)
      : tile_(tile),
        values_(2, tile.most.rows + kLanes<T>),
        powers_(pieces_.powers, tile.most.rows + kLanes<T> + kOverrun),
        places_(2, tile.most.rows + kOverrun),
        ends_(1, keys_ + 1) {}

  // A row's key is its cell; or past the cells, the first centre of its window. Its value is u, or else x.
  Located<T> locate(Index i) {
    const T *x = tile_.x(i), last = plan_.centres - 1, margin = pieces_.margin, cells = pieces_.cells;
    const Index count = tile_.rows.size(), window = plan_.window;
    T* const values = values_[0];
    std::int32_t* const keys = places_[0];
    const Domain<T> domain = plan_.knots ? Domain<T>() : tile_.domain(i);
    Vec<T> lowest = splat(cells), highest = splat<T>(-1), strays = {};
    for (Index r = 0; r < count; r += kLanes<T>) {
      const Vec<T> at = load(x + r), t = domain.position(at, last);
      const Vec<T> start = cell_of<T>(t, last, margin + 2), cell = start + margin;  // far rows end up past the margin
      const Vec<T> reached = plan_.knots ? lowest_spline(plan_, tile_.knots(i), at) : t - (T(window) / 2 - 1);
      const Vec<T> first = floor<T>(reached > 0 ? clamp<T>(reached, 0, last + 1 - window) : Vec<T>{});  // NaN gets 0
      const auto is_in_cell = (cell >= 0) & (cell < cells);
      const Vec<T> key = is_in_cell ? cell : cells + first;
      store(values + r, is_in_cell ? t - start - T(0.5) : at);
      store_integers<T>(keys + r, key);
      lowest = key < lowest ? key : lowest, highest = (is_in_cell & (key > highest)) ? key : highest;
      strays = is_in_cell ? strays : splat<T>(1);
    }
    Range used{pieces_.cells, 0};
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      used = {std::min<Index>(used.begin, lowest[lane]), std::max<Index>(used.end, highest[lane] + 1)};
    }
    has_strays_ = sum_lanes<T>(strays) > 0;
    return {count, keys, values, used};
  }

  // Calls body(run) for the input that was located last. It may be told to leave out the rows that are in cells.
  template <class Body>
  void for_each(Index i, bool with_cells, Body body) {
    if (!with_cells && !has_strays_) return;
    const Index count = sort(with_cells ? 0 : pieces_.cells);
    const std::int32_t *rows = places_[1], *ends = ends_.data;
    Index key = 0, begin = 0;
    for (; key < pieces_.cells; begin = ends[key++]) {
      if (ends[key] == begin) continue;
      set_powers(values_[1] + begin, ends[key] - begin);
      body(Run<T>{rows + begin, ends[key] - begin, first_centre(plan_, key), key, pieces_.powers, 0, powers_});
    }
    Range{begin, count}.split(tile_.most.evaluated, [&](Range batch) {
      T* const first = values_[0];  // the unsorted values are no longer needed
      for (Index r = batch.begin, own = key; r < batch.end; ++own) {
        for (; r < std::min<Index>(ends[own], batch.end); ++r) first[r - batch.begin] = own - pieces_.cells;
      }
      tile_.evaluate(i, {values_[1] + batch.begin, batch.size(), first}, tile_.psi(0));
      for (Index at = batch.begin; at < batch.end;) {
        while (ends[key] <= at) ++key;
        const Index end = std::min<Index>(ends[key], batch.end), step = tile_.psi(1).data - tile_.psi(0).data;
        body(Run<T>{rows + at, end - at, key - pieces_.cells, -1, plan_.window, step,
                    tile_.psi(0).from(0, at - batch.begin)});
        at = end;
      }
    });
  }

 private:
  // A counting sort of the rows whose key is at least `least`. Returns their number.
  Index sort(std::int32_t least) {
    const Index count = tile_.rows.size();
    T *const values = values_[0], *const sorted = values_[1];
    std::int32_t *const keys = places_[0], *const rows = places_[1], *const ends = ends_.data;
    std::fill_n(ends, keys_ + 1, 0);
    for (Index r = 0; r < count; ++r) {
      if (keys[r] >= least) ++ends[keys[r] + 1];
    }
    std::partial_sum(ends, ends + keys_, ends);  // each key's start, which the next loop moves to its end
    for (Index r = 0; r < count; ++r) {
      if (keys[r] < least) continue;
      const Index to = ends[keys[r]]++;
      rows[to] = r, sorted[to] = values[r];
    }
    const Index total = ends[keys_ - 1];
    store(sorted + total, Vec<T>{});
    std::fill_n(rows + total, kOverrun, 0);
    return total;
  }

  void set_powers(const T* u, Index count) const {
    const Matrix<T> powers = powers_;
    for (Index r = 0, depth = pieces_.powers; r < count; r += kLanes<T>) {
      const Vec<T> base = load(u + r);
      Vec<T> power = splat<T>(1);
      for (Index k = depth - 1; k >= 0; --k, power *= base) store(powers[k] + r, power);  // the largest is added last
    }
  }

  Tile<T>& tile_;
  const Plan& plan_ = tile_.plan;
  const Pieces pieces_ = plan_.pieces;
  const Index keys_ = pieces_.cells + plan_.centres - plan_.window + 1;
  Buffer<T> values_, powers_;           // the values are as they come, and then sorted
  Buffer<std::int32_t> places_, ends_;  // each row's key, and then the sorted rows; by key
  bool has_strays_ = false;             // rows in no cell
};

}  // namespace pukan
