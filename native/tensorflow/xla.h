// Custom calls for functions that XLA compiles, where ordinary ops cannot run.
#pragma once

#include <string>

namespace adaptrain::tf {

// Returns what kept them from being registered, or nothing.
std::string register_xla_handlers();

}  // namespace adaptrain::tf
