// The bases of pukan_triton/bases/knotted.py, whose features one row of `knots` places. Lanes run along rows.
#pragma once

#include <vector>

#include "features.h"

namespace pukan {

constexpr int kMaxSplineDegree = 5, kMaxTerms = 33;
constexpr Index kMostSwept = 44;  // knots. With more, it is faster to make only the splines that reach a row
constexpr double kBumpReach = 1e3, kTau = 6.283185307179586;

// Their numbers follow the profiles'.
constexpr const char* kKnottedNames[] = {"spline", "wave", "polynomial", "softmax"};
enum KnottedFamily : Index { kSpline = kFamilies, kWave, kPolynomial, kSoftmax };

// The first spline to reach x, which is below 0 or past the last one near the ends.
template <class T>
PUKAN_INLINE Vec<T> lowest_spline(const Plan& plan, const T* knots, Vec<T> x) {
  decltype(x < x) passed = {};
  for (Index j = 0; j < plan.knots; ++j) passed -= x >= knots[j];  // a comparison that holds is -1
  return __builtin_convertvector(passed, Vec<T>) - T(plan.knots - plan.centres);
}

// Only Degree + 1 splines reach a row. They are made from the knots around its cell, and then put in their places.
template <int Degree, class T>
__attribute__((flatten)) void evaluate_splines(const Plan& plan, const T* knots, Points<T> points, Features<T> out) {
  constexpr Index kAround = round_up(2 * Degree + 2, 4);
  const Index knot_count = plan.knots, window = plan.window, order = plan.order;
  const bool is_sorted = std::is_sorted(knots, knots + knot_count), forgiving = plan.forgiving;
  // Beyond the ends, the end knots stand in: they shape only splines that do not exist.
  std::vector<T> padded(knot_count + kAround, knots[knot_count - 1]);
  std::copy_n(knots, knot_count, std::fill_n(padded.begin(), Degree + 1, knots[0]));

  for (Index r = 0; r < points.count; r += kLanes<T>) {
    const Vec<T> at = load(points.x + r), lowest = lowest_spline(plan, knots, at), first = points.first_at(r);
    std::int32_t passed[kLanes<T>];  // knots
    store_integers<T>(passed, lowest + T(Degree + 1));

    T by_row[kLanes<T>][kAround], by_knot[kAround][kLanes<T>];
    PUKAN_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) std::copy_n(&padded[passed[lane]], kAround, by_row[lane]);
    transpose<false, T>({by_row[0], kAround}, {by_knot[0], kLanes<T>}, kLanes<T>, kAround);
    Vec<T> left[Degree + 1], right[Degree + 1];
    PUKAN_UNROLL for (int j = 0; j <= Degree; ++j) left[j] = load(by_knot[Degree - j]),
                                                   right[j] = load(by_knot[Degree + 1 + j]);

    Vec<T> inverse_span[Degree][Degree], lower_share[Degree][Degree] = {};  // by step, and by spline
    PUKAN_UNROLL for (int step = 0; step < Degree; ++step) {
      PUKAN_UNROLL for (int j = 0; j <= step; ++j) inverse_span[step][j] = 1 / (right[j] - left[step - j]);
    }

    const Vec<T> elsewhere = !is_sorted ? splat(std::numeric_limits<T>::quiet_NaN()) : forgiving ? Vec<T>{} : 0 * at;
    for (Index n = 0; n <= order; ++n) {
      Vec<T> phi[Degree + 1] = {splat<T>(n == 0)};
      PUKAN_UNROLL for (int step = 0; step < Degree; ++step) {
        Vec<T> rising = {};
        PUKAN_UNROLL for (int j = 0; j <= step; ++j) {
          const Vec<T> share = phi[j] * inverse_span[step][j], slope = T(n) * lower_share[step][j];
          phi[j] = rising + ((right[j] - at) * share - slope);
          rising = (at - left[step - j]) * share + slope;
          lower_share[step][j] = share;
        }
        phi[step + 1] = rising;
        if (forgiving) {
          phi[0] = left[step + 1] == left[0] ? Vec<T>{} : phi[0];
          phi[step + 1] = right[step + 1] == right[0] ? Vec<T>{} : phi[step + 1];
        }
      }
      Vec<T> place = first - lowest;  // of the window's centre among the splines that reach x
      for (Index k = 0; k < window; ++k, place += 1) {
        Vec<T> value = {};
        PUKAN_UNROLL for (int j = 0; j <= Degree; ++j) value = place == T(j) ? phi[j] : value;
        store(out.psi[n][k] + r, value + elsewhere);
      }
    }
  }
}

// Every spline, and its slope if Order is 1, in one sweep over knots that are all distinct. All rows share the
// divisions, and nothing is gathered.
template <int Degree, int Order, class T>
void sweep_splines(const Plan& plan, const T* knots, Points<T> points, Features<T> out) {
  const Index knot_count = plan.knots;
  const bool forgiving = plan.forgiving;
  T inverse_span[Degree][kMostSwept];  // by step, and by the knot at which the span ends
  for (int step = 0; step < Degree; ++step) {
    std::fill_n(inverse_span[step], step + 1, T(0));
    for (Index end = step + 1; end < knot_count; ++end)
      inverse_span[step][end] = 1 / (knots[end] - knots[end - step - 1]);
  }

  for (Index r = 0; r < points.count; r += kLanes<T>) {
    Vec<T> at = load(points.x + r);
    if (forgiving) at = 0 * at == 0 ? at : splat(knots[knot_count - 1]);
    Vec<T> past[Degree + 2] = {at - knots[0]}, earlier_share[Degree] = {};  // x minus each of the latest knots
    for (Index end = 1; end < knot_count; ++end) {
      PUKAN_UNROLL for (int j = Degree + 1; j > 0; --j) past[j] = past[j - 1];
      past[0] = at - knots[end];
      Vec<T> phi = {}, slope = {};
      PUKAN_UNROLL for (int step = 0; step < Degree; ++step) {
        const Vec<T> inverse = splat(inverse_span[step][end]);
        const Vec<T> share = step ? phi * inverse : ((past[1] >= 0) & (past[0] < 0)) ? inverse : Vec<T>{};
        phi = past[step + 2] * earlier_share[step] - past[0] * share;
        slope = earlier_share[step] - share;
        earlier_share[step] = share;
      }
      if (end <= Degree) continue;
      store(out.psi[0][end - Degree - 1] + r, phi);
      if (Order) store(out.psi[1][end - Degree - 1] + r, T(Degree) * slope + 0 * at);  // NaN where x is
    }
  }
}

template <class T>
bool can_sweep(const Plan& plan, const T* knots) {
  if (plan.order > 1 || plan.window < plan.centres || plan.knots > kMostSwept) return false;
  return std::adjacent_find(knots, knots + plan.knots, [](T a, T b) { return !(b - a > 0); }) == knots + plan.knots;
}

template <int Order, class T, class Profile>
void evaluate_bumps(Profile profile, const Plan& plan, const T* knots, const T* x, Index rows, Features<T> out) {
  const T *centres = knots, *rates = knots + plan.centres;
  for (Index r = 0; r < rows; r += kLanes<T>) {
    const Vec<T> at = load(x + r), zero = {};
    Vec<T> total[Order + 1] = {};
    in_batches<Order>(plan.centres, [&](Index first, auto count) __attribute__((always_inline)) {
      constexpr int kCount = count;
      Vec<T> u[kCount], decay[kCount], phi[Order + 1];
      PUKAN_UNROLL for (int j = 0; j < kCount; ++j) {
        u[j] = clamp<T>((at - centres[first + j]) * rates[first + j], -kBumpReach, kBumpReach);
        decay[j] = profile.exponent(Place<T, false>(u[j]), zero);
      }
      exp2<T>(decay);
      PUKAN_UNROLL for (int j = 0; j < kCount; ++j) {
        profile.at(Place<T, false>(u[j]), zero, decay[j], phi);
        const Vec<T> gain = plan.forgiving ? (u[j] == 0 ? zero : splat(rates[first + j])) : splat(rates[first + j]);
        Vec<T> power = splat<T>(1);
        PUKAN_UNROLL for (int n = 0; n <= Order; ++n) {
          total[n] += phi[n] * power, store(out.psi[n][first + j] + r, phi[n] * power);
          power *= gain;
        }
      }
    });
    store_totals<Order>(plan, total, r, out);
  }
  if (plan.normalize) normalise<Order>(plan, T(1), rows, out);
}

// Gaussian bumps, each divided by the nearest one before they are normalised.
template <int Order, class T>
void evaluate_softmax(const Plan& plan, const T* knots, const T* x, Index rows, Features<T> out) {
  const T *centres = knots, *rates = knots + plan.centres;
  const auto size = [](Vec<T> u) { return u < 0 ? -u : u; };
  for (Index r = 0; r < rows; r += kLanes<T>) {
    const Vec<T> at = load(x + r);
    Vec<T> nearest = splat(std::numeric_limits<T>::infinity()), its_rate = {}, total[Order + 1] = {};
    for (Index g = 0; g < plan.centres; ++g) {
      const Vec<T> u = (at - centres[g]) * rates[g];
      const auto is_nearer = size(u) < size(nearest);
      nearest = is_nearer ? u : nearest, its_rate = is_nearer ? splat(rates[g]) : its_rate;
    }
    for (Index g = 0; g < plan.centres; ++g) {
      const Vec<T> u = (at - centres[g]) * rates[g], slope = 2 * (nearest * its_rate - u * rates[g]);
      const Vec<T> curvature = 2 * (its_rate - rates[g]) * (its_rate + rates[g]);
      Vec<T> phi[1] = {T(kLog2E) * (size(nearest) - size(u)) * (size(nearest) + size(u))}, lower = {};
      exp2<T>(phi);
      PUKAN_UNROLL for (int n = 0; n <= Order; ++n) {
        total[n] += phi[0], store(out.psi[n][g] + r, phi[0]);
        lower = std::exchange(phi[0], slope * phi[0] + T(n) * curvature * lower);
      }
    }
    store_totals<Order>(plan, total, r, out);
  }
  normalise<Order>(plan, T(1), rows, out);
}

// Calls body(first row, count) over several vectors of rows at a time, so that their chains of operations interleave.
template <class T, class Body>
PUKAN_INLINE void for_row_vectors(Index rows, Body&& body) {
  for_blocks<4>(ceil_div(rows, kLanes<T>),
                [&](Index first, auto count) __attribute__((always_inline)) { body(first * kLanes<T>, count); });
}

template <class T>
void evaluate_waves(const Plan& plan, const T* knots, const T* x, Index rows, Features<T> out) {
  for (Index g = 0; g < plan.centres; ++g) {
    const T frequency = knots[g], phase = knots[plan.centres + g];
    T gain = 1;
    for (Index n = 0; n <= plan.order; ++n, gain *= T(kTau) * frequency) {
      const T shift = phase + T(0.25) * n;  // a derivative is a quarter turn ahead
      for_row_vectors<T>(rows, [&, to = out.psi[n][g]](Index r, auto count) __attribute__((always_inline)) {
        constexpr int kCount = count;
        Vec<T> turns[kCount];
        PUKAN_UNROLL for (int j = 0; j < kCount; ++j) {
          const Vec<T> unreduced = frequency * load(x + r + j * kLanes<T>);
          turns[j] = unreduced - nearest<T>(unreduced) + shift;
        }
        sine_of_turns<T>(turns);
        PUKAN_UNROLL for (int j = 0; j < kCount; ++j) store(to + r + j * kLanes<T>, gain * turns[j]);
      });
    }
  }
}

template <class T>
void evaluate_polynomials(const Plan& plan, const T* knots, const T* x, Index rows, Features<T> out) {
  const T middle = knots[0], rate = knots[1], *coefficients = knots + 2;
  const Index features = plan.centres, terms = (plan.knots - 2) / features, order = plan.order;
  const bool in_powers = plan.constants[0];
  for_row_vectors<T>(rows, [&](Index r, auto count) __attribute__((always_inline)) {
    constexpr int kCount = count;
    Vec<T> u[kCount], chebyshev[2][kMaxTerms][kCount];  // of this order of derivative and the one before, in turn
    PUKAN_UNROLL for (int j = 0; j < kCount; ++j) u[j] = (load(x + r + j * kLanes<T>) - middle) * rate;
    for (Index n = 0; n <= order; ++n) {
      const auto own = chebyshev[n % 2], lower = chebyshev[1 - n % 2];
      std::fill_n(own[0], kCount, splat<T>(n == 0));
      for (Index k = 1; k < terms; ++k) {
        PUKAN_UNROLL for (int j = 0; j < kCount; ++j) {
          const Vec<T> raised = n ? u[j] * own[k - 1][j] + n * rate * lower[k - 1][j] : u[j] * own[k - 1][j];
          own[k][j] = k > 1 && !in_powers ? 2 * raised - own[k - 2][j] : raised;
        }
      }
      for (Index g = 0; g < features; ++g) {
        Vec<T> sum[kCount] = {};
        for (Index k = 0; k < terms; ++k) {
          PUKAN_UNROLL for (int j = 0; j < kCount; ++j) sum[j] += coefficients[g * terms + k] * own[k][j];
        }
        PUKAN_UNROLL for (int j = 0; j < kCount; ++j) store(out.psi[n][g] + r + j * kLanes<T>, sum[j]);
      }
    }
  });
}

// One input's features up to plan.order. Only splines have a window.
template <class T>
void evaluate_knotted(const Plan& plan, const T* knots, Points<T> points, const Features<T>& out) {
  const T* x = points.x;
  const Index rows = points.count;
  if (plan.family == kWave) return evaluate_waves(plan, knots, x, rows, out);
  if (plan.family == kPolynomial) return evaluate_polynomials(plan, knots, x, rows, out);
  if (plan.family == kSoftmax) {
    return with_constant<0, kMaxOrder>(
        plan.order, [&](auto order) { evaluate_softmax<decltype(order)::value>(plan, knots, x, rows, out); });
  }
  if (plan.family == kSpline) {
    return with_constant<1, kMaxSplineDegree>(plan.knots - plan.centres - 1, [&](auto degree) {
      constexpr int kDegree = degree;
      if (!can_sweep(plan, knots)) return evaluate_splines<kDegree>(plan, knots, points, out);
      (plan.order ? sweep_splines<kDegree, 1, T> : sweep_splines<kDegree, 0, T>)(plan, knots, points, out);
    });
  }
  with_profile<T>(plan, [&](auto order, auto profile) {
    evaluate_bumps<decltype(order)::value>(profile, plan, knots, x, rows, out);
  });
}

}  // namespace pukan
