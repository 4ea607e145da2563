#include "tensorflow/c_api.h"

#include <dlfcn.h>

#include <bit>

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

// Before 2.22, TensorFlow passes the address of a std::function on its own stack. To copy that is
// right in any release, but would leak the original where it is on the heap.
std::function<void()> keep(Done* done) {
  constexpr uintptr_t kCallersFrameBytes = uintptr_t{64} << 10U;
  const auto frame = std::bit_cast<uintptr_t>(__builtin_frame_address(0));
  if (std::bit_cast<uintptr_t>(done) - frame > kCallersFrameBytes) {
    return [done] { api().finish(done); };
  }
#ifdef __GLIBCXX__
  return *reinterpret_cast<const std::function<void()>*>(done);
#else
  throw Failure(kUnknown, "Before TensorFlow 2.22, adaptrain must be built with libstdc++.");
#endif
}

Status::Status(const Failure& failure) : Status() {
  api().set_status(get(), failure.code, failure.what());
}

void Status::check() const {
  if (const int code = api().code(get()); code != kOk) throw Failure(code, api().message(get()));
}

}  // namespace adaptrain::tf
