// `expand` and `contract`: the features go to memory, or meet a z from memory. There is no weight.
#pragma once

#include "tile.h"

namespace pukan {

template <class T>
class Stored {
 public:
  static TileSize tile_size(const Plan& plan) {
    return {std::min<Index>(64, ceil_div(4096, plan.centres)), inputs_for(plan, 128)};
  }

  explicit Stored(Tile<T>& tile) : tile_(tile), blocks_(tile.plan.channels * tile.most.inputs * G, tile.most.rows) {}

  void begin_block() {}
  template <bool Add>
  void store_dweight(Matrix<T>) const {}

  // A whole block is transposed at once, so that memory is met in long pieces.
  void add_tile() {
    const Tensors& tensors = tile_.tensors;
    const Index channels = tile_.plan.channels, depth = tile_.inputs.size() * G;
    for (Index channel = 0; tensors.z && channel < channels; ++channel) {
      tile_.load_transposed(in_memory(static_cast<const T*>(tensors.z), channel), block(channel, 0), depth);
    }
    tile_.zero_input_grads();
    for (Index i = 0; i < tile_.inputs.size(); ++i) tensors.z ? contract(i) : expand(i);
    for (Index channel = 0; tensors.features && channel < channels; ++channel) {
      const Matrix<T> to = in_memory(static_cast<T*>(tensors.features), channel);
      transpose<false, T>(block(channel, 0), to, depth, tile_.rows.size());
    }
  }

 private:
  Matrix<T> block(Index channel, Index i) const { return blocks_.from((channel * tile_.most.inputs + i) * G, 0); }

  // The tile's part of the features or of z.
  template <class Value>
  Matrix<Value> in_memory(Value* start, Index channel) const {
    const Matrix<Value> whole{start, tile_.plan.inputs * G};
    return whole.from(channel * tile_.tensors.rows + tile_.rows.begin, tile_.inputs.begin * G);
  }

  void expand(Index i) {
    if (!tile_.tensors.s) return tile_.evaluate(i, block(0, i));
    tile_.evaluate(i);
    for (Index c = 0; c < tile_.plan.channels; ++c) std::fill(block(c, i).data, block(c, i + 1).data, T(0));
    for_terms(i, [&](Index term, Index order, Matrix<T> to, Index r) {
      const Vec<T> s = load(tile_.s(term, i) + r);
      for (Index g = 0; g < G; ++g) store(to[g] + r, load(to[g] + r) + s * load(tile_.psi(order)[g] + r));
    });
  }

  void contract(Index i) {
    tile_.evaluate(i);
    for_terms(i, [&](Index term, Index order, Matrix<T> z, Index r) {
      const auto sum = [&](Index n) { return column_dots<T>(z.from(0, r), tile_.psi(n).from(0, r), G); };
      if (tile_.tensors.dx) store(tile_.dx(i) + r, load(tile_.dx(i) + r) + load(tile_.s(term, i) + r) * sum(order + 1));
      if (tile_.tensors.ds) store(tile_.ds(term, i) + r, sum(order));
    });
  }

  // Calls body(term, order, its channel's block, first row), a vector of rows at a time.
  template <class Body>
  void for_terms(Index i, Body body) const {
    for (Index index = 0; index < tile_.plan.term_count; ++index) {
      const Term term = tile_.plan.terms[index];
      for (Index r = 0; r < tile_.rows.size(); r += kLanes<T>) body(index, term.order, block(term.channel, i), r);
    }
  }

  Tile<T>& tile_;
  const Index G = tile_.plan.centres;
  Buffer<T> blocks_;  // (channels, inputs, centres; rows)
};

}  // namespace pukan
