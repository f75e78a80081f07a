// A tile of rows by a block of inputs: its share of each tensor, with lanes along rows, and its features.
#pragma once

#include <optional>

#include "buffer.h"
#include "knotted.h"

namespace pukan {

// Summing the weight gradient by chunks of rows bounds its rounding error, and keeps a chunk's x and v in cache.
constexpr Index kChunkRows = 2048;

struct TileSize {
  Index rows, inputs;
  Index evaluated = 0;  // values of x at a time, if not a column of the tile
};

// The span of the terms' orders.
inline Range term_orders(const Plan& plan) {
  Range orders{kMaxOrder, 0};
  for (Index t = 0; t < plan.term_count; ++t) {
    orders = {std::min(orders.begin, plan.terms[t].order), std::max(orders.end, plan.terms[t].order + 1)};
  }
  return orders;
}

// Inputs in a block of about `depth` features. Transposes work in fours.
inline Index inputs_for(const Plan& plan, Index depth) {
  return plan.centres > 1024 ? 1 : round_up(ceil_div(depth, plan.centres), 4);
}

template <class T>
class Tile {
 public:
  const Plan& plan;
  const Tensors& tensors;
  const TileSize most;
  Range rows{}, inputs{};

  Tile(const Plan& plan, const Tensors& tensors, TileSize most)
      : plan(plan),
        tensors(tensors),
        most(most),
        x_(most.inputs, most.rows),
        s_(tensors.s ? plan.term_count * most.inputs : 1, most.rows),
        dx_(tensors.dx ? most.inputs : 0, most.rows),
        ds_(tensors.ds ? plan.term_count * most.inputs : 0, most.rows),
        psi_(plan.window, (plan.order + 1) * most.evaluated + kLanes<float>),
        scratch_(plan.order + 2, most.evaluated) {
    if (!tensors.s) std::fill_n(s_.data, most.rows, T(1));
  }

  Index padded_rows() const { return round_up(rows.size(), kLanes<T>); }

  // These take an input's place in the block.
  const T* x(Index i) const { return x_[i]; }
  const T* s(Index term, Index i) const { return s_[tensors.s ? term * most.inputs + i : 0]; }
  T* ds(Index term, Index i) const { return ds_[term * most.inputs + i]; }
  T* dx(Index i) const { return dx_[i]; }
  Matrix<const T> weight(Index i) const {  // (outputs, centres), and on through the later inputs
    return {static_cast<const T*>(tensors.weight) + (inputs.begin + i) * plan.centres, plan.inputs * plan.centres};
  }

  Strided<T> v(Index channel) const {
    const T* start = static_cast<const T*>(tensors.v) + channel * tensors.v_channel_stride;
    return Strided<T>{start, tensors.v_row_stride, tensors.v_output_stride}.from(rows.begin, 0);
  }

  // (outputs, rows), made when it is first asked for.
  Matrix<T> v_transposed(Index channel) {
    if (!v_transposed_) v_transposed_.emplace(plan.outputs, plan.channels * most.rows);
    for (Index c = 0; v_transposed_from_ != rows.begin && c < plan.channels; ++c) {
      load_transposed(v(c), v_transposed_->from(0, c * most.rows), plan.outputs);
    }
    v_transposed_from_ = rows.begin;
    return v_transposed_->from(0, channel * most.rows);
  }

  const T* knots(Index i) const { return table() + (inputs.begin + i) * plan.knots; }
  Domain<T> domain(Index i) const { return {table() + plan.bounds_start + inputs.begin + i, plan}; }

  // Of the values evaluated last. The orders lie side by side.
  Matrix<T> psi(Index order) const { return psi_.from(0, order * round_up(evaluated_, kLanes<T>)); }

  void evaluate(Index i) { evaluate(i, psi(0)); }
  void evaluate(Index i, Matrix<T> values) { evaluate(i, {x_[i], rows.size()}, values); }
  void evaluate(Index i, Points<T> points, Matrix<T> values) {
    if (plan.knots) return evaluate_knotted(plan, knots(i), points, features(points.count, values));
    const Domain<T> own = domain(i);
    const T last = plan.centres - 1;
    for (Index r = 0; r < points.count; r += kLanes<T>) store(positions() + r, own.position(load(points.x + r), last));
    pukan::evaluate(plan, last / own.width, {positions(), points.count, points.first}, features(points.count, values));
  }

  // For a grid: at these many `positions`, which may be of any inputs. The derivatives are then in spacings.
  void evaluate_positions(Index count) { pukan::evaluate<T>(plan, 1, {positions(), count}, features(count, psi(0))); }
  T* positions() const { return scratch_[0]; }

  void load_inputs() {
    const Strided<T> x{static_cast<const T*>(tensors.x), tensors.x_row_stride, tensors.x_input_stride};
    load_transposed(x.from(rows.begin, inputs.begin), x_, inputs.size());
    for (Index term = 0; tensors.s && term < plan.term_count; ++term) {
      const Strided<T> s{static_cast<const T*>(tensors.s), plan.inputs};
      load_transposed(s.from(term * tensors.rows + rows.begin, inputs.begin), s_.from(term * most.inputs, 0),
                      inputs.size());
    }
  }

  void zero_input_grads() const {
    if (tensors.dx) std::fill(dx_[0], dx_[inputs.size()], T(0));
    if (tensors.ds) std::fill(ds_[0], ds_[plan.term_count * most.inputs], T(0));
  }

  void store_input_grads() const {
    const auto store_block = [&](Matrix<T> values, void* result, Index term) {
      const Matrix<T> to{static_cast<T*>(result), plan.inputs};
      transpose<false, T>(values, to.from(term * tensors.rows + rows.begin, inputs.begin), inputs.size(), rows.size());
    };
    if (tensors.dx) store_block(dx_, tensors.dx, 0);
    for (Index term = 0; tensors.ds && term < plan.term_count; ++term) {
      store_block(ds_.from(term * most.inputs, 0), tensors.ds, term);
    }
  }

  // (rows, columns) to (columns, rows), padded with zeros.
  void load_transposed(Strided<T> from, Matrix<T> to, Index columns) const {
    for (Index c = 0; rows.size() % kLanes<T> && c < columns; ++c) store(to[c] + padded_rows() - kLanes<T>, Vec<T>{});
    transpose(from, to, rows.size(), columns);
  }

 private:
  const T* table() const { return static_cast<const T*>(tensors.table); }

  Features<T> features(Index count, Matrix<T> values) {
    evaluated_ = count;
    Features<T> out{{values}, scratch_.from(1, 0)};
    for (Index n = 1; n <= plan.order; ++n) out.psi[n] = psi(n);
    return out;
  }

  Index evaluated_ = 0;
  Buffer<T> x_, s_, dx_, ds_, psi_, scratch_;
  std::optional<Buffer<T>> v_transposed_;
  Index v_transposed_from_ = -1;  // the first of its rows
};

// The weight for some inputs as (inputs * centres, outputs).
template <class T>
void pack_weight(const Plan& plan, const Tensors& tensors, Range inputs, Matrix<T> to) {
  const Strided<T> weight{static_cast<const T*>(tensors.weight), plan.inputs * plan.centres};
  transpose(weight.from(0, inputs.begin * plan.centres), to, plan.outputs, inputs.size() * plan.centres);
}

}  // namespace pukan
