// One struct for each family of bases, with lanes along rows. The formulas and names are those in pukan_triton/bases.
//
// A profile is built from the plan, and is then asked about a `Place`. For centre g, `exponent` gives the base-2
// logarithm of its exponential factor, and `at` turns that factor into phi and its derivatives in t.
#pragma once

#include <tuple>

#include "api.h"

namespace pukan {

constexpr double kLog2E = 1.4426950408889634;

// The centre at or below t, at most `reach` beyond the ends; at the last centre, the one before.
template <class T>
PUKAN_INLINE Vec<T> cell_of(Vec<T> t, T last, T reach) {
  return t == last ? t - T(1) : floor<T>(clamp<T>(t, -reach, last + reach));
}

template <class T, bool IsRatio>
struct Place {
  static constexpr bool kIsRatio = IsRatio;
  Vec<T> t, anchor, cell;

  PUKAN_INLINE Place(Vec<T> t, T last)
      : t(t), anchor(IsRatio ? nearest<T>(clamp<T>(t, 0, last)) : t), cell(cell_of<T>(t, last, 3)) {}
  // At t from a lone centre 0.
  PUKAN_INLINE explicit Place(Vec<T> t) : t(t), anchor(t), cell(t) {}

  PUKAN_INLINE Vec<T> side(Vec<T> g) const { return cell >= g ? splat<T>(1) : splat<T>(-1); }
  PUKAN_INLINE Vec<T> distance(Vec<T> g) const { return side(g) * (t - g); }
  PUKAN_INLINE Vec<T> further_than_anchor(Vec<T> g) const {
    return IsRatio ? side(g) * (anchor - g) + (side(g) - side(anchor)) * (t - anchor) : distance(g);
  }
};

template <class T, int Order>
struct Gaussian {
  static constexpr const char* kName = "gaussian";
  T rate, rate_base2;

  explicit Gaussian(const Plan& plan)
      : rate(1 / (plan.scale * plan.scale)), rate_base2(kLog2E / plan.scale / plan.scale) {}

  template <class At>
  PUKAN_INLINE Vec<T> exponent(At place, Vec<T> g) const {
    const Vec<T> steps = g - place.anchor;
    return At::kIsRatio ? steps * (2 * rate_base2 * (place.t - place.anchor) - rate_base2 * steps)
                        : -rate_base2 * steps * steps;
  }

  template <class At>
  PUKAN_INLINE void at(At place, Vec<T> g, Vec<T> decay, Vec<T> (&phi)[Order + 1]) const {
    phi[0] = decay;
    PUKAN_UNROLL for (int n = 0; n < Order; ++n) {
      phi[n + 1] = 2 * rate * (g - place.anchor) * phi[n];
      if (n > 0 && !At::kIsRatio) phi[n + 1] -= 2 * rate * n * phi[n - 1];
    }
  }
};

template <class T, int Order>
struct Matern {
  static constexpr const char* kName = "matern";
  T rate_base2, polynomials[Order + 1][3];  // in the distance, with the chain rule's factors

  explicit Matern(const Plan& plan) : rate_base2(kLog2E * plan.constants[0] / plan.scale) {
    const double rate = plan.constants[0] / plan.scale;
    double q0 = 1, q1 = plan.constants[1] * rate, q2 = plan.constants[2] * rate * rate;
    for (T* q : polynomials) {
      q[0] = q0, q[1] = q1, q[2] = q2;
      q0 = q1 - rate * q0, q1 = 2 * q2 - rate * q1, q2 = -rate * q2;
    }
  }

  template <class At>
  PUKAN_INLINE Vec<T> exponent(At place, Vec<T> g) const {
    return -rate_base2 * place.further_than_anchor(g);
  }

  template <class At>
  PUKAN_INLINE void at(At place, Vec<T> g, Vec<T> decay, Vec<T> (&phi)[Order + 1]) const {
    const Vec<T> distance = place.distance(g);
    PUKAN_UNROLL for (int n = 0; n <= Order; ++n) {
      const T* q = polynomials[n];
      phi[n] = (q[0] + distance * (q[1] + distance * q[2])) * (n % 2 ? place.side(g) * decay : decay);
    }
  }
};

template <class T, int Order>
struct Cubic {
  static constexpr const char* kName = "cubic";

  explicit Cubic(const Plan&) {}

  template <class At>
  PUKAN_INLINE Vec<T> exponent(At, Vec<T>) const {
    return Vec<T>{};  // unused, so the exponential is compiled away
  }

  template <class At>
  PUKAN_INLINE void at(At place, Vec<T> g, Vec<T>, Vec<T> (&phi)[Order + 1]) const {
    const Vec<T> side = place.side(g), distance = place.distance(g);
    const Vec<T> outer = at_least<T>(2 - distance, 0), inner = at_least<T>(1 - distance, 0);
    phi[0] = T(1. / 6) * (outer * outer * outer) - T(4. / 6) * (inner * inner * inner);
    if constexpr (Order >= 1) phi[1] = side * (2 * inner * inner - T(0.5) * outer * outer);
    if constexpr (Order >= 2) phi[2] = outer - 4 * inner;
    if constexpr (Order >= 3) {
      const Vec<T> cells_away = side * (place.cell + T(0.5) - g);
      phi[3] = cells_away < 1 ? 3 * side : cells_away < 2 ? -side : 0 * place.t;
    }
    for (int n = 4; n <= Order; ++n) phi[n] = 0 * place.t;
  }
};

template <class T, int Order>
struct Sech2 {
  static constexpr const char* kName = "sech2";
  T rate, rate_base2;

  explicit Sech2(const Plan& plan) : rate(2 / plan.scale), rate_base2(2 * kLog2E / plan.scale) {}

  template <class At>
  PUKAN_INLINE Vec<T> exponent(At place, Vec<T> g) const {
    return -rate_base2 * place.further_than_anchor(g);
  }

  template <class At>
  PUKAN_INLINE void at(At place, Vec<T> g, Vec<T> decay, Vec<T> (&phi)[Order + 1]) const {
    Vec<T> q[1] = {At::kIsRatio ? -rate_base2 * place.distance(g) : decay};
    if (At::kIsRatio) exp2<T>(q);
    const Vec<T> inverse = 1 / (1 + q[0]), k = 4 * decay * inverse * inverse;
    const Vec<T> u = rate * place.side(g) * (q[0] - 1) * inverse;  // k' / k
    const Vec<T> u2 = u * u;
    const T r2 = rate * rate;
    const Vec<T> over_k[] = {splat<T>(1),
                             u,
                             T(1.5) * u2 - r2 / 2,
                             u * (3 * u2 - 2 * r2),
                             T(7.5) * u2 * (u2 - r2) + r2 * r2,
                             u * (u2 * (T(22.5) * u2 - 30 * r2) + T(8.5) * r2 * r2)};
    PUKAN_UNROLL for (int n = 0; n <= Order; ++n) phi[n] = k * over_k[n];
  }
};

template <class T, int Order>
using Profiles = std::tuple<Gaussian<T, Order>, Matern<T, Order>, Cubic<T, Order>, Sech2<T, Order>>;
constexpr int kFamilies = std::tuple_size_v<Profiles<float, 0>>;

}  // namespace pukan
