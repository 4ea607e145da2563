#include "engine/process_sets.h"

#include <algorithm>
#include <span>
#include <stdexcept>
#include <utility>

#include "common/bytes.h"

namespace adaptrain {

Declaration declare_set(std::string_view label, std::vector<int32_t> ranks) {
  // FNV-1a, since std::hash may differ between hosts.
  SetId hash = 0xcbf29ce484222325U;
  const uint64_t count = ranks.size();
  for (const Bytes part :
       {bytes_of(count), std::as_bytes(std::span(ranks)), bytes_of_text(label)}) {
    for (const std::byte byte : part) hash = (hash ^ static_cast<SetId>(byte)) * 0x100000001b3U;
  }
  return {std::max(hash, kGlobalSet + 1), std::move(ranks)};
}

const Topology& ProcessSets::add(const Declaration& declaration) {
  std::vector<int> ranks = declaration.ranks;
  std::erase_if(ranks, [&](int rank) { return !job_.includes(rank); });
  const auto known = subsets_.find(declaration.set);
  if (known == subsets_.end()) {
    return subsets_.emplace(declaration.set, job_.subset(std::move(ranks))).first->second;
  }
  if (known->second.ranks() != ranks) {
    throw std::logic_error("Two process sets have the same id.");
  }
  return known->second;
}

}  // namespace adaptrain
