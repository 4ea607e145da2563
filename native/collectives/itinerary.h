#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "collectives/arrangement.h"
#include "collectives/payload.h"
#include "collectives/plan.h"
#include "collectives/program_runner.h"
#include "common/topology.h"

namespace adaptrain {

// What one rank brings to an operation.
struct Work {
  const Topology& topology;
  const Treatment& treatment;
  // If the collective has rows, a tensor's count is that of one row.
  std::span<const Tensor> tensors;
  // The set as it was declared, which may have lost ranks since.
  std::span<const int> members{};
  // For each tensor and then each member: the rows that come from it, or in a reducescatter go to
  // it.
  std::span<const int64_t> rows{};
  // The rows that an alltoall sends to each member.
  std::span<const int64_t> splits{};
};

// Only the tensors of an allreduce's first type can start early.
inline constexpr uint32_t kEarlySection = 0;

// One rank's slices of one operation, in order. They come in *sections*: stretches of data whose
// slices all follow one schedule, such as one rank's share of an allgather.
class Itinerary {
 public:
  using Task = ProgramRunner::Task;
  // Writes the program of a task that has its payload and slice.
  using Schedule = std::function<void(Task&)>;

  enum class Start : uint8_t {
    kNext,       // Its slices follow those of the section before.
    kAlongside,  // They take turns with them.
    kOnceDone,   // They wait until all earlier slices have finished on this rank.
  };

  Itinerary(std::shared_ptr<const Arrangement> arrangement, Plan plan)
      : arrangement_(std::move(arrangement)), plan_(std::move(plan)) {}
  Itinerary(const Itinerary&) = delete;
  Itinerary& operator=(const Itinerary&) = delete;

  const Arrangement& arrangement() const { return *arrangement_; }
  const Plan& plan() const { return plan_; }

  // Returns the number of slices. Ranks know a section by its position, so all must add as many.
  uint32_t add(const Treatment& treatment, std::span<const Tensor> tensors, Start start,
               Schedule schedule);
  // Makes ranks know the latest section by this number instead.
  void renumber(uint32_t number) { sections_.back().number = number; }

  // For operations that only move data: large ones do so past the cache.
  void stream_if_large();

  size_t remaining() const { return remaining_; }
  // Call these two in turn, while slices remain.
  bool next_needs_all_earlier();
  void write_next(Task& task);

 private:
  struct Section {
    Payload payload;
    Schedule schedule;
    uint32_t number;
    Start start;

    uint32_t slices() const { return payload.layout().slices(); }
  };

  void begin_round();

  std::shared_ptr<const Arrangement> arrangement_;
  Plan plan_;
  std::vector<Section> sections_;
  size_t remaining_ = 0;
  Store store_ = Store::kCached;

  // The sections that are taking turns, and whose turn it is.
  size_t round_first_ = 0;
  size_t round_end_ = 0;
  uint32_t round_slices_ = 0;
  size_t section_ = 0;
  uint32_t slice_ = 0;
  bool waits_ = false;
};

}  // namespace adaptrain
