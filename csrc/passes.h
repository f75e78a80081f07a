// One thread's walk over its rows and inputs, for any route. Features live only in cache-sized tiles.
#pragma once

#include "branch.h"

namespace pukan {

template <class Route, class T>
Tile<T> tile_for(const Plan& plan, const Tensors& tensors, Range rows, Range inputs) {
  const TileSize size = Route::tile_size(plan);
  const Index most_rows = round_up(std::min(size.rows, rows.size()), kLanes<T>);
  return {plan,
          tensors,
          {most_rows, std::min(size.inputs, inputs.size()),
           round_up(size.evaluated ? size.evaluated : most_rows, kLanes<T>)}};
}

template <class Route, class T>
void forward_pass(const Plan& plan, const Tensors& tensors, Range rows, Range inputs, T* y) {
  Tile<T> tile = tile_for<Route, T>(plan, tensors, rows, inputs);
  Route route(tile);
  BranchForward<T> branch(tile);
  rows.split(tile.most.rows, [&](Range tile_rows) {
    tile.rows = tile_rows;
    inputs.split(tile.most.inputs, [&](Range block) {
      tile.inputs = block;
      tile.load_inputs();
      route.add_block(block.begin == inputs.begin);
      branch.add_block(block.begin == inputs.begin);
    });
    for (Index channel = 0; channel < plan.channels; ++channel) {
      route.store_channel(channel, Matrix<T>{y, plan.outputs}.from(channel * tensors.rows + tile_rows.begin, 0));
    }
    branch.add_to(Matrix<T>{y, plan.outputs}.from(tile_rows.begin, 0));
  });
}

// Where a thread puts its rows' share of the parameters' gradients. The last two start as zeros.
template <class T>
struct Summands {
  T *dweight, *dbase, *dbias;
};

template <class Route, class T>
void gradient_pass(const Plan& plan, const Tensors& tensors, Range rows, Range inputs, Summands<T> summands) {
  Tile<T> tile = tile_for<Route, T>(plan, tensors, rows, inputs);
  Route route(tile);
  BranchGradients<T> branch(tile, summands.dbase, summands.dbias);
  rows.split(round_up(kChunkRows, tile.most.rows), [&](Range chunk) {
    inputs.split(tile.most.inputs, [&](Range block) {
      tile.inputs = block;
      route.begin_block();
      branch.begin_block();
      chunk.split(tile.most.rows, [&](Range tile_rows) {
        tile.rows = tile_rows;
        tile.load_inputs();
        route.add_tile();
        branch.add_tile();
        tile.store_input_grads();
      });
      if (!summands.dweight) return;
      const Matrix<T> to{summands.dweight + block.begin * plan.centres, plan.inputs * plan.centres};
      chunk.begin == rows.begin ? route.template store_dweight<false>(to) : route.template store_dweight<true>(to);
    });
  });
}

}  // namespace pukan
