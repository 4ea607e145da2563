#pragma once

#include <nanobind/nanobind.h>

#include "bindings/session.h"

namespace adaptrain {

// What Python needs to learn of a lost rank, and to go on without it.
void define_recovery(const nanobind::module_& module, nanobind::class_<Session>& session_class);

}  // namespace adaptrain
