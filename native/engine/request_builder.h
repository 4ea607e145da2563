// Makes requests from what callers pass. Each function throws std::invalid_argument rather than let
// the engine touch memory that is not the caller's.
#pragma once

#include <string_view>
#include <vector>

#include "common/topology.h"
#include "engine/request.h"

namespace adaptrain {

struct Operand {
  DataType type = DataType::kUint8;
  Shape shape;
  Memory memory;
};

// For a collective without rows.
RequestPtr single_request(const Topology& set, std::string_view name, const Treatment& treatment,
                          Operand tensor);

RequestPtr group_request(const Topology& set, std::string_view name, const Treatment& treatment,
                         std::vector<Operand> tensors, std::vector<int64_t> splits);

}  // namespace adaptrain
