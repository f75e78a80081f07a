// Many centres: each row touches only a window of them, so one input's features are a band matrix.
// Lanes run along the outputs, and weights are laid out by `pack_weight`.
#pragma once

#include "tile.h"

namespace pukan {

// Calls body(column, vectors) over the outputs, with up to four vectors at a time as a compile-time constant.
template <class T, class Body>
PUKAN_INLINE void for_strips(Index outputs, Body&& body) {
  for (Index column = 0; column < outputs; column += 4 * kLanes<T>) {
    with_constant<1, 4>(ceil_div(outputs - column, kLanes<T>), [&](auto vectors) { body(column, vectors); });
  }
}

// Calls use(row, column, sums) with each strip of psi⁽ᵒʳᵈᵉʳ⁾ × weight. Padding rows may be among them.
template <class T, class Use>
void for_band_products(const Tile<T>& tile, Index order, Matrix<const T> weight, Use use) {
  const Matrix<const T> psi = tile.psi(order);
  const Index rows = tile.rows.size(), window = tile.plan.window;
  for_strips<T>(tile.plan.outputs, [&](Index column, auto vectors) {
    constexpr int kVectors = vectors, kRows = std::min<int>(kVectors > kRegisters / 8 ? 2 : 4, kLanes<T>);
    for (Index row = 0; row < rows; row += kRows) {
      Vec<T> sum[kRows][kVectors] = {};
      const T* start[kRows];
      PUKAN_UNROLL for (int r = 0; r < kRows; ++r) start[r] = weight[tile.first()[row + r]] + column;
      for (Index k = 0; k < window; ++k) {
        PUKAN_UNROLL for (int r = 0; r < kRows; ++r) {
          PUKAN_UNROLL for (int j = 0; j < kVectors; ++j) {
            sum[r][j] += psi[k][row + r] * load(start[r] + k * weight.pitch + j * kLanes<T>);
          }
        }
      }
      PUKAN_UNROLL for (int r = 0; r < kRows; ++r) use(row + r, column, sum[r]);
    }
  });
}

template <class T>
class BandForward {
 public:
  static TileSize tile_size(const Plan& plan) { return {ceil_div(256, plan.channels), 16}; }

  BandForward(Tile<T>& tile, Matrix<const T> packed)
      : tile_(tile), packed_(packed), y_(tile.plan.channels * tile.most.rows, tile.plan.outputs) {}

  void add_block(bool first) {
    const Plan& plan = tile_.plan;
    if (first) std::fill_n(y_.data, plan.channels * tile_.most.rows * y_.pitch, T(0));
    for (Index i = 0; i < tile_.inputs.size(); ++i) {
      tile_.evaluate(i);
      for (Index t = 0; t < plan.term_count; ++t) {
        const Matrix<T> y = y_.from(plan.terms[t].channel * tile_.most.rows, 0);
        for_band_products(tile_, plan.terms[t].order, packed_.from((tile_.inputs.begin + i) * plan.centres, 0),
                          [y, s = tile_.s(t, i)](Index row, Index column, const auto& sums) {
                            T* to = y[row] + column;
                            const T factor = s[row];
                            PUKAN_UNROLL for (Vec<T> sum : sums) store(to, load(to) + factor * sum), to += kLanes<T>;
                          });
      }
    }
  }

  void store_channel(Index channel, Matrix<T> to) const {
    for (Index r = 0; r < tile_.rows.size(); ++r) {
      std::copy_n(y_[channel * tile_.most.rows + r], tile_.plan.outputs, to[r]);
    }
  }

 private:
  Tile<T>& tile_;
  const Matrix<const T> packed_;
  Buffer<T> y_;
};

template <class T>
class BandGradients : public PackedBlock<T> {
  using PackedBlock<T>::tile, PackedBlock<T>::weight, PackedBlock<T>::dweight;

 public:
  static TileSize tile_size(const Plan& plan) {
    return {ceil_div(256, plan.channels), std::min<Index>(16, inputs_for(plan, ceil_div(65536, plan.outputs)))};
  }

  explicit BandGradients(Tile<T>& shared) : PackedBlock<T>(shared), v_(plan_.channels * tile.most.rows, plan_.outputs) {
    std::fill_n(v_.data, plan_.channels * tile.most.rows * v_.pitch, T(0));
  }

  void add_tile() {
    for (Index c = 0; c < plan_.channels; ++c) copy_padded(tile.v(c), v(c), tile.rows.size(), plan_.outputs);
    for (Index i = 0; i < tile.inputs.size(); ++i) {
      tile.evaluate(i);
      if (tile.tensors.dx) std::fill_n(tile.dx(i), tile.padded_rows(), T(0));
      for (Index t = 0; t < plan_.term_count; ++t) {
        const auto [channel, order] = plan_.terms[t];
        if (tile.tensors.dx) add_input_grad(i, {channel, order + 1}, tile.s(t, i), tile.dx(i));
        if (tile.tensors.ds) {
          std::fill_n(tile.ds(t, i), tile.padded_rows(), T(0));
          add_input_grad(i, {channel, order}, nullptr, tile.ds(t, i));
        }
        if (dweight.data) add_weight_grad(i, {channel, order}, tile.s(t, i));
      }
    }
  }

 private:
  Matrix<T> v(Index channel) const { return v_.from(channel * tile.most.rows, 0); }

  void add_input_grad(Index i, Term term, const T* s, T* result) {
    for_band_products<T>(tile, term.order, weight.from(i * plan_.centres, 0),
                         [v = v(term.channel), s, result](Index row, Index column, const auto& sums) {
                           const T* from = v[row] + column;
                           Vec<T> dot = {};
                           PUKAN_UNROLL for (Vec<T> sum : sums) dot += sum * load(from), from += kLanes<T>;
                           result[row] += (s ? s[row] : 1) * sum_lanes<T>(dot);
                         });
  }

  void add_weight_grad(Index i, Term term, const T* s) {
    const Matrix<T> psi = tile.psi(term.order), v = this->v(term.channel), sums = dweight.from(i * plan_.centres, 0);
    const Index rows = tile.rows.size(), window = plan_.window;
    for_strips<T>(plan_.outputs, [&](Index column, auto vectors) {
      constexpr int kVectors = vectors;
      for (Index row = 0; row < rows; ++row) {
        Vec<T> right[kVectors];
        PUKAN_UNROLL for (int j = 0; j < kVectors; ++j) right[j] = s[row] * load(v[row] + column + j * kLanes<T>);
        T* to = sums[tile.first()[row]] + column;
        for (Index k = 0; k < window; ++k, to += sums.pitch) {
          const T value = psi[k][row];
          PUKAN_UNROLL for (int j = 0; j < kVectors; ++j) {
            store(to + j * kLanes<T>, load(to + j * kLanes<T>) + value * right[j]);
          }
        }
      }
    });
  }

  const Plan& plan_ = tile.plan;
  Buffer<T> v_;
};

}  // namespace pukan
