// The plain layer with few rows: lanes run along the weight's own (input, centre) axis, so that it is streamed once and
// never transposed.
#pragma once

#include "tile.h"

namespace pukan {

// A block's features as (rows, inputs * centres). The caller's weight is not padded, so a last part-vector is scalar.
template <class T>
class FlatBlock {
 public:
  // A tile is a whole chunk of `gradient_pass`, so that the weight gradient can go straight to its place.
  static TileSize tile_size(const Plan& plan) {
    return {kChunkRows, round_up(inputs_for(plan, 1024), kLanes<T>), plan.centres > 256 ? kLanes<T> : 64};
  }

 protected:
  explicit FlatBlock(Tile<T>& tile) : tile_(tile), psi_(tile.most.rows, tile.most.inputs * G) {}

  Index rows() const { return tile_.rows.size(); }
  Index depth() const { return tile_.inputs.size() * G; }
  Index whole_depth() const { return depth() / kLanes<T> * kLanes<T>; }

  // Fills psi_, and calls then(rows, inputs) after each part that the tile has evaluated, in row-major order.
  // A grid's parts hold several inputs, so that a few rows still fill the vectors.
  template <class Then>
  void evaluate(Then then) {
    const Index most = tile_.most.evaluated, step = tile_.plan.knots ? 1 : std::max<Index>(1, most / rows());
    Range{0, tile_.inputs.size()}.split(step, [&](Range inputs) {
      Range{0, rows()}.split(most, [&](Range some) {
        if (inputs.size() == 1) {
          tile_.evaluate(inputs.begin, {tile_.x(inputs.begin) + some.begin, some.size()}, tile_.psi(0));
          transpose<false, T>(tile_.psi(0), psi_.from(some.begin, inputs.begin * G), G, some.size());
        } else {
          evaluate_together(inputs);
        }
        then(some, inputs);
      });
    });
  }

  void evaluate_together(Range inputs) {
    const Index count = rows() * inputs.size();
    T* const positions = tile_.positions();
    store(positions + round_up(count, kLanes<T>) - kLanes<T>, Vec<T>{});
    for (Index i = 0; i < inputs.size(); ++i) {
      const Domain<T> domain = tile_.domain(inputs.begin + i);
      const T* x = tile_.x(inputs.begin + i);
      for (Index r = 0; r < rows(); ++r) positions[r * inputs.size() + i] = domain.position(x[r], T(G - 1));
    }
    tile_.evaluate_positions(count);
    for (Index r = 0; r < rows(); ++r) {
      transpose<false, T>(tile_.psi(0).from(0, r * inputs.size()), {psi_[r] + inputs.begin * G, G}, G, inputs.size());
    }
  }

  Tile<T>& tile_;
  const Index G = tile_.plan.centres, O = tile_.plan.outputs;
  Buffer<T> psi_;
};

template <class T>
class FlatForward : public FlatBlock<T> {
  using Block = FlatBlock<T>;
  using Block::tile_, Block::psi_, Block::O, Block::rows, Block::depth, Block::whole_depth;

 public:
  explicit FlatForward(Tile<T>& tile) : Block(tile), y_(O, tile.most.rows) {}

  void add_block(bool first) {
    if (first) std::fill_n(y_.data, O * y_.pitch, T(0));
    this->evaluate([](Range, Range) {});
    const Matrix<const T> weight = tile_.weight(0);
    add_dots<T>(weight, psi_, y_, O, rows(), whole_depth());
    for (Index o = 0; o < O; ++o) {
      for (Index k = whole_depth(); k < depth(); ++k) {
        for (Index r = 0; r < rows(); ++r) y_[o][r] += weight[o][k] * psi_[r][k];
      }
    }
  }

  void store_channel(Index, Matrix<T> to) const { transpose<false, T>(y_, to, O, rows()); }

 private:
  Buffer<T> y_;
};

template <class T>
class FlatGradients : public FlatBlock<T> {
  using Block = FlatBlock<T>;
  using Block::tile_, Block::psi_, Block::G, Block::O, Block::rows, Block::depth, Block::whole_depth;

 public:
  explicit FlatGradients(Tile<T>& tile)
      : Block(tile), v_(tile.most.rows, O), z_(tile.most.rows, tile.most.inputs * G), z_input_(G, tile.most.evaluated) {
    std::fill_n(z_input_.data, G * z_input_.pitch, T(0));
  }

  void begin_block() {}

  void add_tile() {
    copy(tile_.v(0), v_, rows(), O);
    Range{0, tile_.tensors.dx ? O : 0}.split(kStreams, [&](Range outputs) {
      product(v_.from(0, outputs.begin), tile_.weight(0).from(outputs.begin, 0), z_, rows(), outputs.size(),
              outputs.begin > 0);
    });
    this->evaluate([&](Range some, Range inputs) {
      if (tile_.tensors.dx) set_input_grads(some, inputs);
    });
  }

  template <bool Add>
  void store_dweight(Matrix<T> to) const {
    Range{0, O}.split(kStreams, [&](Range outputs) {
      product(tile_.v_transposed(0).from(outputs.begin, 0), psi_, to.from(outputs.begin, 0), outputs.size(), rows(),
              Add);
    });
  }

 private:
  static constexpr Index kStreams = 12;  // rows of the weight at a time, few enough for the prefetcher to follow

  void set_input_grads(Range some, Range inputs) {
    const Index count = some.size() * inputs.size();
    if (inputs.size() == 1) transpose<false, T>(z_.from(some.begin, inputs.begin * G), z_input_, count, G);
    for (Index r = 0; inputs.size() > 1 && r < rows(); ++r) {
      transpose<false, T>({z_[r] + inputs.begin * G, G}, z_input_.from(0, r * inputs.size()), inputs.size(), G);
    }
    T* const dots = inputs.size() == 1 ? tile_.dx(inputs.begin) + some.begin : tile_.positions();
    for (Index r = 0; r < count; r += kLanes<T>) {
      store(dots + r, column_dots<T>(z_input_.from(0, r), tile_.psi(1).from(0, r), G));
    }
    for (Index i = 0; inputs.size() > 1 && i < inputs.size(); ++i) {
      const T gain = (G - 1) / tile_.domain(inputs.begin + i).width;
      for (Index r = 0; r < rows(); ++r) tile_.dx(inputs.begin + i)[r] = gain * dots[r * inputs.size() + i];
    }
  }

  // c = a b, or += if `add`, where b and c have the block's depth as their unpadded columns.
  void product(Matrix<const T> a, Matrix<const T> b, Matrix<T> c, Index c_rows, Index inner, bool add) const {
    multiply<T>(a, b, c, c_rows, whole_depth(), inner, add);
    for (Index r = 0; r < c_rows; ++r) {
      for (Index k = whole_depth(); k < depth(); ++k) {
        T sum = add ? c[r][k] : 0;
        for (Index j = 0; j < inner; ++j) sum += a[r][j] * b[j][k];
        c[r][k] = sum;
      }
    }
  }

  Buffer<T> v_, z_, z_input_;  // z = v × weight
};

}  // namespace pukan
