// The features psi and their derivatives, with lanes along rows. The formulas and names are back_ends/reference.py's.
//
// A profile is placed at a vector of positions t. For centre g, `exponent` gives the base-2 logarithm of its
// exponential factor, and `at` turns that factor into phi and its derivatives in t.
#pragma once

#include "api.h"
#include "matrix.h"

namespace pukan {

constexpr double kLog2E = 1.4426950408889634;

template <class T>
PUKAN_INLINE Vec<T> cell_of(Vec<T> t, T last) {
  return t == last ? t - T(1) : floor<T>(clamp<T>(t, -3, last + 3));
}

template <class T>
PUKAN_INLINE Vec<T> side_of(Vec<T> cell, Vec<T> g) {
  return cell >= g ? splat<T>(1) : splat<T>(-1);
}

template <class T, int Order, bool Shifted>
struct Gaussian {
  T rate, rate_base2;
  Vec<T> anchor, offset;

  explicit Gaussian(const Plan& plan)
      : rate(1 / (plan.scale * plan.scale)), rate_base2(kLog2E / (plan.scale * plan.scale)) {}

  PUKAN_INLINE void place(Vec<T> t, T last) {
    anchor = Shifted ? nearest<T>(clamp<T>(t, 0, last)) : t;
    offset = 2 * rate_base2 * (t - anchor);
  }

  PUKAN_INLINE Vec<T> exponent(Vec<T> g) const { return (g - anchor) * (offset - rate_base2 * (g - anchor)); }

  PUKAN_INLINE void at(Vec<T> g, Vec<T> decay, Vec<T> (&phi)[Order + 1]) const {
    const Vec<T> j = g - anchor;
    phi[0] = decay;
    PUKAN_UNROLL for (int n = 0; n < Order; ++n) {
      phi[n + 1] = 2 * rate * j * phi[n];
      if (n > 0 && !Shifted) phi[n + 1] -= 2 * rate * n * phi[n - 1];
    }
  }
};

template <class T, int Order, bool Shifted>
struct Matern {
  T rate, rate_base2, polynomials[Order + 1][3];  // in the distance, with the chain rule's factors
  Vec<T> t, cell, anchor, anchor_side;

  explicit Matern(const Plan& plan) : rate(plan.rate / plan.scale), rate_base2(kLog2E * plan.rate / plan.scale) {
    double chain = 1;
    for (int n = 0; n <= Order; ++n, chain *= plan.rate / plan.scale) {
      double factor = chain;
      for (int k = 0; k < 3; ++k, factor *= plan.rate / plan.scale) polynomials[n][k] = plan.polynomials[n][k] * factor;
    }
  }

  PUKAN_INLINE void place(Vec<T> position, T last) {
    t = position;
    cell = cell_of(t, last);
    anchor = nearest<T>(clamp<T>(t, 0, last));
    anchor_side = side_of<T>(cell, anchor);
  }

  PUKAN_INLINE Vec<T> exponent(Vec<T> g) const {
    const Vec<T> side = side_of<T>(cell, g);
    return rate_base2 * (Shifted ? side * (g - anchor) - (side - anchor_side) * (t - anchor) : side * (g - t));
  }

  PUKAN_INLINE void at(Vec<T> g, Vec<T> decay, Vec<T> (&phi)[Order + 1]) const {
    const Vec<T> side = side_of<T>(cell, g), distance = side * (t - g);
    PUKAN_UNROLL for (int n = 0; n <= Order; ++n) {
      const T* q = polynomials[n];
      phi[n] = (q[0] + distance * (q[1] + distance * q[2])) * (n % 2 ? side * decay : decay);
    }
  }
};

template <class T, int Order>
struct Cubic {
  Vec<T> t, cell;

  explicit Cubic(const Plan&) {}

  PUKAN_INLINE void place(Vec<T> position, T last) {
    t = position;
    cell = cell_of(t, last);
  }

  PUKAN_INLINE Vec<T> exponent(Vec<T>) const { return Vec<T>{}; }  // unused, so the exponential is compiled away

  PUKAN_INLINE void at(Vec<T> g, Vec<T>, Vec<T> (&phi)[Order + 1]) const {
    const Vec<T> side = side_of<T>(cell, g), distance = side * (t - g);
    const Vec<T> outer = at_least<T>(2 - distance, 0), inner = at_least<T>(1 - distance, 0);
    phi[0] = T(1. / 6) * (outer * outer * outer) - T(4. / 6) * (inner * inner * inner);
    if constexpr (Order >= 1) phi[1] = side * (2 * inner * inner - T(0.5) * outer * outer);
    if constexpr (Order >= 2) phi[2] = outer - 4 * inner;
    if constexpr (Order >= 3) {
      const Vec<T> cells_away = side * (cell + T(0.5) - g);
      phi[3] = cells_away < 1 ? 3 * side : cells_away < 2 ? -side : 0 * t;
    }
  }
};

// Where one input's features go.
template <class T>
struct Features {
  Matrix<T> psi[kMaxOrder + 1];  // by order: (window, rows)
  std::int32_t* first;           // the centre at which each row's window starts
  Matrix<T> totals;              // scratch, by order: (rows)
};

// The stages are separate loops so that the latency of one vector's division hides behind the next vector's work.
template <int Order, class T, class Profile>
void evaluate_with(Profile profile, const Plan& plan, Index input, T* x, Index rows, Features<T> out) {
  const T* bounds = static_cast<const T*>(plan.bounds);
  const T lo = bounds[input], width = bounds[plan.inputs + input];
  const T last = plan.centres - 1, reach = plan.reach, guard = plan.guard;
  const Index window = plan.window;

  for (Index r = 0; r < rows; r += kLanes<T>)
    store(x + r, clamp((load(x + r) - lo) / width * last, -reach, last + reach));

  T gains[Order + 1] = {1};
  for (int n = 1; n <= Order; ++n) gains[n] = gains[n - 1] * (last / width);

  for (Index r = 0; r < rows; r += kLanes<T>) {
    const Vec<T> t = load(x + r);
    Vec<T> g = {}, total[Order + 1] = {};
    if (window < plan.centres) {
      const Vec<T> start = t - (T(window) / 2 - 1);
      g = floor<T>(start > 0 ? clamp<T>(start, 0, plan.centres - window) : g);  // NaN starts at 0
      constexpr int kBytes = 4 * kLanes<T>;
      store<std::int32_t, kBytes>(out.first + r, __builtin_convertvector(g, Vec<std::int32_t, kBytes>));
    }
    profile.place(t, last);
    Index k = 0;
    const auto centres_by = [&](auto count) __attribute__((always_inline)) {
      constexpr int kCount = count;
      for (; k + kCount <= window; k += kCount, g += T(kCount)) {
        Vec<T> decay[kCount], phi[Order + 1];
        PUKAN_UNROLL for (int j = 0; j < kCount; ++j) decay[j] = profile.exponent(j ? g + T(j) : g);
        exp2<T>(decay);
        PUKAN_UNROLL for (int j = 0; j < kCount; ++j) {
          profile.at(j ? g + T(j) : g, decay[j], phi);
          PUKAN_UNROLL for (int n = 0; n <= Order; ++n) total[n] += phi[n], store(out.psi[n][k + j] + r, phi[n]);
        }
      }
    };
    centres_by(std::integral_constant<int, 4>());
    centres_by(std::integral_constant<int, 1>());
    total[0] = 1 / (total[0] + guard);
    PUKAN_UNROLL for (int n = 0; n <= Order; ++n)
        store(out.totals[n] + r, plan.normalize ? total[n] : splat<T>(n == 0));
  }
  if (!plan.normalize && Order == 0) return;

  for (Index r = 0; r < rows; r += kLanes<T>) {  // Leibniz's rule on phi = psi * total
    constexpr T kBinomial[4][3] = {{}, {1}, {1, 2}, {1, 3, 3}};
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

// One input's features up to plan.order, for `rows` values x padded to whole vectors. Overwrites x.
template <class T>
void evaluate(const Plan& plan, Index input, T* x, Index rows, const Features<T>& out) {
  with_constant<0, kMaxOrder>(plan.order, [&](auto order) {
    constexpr int kOrder = order;
    const auto run = [&](auto profile) { evaluate_with<kOrder>(profile, plan, input, x, rows, out); };
    with_constant<0, 1>(plan.normalize && plan.guard == 0, [&](auto shifted) {
      switch (plan.family) {
        case kGaussian:
          return run(Gaussian<T, kOrder, shifted>(plan));
        case kMatern:
          return run(Matern<T, kOrder, shifted>(plan));
        case kCubic:
          return run(Cubic<T, kOrder>(plan));
      }
    });
  });
}

}  // namespace pukan
