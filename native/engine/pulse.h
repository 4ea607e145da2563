#pragma once

#include <sys/socket.h>

#include <future>
#include <thread>

#include "common/clock.h"
#include "engine/scheduling.h"

namespace adaptrain {

// Shows the launcher that this process is alive, whatever its other threads do, by a byte on a
// borrowed socket at each interval.
class Pulse {
 public:
  Pulse(int socket, Duration interval) {
    thread_ = start_background_thread([socket, interval, stop = stop_.get_future().share()] {
      // A failure needs no handling: whoever reads from the socket learns of it.
      const std::byte beat{};
      for (bool beats = true; beats; beats = stop.wait_for(interval) != std::future_status::ready) {
        ::send(socket, &beat, 1, MSG_DONTWAIT | MSG_NOSIGNAL);
      }
    });
  }
  Pulse(const Pulse&) = delete;
  Pulse& operator=(const Pulse&) = delete;
  ~Pulse() {
    stop_.set_value();
    thread_.join();
  }

 private:
  std::promise<void> stop_;
  std::thread thread_;
};

}  // namespace adaptrain
