// The plain layer with few centres: a block of inputs' features, then one matrix product for each primitive.
#pragma once

#include "tile.h"

namespace pukan {

template <class T>
class DenseForward {
 public:
  static TileSize tile_size(const Plan& plan) { return {256, inputs_for(plan, 128)}; }

  DenseForward(Tile<T>& tile, Matrix<const T>)
      : tile_(tile), psi_(tile.most.inputs * G, tile.most.rows), y_(O, tile.most.rows) {}

  void add_block(bool first) {
    for (Index i = 0; i < tile_.inputs.size(); ++i) tile_.evaluate(i, psi_.from(i * G, 0));
    multiply<T>(tile_.weight(0), psi_, y_, O, tile_.rows.size(), tile_.inputs.size() * G, !first);
  }

  void store_channel(Index, Matrix<T> to) const { transpose<false, T>(y_, to, O, tile_.rows.size()); }

 private:
  Tile<T>& tile_;
  const Index G = tile_.plan.centres, O = tile_.plan.outputs;
  Buffer<T> psi_, y_;
};

template <class T>
class DenseGradients : public PackedBlock<T> {
  using PackedBlock<T>::tile, PackedBlock<T>::weight, PackedBlock<T>::dweight;

 public:
  static TileSize tile_size(const Plan& plan) { return {128, inputs_for(plan, 256)}; }

  explicit DenseGradients(Tile<T>& shared)
      : PackedBlock<T>(shared),
        psi_(tile.most.inputs * G, tile.most.rows),
        z_(weight.data ? tile.most.inputs * G : 0, tile.most.rows),
        v_(dweight.data ? tile.most.rows : 0, O) {}

  void add_tile() {
    const Index rows = tile.rows.size(), depth = this->depth();
    if (weight.data) multiply<T>(weight, tile.v_transposed(0), z_, depth, rows, O, false);
    for (Index i = 0; i < tile.inputs.size(); ++i) {
      tile.evaluate(i, psi_.from(i * G, 0));
      for (Index r = 0; weight.data && r < rows; r += kLanes<T>) {
        store(tile.dx(i) + r, column_dots<T>(z_.from(i * G, r), tile.psi(1).from(0, r), G));
      }
    }
    if (dweight.data) {
      copy_padded(tile.v(0), v_, rows, O);
      multiply<T>(psi_, v_, dweight, depth, O, rows, true);
    }
  }

 private:
  const Index G = tile.plan.centres, O = tile.plan.outputs;
  Buffer<T> psi_, z_, v_;  // z = transpose(weight) × v
};

}  // namespace pukan
