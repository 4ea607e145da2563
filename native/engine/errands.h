// What the planner, which is Python on its rank, asks of the coordinator. If the epoch ends before
// an errand is done, its promise is broken.
#pragma once

#include <algorithm>
#include <future>
#include <utility>
#include <variant>
#include <vector>

#include "collectives/strategy.h"
#include "engine/ledger.h"
#include "engine/messages.h"

namespace adaptrain {

// Measures links while no operation runs. A round's (source, target) ranks do so at the same time.
struct Survey {
  using Round = std::vector<std::pair<int32_t, int32_t>>;
  using Findings = std::vector<std::vector<Finding>>;

  std::vector<Round> rounds;
  // No round begins later than this after the first.
  Duration budget{};
  std::promise<Findings> findings{};

  bool stays_within(const Topology& job) const {
    return std::ranges::all_of(rounds, [&](const Round& round) {
      return std::ranges::all_of(
          round, [&](auto pair) { return job.includes(pair.first) && job.includes(pair.second); });
    });
  }
};

// Takes the accounts, once they have an entry and this time has passed, or once the job has ended.
struct Audit {
  Time not_before;
  std::promise<Accounts> accounts{};
};

using Errand = std::variant<Strategy, Survey, Audit>;

}  // namespace adaptrain
