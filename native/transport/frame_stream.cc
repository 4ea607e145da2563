#include "transport/frame_stream.h"

#include <cstring>
#include <limits>
#include <string>
#include <utility>

namespace adaptrain {
namespace {

bool is_frame(uint32_t kind, size_t bytes) {
  if (kind > std::numeric_limits<uint8_t>::max()) return false;
  switch (static_cast<FrameKind>(kind)) {
    case FrameKind::kMessage:
    case FrameKind::kAbort:
      return bytes <= kMaxMessageBytes;
    case FrameKind::kMpiDoorbell:
      return bytes == sizeof(uint64_t);
    case FrameKind::kEager:
      return bytes >= sizeof(Tag) && bytes <= sizeof(Tag) + FrameStream::kMaxEagerBytes;
    case FrameKind::kCredit:
      return bytes == sizeof(Tag) + sizeof(Token);
    case FrameKind::kHeartbeat:
    case FrameKind::kGoodbye:
      return bytes == 0;
  }
  return false;
}

[[noreturn, gnu::cold]] void refuse_frame(uint32_t kind, uint32_t bytes) {
  throw LinkBroken("it sent a malformed frame (kind " + std::to_string(kind) + ", " +
                   std::to_string(bytes) + " bytes)");
}

}  // namespace

FrameStream::FrameStream(std::unique_ptr<Pipe> pipe) : pipe_(std::move(pipe)) {
  constexpr size_t kInitialBytes = size_t{16} << 10U;
  incoming_.resize(kInitialBytes);
}

void FrameStream::write(FrameKind kind, Bytes first, Bytes second) {
  const size_t bytes = first.size() + second.size();
  check_message_size(bytes);
  const Header header{static_cast<uint32_t>(kind), static_cast<uint32_t>(bytes)};
  for (const Bytes part : {bytes_of(header), first, second}) {
    outgoing_.insert(outgoing_.end(), part.begin(), part.end());
  }
}

bool FrameStream::flush() {
  if (flushed()) return false;
  const size_t moved = pipe_->write(Bytes(outgoing_).subspan(written_), {});
  written_ += moved;
  // Dropping the front only once it is the larger half keeps the cost per byte constant.
  if (written_ >= outgoing_.size() - written_) {
    outgoing_.erase(outgoing_.begin(), outgoing_.begin() + static_cast<ptrdiff_t>(written_));
    written_ = 0;
  }
  return moved > 0;
}

bool FrameStream::fill() {
  if (parsed_ > 0) {
    std::memmove(incoming_.data(), incoming_.data() + parsed_, filled_ - parsed_);
    filled_ -= std::exchange(parsed_, 0);
  }
  if (filled_ == incoming_.size()) incoming_.resize(2 * incoming_.size());
  const size_t moved = pipe_->read(MutableBytes(incoming_).subspan(filled_));
  filled_ += moved;
  return moved > 0;
}

std::optional<Frame> FrameStream::next() {
  Bytes rest(incoming_.data() + parsed_, filled_ - parsed_);
  if (rest.size() < sizeof(Header)) return std::nullopt;
  const auto header = take<Header>(rest);
  if (!is_frame(header.kind, header.bytes)) refuse_frame(header.kind, header.bytes);
  if (rest.size() < header.bytes) return std::nullopt;
  parsed_ += sizeof(Header) + header.bytes;
  return Frame{static_cast<FrameKind>(header.kind), rest.first(header.bytes)};
}

}  // namespace adaptrain
