#include "cc/ops/job_transport.h"

#include <atomic>
#include <cstdlib>
#include <unordered_set>

namespace mxrec {
namespace {

std::atomic<const TransportCalls*> job_calls{nullptr};

const TransportCalls& Calls() {
  if (const TransportCalls* const calls = job_calls) return *calls;
  Fail(Error::Code::kFailedPrecondition,
       "This op talks to other ranks, and this process is not a rank of a job.");
}

}  // namespace

// `calls` must outlive its use. Null disconnects.
extern "C" [[gnu::visibility("default")]] void MxrecConnect(const TransportCalls* calls) {
  job_calls = calls;
}

JobTransport::JobTransport() : calls_(Calls()) {}

std::vector<int64_t> JobTransport::Start(const std::string& op, const SendBuffer& outgoing) {
  std::vector<int64_t> sizes(ranks());
  calls_.start(op.c_str(), outgoing.data(), sizes.data());
  return sizes;
}

void JobTransport::Abort(const std::string& cause) {
  calls_.abort(cause.c_str());
  std::abort();
}

std::string NamesOf(const std::vector<const Table*>& tables) {
  std::string names;
  std::unordered_set<std::string_view> seen;
  for (const Table* const table : tables) {
    if (seen.insert(table->name()).second) names += (seen.size() > 1 ? ", " : "") + table->name();
  }
  return names;
}

}  // namespace mxrec
