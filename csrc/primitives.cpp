// Shares a call among threads. The shares depend only on the sizes and the thread count, and partial sums are added
// in a fixed order, so equal calls give equal bits.
#include <array>
#include <atomic>

#include "band.h"
#include "dense.h"
#include "edges.h"
#include "flat.h"
#include "passes.h"
#include "stored.h"

namespace pukan {
namespace {

template <class Body>
void in_parallel(const Plan& plan, Index tasks, Body body) {
  std::atomic<bool> failed{false};
  auto guarded = [&](Index task) {
    [[maybe_unused]] const FlushSubnormals flush;
    const Arena arena;
    try {
      body(task);
    } catch (const std::bad_alloc&) {
      failed = true;
    }
  };
  const auto run = [](Index begin, Index end, void* context) {
    for (Index task = begin; task < end; ++task) (*static_cast<decltype(guarded)*>(context))(task);
  };
  if (tasks == 1) {
    guarded(0);
  } else if (plan.parallel_for(0, tasks, 1, run, &guarded) != 0) {
    failed = true;
  }
  if (failed) throw std::bad_alloc();
}

// The index-th of `parts` near-equal pieces of 0..size, cut at multiples of `unit`.
Range piece(Index size, Index parts, Index index, Index unit = 1) {
  const Index units = ceil_div(size, unit);
  return {units * index / parts * unit, std::min(size, units * (index + 1) / parts * unit)};
}

// A result that several tasks each compute a summand of. The first writes in place.
template <class T>
class PartialSums {
 public:
  PartialSums(void* result, Index size, Index parts)
      : result_(static_cast<T*>(result)), size_(size), parts_(result ? parts : 1), others_(parts_ - 1, size) {}

  T* part(Index index) const { return index == 0 || !result_ ? result_ : others_[index - 1]; }

  void zero() const {
    for (Index index = 0; result_ && index < parts_; ++index) std::fill_n(part(index), size_, T(0));
  }

  void add_up(const Plan& plan, Index threads) const {
    if (parts_ == 1) return;
    const Index tasks = std::clamp<Index>(size_ * parts_ >> 16, 1, threads);
    in_parallel(plan, tasks, [&](Index task) {
      const Range range = piece(size_, tasks, task, 16);
      for (Index index = 1; index < parts_; ++index) {
        const T* other = part(index);
        for (Index k = range.begin; k < range.end; ++k) result_[k] += other[k];
      }
    });
  }

 private:
  T* const result_;
  const Index size_, parts_;
  Buffer<T> others_;
};

template <class T>
void run(const Plan& plan, const Tensors& tensors) {
  const Index B = tensors.rows, I = plan.inputs, O = plan.outputs, G = plan.centres;
  const Index y_size = plan.channels * B * O, weight_size = O * I * G;

  ask_for_huge_pages(tensors.y, y_size * sizeof(T));
  ask_for_huge_pages(tensors.dx, B * I * sizeof(T));
  ask_for_huge_pages(tensors.dweight, weight_size * sizeof(T));

  // A thread is worth waking for some microseconds of work. A feature costs about as much as 16 outputs.
  const double work = double(round_up(B, kLanes<T>)) * I * plan.window * (plan.channels * O + 16) / kLanes<T>;
  const Index threads = std::clamp<double>(work / (tensors.y ? 4e4 : 2e4), 1, tensors.threads);

  // Sharing rows makes each thread read the whole weight and sum its own weight gradient; sharing inputs does the same
  // to y or v. Take the cheaper first, but let no two threads share a cache line of x if rows can be had instead.
  // Where there are polynomials, each share of the rows makes its own, so it should also have some rows for each cell.
  const Index table_size = weight_size * std::max<Index>(1, plan.pieces.powers);
  const bool rows_first = y_size > table_size * (tensors.y ? 0.25 : 1) || (I < 16 * threads && B >= 64 * threads);
  const Index row_units = ceil_div(B, plan.pieces.powers ? 16 * G : kLanes<T>);
  const Index input_parts = std::min(I, rows_first ? threads / std::min(threads, row_units) : threads);
  const Index row_parts = std::min(row_units, threads / input_parts);
  const auto share = [&](auto pass) {
    in_parallel(plan, row_parts * input_parts, [&](Index task) {
      const Index row_part = task / input_parts, input_part = task % input_parts;
      pass(piece(B, row_parts, row_part, kLanes<T>), piece(I, input_parts, input_part), row_part, input_part);
    });
  };

  if (tensors.y) {
    const PartialSums<T> y(tensors.y, y_size, input_parts);
    share([&](Range rows, Range inputs, Index, Index input_part) {
      constexpr std::array kPasses{forward_pass<DenseForward<T>, T>, forward_pass<EdgesForward<T>, T>,
                                   forward_pass<BandForward<T>, T>, forward_pass<FlatForward<T>, T>};
      kPasses[plan.route](plan, tensors, rows, inputs, y.part(input_part));
    });
    y.add_up(plan, threads);
  } else {
    const PartialSums<T> dweight(tensors.dweight, weight_size, row_parts);
    const PartialSums<T> dbase(tensors.dbase, O * I, row_parts), dbias(tensors.dbias, O, row_parts);
    dbase.zero(), dbias.zero();
    share([&](Range rows, Range inputs, Index row_part, Index) {
      constexpr std::array kPasses{gradient_pass<DenseGradients<T>, T>, gradient_pass<EdgesGradients<T>, T>,
                                   gradient_pass<BandGradients<T>, T>, gradient_pass<FlatGradients<T>, T>,
                                   gradient_pass<Stored<T>, T>};
      kPasses[plan.route](plan, tensors, rows, inputs,
                          {dweight.part(row_part), dbase.part(row_part), dbias.part(row_part)});
    });
    for (const auto* sums : {&dweight, &dbase, &dbias}) sums->add_up(plan, threads);
  }
}

// `addresses` is as in `pukan_run_stack`.
template <class T>
void run_stack(const LayerPlans* plans, Index count, const Tensors& ends, void* const* addresses) {
  const auto tables = addresses, parameters = tables + count, hidden = parameters + 3 * count;
  const auto gradients = hidden + count - 1;
  const auto tensors_of = [&](Index layer, const void* x) {
    Tensors tensors = ends;
    if (layer > 0) tensors.x = x, tensors.x_row_stride = plans[layer].forward.inputs, tensors.x_input_stride = 1;
    const auto own = parameters + 3 * layer;
    tensors.table = tables[layer], tensors.weight = own[0], tensors.base_weight = own[1], tensors.bias = own[2];
    return tensors;
  };

  // A layer reads one of these rows, and writes the other.
  Index widest = 0;
  for (Index layer = 1; layer < count; ++layer) widest = std::max(widest, plans[layer].forward.inputs);
  const Buffer<T> scratch(count > 1 && (ends.v || !hidden[0]) ? std::min<Index>(2, count - 1) : 0, ends.rows * widest);

  void* passed = nullptr;
  for (Index layer = 0; ends.y && layer < count; ++layer) {
    Tensors tensors = tensors_of(layer, passed);
    if (layer < count - 1) tensors.y = passed = hidden[layer] ? hidden[layer] : scratch[layer % 2];
    run<T>(plans[layer].forward, tensors);
  }
  for (Index layer = count - 1; ends.v && layer >= 0; --layer) {
    Tensors tensors = tensors_of(layer, layer > 0 ? hidden[layer - 1] : nullptr);
    if (passed) tensors.v = passed, tensors.v_row_stride = plans[layer].forward.outputs, tensors.v_output_stride = 1;
    const auto own = gradients + 3 * layer;
    tensors.dweight = own[0], tensors.dbase = own[1], tensors.dbias = own[2];
    const bool for_x = ends.dx || std::any_of(gradients, own, [](void* wanted) { return wanted; });
    if (layer > 0) tensors.dx = passed = for_x ? scratch[(layer - 1) % 2] : nullptr;
    run<T>(for_x ? plans[layer].all_gradients : plans[layer].parameter_gradients, tensors);
    if (!for_x) break;
  }
}

// Calls body with a value of the plan's dtype, and returns the status.
template <class Body>
int in_dtype(const Plan& plan, Body body) {
  const Arena arena;
  try {
    plan.is_double ? body(0.0) : body(0.0f);
    return 0;
  } catch (const std::bad_alloc&) {
    return 1;
  }
}

}  // namespace
}  // namespace pukan

int pukan_has_sizes(int plan, int tensors) { return plan == sizeof(pukan::Plan) && tensors == sizeof(pukan::Tensors); }

int pukan_family(const char* name) {
  int found = -1;
  for (int index = 0; index < pukan::kFamilies; ++index) {
    pukan::with_constant<0, pukan::kFamilies - 1>(index, [&](auto family) {
      if (!std::strcmp(name, std::tuple_element_t<family, pukan::Profiles<float, 0>>::kName)) found = family;
    });
  }
  for (int index = 0; index < int(std::size(pukan::kKnottedNames)); ++index) {
    if (!std::strcmp(name, pukan::kKnottedNames[index])) found = pukan::kSpline + index;
  }
  return found;
}

int pukan_run(const pukan::Plan* plan, const pukan::Tensors* tensors) {
  return pukan::in_dtype(*plan, [&](auto zero) { pukan::run<decltype(zero)>(*plan, *tensors); });
}

int pukan_run_stack(const pukan::LayerPlans* plans, pukan::Index count, const pukan::Tensors* ends,
                    void* const* addresses) {
  return pukan::in_dtype(plans->forward,
                         [&](auto zero) { pukan::run_stack<decltype(zero)>(plans, count, *ends, addresses); });
}
