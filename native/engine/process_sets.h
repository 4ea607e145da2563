#pragma once

#include <string_view>
#include <unordered_map>
#include <vector>

#include "common/topology.h"
#include "engine/messages.h"

namespace adaptrain {

// Ranks that give the same label and members get the same id, with no need to talk.
Declaration declare_set(std::string_view label, std::vector<int32_t> ranks);

// The process sets that one rank has heard of, without the ranks that are lost. They stay where
// they are.
class ProcessSets {
 public:
  ProcessSets(const Topology& job, std::vector<int> live_ranks)
      : job_(job.subset(std::move(live_ranks))) {}

  const Topology& job() const { return job_; }
  const Topology& at(SetId set) const { return set == kGlobalSet ? job_ : subsets_.at(set); }
  const Topology& add(const Declaration& declaration);

 private:
  Topology job_;
  std::unordered_map<SetId, Topology> subsets_;
};

}  // namespace adaptrain
