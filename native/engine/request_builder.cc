#include "engine/request_builder.h"

#include <algorithm>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>

namespace adaptrain {
namespace {

void require(bool condition, const char* complaint) {
  if (!condition) throw std::invalid_argument(complaint);
}

void check_root(const Topology& set, const Treatment& treatment) {
  if (!has_root(treatment.collective) || set.includes(treatment.root)) return;
  throw std::invalid_argument("root_rank is " + std::to_string(treatment.root) +
                              ", but the call is among " + name_ranks(set.ranks()) + ".");
}

void check_splits(const Topology& set, const std::vector<int64_t>& splits, int64_t rows) {
  const auto refuse = [&](const std::string& reason) {
    std::string listed;
    for (const int64_t split : splits) {
      listed.append(listed.empty() ? "" : ", ").append(std::to_string(split));
    }
    throw std::invalid_argument("splits is [" + listed + "], " + reason);
  };
  if (std::cmp_not_equal(splits.size(), set.size()) || std::ranges::min(splits) < 0) {
    refuse("but needs a count of 0 or more for each of " + std::to_string(set.size()) + " ranks.");
  }
  int64_t left = rows;
  for (const int64_t split : splits) {
    if (split > left) refuse("which is more than the tensor's " + std::to_string(rows) + " rows.");
    left -= split;
  }
}

void check_room_for_share(const Topology& set, const Operand& tensor) {
  const size_t share = share_of_rows(tensor.shape.front(), set.size(), set.index_of(set.rank()));
  const size_t row = count_of(std::span(tensor.shape).subspan(1)) * size_of(tensor.type);
  require(tensor.memory.output_bytes >= share * row, "The output is too small.");
}

RequestPtr request_for(std::string_view name, const Treatment& treatment, Operand tensor) {
  require(treatment.max_lag == 0 || !name.empty(), "A call that may leave ranks out needs a name.");
  auto request = std::make_shared<Request>();
  request->description.name = name;
  Spec& spec = request->description.spec;
  spec.treatment = treatment;
  spec.treatment.type = tensor.type;
  spec.shape = std::move(tensor.shape);
  request->memory = std::move(tensor.memory);
  return request;
}

}  // namespace

RequestPtr single_request(const Topology& set, std::string_view name, const Treatment& treatment,
                          Operand tensor) {
  check_root(set, treatment);
  require(!has_rows(treatment.collective), "This collective must be started as a group.");
  return request_for(name, treatment, std::move(tensor));
}

RequestPtr group_request(const Topology& set, std::string_view name, const Treatment& treatment,
                         std::vector<Operand> tensors, std::vector<int64_t> splits) {
  const Collective collective = treatment.collective;
  check_root(set, treatment);
  RequestPtr request;
  std::vector<int64_t> rows;
  for (Operand& tensor : tensors) {
    require(!has_rows(collective) || !tensor.shape.empty(),
            "A scalar has no rows to share out. Give it a first dimension.");
    if (collective == Collective::kReducescatter) check_room_for_share(set, tensor);
    if (is_ragged(collective)) rows.push_back(std::exchange(tensor.shape.front(), kAnyRows));
    if (request) {
      request->description.spec.companions.push_back({tensor.type, std::move(tensor.shape)});
      request->companions.push_back(std::move(tensor.memory));
    } else {
      request = request_for(name, treatment, std::move(tensor));
    }
  }
  require(request != nullptr, "A group needs a tensor.");
  if (collective == Collective::kAlltoall) {
    require(rows.size() == 1, "alltoall takes one tensor.");
    check_splits(set, splits, rows.front());
    rows = std::move(splits);
  }
  request->extents = std::move(rows);
  return request;
}

}  // namespace adaptrain
