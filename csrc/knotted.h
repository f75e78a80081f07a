// The bases of pukan_triton/bases/knotted.py, whose features one row of `knots` places. Lanes run along rows.
#pragma once

#include <vector>

#include "features.h"

namespace pukan {

constexpr int kMaxSplineDegree = 5, kMaxTerms = 33;
constexpr double kBumpReach = 1e3, kTau = 6.283185307179586;

// Their numbers follow the profiles'.
constexpr const char* kKnottedNames[] = {"spline", "wave", "polynomial"};
enum KnottedFamily : Index { kSpline = kFamilies, kWave, kPolynomial };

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

template <class T>
void evaluate_waves(const Plan& plan, const T* knots, const T* x, Index rows, const Features<T>& out) {
  for (Index g = 0; g < plan.centres; ++g) {
    const T frequency = knots[g], phase = knots[plan.centres + g];
    T gain = 1;
    for (Index n = 0; n <= plan.order; ++n, gain *= T(kTau) * frequency) {
      const T shift = phase + T(0.25) * n;  // a derivative is a quarter turn ahead
      for (Index r = 0; r < rows; r += kLanes<T>) {
        const Vec<T> turns = frequency * load(x + r);
        store(out.psi[n][g] + r, gain * sine_of_turns<T>(turns - nearest<T>(turns) + shift));
      }
    }
  }
}

template <class T>
void evaluate_polynomials(const Plan& plan, const T* knots, const T* x, Index rows, Features<T> out) {
  const T middle = knots[0], rate = knots[1], *coefficients = knots + 2;
  const Index count = plan.centres, terms = (plan.knots - 2) / count;
  const bool in_powers = plan.constants[0];
  Vec<T> chebyshev[kMaxOrder + 1][kMaxTerms];  // by order of derivative
  for (Index r = 0; r < rows; r += kLanes<T>) {
    const Vec<T> u = (load(x + r) - middle) * rate;
    for (Index n = 0; n <= plan.order; ++n) {
      Vec<T>* own = chebyshev[n];
      own[0] = splat<T>(n == 0);
      for (Index k = 1; k < terms; ++k) {
        const Vec<T> raised = n ? u * own[k - 1] + n * rate * chebyshev[n - 1][k - 1] : u * own[k - 1];
        own[k] = k > 1 && !in_powers ? 2 * raised - own[k - 2] : raised;
      }
      for (Index g = 0; g < count; ++g) {
        Vec<T> sum = {};
        for (Index k = 0; k < terms; ++k) sum += coefficients[g * terms + k] * own[k];
        store(out.psi[n][g] + r, sum);
      }
    }
  }
}

// One input's features up to plan.order. Only splines have a window.
template <class T>
void evaluate_knotted(const Plan& plan, const T* knots, Points<T> points, const Features<T>& out) {
  const T* x = points.x;
  const Index rows = points.count;
  if (plan.family == kWave) return evaluate_waves(plan, knots, x, rows, out);
  if (plan.family == kPolynomial) return evaluate_polynomials(plan, knots, x, rows, out);
  if (plan.family == kSpline) {
    return with_constant<1, kMaxSplineDegree>(plan.knots - plan.centres - 1, [&](auto degree) {
      evaluate_splines<decltype(degree)::value>(plan, knots, points, out);
    });
  }
  with_profile<T>(plan, [&](auto order, auto profile) {
    evaluate_bumps<decltype(order)::value>(profile, plan, knots, x, rows, out);
  });
}

}  // namespace pukan
