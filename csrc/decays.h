// Two ways to the exponential factors of a window's features. After `begin`, `get` gives several centres' at a time.
#pragma once

#include <cmath>

#include "profiles.h"

namespace pukan {

// One exponential for each centre.
template <class T, class Profile>
struct DirectDecays {
  Profile profile;

  PUKAN_INLINE void begin(Vec<T>) const {}

  // `g` is the centre that stands at `index` in the window.
  template <class At, int Count>
  PUKAN_INLINE void get(At place, Vec<T> g, Index, Vec<T> (&decay)[Count]) const {
    PUKAN_UNROLL for (int j = 0; j < Count; ++j) decay[j] = profile.exponent(place, j ? g + T(j) : g);
    exp2<T>(decay);
  }
};

// One exponential for a whole window of normalised Gaussians, whose common factor does not matter.
//
// With t at a distance d from centre 0, Gaussian k + 1 is Gaussian k times exp(2 d / scale²) exp(-(2 k + 1) / scale²).
// Each row walks in from the end of the window that is nearer to it, so that nothing overflows far outside. Only the
// ratios of neighbours matter, so rounding errors do not add up.
template <class T>
class GaussianWalk {
 public:
  static bool serves(const Plan& plan) {
    const double half = plan.window / 2.0 + 2;  // with a margin, for the factors of one step
    return plan.window > 1 && plan.window <= kLongest && kLog2E * half * half <= 100 * plan.scale * plan.scale;
  }

  explicit GaussianWalk(const Plan& plan) : last_(plan.window - 1), rate_(2 * kLog2E / plan.scale / plan.scale) {
    double fall = std::exp(-1 / plan.scale / plan.scale);
    const double step = std::exp(-2 / plan.scale / plan.scale);
    for (Index k = 0; k < last_; ++k, fall *= step) falls_[k] = fall;
  }

  // t is counted from the window's first centre.
  PUKAN_INLINE void begin(Vec<T> t) {
    from_last_ = T(last_) - t < t;
    Vec<T> rise[1] = {rate_ * (from_last_ ? T(last_) - t : t)}, value = splat<T>(1);
    exp2<T>(rise);
    for (Index k = 0; k < last_; ++k) walked_[k] = value, value *= rise[0] * falls_[k];
    walked_[last_] = value;
  }

  template <class At, int Count>
  PUKAN_INLINE void get(At, Vec<T>, Index index, Vec<T> (&decay)[Count]) const {
    PUKAN_UNROLL for (int j = 0; j < Count; ++j) decay[j] =
        from_last_ ? walked_[last_ - index - j] : walked_[index + j];
  }

 private:
  static constexpr Index kLongest = 64;
  const Index last_;
  const T rate_;
  T falls_[kLongest];
  Vec<T> walked_[kLongest];
  decltype(Vec<T>() < 0) from_last_;
};

}  // namespace pukan
