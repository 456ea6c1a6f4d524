// Exchanges between ranks. Every rank must make the same ones, in one order.
#pragma once

#include <string>
#include <vector>

#include "cc/core/base/function_ref.h"
#include "cc/core/sharding/message_memory.h"

namespace mxrec {

// Moves messages straight between the callers' buffers. One that fails ends the job, so nothing
// here throws. An exchange is a Start, a Receive and a Finish, which ignore this rank's own
// message.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual int rank() const = 0;
  virtual int ranks() const = 0;
  // Returns the size of each rank's message to this one. `op` names the exchange.
  virtual std::vector<int64_t> Start(const std::string& op, const SendBuffer& outgoing) = 0;
  virtual void Receive(const SendBuffer& incoming) = 0;
  virtual void Finish() = 0;
  [[noreturn]] virtual void Abort(const std::string& cause) = 0;
};

// Returns what each rank sent, in room from `allocate`, and this rank's own message where it lies.
// `meanwhile` runs while they travel.
RecvBuffer AllToAll(Transport& transport, const std::string& op, const SendBuffer& outgoing,
                    const AllocateMessage& allocate, const std::function<void()>& meanwhile = {});

// Runs `work`, which then throws on every rank or on none. Between all that can fail and its first
// change, it must call the function that it is given, which throws if another rank has failed.
void AllOrNone(Transport& transport, const std::string& op,
               const FunctionRef<void(const std::function<void()>&)>& work);

}  // namespace mxrec
