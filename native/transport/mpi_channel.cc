#include "transport/mpi_channel.h"

#include <array>
#include <bit>
#include <memory>
#include <string>
#include <utility>

#include "transport/link.h"

namespace adaptrain {
namespace {

constexpr int kNegotiationTag = 1;

void check(int code, int peer) {
  if (code != 0) {
    throw JobFailure("MPI lost contact with rank " + std::to_string(peer) + " (error code " +
                     std::to_string(code) + ").");
  }
}

// MPI_Isend and MPI_Irecv have the same signature.
template <typename Handle>
int start_as(uintptr_t function, const MpiBinding& binding, int peer, MutableBytes buffer,
             void* request) {
  using Start = int (*)(void*, int, Handle, int, int, Handle, void*);
  return std::bit_cast<Start>(function)(
      buffer.data(), static_cast<int>(buffer.size()), static_cast<Handle>(binding.byte_type), peer,
      kNegotiationTag, static_cast<Handle>(binding.communicator), request);
}

Bytes take_message(Bytes& batch, int peer) {
  if (batch.size() >= sizeof(uint32_t)) {
    const auto length = take<uint32_t>(batch);
    if (length <= batch.size()) return take(batch, length);
  }
  throw JobFailure("rank " + std::to_string(peer) + " sent a message over MPI that is cut short.");
}

// Calls `finish` on the front of each queue until it declines.
template <typename Queues, typename Finish>
bool retire(Queues& queues, Finish finish) {
  bool any = false;
  for (auto entry = queues.begin(); entry != queues.end();) {
    auto& [peer, queue] = *entry;
    while (!queue.empty() && finish(peer, queue.front())) {
      queue.pop_front();
      any = true;
    }
    entry = queue.empty() ? queues.erase(entry) : std::next(entry);
  }
  return any;
}

}  // namespace

MpiChannel::~MpiChannel() {
  if (idle()) return;
  // After a failure MPI may still use these buffers, and cancelling a send is not portable.
  using Abandoned = std::array<std::map<int, std::deque<Transfer>>, 2>;
  [[maybe_unused]] const Abandoned* leaked =
      std::make_unique<Abandoned>(Abandoned{std::move(sends_), std::move(receives_)}).release();
}

void MpiChannel::send(int peer, std::vector<std::byte> batch) {
  check_message_size(batch.size());
  start(binding_.isend, peer, sends_[peer].emplace_back(Transfer{std::move(batch)}));
}

void MpiChannel::expect(int peer, size_t bytes) {
  if (bytes > kMaxMessageBytes) {
    throw LinkBroken("it announced a message of " + std::to_string(bytes) +
                     " bytes, which is over the limit");
  }
  start(binding_.irecv, peer,
        receives_[peer].emplace_back(Transfer{std::vector<std::byte>(bytes)}));
}

bool MpiChannel::progress(Transport::Listener& listener) {
  const bool sent = retire(sends_, [&](int peer, Transfer& send) { return test(peer, send); });
  const bool received = retire(receives_, [&](int peer, Transfer& receive) {
    if (!test(peer, receive)) return false;
    const std::vector<std::byte> buffer = std::exchange(receive.buffer, {});
    for (Bytes batch = buffer; !batch.empty();) {
      listener.on_message(peer, take_message(batch, peer));
    }
    return true;
  });
  return sent || received;
}

void MpiChannel::start(uintptr_t function, int peer, Transfer& transfer) const {
  const auto call =
      binding_.handle_bytes == sizeof(uint32_t) ? start_as<uint32_t> : start_as<uint64_t>;
  check(call(function, binding_, peer, transfer.buffer, &transfer.request), peer);
}

bool MpiChannel::test(int peer, Transfer& transfer) const {
  // MPI_STATUS_IGNORE differs between libraries, so pass room for any library's status.
  std::array<uint64_t, 16> status{};
  int finished = 0;
  using Test = int (*)(void*, int*, void*);
  check(std::bit_cast<Test>(binding_.test)(&transfer.request, &finished, status.data()), peer);
  return finished != 0;
}

}  // namespace adaptrain
