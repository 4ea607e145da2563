#include "collectives/sections.h"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <vector>

#include "collectives/adasum.h"
#include "collectives/schedules.h"

namespace adaptrain {
namespace {

using Task = Itinerary::Task;
using Start = Itinerary::Start;

Treatment with_type(Treatment treatment, DataType type) {
  treatment.type = type;
  return treatment;
}

Itinerary::Schedule share_from(const Arrangement& arrangement, int root) {
  return [&arrangement, root](Task& task) { schedule_share(task, arrangement, root); };
}

Itinerary::Schedule reduce_to(const Arrangement& arrangement, int root) {
  return [&arrangement, root](Task& task) { schedule_reduce(task.program, arrangement, root); };
}

// For the collectives that treat all elements alike.
Itinerary::Schedule schedule_of(const Treatment& treatment, const Itinerary& itinerary) {
  const int root = treatment.root;
  if (treatment.collective == Collective::kReduce) return reduce_to(itinerary.arrangement(), root);
  if (treatment.collective == Collective::kBroadcast) {
    return [&itinerary, root](Task& task) {
      schedule_broadcast(task.program, itinerary.arrangement(), root, itinerary.plan().spread,
                         task.slice);
    };
  }
  return [&itinerary](Task& task) {
    const Plan& plan = itinerary.plan();
    const Plan without_early_runs{plan.algorithm};
    schedule_allreduce(task.program, itinerary.arrangement(),
                       task.section == kEarlySection ? plan : without_early_runs, task.slice);
  };
}

// In the order in which the types first appear. Tensors of one type keep theirs.
void add_section_for_each_type(Itinerary& itinerary, const Work& work) {
  const auto add = [&](std::span<const Tensor> tensors) {
    itinerary.add(with_type(work.treatment, tensors.front().type), tensors, Start::kNext,
                  schedule_of(work.treatment, itinerary));
  };
  const auto has_type_of = [](const Tensor& first) {
    return [type = first.type](const Tensor& tensor) { return tensor.type == type; };
  };
  if (work.tensors.empty()) return;
  if (std::ranges::all_of(work.tensors, has_type_of(work.tensors.front())))
    return add(work.tensors);
  for (std::vector rest(work.tensors.begin(), work.tensors.end()); !rest.empty();) {
    std::vector<Tensor> alike;
    std::ranges::copy_if(rest, std::back_inserter(alike), has_type_of(rest.front()));
    std::erase_if(rest, has_type_of(alike.front()));
    add(alike);
  }
}

// `rows` rows of a tensor, without memory so far.
Tensor share_of(const Tensor& tensor, int64_t rows) {
  return {.count = tensor.count * rows, .type = tensor.type, .stands_in = tensor.stands_in};
}

template <typename Byte>
Byte* at_row(Byte* memory, const Tensor& tensor, int64_t row) {
  return memory == nullptr ? nullptr : memory + (row * tensor.count * size_of(tensor.type));
}

// An allgather is a broadcast from each member, and a reducescatter a reduction to each. Their
// slices take turns, which makes a ring of the chains. (P-1)/P T, for T the whole result or input.
void add_section_for_each_member(Itinerary& itinerary, const Work& work) {
  const Topology& topology = work.topology;
  const bool gathers = work.treatment.collective == Collective::kAllgather;
  auto rows = work.rows.begin();
  for (const Tensor& tensor : work.tensors) {
    int64_t first_row = 0;
    for (const int member : work.members) {
      if (!topology.includes(member)) {
        first_row += *rows++;
        continue;
      }
      Tensor share = share_of(tensor, *rows);
      const bool is_own = member == topology.rank();
      if (gathers) {
        share.input = is_own ? tensor.input : nullptr;
        share.output = at_row(tensor.output, tensor, first_row);
      } else {
        share.input = at_row(tensor.input, tensor, first_row);
        share.output = is_own ? tensor.output : nullptr;
      }
      itinerary.add(with_type(work.treatment, tensor.type), {&share, 1},
                    member == topology.ranks().front() ? Start::kNext : Start::kAlongside,
                    (gathers ? share_from : reduce_to)(itinerary.arrangement(), member));
      first_row += *rows++;
    }
  }
}

std::vector<int64_t> first_rows(std::span<const int64_t> rows) {
  std::vector<int64_t> firsts(rows.size());
  std::exclusive_scan(rows.begin(), rows.end(), firsts.begin(), int64_t{0});
  return firsts;
}

// In round k each rank sends to the k-th after it, so each receives from one rank at a time.
void add_alltoall(Itinerary& itinerary, const Work& work) {
  const Topology& topology = work.topology;
  const Tensor& tensor = work.tensors.front();
  const int size = topology.size();
  const int own = topology.index_of(topology.rank());
  const std::vector<int64_t> first_sent = first_rows(work.splits);
  const std::vector<int64_t> first_received = first_rows(work.rows);
  const auto place_of = [&](int index) {
    return std::ranges::lower_bound(work.members, topology.ranks()[index]) - work.members.begin();
  };
  const auto outgoing = [&](int to) {
    Tensor share = share_of(tensor, work.splits[place_of(to)]);
    share.input = at_row(tensor.input, tensor, first_sent[place_of(to)]);
    return share;
  };
  const auto incoming = [&](int from) {
    Tensor share = share_of(tensor, work.rows[place_of(from)]);
    share.output = at_row(tensor.output, tensor, first_received[place_of(from)]);
    return share;
  };
  for (int round = 1; round < size; ++round) {
    const int to = (own + round) % size;
    const int from = (own - round + size) % size;
    const auto add = [&](bool sends, Start start) {
      const Tensor share = sends ? outgoing(to) : incoming(from);
      const int peer = topology.ranks()[sends ? to : from];
      itinerary.add(work.treatment, {&share, 1}, start, [sends, peer](Task& task) {
        sends ? task.program.send(Place::kInput, peer, Phase::kDistribute)
              : task.program.receive(Place::kOutput, peer, Phase::kDistribute);
      });
      itinerary.renumber(round);
    };
    // The lower sender's slice first, so that all ranks agree on the order.
    add(own < from, Start::kNext);
    add(own > from, Start::kAlongside);
  }
  // Last, so that it runs while the network is busy.
  Tensor kept = outgoing(own);
  kept.output = incoming(own).output;
  itinerary.add(work.treatment, {&kept, 1}, Start::kNext, schedule_copy);
}

}  // namespace

void add_sections(Itinerary& itinerary, const Work& work) {
  const Treatment& treatment = work.treatment;
  if (treatment.collective == Collective::kAlltoall) {
    add_alltoall(itinerary, work);
  } else if (has_rows(treatment.collective)) {
    add_section_for_each_member(itinerary, work);
  } else if (treatment.op == ReduceOp::kAdasum) {
    add_adasum(itinerary, work);
  } else {
    add_section_for_each_type(itinerary, work);
  }
  if (!reduces(treatment.collective)) itinerary.stream_if_large();
}

void schedule_share(Task& task, const Arrangement& arrangement, int root) {
  const Spread spread = task.payload->layout().slices() > 1 ? Spread::kChain : Spread::kBinomial;
  schedule_broadcast(task.program, arrangement, root, spread, task.slice);
}

void schedule_copy(Task& task) {
  task.program.copy(Place::kOutput, Place::kInput);
  task.program.finish();
}

}  // namespace adaptrain
