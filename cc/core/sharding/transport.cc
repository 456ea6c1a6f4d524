#include "cc/core/sharding/transport.h"

#include <new>
#include <utility>

namespace mxrec {
namespace {

// A vote against is an Error's code, and then its text.
std::string VoteAgainst(Error::Code code, const char* text) {
  return static_cast<char>(code) + std::string(text);
}

std::string VoteAfterException() {
  try {
    throw;
  } catch (const Error& error) {
    return VoteAgainst(error.code(), error.what());
  } catch (const std::bad_alloc&) {
    return VoteAgainst(Error::Code::kResourceExhausted, "It ran out of memory.");
  } catch (...) {
    return VoteAgainst(Error::Code::kFailedPrecondition, "Its own error has the cause.");
  }
}

void Vote(Transport& transport, const std::string& op, std::string own) {
  Scratch scratch;
  const Message<uint8_t> message{reinterpret_cast<uint8_t*>(own.data()),
                                 static_cast<int64_t>(own.size())};
  const RecvBuffer votes =
      AllToAll(transport, op, SendBuffer(transport.ranks(), message), scratch.allocator());
  for (int rank = 0; own.empty() && rank < transport.ranks(); ++rank) {
    const auto [bytes, size] = votes[rank];
    if (size == 0) continue;
    Fail(static_cast<Error::Code>(bytes[0]), "No table has changed, since rank ", rank, " failed. ",
         std::string(bytes + 1, bytes + size));
  }
}

}  // namespace

RecvBuffer AllToAll(Transport& transport, const std::string& op, const SendBuffer& outgoing,
                    const AllocateMessage& allocate, const std::function<void()>& meanwhile) {
  SendBuffer incoming = outgoing;
  const std::vector<int64_t> sizes = transport.Start(op, outgoing);
  try {
    for (int rank = 0; rank < transport.ranks(); ++rank) {
      if (rank != transport.rank()) incoming[rank] = {allocate(rank, sizes[rank]), sizes[rank]};
    }
    transport.Receive(incoming);
    if (meanwhile) meanwhile();
  } catch (...) {
    // The buffers would be freed while messages are on their way.
    transport.Abort("exchange '" + op + "' failed. " + VoteAfterException().substr(1));
  }
  transport.Finish();
  RecvBuffer received;
  for (const auto [bytes, size] : incoming) received.push_back({bytes, size});
  return received;
}

void AllOrNone(Transport& transport, const std::string& op,
               const FunctionRef<void(const std::function<void()>&)>& work) {
  bool voted = false;
  const std::function<void()> agree = [&] {
    if (!std::exchange(voted, true)) Vote(transport, op, "");
  };
  try {
    work(agree);
  } catch (...) {
    if (!voted) Vote(transport, op, VoteAfterException());
    throw;
  }
  agree();
}

}  // namespace mxrec
