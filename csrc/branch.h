// What a plain layer may add to its edges: base_weight × silu(x) + bias. It works on any route's tiles.
#pragma once

#include "tile.h"

namespace pukan {

// Calls use(row, x, sigmoid(x), sigmoid(-x)) with each vector of the i-th input. Neither sigmoid loses digits.
template <class T, class Use>
PUKAN_INLINE void for_sigmoids(const Tile<T>& tile, Index i, Use use) {
  in_batches<0>(tile.padded_rows() / kLanes<T>, [&](Index first, auto count) __attribute__((always_inline)) {
    constexpr int kCount = count;
    Vec<T> x[kCount], decay[kCount];
    PUKAN_UNROLL for (int j = 0; j < kCount; ++j) {
      x[j] = load(tile.x(i) + (first + j) * kLanes<T>);
      decay[j] = T(kLog2E) * (x[j] < 0 ? x[j] : -x[j]);
    }
    exp2<T>(decay);
    PUKAN_UNROLL for (int j = 0; j < kCount; ++j) {
      const Vec<T> high = 1 / (1 + decay[j]), low = decay[j] * high;
      use((first + j) * kLanes<T>, x[j], x[j] < 0 ? low : high, x[j] < 0 ? high : low);
    }
  });
}

template <class T>
Matrix<const T> base_weight(const Tile<T>& tile) {  // (outputs, the block's inputs)
  return {static_cast<const T*>(tile.tensors.base_weight) + tile.inputs.begin, tile.plan.inputs};
}

template <class T>
class BranchForward {
 public:
  explicit BranchForward(const Tile<T>& tile)
      : tile_(tile), silu_(has_base_ ? tile.most.inputs : 0, tile.most.rows), y_(has_base_ ? O : 0, tile.most.rows) {}

  void add_block(bool first) {
    if (!has_base_) return;
    for (Index i = 0; i < tile_.inputs.size(); ++i) {
      for_sigmoids(tile_, i, [to = silu_[i]](Index r, Vec<T> x, Vec<T> rising, Vec<T>) { store(to + r, x * rising); });
    }
    multiply<T>(base_weight(tile_), silu_, y_, O, tile_.rows.size(), tile_.inputs.size(), !first);
  }

  // Of the threads that share the inputs, the one with the last adds the bias.
  void add_to(Matrix<T> y) const {
    if (has_base_) transpose<true, T>(y_, y, O, tile_.rows.size());
    const T* bias = static_cast<const T*>(tile_.tensors.bias);
    for (Index r = 0; bias && tile_.inputs.end == tile_.plan.inputs && r < tile_.rows.size(); ++r) {
      for (Index o = 0; o < O; ++o) y[r][o] += bias[o];
    }
  }

 private:
  const Tile<T>& tile_;
  const Index O = tile_.plan.outputs;
  const bool has_base_ = tile_.tensors.base_weight;
  Buffer<T> silu_, y_;
};

// It adds to `dbase` and `dbias`, which may be null.
template <class T>
class BranchGradients {
 public:
  BranchGradients(Tile<T>& tile, T* dbase, T* dbias)
      : tile_(tile),
        dbase_(dbase),
        dbias_(dbias),
        silu_(for_x_ || dbase ? tile.most.inputs : 0, tile.most.rows),
        z_(for_x_ ? tile.most.inputs : 0, tile.most.rows),
        transposed_(for_x_ ? tile.most.inputs : 0, O) {}

  void begin_block() {
    if (for_x_) transpose<false, T>(base_weight(tile_), transposed_, O, tile_.inputs.size());
  }

  // After the route's own `add_tile`, to whose dx it adds.
  void add_tile() {
    const Index inputs = tile_.inputs.size(), rows = tile_.padded_rows();
    if (for_x_) multiply<T>(transposed_, tile_.v_transposed(0), z_, inputs, rows, O, false);
    for (Index i = 0; silu_.data && i < inputs; ++i) {
      const auto use = [silu = silu_[i], z = z_[i], dx = for_x_ ? tile_.dx(i) : nullptr](
                           Index r, Vec<T> x, Vec<T> rising, Vec<T> falling) {
        store(silu + r, x * rising);
        if (dx) store(dx + r, load(dx + r) + load(z + r) * (rising + x * rising * falling));
      };
      for_sigmoids(tile_, i, use);
    }
    if (dbase_) {
      add_dots<T>(tile_.v_transposed(0), silu_, {dbase_ + tile_.inputs.begin, tile_.plan.inputs}, O, inputs, rows);
    }
    for (Index o = 0; dbias_ && tile_.inputs.begin == 0 && o < O; ++o) {
      const T* v = tile_.v_transposed(0)[o];
      Vec<T> sum = {};
      for (Index r = 0; r < rows; r += kLanes<T>) sum += load(v + r);
      dbias_[o] += sum_lanes<T>(sum);
    }
  }

 private:
  Tile<T>& tile_;
  const Index O = tile_.plan.outputs;
  const bool for_x_ = tile_.tensors.base_weight && tile_.tensors.dx;
  T *const dbase_, *const dbias_;
  Buffer<T> silu_, z_, transposed_;  // z = transpose(base_weight) × v
};

}  // namespace pukan
