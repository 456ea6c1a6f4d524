#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "cc/core/base/workers.h"

namespace mxrec::testing {

// Stands in for TensorFlow's pool.
class ThreadPool {
 public:
  explicit ThreadPool(int helpers);
  ~ThreadPool();

  // The helpers and the calling thread.
  Workers workers();

 private:
  void Serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  bool closing_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace mxrec::testing
