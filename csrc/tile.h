// A tile of rows by a block of inputs: its share of each tensor, with lanes along rows, and its features.
#pragma once

#include <optional>

#include "knotted.h"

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

// Summing the weight gradient by chunks of rows bounds its rounding error, and keeps a chunk's x and v in cache.
constexpr Index kChunkRows = 4096;

struct TileSize {
  Index rows, inputs;
};

// Inputs in a block of about `depth` features. Transposes work in fours.
inline Index inputs_for(const Plan& plan, Index depth) {
  return plan.centres > 1024 ? 1 : round_up(ceil_div(depth, plan.centres), 4);
}

template <class T>
class Tile {
 public:
  const Plan& plan;
  const Tensors& tensors;
  const TileSize most;  // of rows, a whole number of vectors
  Range rows{}, inputs{};

  Tile(const Plan& plan, const Tensors& tensors, TileSize most)
      : plan(plan),
        tensors(tensors),
        most(most),
        x_(most.inputs, most.rows),
        s_(tensors.s ? plan.term_count * most.inputs : 1, most.rows),
        dx_(tensors.dx ? most.inputs : 0, most.rows),
        ds_(tensors.ds ? plan.term_count * most.inputs : 0, most.rows),
        psi_(plan.window, (plan.order + 1) * most.rows),
        scratch_(plan.order + 2, most.rows),
        first_(1, most.rows) {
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

  // Of the input evaluated last. The orders lie side by side.
  Matrix<T> psi(Index order) const { return psi_.from(0, order * padded_rows()); }
  const std::int32_t* first() const { return first_.data; }

  void evaluate(Index i) { evaluate(i, psi(0)); }
  void evaluate(Index i, Matrix<T> values) {
    Features<T> out{{values}, first_.data, scratch_.from(1, 0), scratch_[0]};
    for (Index n = 1; n <= plan.order; ++n) out.psi[n] = psi(n);
    const T* table = static_cast<const T*>(tensors.table);
    if (plan.knots) return evaluate_knotted(plan, table + (inputs.begin + i) * plan.knots, x_[i], rows.size(), out);
    pukan::evaluate(plan, Domain<T>(table + plan.bounds_start + inputs.begin + i, plan), x_[i], rows.size(), out);
  }

  void load_inputs() {
    const Strided<T> x{static_cast<const T*>(tensors.x), tensors.x_row_stride, tensors.x_input_stride};
    load_transposed(x.from(rows.begin, inputs.begin), x_, inputs.size());
    for (Index term = 0; tensors.s && term < plan.term_count; ++term) {
      const Strided<T> s{static_cast<const T*>(tensors.s), plan.inputs};
      load_transposed(s.from(term * tensors.rows + rows.begin, inputs.begin), s_.from(term * most.inputs, 0),
                      inputs.size());
    }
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
  Buffer<T> x_, s_, dx_, ds_, psi_, scratch_;
  Buffer<std::int32_t> first_;
  std::optional<Buffer<T>> v_transposed_;
  Index v_transposed_from_ = -1;  // the first of its rows
};

// The weight for some inputs as (inputs * centres, outputs), padded with zeros to whole vectors.
template <class T>
void pack_weight(const Plan& plan, const Tensors& tensors, Range inputs, Matrix<T> to) {
  const Index depth = inputs.size() * plan.centres, last_vector = round_up(plan.outputs, kLanes<T>) - kLanes<T>;
  for (Index k = 0; plan.outputs % kLanes<T> && k < depth; ++k) store(to[k] + last_vector, Vec<T>{});
  const Strided<T> weight{static_cast<const T*>(tensors.weight), plan.inputs * plan.centres};
  transpose(weight.from(0, inputs.begin * plan.centres), to, plan.outputs, depth);
}

// A block's weight and weight gradient with lanes along outputs, as `pack_weight` lays them out.
template <class T>
class PackedBlock {
 public:
  explicit PackedBlock(Tile<T>& tile)
      : tile(tile),
        weight(tile.tensors.dx || tile.tensors.ds ? tile.most.inputs * tile.plan.centres : 0, tile.plan.outputs),
        dweight(tile.tensors.dweight ? tile.most.inputs * tile.plan.centres : 0, tile.plan.outputs) {}

  void begin_block() {
    if (weight.data) pack_weight(tile.plan, tile.tensors, tile.inputs, weight);
    if (dweight.data) std::fill_n(dweight.data, depth() * dweight.pitch, T(0));
  }

  template <bool Add>
  void store_dweight(Matrix<T> to) const {
    transpose<Add, T>(dweight, to, depth(), tile.plan.outputs);
  }

 protected:
  Index depth() const { return tile.inputs.size() * tile.plan.centres; }

  Tile<T>& tile;
  Buffer<T> weight, dweight;
};

}  // namespace pukan
