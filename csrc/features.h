// The features psi and their derivatives, with lanes along rows. The formulas and names are back_ends/reference.py's.
#pragma once

#include "decays.h"
#include "matrix.h"

namespace pukan {

// Values to evaluate at, padded to whole vectors: x for a knotted basis, and positions in spacings for a grid.
template <class T>
struct Points {
  const T* x;
  Index count;
  const T* first = nullptr;  // the centre at which each one's window starts, if not 0

  PUKAN_INLINE Vec<T> first_at(Index r) const { return first ? load(first + r) : Vec<T>{}; }
};

// Where their features go.
template <class T>
struct Features {
  Matrix<T> psi[kMaxOrder + 1];  // by order: (window, rows)
  Matrix<T> totals;              // scratch, by order: (rows)
};

// An input's domain. In float, `lo_tail` holds what rounding took from lo, where that matters.
template <class T>
struct Domain {
  T lo = 0, lo_tail = 0, width = 1;

  Domain() = default;
  Domain(const T* pieces, const Plan& plan) {
    if (plan.domain_chosen == 0) return;
    const T unit = plan.domain_chosen == 1 ? 1 : 1 / plan.domain_chosen;
    const auto piece = [&](int index, int bound) { return pieces[(2 * index + bound) * plan.inputs] * unit; };
    T hi = 0, hi_tail = 0;
    for (int index = 0; index < (sizeof(T) == 4 ? 1 : kPieces); ++index) lo += piece(index, 0), hi += piece(index, 1);
    if (sizeof(T) == 4) lo_tail = piece(1, 0), hi_tail = piece(1, 1);
    width = (hi - lo) + (hi_tail - lo_tail);
  }

  // In spacings, where the last centre is at `last`.
  template <class X>
  PUKAN_INLINE X position(X x, T last) const {
    return (x - lo - lo_tail) / width * last;
  }
};

// Calls body(first, count) over `size` centres, several at a time so that their exponentials interleave.
template <int Order, class Body>
PUKAN_INLINE void in_batches(Index size, Body&& body) {
  for_blocks<(Order >= 4 ? 1 : Order < 2 ? kRegisters / 4 : 4)>(size, body);  // more would not fit in registers
}

// Keeps the sums of phi over the centres for `normalise`.
template <int Order, class T>
PUKAN_INLINE void store_totals(const Plan& plan, Vec<T> (&total)[Order + 1], Index r, const Features<T>& out) {
  total[0] += T(plan.guard);
  PUKAN_UNROLL for (int n = 0; n <= Order; ++n) store(out.totals[n] + r, plan.normalize ? total[n] : splat<T>(n == 0));
}

// Leibniz's rule on phi = psi * total, in place. The n-th derivative is also multiplied by gainⁿ.
template <int Order, class T>
void normalise(const Plan& plan, T gain, Index rows, Features<T> out) {
  constexpr T kBinomial[kMaxOrder + 1][kMaxOrder] = {{}, {1}, {1, 2}, {1, 3, 3}, {1, 4, 6, 4}, {1, 5, 10, 10, 5}};
  const Index window = plan.window;
  T gains[Order + 1] = {1};
  for (int n = 1; n <= Order; ++n) gains[n] = gains[n - 1] * gain;

  for (Index r = 0; r < rows; r += kLanes<T>) store(out.totals[0] + r, 1 / load(out.totals[0] + r));
  for (Index r = 0; r < rows; r += kLanes<T>) {
    Vec<T> total[Order + 1];
    PUKAN_UNROLL for (int n = 0; n <= Order; ++n) total[n] = load(out.totals[n] + r);
    for (Index k = 0; k < window; ++k) {
      Vec<T> psi[Order + 1];
      PUKAN_UNROLL for (int n = 0; n <= Order; ++n) {
        psi[n] = load(out.psi[n][k] + r);
        PUKAN_UNROLL for (int m = 0; m < n; ++m) psi[n] -= psi[m] * (kBinomial[n][m] * total[n - m]);
        psi[n] *= total[0];
        store(out.psi[n][k] + r, n ? psi[n] * gains[n] : psi[n]);
      }
    }
  }
}

// The stages are separate loops so that the latency of one vector's division hides behind the next vector's work.
template <int Order, bool IsRatio, class T, class Profile, class Decays>
void evaluate_with(Profile profile, Decays&& decays, const Plan& plan, T gain, Points<T> points, Features<T> out) {
  const T last = plan.centres - 1, reach = plan.reach;
  const Index window = plan.window, rows = points.count;

  for (Index r = 0; r < rows; r += kLanes<T>) {
    const Vec<T> t = clamp(load(points.x + r), -reach, last + reach);
    Vec<T> g = points.first_at(r), total[Order + 1] = {};
    const Place<T, IsRatio> place(t, last);
    decays.begin(t - g);
    in_batches<Order>(window, [&](Index first, auto count) __attribute__((always_inline)) {
      constexpr int kCount = count;
      Vec<T> decay[kCount], phi[Order + 1];
      decays.get(place, g, first, decay);
      PUKAN_UNROLL for (int j = 0; j < kCount; ++j) {
        profile.at(place, j ? g + T(j) : g, decay[j], phi);
        PUKAN_UNROLL for (int n = 0; n <= Order; ++n) total[n] += phi[n], store(out.psi[n][first + j] + r, phi[n]);
      }
      g += T(kCount);
    });
    store_totals<Order>(plan, total, r, out);
  }
  if (plan.normalize || Order > 0) normalise<Order>(plan, gain, rows, out);
}

// Calls body(order, profile) with the plan's.
template <class T, class Body>
PUKAN_INLINE void with_profile(const Plan& plan, Body&& body) {
  with_constant<0, kMaxOrder>(plan.order, [&](auto order) {
    with_constant<0, kFamilies - 1>(plan.family, [&](auto family) {
      body(order, std::tuple_element_t<family, Profiles<T, decltype(order)::value>>(plan));
    });
  });
}

// A grid's features up to plan.order. `gain` is the spacings in a unit of x.
template <class T>
void evaluate(const Plan& plan, T gain, Points<T> points, const Features<T>& out) {
  with_profile<T>(plan, [&](auto order, auto profile) {
    with_constant<0, 1>(plan.normalize && plan.guard == 0, [&](auto is_ratio) {
      using Profile = decltype(profile);
      constexpr int kOrder = decltype(order)::value;
      constexpr bool kIsRatio = decltype(is_ratio)::value;
      if constexpr (kIsRatio && std::is_same_v<Profile, Gaussian<T, kOrder>>) {
        if (GaussianWalk<T>::serves(plan)) {
          return evaluate_with<kOrder, true>(profile, GaussianWalk<T>(plan), plan, gain, points, out);
        }
      }
      evaluate_with<kOrder, kIsRatio>(profile, DirectDecays<T, Profile>{profile}, plan, gain, points, out);
    });
  });
}

}  // namespace pukan
