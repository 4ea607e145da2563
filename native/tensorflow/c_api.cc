#include "tensorflow/c_api.h"

#include <dlfcn.h>

namespace adaptrain::tf {

Code code_of(Gateway::Fault fault) {
  if (fault == Gateway::Fault::kNone) return kOk;
  if (fault == Gateway::Fault::kInvalid) return kInvalidArgument;
  return fault == Gateway::Fault::kRefused ? kFailedPrecondition : kUnknown;
}

Symbol::Symbol(const char* name, const char* library) {
  // Python loads TensorFlow's libraries privately, so a global search would miss them.
  if (void* handle = ::dlopen(library, RTLD_NOW | RTLD_NOLOAD)) address_ = ::dlsym(handle, name);
  if (address_ == nullptr) throw std::runtime_error(library + std::string(" has no ") + name);
}

const Api& api() {
  static const Api found;
  return found;
}

Status::Status(const Failure& failure) : Status() {
  api().set_status(get(), failure.code, failure.what());
}

void Status::check() const {
  if (const int code = api().code(get()); code != kOk) throw Failure(code, api().message(get()));
}

}  // namespace adaptrain::tf
