#include "reference.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <span>

namespace adaptrain::test {
namespace {

Values adasum_of_two(const Values& left, const Values& right) {
  const auto dot = [](const Values& first, const Values& second) {
    return std::inner_product(first.begin(), first.end(), second.begin(), 0.0);
  };
  const auto factor = [&](const Values& own) {
    return dot(own, own) == 0 ? 1 : 1 - (dot(left, right) / 2 / dot(own, own));
  };
  const double left_factor = factor(left);
  const double right_factor = factor(right);
  Values sum(left.size());
  for (size_t at = 0; at < sum.size(); ++at) {
    sum[at] = (left_factor * left[at]) + (right_factor * right[at]);
  }
  return sum;
}

Values adasum(const std::vector<Contribution>& members) {
  std::vector<Values> level;
  level.reserve(members.size());
  for (const Contribution& member : members) {
    level.push_back(member.joined ? Values(member.values.size()) : member.values);
  }
  while (level.size() > 1) {
    const size_t pairs = level.size() - std::bit_floor(level.size() - 1);
    for (size_t pair = 0; pair < pairs; ++pair) {
      level[pair] = adasum_of_two(level[pair], level[pair + 1]);
      level.erase(level.begin() + static_cast<ptrdiff_t>(pair) + 1);
    }
  }
  return level.front();
}

// The caller lends `present`, since the sanitizers make an allocation for each element slow.
double reduce_element(const Treatment& treatment, const std::vector<Contribution>& members,
                      size_t at, Values& present) {
  present.clear();
  for (const Contribution& member : members) {
    if (!member.joined) present.push_back(member.values[at]);
  }
  if (treatment.op == ReduceOp::kMin) return std::ranges::min(present);
  if (treatment.op == ReduceOp::kMax) return std::ranges::max(present);
  if (treatment.op == ReduceOp::kProduct) {
    return std::accumulate(present.begin(), present.end(), 1.0, std::multiplies());
  }
  const double sum = std::accumulate(present.begin(), present.end(), 0.0) * treatment.prescale;
  if (treatment.op == ReduceOp::kSum) return sum;
  const double mean = sum / static_cast<double>(members.size());
  return is_integer(treatment.type) ? std::trunc(mean) : mean;
}

Values reduction(const Treatment& treatment, std::vector<Contribution> members) {
  std::erase_if(members, [](const Contribution& member) { return member.lost; });
  const bool adapts = treatment.op == ReduceOp::kAdasum;
  Values result = adapts ? adasum(members) : Values(members.front().values.size());
  Values present;
  for (size_t at = 0; at < result.size(); ++at) {
    result[at] =
        adapts ? result[at] * treatment.prescale : reduce_element(treatment, members, at, present);
    result[at] *= treatment.postscale;
  }
  return result;
}

void append(Values& to, const Values& from, size_t first, size_t count) {
  const auto part = std::span(from).subspan(first, count);
  to.insert(to.end(), part.begin(), part.end());
}

}  // namespace

Values reference_result(const Treatment& treatment, const std::vector<Contribution>& members,
                        size_t width, size_t index) {
  Values result;
  switch (treatment.collective) {
    case Collective::kBroadcast:
      return std::ranges::find(members, treatment.root, &Contribution::rank)->values;
    case Collective::kReduce:
      return members[index].rank == treatment.root ? reduction(treatment, members)
                                                   : members[index].values;
    case Collective::kAllgather:
      for (const Contribution& member : members) {
        if (!member.joined && !member.lost) append(result, member.values, 0, member.values.size());
      }
      return result;
    case Collective::kAlltoall:
      for (const Contribution& member : members) {
        if (member.lost) continue;
        const auto before = std::span(member.splits).first(index);
        append(result, member.values,
               std::accumulate(before.begin(), before.end(), int64_t{0}) * width,
               member.splits[index] * width);
      }
      return result;
    case Collective::kReducescatter: {
      const size_t rows = width == 0 ? 0 : members.front().values.size() / width;
      const auto first = [&](size_t member) {
        return ((rows / members.size() * member) + std::min(member, rows % members.size())) * width;
      };
      append(result, reduction(treatment, members), first(index), first(index + 1) - first(index));
      return result;
    }
    default:
      return reduction(treatment, members);
  }
}

}  // namespace adaptrain::test
