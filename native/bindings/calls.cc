#include "bindings/calls.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <memory>
#include <utility>

#include "engine/request_builder.h"

namespace nb = nanobind;

namespace adaptrain {
namespace {

Shape shape_from(const nb::tuple& extents) {
  Shape shape;
  shape.reserve(extents.size());
  for (const nb::handle extent : extents) shape.push_back(nb::cast<int64_t>(extent));
  return shape;
}

Operand operand_from(uintptr_t input, uintptr_t output, size_t output_bytes, const nb::tuple& shape,
                     uint8_t type) {
  return {
      static_cast<DataType>(type),
      shape_from(shape),
      {std::bit_cast<const std::byte*>(input), std::bit_cast<std::byte*>(output), output_bytes}};
}

nb::object lend_as_array(const Memory& memory) {
  if (!memory.allocated) return nb::none();
  using Shared = std::shared_ptr<std::byte>;
  const nb::capsule owner(new Shared(memory.allocated),
                          [](void* shared) noexcept { delete static_cast<Shared*>(shared); });
  return nb::cast(nb::ndarray<nb::numpy, uint8_t>(memory.output, {memory.output_bytes}, owner));
}

}  // namespace

void run_call(Session& session, nb::handle owner, uintptr_t input, uintptr_t output,
              const nb::tuple& shape, uint8_t type, std::string_view name,
              const Treatment& treatment) {
  session.run(single_request(session.set(treatment.set), name, treatment,
                             operand_from(input, output, 0, shape, type)),
              owner);
}

int64_t start_call(Session& session, nb::handle owner, uintptr_t input, uintptr_t output,
                   const nb::tuple& shape, uint8_t type, std::string_view name,
                   const Treatment& treatment) {
  return session.start(single_request(session.set(treatment.set), name, treatment,
                                      operand_from(input, output, 0, shape, type)),
                       owner);
}

int64_t start_group(Session& session, nb::handle owner, const nb::list& tensors,
                    std::string_view name, const Treatment& treatment,
                    std::vector<int64_t> splits) {
  std::vector<Operand> operands;
  operands.reserve(tensors.size());
  for (const nb::handle tensor : tensors) {
    operands.push_back(operand_from(nb::cast<uintptr_t>(tensor[0]), nb::cast<uintptr_t>(tensor[1]),
                                    nb::cast<size_t>(tensor[2]), nb::tuple(tensor[3]),
                                    nb::cast<uint8_t>(tensor[4])));
  }
  return session.start(group_request(session.set(treatment.set), name, treatment,
                                     std::move(operands), std::move(splits)),
                       owner);
}

nb::tuple finish_call(Session& session, int64_t handle) {
  const auto [request, owner] = session.finish(handle);
  const Spec& spec = request->spec();
  if (!is_ragged(spec.treatment.collective)) return nb::make_tuple(owner, nb::none());
  nb::list gathered;
  const size_t members = request->rows.size() / spec.tensors();
  for (size_t tensor = 0; tensor < spec.tensors(); ++tensor) {
    const auto rows = std::span(request->rows).subspan(tensor * members, members);
    gathered.append(nb::make_tuple(lend_as_array(request->memory_of(tensor)),
                                   std::vector(rows.begin(), rows.end())));
  }
  return nb::make_tuple(owner, gathered);
}

}  // namespace adaptrain
