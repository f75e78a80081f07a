// `expand` and `contract`: the features go to memory, or meet a z from memory. There is no weight.
#pragma once

#include "tile.h"

namespace pukan {

template <class T>
class Stored {
 public:
  static TileSize tile_size(const Plan& plan) { return {std::min<Index>(128, ceil_div(4096, plan.centres)), 16}; }

  explicit Stored(Tile<T>& tile) : tile_(tile), block_(G, tile.most.rows) {}

  void begin_block() {}
  template <bool Add>
  void store_dweight(Matrix<T>) const {}

  void add_tile() {
    const Tensors& tensors = tile_.tensors;
    for (Index i = 0; i < tile_.inputs.size(); ++i) {
      tile_.evaluate(i);
      if (tensors.dx) std::fill_n(tile_.dx(i), tile_.padded_rows(), T(0));
      for (Index channel = 0; channel < tile_.plan.channels; ++channel) {
        const Index start = (channel * tensors.rows + tile_.rows.begin) * depth + (tile_.inputs.begin + i) * G;
        if (tensors.features) expand(i, channel, {static_cast<T*>(tensors.features) + start, depth});
        if (tensors.z) contract(i, channel, {static_cast<const T*>(tensors.z) + start, depth});
      }
    }
  }

 private:
  void expand(Index i, Index channel, Matrix<T> to) {
    if (!tile_.tensors.s) return transpose<false, T>(tile_.psi(0), to, G, tile_.rows.size());
    std::fill_n(block_.data, G * block_.pitch, T(0));
    for_terms(channel, [&](Index term, Index order, Index r) {
      const Vec<T> s = load(tile_.s(term, i) + r);
      for (Index g = 0; g < G; ++g) store(block_[g] + r, load(block_[g] + r) + s * load(tile_.psi(order)[g] + r));
    });
    transpose<false, T>(block_, to, G, tile_.rows.size());
  }

  void contract(Index i, Index channel, Strided<T> z) {
    tile_.load_transposed(z, block_, G);
    for_terms(channel, [&](Index term, Index order, Index r) {
      const auto sum = [&](Index n) { return column_dots<T>(block_.from(0, r), tile_.psi(n).from(0, r), G); };
      if (tile_.tensors.dx) store(tile_.dx(i) + r, load(tile_.dx(i) + r) + load(tile_.s(term, i) + r) * sum(order + 1));
      if (tile_.tensors.ds) store(tile_.ds(term, i) + r, sum(order));
    });
  }

  // Calls body(term, order, first row) for the channel's terms, a vector of rows at a time.
  template <class Body>
  void for_terms(Index channel, Body body) const {
    for (Index term = 0; term < tile_.plan.term_count; ++term) {
      if (tile_.plan.terms[term].channel != channel) continue;
      for (Index r = 0; r < tile_.rows.size(); r += kLanes<T>) body(term, tile_.plan.terms[term].order, r);
    }
  }

  Tile<T>& tile_;
  const Index G = tile_.plan.centres, depth = tile_.plan.inputs * G;
  Buffer<T> block_;  // (centres, rows)
};

}  // namespace pukan
