#pragma once

#include <cstdint>
#include <memory>
#include <unordered_map>
#include <vector>

#include "common/bytes.h"
#include "engine/messages.h"

namespace adaptrain {

// Turns the messages of one link into bytes and back.
//
// A description that the link has carried before travels as the number of a cache slot. The sender
// alone chooses the slots, and says when it fills one, so the two ends cannot disagree.
class Codec {
 public:
  explicit Codec(size_t cache_capacity) : capacity_(cache_capacity) {}

  // The result is valid until the next call.
  Bytes encode(Role addressee, const Message& message);
  // Throws std::runtime_error unless the bytes are exactly one well-formed message. What it
  // allocates is in proportion to their number, whatever lengths they claim.
  Envelope decode(Bytes bytes);

 private:
  class Writer;
  class Reader;
  using Shared = std::shared_ptr<const Description>;

  struct ByContent {
    size_t operator()(const Shared& description) const;
    bool operator()(const Shared& left, const Shared& right) const { return *left == *right; }
  };

  size_t capacity_;
  std::vector<std::byte> encoded_;
  std::unordered_map<Shared, uint32_t, ByContent, ByContent> slot_of_sent_;
  std::vector<Shared> sent_;
  size_t slots_filled_ = 0;
  std::vector<Shared> received_;
};

}  // namespace adaptrain
