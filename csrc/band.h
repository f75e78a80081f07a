// Each row reaches only some centres. Rows that reach the same ones form a run, which meets that part of the weight in
// one small matrix product. Lanes run along the outputs.
#pragma once

#include "runs.h"

namespace pukan {

template <class T>
class BandBlock {
 public:
  // A tall tile makes long runs, but a panel's share of y or v has to stay in the second-level cache.
  static TileSize tile_size(const Plan& plan) {
    const Index per_row = plan.channels * std::max(std::min(plan.outputs, kPanel), plan.outputs / 16);
    const Index inputs = std::min<Index>(plan.term_count > 2 ? 4 : 16, inputs_for(plan, ceil_div(65536, plan.outputs)));
    return {std::clamp<Index>((1 << 17) / per_row, 64, kChunkRows), inputs, 256};
  }

 protected:
  static constexpr Index kPanel = 128;  // outputs

  BandBlock(Tile<T>& tile, bool needs_weight)
      : tile_(tile),
        runs_(tile),
        weight_(needs_weight ? tile.most.inputs * G : 0, O, width_),
        by_row_(plan_.channels * tile.most.rows + 1, O, width_),
        polynomials_(plan_.pieces.powers * (is_unsorted_ ? plan_.pieces.cells : 1), std::min(width_, kPanel),
                     std::min(width_, kPanel)) {}

  Matrix<T> channel(Index index) const { return by_row_.from(index * tile_.most.rows, 0); }

  // Calls unsorted(i, rows, table) for a `CellTable`, where that serves, and body(i, outputs, run) for all other rows.
  template <class Unsorted, class Body>
  void for_rows(Unsorted unsorted, Body body) {
    Range{0, width_}.split(kPanel, [&](Range outputs) {
      for (Index i = 0; i < tile_.inputs.size(); ++i) {
        const Located<T> rows = runs_.locate(i);
        if (is_unsorted_) {
          with_cell_table(polynomials_.data, plan_.pieces.powers, width_,
                          [&](auto table) { unsorted(i, rows, table); });
        }
        runs_.for_each(i, !is_unsorted_, [&](const Run<T>& run) { body(i, outputs, run); });
      }
    });
  }

  // What a run's factors multiply to give the edges' derivative of that order, but for `gain`.
  Matrix<const T> table(Index i, Range outputs, const Run<T>& run, Index order) const {
    if (run.cell < 0) return weight_.from(i * G + run.first_centre, outputs.begin);
    set_polynomials(i, outputs, {run.cell, run.cell + 1}, order);
    return polynomials_;
  }

  Matrix<T> polynomials(Index cell) const {
    return is_unsorted_ ? Matrix<T>{polynomials_.data, width_}.from(cell * plan_.pieces.powers, 0)
                        : Matrix<T>(polynomials_);
  }

  void set_polynomials(Index i, Range outputs, Range cells, Index order) const {
    for (Index cell = cells.begin; cell < cells.end; ++cell) {
      const Matrix<T> weight = weight_.from(i * G + first_centre(plan_, cell), outputs.begin);
      apply(fit(plan_.pieces.by_power, order, cell, plan_.pieces.span), plan_.pieces.powers, weight, polynomials(cell),
            outputs, false);
    }
  }

  // One cell's, from either of the layouts in `Pieces`.
  Matrix<const T> fit(const void* fits, Index order, Index cell, Index columns) const {
    const Index size = plan_.pieces.powers * plan_.pieces.span;
    return {static_cast<const T*>(fits) + (order * plan_.pieces.cells + cell) * size, columns};
  }

  // to = fit × from, or += if `add`, for a fit of that many rows.
  static void apply(Matrix<const T> fit, Index rows, Matrix<const T> from, Matrix<T> to, Range outputs, bool add) {
    sum_rows<T>(fit, to, rows, fit.pitch, outputs.size(), add,
                [from](auto strip, Index r, int j) { return strip.at(from[r], j); });
  }

  // A polynomial's derivatives are in spacings, and a window's already in x.
  T gain(Index i, bool is_polynomial, Index order) const {
    T power = 1;
    for (Index n = 0; is_polynomial && n < order; ++n) power *= (G - 1) / tile_.domain(i).width;
    return power;
  }

  Tile<T>& tile_;
  const Plan& plan_ = tile_.plan;
  const Index G = plan_.centres, O = plan_.outputs, width_ = padded_outputs<T>(O);
  const Range orders_ = term_orders(plan_);
  const bool is_unsorted_ = plan_.unsorted;
  Runs<T> runs_;
  Buffer<T> weight_, by_row_, polynomials_;  // as `pack_weight` lays it out; y or v; one cell's, or their gradients
};

template <class T>
class BandForward : public BandBlock<T> {
  using Block = BandBlock<T>;
  using Block::tile_, Block::plan_, Block::orders_, Block::channel;

 public:
  explicit BandForward(Tile<T>& tile) : Block(tile, true) {}

  void add_block(bool first) {
    if (first) std::fill(channel(0).data, channel(plan_.channels).data, T(0));
    pack_weight(plan_, tile_.tensors, tile_.inputs, this->weight_);
    const auto unsorted = [&](Index i, Located<T> rows, auto table) {
      this->set_polynomials(i, {0, this->width_}, rows.used, 0);
      table.add_values(rows, channel(0));
    };
    this->for_rows(unsorted, [&](Index i, Range outputs, const Run<T>& run) {
      for (Index order = orders_.begin; order < orders_.end; ++order) add_edges(i, outputs, run, order);
    });
  }

  void store_channel(Index index, Matrix<T> to) const { copy<T>(channel(index), to, tile_.rows.size(), plan_.outputs); }

 private:
  void add_edges(Index i, Range outputs, const Run<T>& run, Index order) const {
    const auto for_edges = [&, table = this->table(i, outputs, run, order)](auto use) {
      for_sums<T>(run.factors(order), table, run.depth, run.count, outputs.size(), use);
    };
    const auto add = [rows = run.rows](Matrix<T> y, auto factor, auto strip, Index first, Index count,
                                       const auto& edges) __attribute__((always_inline)) {
      PUKAN_UNROLL for (int r = 0; r < strip.kRows; ++r) {
        if (r >= count) break;
        const Index row = rows[first + r];
        PUKAN_UNROLL for (int j = 0; j < strip.kVectors; ++j) strip.add(y[row], j, factor(row) * edges[r][j]);
      }
    };
    if (!tile_.tensors.s) {
      return for_edges([add, y = channel(0).from(0, outputs.begin)](const auto&... sums)
                           __attribute__((always_inline)) { add(y, [](Index) { return T(1); }, sums...); });
    }
    for_edges([&, gain = this->gain(i, run.cell >= 0, order)](const auto&... sums) __attribute__((always_inline)) {
      for (Index t = 0; t < plan_.term_count; ++t) {
        if (plan_.terms[t].order != order) continue;
        const auto factor = [gain, s = tile_.s(t, i)](Index row) { return gain * s[row]; };
        add(channel(plan_.terms[t].channel).from(0, outputs.begin), factor, sums...);
      }
    });
  }
};

template <class T>
class BandGradients : public BandBlock<T> {
  using Block = BandBlock<T>;
  using Block::tile_, Block::plan_, Block::G, Block::O, Block::orders_, Block::weight_, Block::channel;

 public:
  // A cell's rows are summed one by one, so with few cells a shorter tile keeps the rounding error down.
  static TileSize tile_size(const Plan& plan) {
    TileSize size = Block::tile_size(plan);
    size.rows = std::min(size.rows, 128 * plan.centres);
    return size;
  }

  explicit BandGradients(Tile<T>& tile)
      : Block(tile, tile.tensors.dx || tile.tensors.ds),
        dweight_(tile.tensors.dweight ? tile.most.inputs * G : 0, O, this->width_) {}

  void begin_block() {
    if (weight_.data) pack_weight(plan_, tile_.tensors, tile_.inputs, weight_);
    if (dweight_.data) std::fill(dweight_[0], dweight_[tile_.inputs.size() * G], T(0));
  }

  void add_tile() {
    for (Index c = 0; v_from_ != tile_.rows.begin && c < plan_.channels; ++c) {
      copy(tile_.v(c), channel(c), tile_.rows.size(), O);
    }
    v_from_ = tile_.rows.begin;
    tile_.zero_input_grads();
    const bool for_x = tile_.tensors.dx, for_s = tile_.tensors.ds;
    const Range needed{orders_.begin + (for_s ? 0 : 1), orders_.end + (for_x ? 1 : 0)};  // dx is one order up
    const auto unsorted = [&, all = Range{0, this->width_}](Index i, Located<T> rows, auto table) {
      if (for_x) {
        this->set_polynomials(i, all, rows.used, 1);
        table.set_dots(rows, channel(0), this->gain(i, true, 1), tile_.dx(i));
      }
      if (!dweight_.data || rows.used.size() <= 0) return;
      std::fill(this->polynomials(rows.used.begin).data, this->polynomials(rows.used.end).data, T(0));
      table.add_moments(rows, channel(0));
      add_from_moments(i, all, rows.used, 0);
    };
    this->for_rows(unsorted, [&](Index i, Range outputs, const Run<T>& run) {
      for (Index order = needed.begin; weight_.data && order < needed.end; ++order) {
        add_input_grads(i, outputs, run, order);
      }
      for (Index order = orders_.begin; dweight_.data && order < orders_.end; ++order) {
        add_weight_grad(i, outputs, run, order);
      }
    });
  }

  template <bool Add>
  void store_dweight(Matrix<T> to) const {
    transpose<Add, T>(dweight_, to, tile_.inputs.size() * G, O);
  }

 private:
  // The edges at one order serve ds of the terms at that order, and dx of those one below.
  void add_input_grads(Index i, Range outputs, const Run<T>& run, Index order) const {
    const auto for_edges = [&, table = this->table(i, outputs, run, order)](auto use) {
      for_sums<T>(run.factors(order), table, run.depth, run.count, outputs.size(), use);
    };
    const auto add = [rows = run.rows, gain = this->gain(i, run.cell >= 0, order)](
                         Matrix<T> v, const T* s, T* to, auto strip, Index first, Index count,
                         const auto& edges) __attribute__((always_inline)) {
      PUKAN_UNROLL for (int four = 0; four < strip.kRows; four += 4) {
        typename decltype(strip)::Vector products[4];
        PUKAN_UNROLL for (int r = 0; r < 4; ++r) {
          const T* own = v[rows[first + four + r]];
          products[r] = edges[four + r][0] * strip.at(own, 0);
          PUKAN_UNROLL for (int j = 1; j < strip.kVectors; ++j) products[r] += edges[four + r][j] * strip.at(own, j);
        }
        const auto dots = gain * sum_lanes_of_four<T, strip.kBytes>(products);
        PUKAN_UNROLL for (int r = 0; r < 4; ++r) {
          if (four + r >= count) return;
          const Index row = rows[first + four + r];
          to[row] += s ? s[row] * dots[r] : dots[r];
        }
      }
    };
    if (!tile_.tensors.s) {
      return for_edges([add, v = channel(0).from(0, outputs.begin), dx = tile_.dx(i)](const auto&... sums)
                           __attribute__((always_inline)) { add(v, nullptr, dx, sums...); });
    }
    for_edges([&](const auto&... sums) __attribute__((always_inline)) {
      for (Index t = 0; t < plan_.term_count; ++t) {
        const Index rise = order - plan_.terms[t].order;
        if (!(rise == 0 && tile_.tensors.ds) && !(rise == 1 && tile_.tensors.dx)) continue;
        const Matrix<T> v = channel(plan_.terms[t].channel).from(0, outputs.begin);
        add(v, rise ? tile_.s(t, i) : nullptr, rise ? tile_.dx(i) : tile_.ds(t, i), sums...);
      }
    });
  }

  void add_weight_grad(Index i, Range outputs, const Run<T>& run, Index order) const {
    const Matrix<T> sums = run.cell < 0 ? dweight_.from(i * G + run.first_centre, outputs.begin) : this->polynomials(0);
    bool add = run.cell < 0;
    const auto add_term = [&](Index index, auto factor) {
      const auto value = [factor, rows = run.rows, v = channel(index).from(0, outputs.begin)](
                             auto strip, Index r, int j) { return factor(rows[r]) * strip.at(v[rows[r]], j); };
      sum_rows<T>(run.factors(order), sums, run.depth, run.count, outputs.size(), std::exchange(add, true), value);
    };
    if (!tile_.tensors.s) add_term(0, [](Index) { return T(1); });
    for (Index t = 0; tile_.tensors.s && t < plan_.term_count; ++t) {
      if (plan_.terms[t].order != order) continue;
      add_term(plan_.terms[t].channel,
               [gain = this->gain(i, run.cell >= 0, order), s = tile_.s(t, i)](Index row) { return gain * s[row]; });
    }
    if (run.cell >= 0 && add) add_from_moments(i, outputs, {run.cell, run.cell + 1}, order);
  }

  // The transpose of `set_polynomials`.
  void add_from_moments(Index i, Range outputs, Range cells, Index order) const {
    for (Index cell = cells.begin; cell < cells.end; ++cell) {
      const Matrix<T> dweight = dweight_.from(i * G + first_centre(plan_, cell), outputs.begin);
      const Matrix<const T> fit = this->fit(plan_.pieces.by_centre, order, cell, plan_.pieces.powers);
      this->apply(fit, plan_.pieces.span, this->polynomials(cell), dweight, outputs, true);
    }
  }

  Buffer<T> dweight_;
  Index v_from_ = -1;  // the first of the rows of v that were copied
};

}  // namespace pukan
