#include "engine/codec.h"

#include <bit>
#include <stdexcept>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>

namespace adaptrain {
namespace {

enum class Caching : uint8_t { kNone, kFill, kHit };

template <typename T, typename Wanted>
concept Is = std::is_same_v<std::remove_const_t<T>, Wanted>;

template <typename T>
concept Scalar = std::is_arithmetic_v<T> || std::is_enum_v<T>;

auto fields(Is<Treatment> auto& it) {
  return std::tie(it.collective, it.type, it.op, it.root, it.prescale, it.postscale, it.set,
                  it.with_joined, it.standby, it.max_lag);
}
auto fields(Is<Companion> auto& it) { return std::tie(it.type, it.shape); }
auto fields(Is<Spec> auto& it) {
  return std::tie(it.treatment, it.shape, it.rejection, it.companions);
}
auto fields(Is<Description> auto& it) { return std::tie(it.name, it.spec); }
auto fields(Is<Claim> auto& it) { return std::tie(it.rank, it.spec); }
auto fields(Is<Route> auto& it) { return std::tie(it.absent, it.fans_out); }
auto fields(Is<EarlyRun> auto& it) { return std::tie(it.end, it.route); }
auto fields(Is<Plan> auto& it) {
  return std::tie(it.algorithm, it.spread, it.strategy, it.early_runs);
}
auto fields(Is<SpanningTree> auto& it) { return std::tie(it.share, it.parents); }
auto fields(Is<Strategy> auto& it) {
  return std::tie(it.cycle, it.pairs, it.trees, it.slice_bytes, it.fusable_bytes, it.early);
}
auto fields(Is<CallId> auto& it) { return std::tie(it.sequence, it.description); }
auto fields(Is<Declaration> auto& it) { return std::tie(it.set, it.ranks); }
auto fields(Is<Arrival> auto& it) {
  return std::tie(it.ticket, it.rank, it.call, it.extents, it.dispute, it.last_rank, it.left_out);
}
auto fields(Is<Holdup> auto& it) { return std::tie(it.call, it.ranks, it.waited); }
auto fields(Is<Delivery> auto& /*it*/) { return std::tie(); }
auto fields(Is<Completion> auto& it) { return std::tie(it.operation, it.set, it.committed); }
auto fields(Is<Joined> auto& it) { return std::tie(it.rank, it.retires, it.order); }
auto fields(Is<Introduction> auto& it) { return std::tie(it.declaration); }
auto fields(Is<Summons> auto& it) { return std::tie(it.call); }
auto fields(Is<Excusal> auto& it) { return std::tie(it.call, it.first_caller); }
auto fields(Is<Adoption> auto& it) { return std::tie(it.number, it.oldest_in_use, it.strategy); }
auto fields(Is<Probe> auto& it) { return std::tie(it.operation, it.source, it.target); }
auto fields(Is<Finding> auto& it) {
  return std::tie(it.source, it.target, it.bytes_per_second, it.latency_seconds);
}
auto fields(Is<Reunion> auto& it) { return std::tie(it.last_rank); }
auto fields(Is<Leave> auto& it) { return std::tie(it.rank); }
auto fields(Is<Release> auto& it) {
  return std::tie(it.operation, it.ticket, it.treatment, it.count, it.first, it.end, it.route,
                  it.strategy);
}
auto fields(Is<Commit> auto& it) { return std::tie(it.operation, it.tickets, it.plan, it.rows); }
auto fields(Is<Refusal> auto& it) { return std::tie(it.operation, it.ticket, it.reason); }
auto fields(Is<Receipt> auto& it) { return std::tie(it.set, it.decision, it.stage); }
auto fields(Is<Stop> auto& it) { return std::tie(it.reason); }

template <size_t kIndex = 0>
Message empty_message(size_t index) {
  if constexpr (kIndex == std::variant_size_v<Message>) {
    throw std::runtime_error("Another rank sent a message of an unknown kind.");
  } else {
    return index == kIndex ? Message(std::in_place_index<kIndex>)
                           : empty_message<kIndex + 1>(index);
  }
}

}  // namespace

class Codec::Writer {
 public:
  explicit Writer(Codec& codec) : codec_(codec) {}

  Bytes written() const { return Bytes(codec_.encoded_).first(end_); }

  template <typename T>
  void write(const T& value) {
    if constexpr (Scalar<T>) {
      if (end_ + sizeof(T) > codec_.encoded_.size()) codec_.encoded_.resize(2 * (end_ + sizeof(T)));
      copy_bytes(&codec_.encoded_[end_], bytes_of(value));
      end_ += sizeof(T);
    } else if constexpr (requires { value.size(); }) {
      write(static_cast<uint32_t>(value.size()));
      for (const auto& item : value) write(item);
    } else {
      std::apply([this](const auto&... field) { (this->write(field), ...); }, fields(value));
    }
  }

  void write(const Shared& description) {
    if (codec_.capacity_ == 0) {
      write(Caching::kNone);
      return write(*description);
    }
    if (const auto hit = codec_.slot_of_sent_.find(description);
        hit != codec_.slot_of_sent_.end()) {
      write(Caching::kHit);
      return write(hit->second);
    }
    const auto slot = static_cast<uint32_t>(codec_.slots_filled_++ % codec_.capacity_);
    write(Caching::kFill);
    write(slot);
    write(*description);
    // A copy, since the original may keep its whole request alive.
    const Shared kept = std::make_shared<const Description>(*description);
    codec_.slot_of_sent_.emplace(kept, slot);
    if (slot == codec_.sent_.size()) return codec_.sent_.push_back(kept);
    codec_.slot_of_sent_.erase(std::exchange(codec_.sent_[slot], kept));
  }

 private:
  Codec& codec_;
  size_t end_ = 0;
};

class Codec::Reader {
 public:
  Reader(Codec& codec, Bytes bytes) : codec_(codec), rest_(bytes) {}

  template <typename T>
  void read(T& value) {
    if constexpr (Scalar<T>) {
      value = take<T>(rest_);
    } else if constexpr (requires { value.size(); }) {
      // Each item takes a byte at least, so a corrupt length cannot ask for much memory.
      const auto size = take<uint32_t>(rest_);
      Bytes items = rest_;
      value.resize(take(items, size).size());
      for (auto& item : value) read(item);
    } else {
      std::apply([this](auto&... field) { (this->read(field), ...); }, fields(value));
    }
  }

  void read(Shared& description) {
    const auto caching = take<Caching>(rest_);
    const uint32_t slot = caching == Caching::kNone ? 0 : take<uint32_t>(rest_);
    if (caching == Caching::kHit) {
      description = codec_.received_.at(slot);
      return;
    }
    auto fresh = std::make_shared<Description>();
    read(*fresh);
    description = std::move(fresh);
    if (caching == Caching::kNone) return;
    if (slot == codec_.received_.size()) codec_.received_.emplace_back();
    codec_.received_.at(slot) = description;
  }

 private:
  Codec& codec_;
  Bytes rest_;
};

size_t Codec::ByContent::operator()(const Shared& description) const {
  const Treatment& treatment = description->spec.treatment;
  size_t hash = std::hash<std::string>()(description->name);
  const auto mix = [&](auto value) { hash = (hash * 1000003) + static_cast<size_t>(value); };
  for (const int64_t extent : description->spec.shape) mix(extent);
  mix(treatment.type);
  mix(treatment.root);
  mix(treatment.set);
  // A loss scale can make these differ in every step.
  mix(std::bit_cast<uint64_t>(treatment.prescale + 0.0));
  mix(std::bit_cast<uint64_t>(treatment.postscale + 0.0));
  return hash;
}

Bytes Codec::encode(Role addressee, const Message& message) {
  Writer writer(*this);
  writer.write(addressee);
  writer.write(static_cast<uint8_t>(message.index()));
  std::visit([&](const auto& content) { writer.write(content); }, message);
  return writer.written();
}

Envelope Codec::decode(Bytes bytes) {
  const auto addressee = take<Role>(bytes);
  Envelope envelope{addressee, empty_message(take<uint8_t>(bytes))};
  Reader reader(*this, bytes);
  std::visit([&](auto& message) { reader.read(message); }, envelope.message);
  return envelope;
}

}  // namespace adaptrain
