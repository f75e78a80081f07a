// The plain layer with few centres: a block of inputs' features, then one matrix product for each primitive.
#pragma once

#include "tile.h"

namespace pukan {

template <class T>
class DenseForward {
 public:
  static TileSize tile_size(const Plan& plan) { return {256, inputs_for(plan, 128)}; }

  explicit DenseForward(Tile<T>& tile)
      : tile_(tile), psi_(tile.most.inputs * G, tile.most.rows), y_(O, tile.most.rows) {}

  void add_block(bool first) {
    for (Index i = 0; i < tile_.inputs.size(); ++i) tile_.evaluate(i, psi_.from(i * G, 0));
    Range{0, O}.split(kPanel, [&](Range outputs) {
      multiply<T>(tile_.weight(0).from(outputs.begin, 0), psi_, y_.from(outputs.begin, 0), outputs.size(),
                  tile_.rows.size(), tile_.inputs.size() * G, !first);
    });
  }

  void store_channel(Index, Matrix<T> to) const { transpose<false, T>(y_, to, O, tile_.rows.size()); }

 private:
  // Outputs at a time. The weight's rows often lie whole pages apart, and then few of them fit in the cache together.
  static constexpr Index kPanel = 96;

  Tile<T>& tile_;
  const Index G = tile_.plan.centres, O = tile_.plan.outputs;
  Buffer<T> psi_, y_;
};

template <class T>
class DenseGradients {
 public:
  static TileSize tile_size(const Plan& plan) { return {128, inputs_for(plan, 256)}; }

  explicit DenseGradients(Tile<T>& tile)
      : tile_(tile),
        weight_(tile.tensors.dx ? tile.most.inputs * G : 0, O),
        dweight_(tile.tensors.dweight ? tile.most.inputs * G : 0, O),
        psi_(tile.most.inputs * G, tile.most.rows),
        z_(weight_.data ? tile.most.inputs * G : 0, tile.most.rows),
        v_(dweight_.data ? tile.most.rows : 0, O, round_up(O, kLanes<T>)) {}

  void begin_block() {
    if (weight_.data) pack_weight(tile_.plan, tile_.tensors, tile_.inputs, weight_);
    is_first_tile_ = true;
  }

  void add_tile() {
    const Index rows = tile_.rows.size();
    if (weight_.data) multiply<T>(weight_, tile_.v_transposed(0), z_, depth(), rows, O, false);
    for (Index i = 0; i < tile_.inputs.size(); ++i) {
      tile_.evaluate(i, psi_.from(i * G, 0));
      for (Index r = 0; weight_.data && r < rows; r += kLanes<T>) {
        store(tile_.dx(i) + r, column_dots<T>(z_.from(i * G, r), tile_.psi(1).from(0, r), G));
      }
    }
    if (dweight_.data) {
      copy(tile_.v(0), v_, rows, O);
      multiply<T>(psi_, v_, dweight_, depth(), O, rows, !std::exchange(is_first_tile_, false));
    }
  }

  template <bool Add>
  void store_dweight(Matrix<T> to) const {
    transpose<Add, T>(dweight_, to, depth(), O);
  }

 private:
  Index depth() const { return tile_.inputs.size() * G; }

  Tile<T>& tile_;
  const Index G = tile_.plan.centres, O = tile_.plan.outputs;
  Buffer<T> weight_, dweight_, psi_, z_, v_;  // the first two as `pack_weight` lays them out; z = weight × transpose(v)
  bool is_first_tile_ = true;
};

}  // namespace pukan
