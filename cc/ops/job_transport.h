// The ops' way to the other ranks: functions of mxrec/_comm/transport.py, which holds MPI.
#pragma once

#include <string>
#include <vector>

#include "cc/core/sharding/transport.h"
#include "cc/core/table/table.h"

namespace mxrec {

struct TransportCalls {
  int32_t rank, ranks;
  void (*start)(const char* op, const Message<uint8_t>* outgoing, int64_t* sizes);
  void (*receive)(const Message<uint8_t>* incoming);
  void (*finish)();
  void (*sum)(const void* own, void* total, int64_t count, int32_t item_bytes);
  void (*abort)(const char* cause);
};

// It is for one op at a time, which mxrec/_tf/in_turn.py sees to.
class JobTransport : public Transport {
 public:
  // Throws unless this process is a rank of a job.
  JobTransport();

  int rank() const override { return calls_.rank; }
  int ranks() const override { return calls_.ranks; }
  std::vector<int64_t> Start(const std::string& op, const SendBuffer& outgoing) override;
  void Receive(const SendBuffer& incoming) override { calls_.receive(incoming.data()); }
  void Finish() override { calls_.finish(); }
  [[noreturn]] void Abort(const std::string& cause) override;

  // The all-reduce of dense gradients, which are floats or doubles. It may come before a Finish.
  void Sum(const void* own, void* total, int64_t count, int item_bytes) {
    calls_.sum(own, total, count, item_bytes);
  }

 private:
  const TransportCalls& calls_;
};

// What the name of an exchange for these tables ends in.
std::string NamesOf(const std::vector<const Table*>& tables);

}  // namespace mxrec
