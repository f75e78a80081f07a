// One input at a time: each edge's own curve and derivatives, edge[n][o] = sum_g weight[o, i, g] psi⁽ⁿ⁾_g.
// Every term of an order shares them, so channels cost little. Nothing is padded along outputs, so few outputs do too.
#pragma once

#include "tile.h"

namespace pukan {

// A matrix of (outputs, rows) for each channel or order, side by side.
template <class T>
class Panels {
 public:
  Panels(const Tile<T>& tile, Index count)
      : tile_(tile), buffer_(count ? tile.plan.outputs : 0, count * tile.most.rows) {}
  Matrix<T> operator[](Index index) const { return buffer_.from(0, index * tile_.padded_rows()); }
  void zero() { std::fill_n(buffer_.data, tile_.plan.outputs * buffer_.pitch, T(0)); }

  // The i-th input's edges at these orders.
  void set_edges(Index i, Range orders) {
    multiply<T>(tile_.weight(i), tile_.psi(orders.begin), (*this)[orders.begin], tile_.plan.outputs,
                orders.size() * tile_.padded_rows(), tile_.plan.centres, false);
  }

  // This panel += s * from, for every output.
  void add_scaled(Index index, const T* s, Matrix<const T> from) {
    const Matrix<T> to = (*this)[index];
    const Index rows = tile_.rows.size(), outputs = tile_.plan.outputs;
    for (Index r = 0; r < rows; r += kLanes<T>) {
      const Vec<T> factor = load(s + r);
      for (Index o = 0; o < outputs; ++o) store(to[o] + r, load(to[o] + r) + factor * load(from[o] + r));
    }
  }

 private:
  const Tile<T>& tile_;
  Buffer<T> buffer_;
};

template <class T>
class EdgesForward {
 public:
  static TileSize tile_size(const Plan& plan) { return {plan.channels > 1 ? 64 : 128, 16}; }

  explicit EdgesForward(Tile<T>& tile) : tile_(tile), edges_(tile, tile.plan.order + 1), y_(tile, tile.plan.channels) {}

  void add_block(bool first) {
    const Plan& plan = tile_.plan;
    if (first) y_.zero();
    for (Index i = 0; i < tile_.inputs.size(); ++i) {
      tile_.evaluate(i);
      edges_.set_edges(i, orders_);
      for (Index t = 0; t < plan.term_count; ++t) {
        y_.add_scaled(plan.terms[t].channel, tile_.s(t, i), edges_[plan.terms[t].order]);
      }
    }
  }

  void store_channel(Index channel, Matrix<T> to) const {
    transpose<false, T>(y_[channel], to, tile_.plan.outputs, tile_.rows.size());
  }

 private:
  Tile<T>& tile_;
  const Range orders_ = term_orders(tile_.plan);
  Panels<T> edges_, y_;
};

template <class T>
class EdgesGradients {
 public:
  static TileSize tile_size(const Plan& plan) { return {plan.channels > 1 ? 128 : 256, 16}; }

  explicit EdgesGradients(Tile<T>& tile)
      : tile_(tile),
        by_order_(tile, tile.plan.order + 1),
        dweight_(tile.tensors.dweight ? O : 0, tile.most.inputs * G) {}

  void begin_block() { std::fill_n(dweight_.data, dweight_.data ? O * dweight_.pitch : 0, T(0)); }

  void add_tile() {
    for (Index i = 0; i < tile_.inputs.size(); ++i) {
      tile_.evaluate(i);
      if (tile_.tensors.dx || tile_.tensors.ds) input_grads(i);
      if (dweight_.data) weight_grad(i);
    }
  }

  template <bool Add>
  void store_dweight(Matrix<T> to) const {
    for (Index o = 0; o < O; ++o) {
      for (Index k = 0; k < tile_.inputs.size() * G; ++k) to[o][k] = Add ? to[o][k] + dweight_[o][k] : dweight_[o][k];
    }
  }

 private:
  void input_grads(Index i) {
    const bool for_x = tile_.tensors.dx, for_s = tile_.tensors.ds;
    by_order_.set_edges(i, {orders_.begin + !for_s, orders_.end + for_x});
    for (Index r = 0; r < tile_.rows.size(); r += kLanes<T>) {
      Vec<T> dx = {};
      for (Index t = 0; t < tile_.plan.term_count; ++t) {
        const auto [channel, order] = tile_.plan.terms[t];
        const Matrix<T> v = tile_.v_transposed(channel).from(0, r);
        if (for_x) dx += load(tile_.s(t, i) + r) * column_dots<T>(v, by_order_[order + 1].from(0, r), O);
        if (for_s) store(tile_.ds(t, i) + r, column_dots<T>(v, by_order_[order].from(0, r), O));
      }
      if (for_x) store(tile_.dx(i) + r, dx);
    }
  }

  // Each order's sum of s * v, against that order's features. Padding rows have v = 0 and finite features.
  void weight_grad(Index i) {
    if (tile_.tensors.s) {
      by_order_.zero();
      for (Index t = 0; t < tile_.plan.term_count; ++t) {
        by_order_.add_scaled(tile_.plan.terms[t].order, tile_.s(t, i), tile_.v_transposed(tile_.plan.terms[t].channel));
      }
    }
    add_dots<T>(tile_.tensors.s ? by_order_[orders_.begin] : tile_.v_transposed(0), tile_.psi(orders_.begin),
                dweight_.from(0, i * G), O, G, orders_.size() * tile_.padded_rows());
  }

  Tile<T>& tile_;
  const Index G = tile_.plan.centres, O = tile_.plan.outputs;
  const Range orders_ = term_orders(tile_.plan);
  Panels<T> by_order_;
  Buffer<T> dweight_;
};

}  // namespace pukan
