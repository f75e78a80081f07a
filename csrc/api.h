// The C interface, which pukan_triton/back_ends/native/fused.py mirrors. back_ends/contract.py defines what it
// computes.
#pragma once

#include "simd.h"

namespace pukan {

constexpr int kMaxOrder = 3;
enum Family : Index { kGaussian, kMatern, kCubic };
enum Route : Index { kDense, kEdges, kBand, kFlat };  // see the headers of these names

// torch's `torch_parallel_for`, so that the kernels run on its thread pool.
using ParallelFor = std::int32_t (*)(Index begin, Index end, Index grain, void (*body)(Index, Index, void*), void*);

struct Term {
  Index channel, order;
};

// What stays the same from call to call.
struct Plan {
  Family family;
  Route route;
  Index centres;
  Index window;  // centres evaluated for each input: all of them, except on the band route
  Index normalize, is_double, inputs, outputs, channels, term_count;
  Index order;  // the highest derivative that the call needs
  double scale, guard, reach;
  double rate, polynomials[kMaxOrder + 1][3];  // Matérn
  const Term* terms;
  const void* bounds;  // (2, inputs): lo and hi - lo
  ParallelFor parallel_for;
};

// One call's tensors, contiguous unless strides are given. Absent inputs and unwanted results are null.
struct Tensors {
  Index threads, rows;
  const void* x;
  Index x_strides[2];
  const void *weight, *s, *v;
  Index v_strides[3];
  void *y, *dx, *dweight, *ds;
};

}  // namespace pukan

// Computes y if it is given, and otherwise the gradients. Returns 0, or 1 when out of memory.
extern "C" __attribute__((visibility("default"))) int pukan_run_v1(const pukan::Plan*, const pukan::Tensors*);
