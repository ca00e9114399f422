#pragma once

#include <atomic>
#include <memory>

#include <ringfeed/queue.hpp>

#include "deadline.hpp"

namespace ringfeed::detail {

class QueueConsumer;
class Segment;
class SharedFile;

/// What a Queue is, in C++ and in Python. queue.hpp describes the calls. No lock is held while one
/// waits, so a WaitHook may call it again.
class WorkQueue : boost::noncopyable {
 public:
  /// An item that has been taken. Unless it is accepted or refused, it goes back to the queue.
  class Delivery : boost::noncopyable {
   public:
    Delivery() = default;
    ~Delivery();

    /// The application has it.
    void accept();
    /// It cannot be used here, so it is treated as if its consumer had died.
    void refuse();
    /// Whether it was taken before, and came back.
    bool is_repeat() const { return is_repeat_; }

   private:
    friend class QueueConsumer;

    QueueConsumer* consumer_ = nullptr;
    std::uint64_t ref_ = 0;
    std::uint64_t state_ = 0;
    bool is_repeat_ = false;
  };

  WorkQueue(std::string_view name, const QueueOptions& options, bool joinable);
  ~WorkQueue();

  std::string handle() const;
  /// A copy of this descriptor keeps the queue, and its name, for a process that has yet to open
  /// it.
  int descriptor() const noexcept;
  std::size_t maxsize();
  std::size_t capacity();

  Status put(const ViewContents& item, Timeout timeout);
  Status take(Dataset& item, Delivery& delivery, Timeout timeout);
  void task_done();
  bool join(Timeout timeout);
  std::size_t size();
  bool is_full();

  /// Lets go of the lanes and of the name. Every call still works.
  void leave() noexcept;

 private:
  struct Local;
  Local& local();

  std::unique_ptr<SharedFile> file_;
  std::shared_ptr<Segment> segment_;
  std::atomic<Local*> local_{nullptr};
  std::atomic<bool> has_left_{false};
};

}  // namespace ringfeed::detail
