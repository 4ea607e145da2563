// Every collective, computed plainly in one place.
#pragma once

#include <cstdint>
#include <vector>

#include "collectives/spec.h"

namespace adaptrain::test {

using Values = std::vector<double>;

// What one member of a set passes for one tensor.
struct Contribution {
  int rank = 0;
  bool joined = false;
  Values values;
  std::vector<int64_t> splits;
  bool lost = false;
};

// The result on the member at `index`. A row has `width` elements.
Values reference_result(const Treatment& treatment, const std::vector<Contribution>& members,
                        size_t width, size_t index);

}  // namespace adaptrain::test
