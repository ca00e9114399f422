// Nothing here rests on the GIL: a WorkQueue is thread-safe, and each call has its own scratch.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <unistd.h>

#include "text.hpp"
#include "value_builder.hpp"
#include "waiting.hpp"
#include "work_queue.hpp"

namespace ringfeed::python {
namespace {

/// Lends this thread's spare T, which keeps its memory from call to call. Python code that runs in
/// between may need another.
template <class T>
class Scratch : boost::noncopyable {
 public:
  Scratch() : value_(spare ? std::move(spare) : std::make_unique<T>()) {}
  ~Scratch() {
    value_->clear();
    spare = std::move(value_);
  }

  T& operator*() const { return *value_; }
  T* operator->() const { return value_.get(); }

 private:
  static inline thread_local std::unique_ptr<T> spare;
  std::unique_ptr<T> value_;
};

// As the standard library reads them: a timeout that is negative has run out.
Timeout wait_allowed(nb::handle block, Seconds timeout) {
  const int blocks = PyObject_IsTrue(block.ptr());
  if (blocks < 0) throw nb::python_error();
  return blocks == 0 || (timeout && *timeout < 0) ? no_wait : timeout_of(timeout);
}

[[noreturn]] void raise_bare(nb::handle type) {
  PyErr_SetNone(type.ptr());
  throw nb::python_error();
}

class PyQueue {
 public:
  PyQueue(std::string_view name, std::size_t maxsize, std::optional<std::size_t> capacity,
          bool joinable, std::uint32_t redeliveries, nb::object reducer, nb::object restorer,
          double long_wait)
      : queue_(name, {maxsize, capacity, redeliveries}, joinable),
        reducer_(std::move(reducer)),
        restorer_(std::move(restorer)),
        long_wait_(timeout_of(long_wait)) {}

  void put(nb::handle value, nb::handle block, Seconds timeout) {
    require_open();
    const Timeout allowed = wait_allowed(block, timeout);
    const Scratch<Packer> packer;
    packer->pack_item(value, reducer_);
    const DatasetView item = packer->view("");
    // So little is tried with the GIL held, as getting that back could take far longer.
    const bool is_small = packer->tensor_bytes() + item.structure.size() <= 16 * detail::kib;
    if (is_small && queue_.put(item, no_wait) == Status::ok) return;
    if (is_small && allowed == no_wait) raise_bare(full_);

    detail::Deadline deadline(allowed);
    const auto put_within = [&](Timeout time) {
      const WithoutGil waiting;
      return queue_.put(item, time) == Status::ok;
    };
    if (queue_.maxsize() == 0 && time_left(deadline).duration() > long_wait_.duration()) {
      if (put_within(long_wait_)) return;
      warn_of_capacity();
    }
    if (!put_within(time_left(deadline))) raise_bare(full_);
  }

  nb::object get(nb::handle block, Seconds timeout) {
    require_open();
    const Timeout allowed = wait_allowed(block, timeout);
    detail::WorkQueue::Delivery delivery;
    const Scratch<Dataset> item;
    Status status = queue_.take(*item, delivery, no_wait);
    if (status == Status::empty && allowed != no_wait) {
      const WithoutGil waiting;
      status = queue_.take(*item, delivery, allowed);
    }
    if (status == Status::empty) raise_bare(empty_);

    nb::object value = open(*item, delivery);
    // A handler that raised just after this call would lose the item.
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    delivery.accept();
    return value;
  }

  bool join(Seconds timeout) {
    const Timeout allowed = timeout_of(timeout);
    const WithoutGil waiting;
    return queue_.join(allowed);
  }

  void close() {
    closed_in_.store(getpid(), std::memory_order_relaxed);
    queue_.leave();
  }
  // As with the standard queue, it is open again in a forked child.
  bool closed() const {
    const pid_t process = closed_in_.load(std::memory_order_relaxed);
    return process != 0 && process == getpid();
  }

  detail::WorkQueue& queue() { return queue_; }

 private:
  void require_open() const {
    if (closed()) fail(Errc::invalid_argument, "the queue is closed; make a new one");
  }

  // After an interruption the item goes back. After a lack of memory it does so once, or an item
  // that always raises that would block the queue.
  nb::object open(const Dataset& item, detail::WorkQueue::Delivery& delivery) const {
    try {
      // The commonest of the tags is spared the restorer.
      if (const auto& root = item.structure(); root && root->tag() == "plain pickle" &&
                                               root->untagged().kind() == Structure::Kind::bytes) {
        return loads_(nb::bytes(root->bytes().data(), root->bytes().size()));
      }
      return ValueBuilder(restorer_, true).unpack(item, item.structure());
    } catch (const nb::python_error& error) {
      const bool may_fit_later = error.matches(PyExc_MemoryError) && !delivery.is_repeat();
      if (!may_fit_later && !is_interruption(error)) delivery.refuse();
      throw;
    } catch (const Error&) {
      delivery.refuse();
      throw;
    }
  }

  void warn_of_capacity() {
    const std::string text = detail::format(
        "put() is waiting, though the queue has no maxsize: its {} items fill it (its capacity is "
        "{}). Get some, or raise the capacity",
        queue_.size(), detail::format_size(queue_.capacity()));
    if (PyErr_WarnEx(PyExc_RuntimeWarning, text.c_str(), 1) != 0) throw nb::python_error();
  }

  detail::WorkQueue queue_;
  nb::object reducer_;
  nb::object restorer_;
  nb::object loads_ = nb::module_::import_("pickle").attr("loads");
  nb::object empty_ = nb::module_::import_("queue").attr("Empty");
  nb::object full_ = nb::module_::import_("queue").attr("Full");
  Timeout long_wait_;
  std::atomic<pid_t> closed_in_{0};
};

}  // namespace

void bind_queue(nb::module_& module) {
  nb::class_<PyQueue>(module, "Queue", nb::is_weak_referenceable())
      .def(nb::init<std::string_view, std::size_t, std::optional<std::size_t>, bool, std::uint32_t,
                    nb::object, nb::object, double>(),
           "name"_a, "maxsize"_a, "capacity"_a.none(), "joinable"_a, "redeliveries"_a, "reducer"_a,
           "restorer"_a, "long_wait"_a)
      .def("put", &PyQueue::put, "obj"_a.none(), "block"_a.none() = true, "timeout"_a = nb::none(),
           "Copies `obj` in. Once this returns, it is there whatever becomes of this process.\n\n"
           "Raises queue.Full if there is no room within `timeout` seconds, or at once unless "
           "`block`.")
      .def("get", &PyQueue::get, "block"_a.none() = true, "timeout"_a = nb::none(),
           "Removes and returns the oldest item.\n\n"
           "Raises queue.Empty if none comes within `timeout` seconds, or at once unless `block`.")
      .def(
          "qsize", [](PyQueue& self) { return self.queue().size(); }, "How many items wait.")
      .def(
          "full", [](PyQueue& self) { return self.queue().is_full(); },
          "Whether `maxsize` items wait.")
      .def("close", &PyQueue::close,
           "Says that this process will put and get no more. What it has put stays in the queue.")
      .def_prop_ro(
          "handle", [](PyQueue& self) { return self.queue().handle(); },
          "Its name, or else text that another process can give as `name` while this object lasts.")
      .def_prop_ro("_closed", &PyQueue::closed)
      .def_prop_ro("_maxsize", [](PyQueue& self) { return self.queue().maxsize(); })
      .def_prop_ro("_descriptor", [](PyQueue& self) { return self.queue().descriptor(); })
      .def("_task_done", [](PyQueue& self) { self.queue().task_done(); })
      .def("_join", &PyQueue::join, "timeout"_a.none())
      .def("_leave", [](PyQueue& self) { self.queue().leave(); });
}

}  // namespace ringfeed::python
