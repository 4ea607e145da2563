#include "tensorflow/xla.h"

#include <array>
#include <span>
#include <utility>

#include "tensorflow/c_api.h"
#include "tensorflow/kernels.h"

namespace adaptrain::tf {
namespace {

// XLA's foreign function interface, as far as it is used. The layouts hold for these versions.
constexpr int kOldestMinor = 1;
constexpr int kNewestMinor = 4;

struct Extension {
  size_t size;
  int type;
  Extension* next;
};

struct Version {
  size_t size;
  Extension* extension;
  int major;
  int minor;
};

struct Metadata {
  size_t size;
  Version version;
  uint32_t traits;
};

struct MetadataExtension {
  static constexpr int kType = 1;

  Extension base;
  Metadata* metadata;
};

struct Error;
struct ErrorArguments {
  size_t size;
  Extension* extension;
  const char* message;
  int code;
};

struct Buffer {
  size_t size;
  Extension* extension;
  int type;
  void* data;
  int64_t dimensions;
  const int64_t* extents;

  Shape shape() const { return {extents, extents + dimensions}; }
  template <typename Element>
  std::span<const Element> values(size_t least = 0) const {
    const std::span<const Element> all(static_cast<const Element*>(data),
                                       count_of({extents, extents + dimensions}));
    if (all.size() < least) throw Failure(kInvalidArgument, "A custom call's operand is short.");
    return all;
  }
};

struct Buffers {
  size_t size;
  Extension* extension;
  int64_t count;
  const int* kinds;
  Buffer* const* items;

  const Buffer& at(int64_t index) const {
    if (index >= count) throw Failure(kInvalidArgument, "A custom call lacks an operand.");
    return *items[index];
  }
};

struct Frame {
  size_t size;
  Extension* extension;
  const void* ffi;
  void* context;
  int stage;
  Buffers arguments;
  Buffers results;
};

using Handler = Error*(Frame*);

struct Registration {
  size_t size;
  Extension* extension;
  StringView name;
  StringView platform;
  std::array<Handler*, 3> earlier_stages;
  Handler* execute;
  // Zero either way: the traits, which from version 0.4 follow one more stage.
  std::array<uint64_t, 2> rest;
};

struct Ffi {
  size_t size;
  Extension* extension;
  Version version;
  const void* internal;
  Error* (*create_error)(ErrorArguments*);
  void* read_error;
  void* destroy_error;
  Error* (*register_handler)(Registration*);
};

// Not from a frame: version 0.1 leaves it out of the one that asks for metadata.
const Ffi& ffi() {
  static const Ffi* (*const get)() = Symbol("_ZN3xla3ffi12GetXlaFfiApiEv", "libtensorflow_cc.so.2");
  return *get();
}

// The operands are the turn, a serial number, the numbers, the scale factors, the name, and the
// tensors. The results are the turn, the call's own serial number, and the tensors.
void reduce_or_broadcast(const Frame& frame) {
  constexpr size_t kNumbers = 4;
  constexpr int64_t kFirstOperand = 5;
  constexpr int64_t kFirstOutput = 2;
  const Buffers& arguments = frame.arguments;
  const int64_t tensors = frame.results.count - kFirstOutput;
  // The collective, op, root and process set, and then each tensor's type.
  const auto numbers = arguments.at(2).values<int64_t>(kNumbers + tensors);
  const auto scales = arguments.at(3).values<double>(2);
  const auto name = arguments.at(4).values<char>();
  Gateway::Call call{.name = {name.begin(), name.end()},
                     .treatment = {.collective = static_cast<Collective>(numbers[0]),
                                   .op = static_cast<ReduceOp>(numbers[1]),
                                   .root = static_cast<int32_t>(numbers[2]),
                                   .prescale = scales[0],
                                   .postscale = scales[1]},
                     .process_set_id = numbers[3],
                     .serial = arguments.at(1).values<uint64_t>(1)[0]};
  for (int64_t tensor = 0; tensor < tensors; ++tensor) {
    const Buffer& input = arguments.at(kFirstOperand + tensor);
    call.tensors.push_back(
        {static_cast<DataType>(numbers[kNumbers + tensor]),
         input.shape(),
         {static_cast<const std::byte*>(input.data),
          static_cast<std::byte*>(frame.results.at(kFirstOutput + tensor).data)}});
  }
  *static_cast<float*>(frame.results.at(0).data) = 0;
  const Gateway::Outcome outcome = gateway.load()->run(std::move(call));
  check_outcome(outcome);
  *static_cast<uint64_t*>(frame.results.at(1).data) = outcome.serial;
}

void ask(const Frame& frame) {
  const auto numbers = frame.arguments.at(0).values<int64_t>(2);
  *static_cast<int32_t*>(frame.results.at(0).data) = answer(numbers[0], numbers[1]);
}

template <void (*kAction)(const Frame&)>
Error* handle(Frame* frame) {
  if (frame->extension != nullptr && frame->extension->type == MetadataExtension::kType) {
    Metadata& metadata = *reinterpret_cast<MetadataExtension*>(frame->extension)->metadata;
    metadata.version = ffi().version;
    metadata.traits = 0;
    return nullptr;
  }
  const auto report = [&](int code, const char* message) {
    ErrorArguments error{sizeof(ErrorArguments), nullptr, message, code};
    return ffi().create_error(&error);
  };
  try {
    kAction(*frame);
    return nullptr;
  } catch (const Failure& failure) {
    return report(failure.code, failure.what());
  } catch (const std::exception& error) {
    return report(kUnknown, error.what());
  }
}

void add_handler(const std::string& name, Handler* handler) {
  const std::string platform = "Host";
  Registration registration{sizeof(Registration),
                            nullptr,
                            {name.data(), name.size()},
                            {platform.data(), platform.size()},
                            {},
                            handler,
                            {}};
  if (ffi().register_handler(&registration) != nullptr) {
    throw std::runtime_error("XLA refused the handler " + name);
  }
}

}  // namespace

std::string register_xla_handlers() {
  try {
    const auto& [size, extension, major, minor] = ffi().version;
    // Before 0.1, an address is in this place.
    if (size != sizeof(Version)) return "its interface for custom calls is too old";
    if (major != 0 || minor < kOldestMinor || minor > kNewestMinor) {
      return "its interface for custom calls has the unknown version " + std::to_string(major) +
             "." + std::to_string(minor);
    }
    add_handler("adaptrain_collective", handle<reduce_or_broadcast>);
    add_handler("adaptrain_question", handle<ask>);
    return "";
  } catch (const std::exception& error) {
    return error.what();
  }
}

}  // namespace adaptrain::tf
