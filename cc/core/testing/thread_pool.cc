#include "cc/core/testing/thread_pool.h"

namespace mxrec::testing {

ThreadPool::ThreadPool(int helpers) {
  for (int i = 0; i < helpers; ++i) threads_.emplace_back([this] { Serve(); });
}

ThreadPool::~ThreadPool() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

Workers ThreadPool::workers() {
  return Workers(threads_.size() + 1, [this](std::function<void()> helper) {
    const std::lock_guard lock(mutex_);
    queue_.push_back(std::move(helper));
    changed_.notify_one();
  });
}

void ThreadPool::Serve() {
  for (;;) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return closing_ || !queue_.empty(); });
    if (queue_.empty()) return;
    const std::function<void()> helper = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    helper();
  }
}

}  // namespace mxrec::testing
