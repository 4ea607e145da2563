#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "transport/link.h"

namespace adaptrain {

enum class FrameKind : uint8_t {
  kMessage,      // A negotiation message.
  kMpiDoorbell,  // The length of a negotiation message that is coming through MPI.
  kEager,        // A tag and a small transfer's data.
  kCredit,       // A tag and a token: the receiver is ready for a large transfer.
  kHeartbeat,
  kGoodbye,
  kAbort,  // The reason.
};

struct Frame {
  FrameKind kind;
  Bytes body;
};

// Cuts a pipe into frames, and buffers in both directions so that one system call moves many.
class FrameStream {
 public:
  // The most data in a kEager frame.
  static constexpr size_t kMaxEagerBytes = size_t{8} << 10U;

  explicit FrameStream(std::unique_ptr<Pipe> pipe);

  void write(FrameKind kind, Bytes first = {}, Bytes second = {});
  // Returns whether any bytes left.
  bool flush();
  bool flushed() const { return outgoing_.empty(); }

  // Returns whether any bytes came in. Invalidates earlier frames.
  bool fill();
  // Throws LinkBroken as soon as a header is wrong, without waiting for the body.
  std::optional<Frame> next();

 private:
  struct Header {
    uint32_t kind;
    uint32_t bytes;
  };

  std::unique_ptr<Pipe> pipe_;
  std::vector<std::byte> outgoing_;
  size_t written_ = 0;
  std::vector<std::byte> incoming_;
  size_t parsed_ = 0;
  size_t filled_ = 0;
};

}  // namespace adaptrain
