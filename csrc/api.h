// The C interface, which pukan_triton/back_ends/native/library.py mirrors. back_ends/protocol.py defines what it
// computes.
#pragma once

#include "simd.h"

namespace pukan {

constexpr int kMaxOrder = 5;
constexpr int kPieces = 4;                                     // of a number in a grid table
enum Route : Index { kDense, kEdges, kBand, kFlat, kStored };  // see the headers of these names

// torch's `torch_parallel_for`, so that the kernels run on its thread pool.
using ParallelFor = std::int32_t (*)(Index begin, Index end, Index grain, void (*body)(Index, Index, void*), void*);

struct Term {
  Index channel, order;
};

// The features as polynomials; see runs.h. With no powers, there are none.
struct Pieces {
  Index powers, cells;
  Index margin;                      // of the cells, those before the first centre
  Index span;                        // centres that reach a cell
  const void *by_power, *by_centre;  // (orders, cells, powers, span), and the transpose of the last two
};

// What stays the same from call to call.
struct Plan {
  Index family;  // from `pukan_family`
  Route route;
  Index centres;
  Index window;  // centres evaluated for each input: all of them, except on the band route
  Index normalize, is_double, inputs, outputs, channels, term_count;
  Index order;         // the highest derivative that the call needs
  Index bounds_start;  // where the grid table holds lo and hi, as (kPieces, 2, inputs)
  Index knots;         // in each input's row of the table, for a basis of knotted.h; 0 for a grid
  Index forgiving;
  Index unsorted;  // whether the band route takes the way of cells.h
  double scale, guard, reach;
  double domain_chosen;  // the bounds are divided by it; 0 stands for (0, 1)
  double constants[3];   // the basis's own
  Pieces pieces;
  const Term* terms;
  ParallelFor parallel_for;
};

// One call's tensors, contiguous unless strides are given. Absent inputs and unwanted results are null.
struct Tensors {
  Index threads, rows, x_row_stride, x_input_stride;
  const void *x, *table, *weight, *s, *v, *z;
  void *y, *features, *dx, *dweight, *ds;
  Index v_channel_stride, v_row_stride, v_output_stride;
  const void *base_weight, *bias;  // see branch.h
  void *dbase, *dbias;
};

struct LayerPlans {
  Plan forward, parameter_gradients, all_gradients;
};

}  // namespace pukan

#define PUKAN_API extern "C" __attribute__((visibility("default")))

// Whether the caller's mirrors of Plan and Tensors have the right sizes.
PUKAN_API int pukan_has_sizes(int plan, int tensors);
// The number of the family with this name, or -1.
PUKAN_API int pukan_family(const char* name);
// Computes the results that are not null. Returns 0, or 1 when out of memory.
PUKAN_API int pukan_run(const pukan::Plan*, const pukan::Tensors*);
// The same for plain layers that feed one another. `ends` holds the first layer's x and dx, and the last one's y or v.
// `addresses` lists, for one layer after another: the tables; then the weight, base weight and bias; then the hidden
// outputs, which a forward call may leave null; and in a call with v, the gradients of those three parameters.
PUKAN_API int pukan_run_stack(const pukan::LayerPlans*, pukan::Index count, const pukan::Tensors* ends,
                              void* const* addresses);
