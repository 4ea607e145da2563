#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <vector>

#include "transport/transport.h"

namespace adaptrain {

// The way into the MPI library that mpi4py has loaded. No MPI header is needed.
struct MpiBinding {
  uintptr_t isend = 0;
  uintptr_t irecv = 0;
  uintptr_t test = 0;
  uint64_t communicator = 0;
  uint64_t byte_type = 0;
  // 4 where handles are ints, 8 where they are pointers.
  size_t handle_bytes = 0;
};

// Carries negotiation messages over MPI. MPI cannot wait without spinning, so the receiver learns
// of each message by other means, and calls MPI only while one is under way.
class MpiChannel {
 public:
  explicit MpiChannel(const MpiBinding& binding) : binding_(binding) {}
  MpiChannel(const MpiChannel&) = delete;
  MpiChannel& operator=(const MpiChannel&) = delete;
  ~MpiChannel();

  void send(int peer, std::vector<std::byte> batch);
  // Throws LinkBroken if that is more than kMaxMessageBytes.
  void expect(int peer, size_t bytes);
  // Returns whether a message finished. A batch holds messages, each after its 32-bit length.
  bool progress(Transport::Listener& listener);
  bool idle() const { return sends_.empty() && receives_.empty(); }

 private:
  struct Transfer {
    std::vector<std::byte> buffer;
    uint64_t request = 0;  // Large enough for either kind of handle.
  };

  void start(uintptr_t function, int peer, Transfer& transfer) const;
  bool test(int peer, Transfer& transfer) const;

  MpiBinding binding_;
  // By peer, and without empty queues.
  std::map<int, std::deque<Transfer>> sends_;
  std::map<int, std::deque<Transfer>> receives_;
};

}  // namespace adaptrain
