#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "endpoint.hpp"
#include "opening.hpp"
#include "receiving.hpp"
#include "stacker.hpp"
#include "uploading.hpp"

namespace ringfeed::python {
namespace {

using detail::LaneChoice;

class PyReceiver {
 public:
  using Turn = Endpoint<Receiving>::Turn;

  PyReceiver(std::string_view name, const ReceiverOptions& options,
             std::optional<std::string_view> device, const DrainOptions& drain_options,
             nb::object restorer)
      : endpoint_(name, options, device, drain_options),
        restorer_(std::move(restorer)),
        handle_(endpoint_.any_thread().handle()),
        writable_(!endpoint_.any_thread().is_broadcast()) {}

  nb::object receive(Seconds timeout, LaneChoice lane) {
    detail::Deadline deadline(timeout_of(timeout));
    const Turn turn(endpoint_, deadline);
    require(await(turn, lane, deadline));
    return unpack(*turn, Failure::exit);
  }

  // For a loop that expects to time out: appends the lane and the value to `inbox`, where an
  // interruption cannot lose them, or returns false. No dataset is ever dropped.
  // A caller with no timeout is a helper thread, so it copies nothing while it holds the GIL.
  bool receive_into(nb::handle inbox, Seconds timeout, LaneChoice lane) {
    detail::Deadline deadline(timeout_of(timeout));
    const Turn turn(endpoint_, deadline);
    const Status status = timeout ? await(turn, lane, deadline)
                                  : turn.without_gil([&] { return turn->receive(lane, forever); });
    if (status == Status::empty) return false;
    require(status);
    const nb::object value = unpack(*turn, Failure::bad_message);
    inbox.attr("append")(nb::make_tuple(last_lane_, value));
    return true;
  }

  nb::tuple receive_many(std::int64_t most, Seconds timeout, std::int64_t at_least) {
    if (at_least < 1 || at_least > most) {
      fail(Errc::invalid_argument, "n is {} and at_least is {}; make 1 <= at_least <= n", most,
           at_least);
    }
    detail::Deadline deadline(timeout_of(timeout));
    const Turn turn(endpoint_, deadline);
    detail::HostReceiver& host = turn->on_host("receive_many");
    require(await(turn, std::nullopt, deadline));

    // However this ends, what has been gathered and is not returned goes back.
    std::size_t count = 0;
    std::size_t used = 0;
    const detail::ScopeExit put_back([&] {
      while (count > used) host.put_back(std::move(gathered_[--count]));
      for (Dataset& dataset : std::span(gathered_).first(used)) dataset.clear();
    });
    detail::Deadline at_once(no_wait);
    do {
      // Datasets keep their memory from one call to the next.
      if (count == gathered_.size()) gathered_.emplace_back();
      std::swap(gathered_[count++], turn->dataset);
    } while (std::cmp_less(count, most) &&
             await_alike(turn, host, std::cmp_less(count, at_least) ? deadline : at_once));
    return stack_leading(count, used);
  }

  template <auto method>
  auto in_turn() {
    detail::Deadline never(forever);
    return (*Turn(endpoint_, never).*method)();
  }

  void stop() const {
    if (Receiving* const receiving = endpoint_.peek()) receiving->stop();
  }

  void show_uploader(const PyUploader& uploader) const {
    if (Receiving* const receiving = endpoint_.peek()) {
      uploader.show_on(receiving->on_host("an uploader").reader());
    }
  }

  void close(bool failed) {
    if (failed && endpoint_.peek() != nullptr) endpoint_.peek()->leave_to_successor();
    final_stats_ = stats();
    endpoint_.close();
  }

  nb::dict stats() const {
    Receiving* const receiving = endpoint_.peek();
    if (receiving == nullptr) return nb::borrow<nb::dict>(final_stats_.attr("copy")());
    const ReceiverStats totals = receiving->stats();
    nb::dict result;
    result["datasets"] = totals.datasets;
    result["ring_bytes"] = totals.ring_bytes;
    result["copied_bytes"] = totals.copied_bytes;
    result["missed"] = totals.missed;
    if (const Drain* const drain = receiving->drain()) {
      result["device_bytes"] = drain->stats().device_bytes;
      result["device_copies"] = drain->stats().device_copies;
      result["refused_pins"] = drain->stats().refused_pins;
    }
    return result;
  }

  std::optional<std::string> device() const {
    const Drain* const drain = endpoint_.any_thread().drain();
    return drain != nullptr ? std::optional(drain->device().name()) : std::nullopt;
  }

  const std::string& handle() const { return handle_; }
  bool has_ended() const { return has_ended_; }
  bool closed() const { return endpoint_.peek() == nullptr; }
  LaneChoice last_lane() const { return last_lane_; }
  std::optional<std::uint64_t> last_sequence() const { return last_sequence_; }
  nb::object last_name() const { return last_name_.empty() ? nb::none() : to_str(last_name_); }

 private:
  // What is there already is taken without giving up the GIL, which could take long to get back.
  static Status await(const Turn& turn, LaneChoice lane, detail::Deadline& deadline) {
    const Status status = turn->receive(lane, no_wait);
    if (status != Status::empty || !deadline.may_wait()) return status;
    return turn.without_gil([&] { return turn->receive(lane, time_left(deadline)); });
  }

  bool await_alike(const Turn& turn, detail::HostReceiver& host, detail::Deadline& deadline) {
    using More = detail::HostReceiver::More;
    const detail::HostReceiver::Filter alike = [this](const Dataset& other) {
      return can_stack(gathered_.front(), other);
    };
    turn->dataset.clear();
    const More more = host.receive_more(turn->dataset, no_wait, alike);
    if (more != More::none_yet || !deadline.may_wait()) return more == More::taken;
    return turn.without_gil([&] {
      return host.receive_more(turn->dataset, time_left(deadline), alike) == More::taken;
    });
  }

  // Stacks the first `count` gathered datasets, or as many as come before a bad dataset. If the
  // first is bad, it is dropped with its error. Sets `used` to the number stacked or dropped.
  nb::tuple stack_leading(std::size_t count, std::size_t& used) {
    for (std::size_t culprit = 0;; count = culprit) {
      const auto datasets = std::span(gathered_).first(count);
      try {
        const std::int64_t size = std::ssize(datasets);
        const nb::object lanes = numpy_empty(DType::int64, {&size, 1});
        std::ranges::transform(datasets, reinterpret_cast<std::int64_t*>(numpy_data(lanes)),
                               &Dataset::lane);
        nb::tuple result = nb::make_tuple(stack(datasets, restorer_, culprit), lanes);
        note(datasets.back());
        used = count;
        return result;
      } catch (const std::exception& error) {
        if (failure_of(error) != Failure::bad_message) throw;
        if (culprit != 0) continue;
        note(datasets.front());
        used = 1;
        throw;
      }
    }
  }

  void require(Status status) {
    if (status == Status::empty) raise_timeout("nothing arrived in time");
    has_ended_ = status == Status::end;
    if (!has_ended_) return;
    PyErr_SetString(end_of_sequence_.ptr(), "the epoch has ended");
    throw nb::python_error();
  }

  nb::object unpack(Receiving& receiving, Failure worst_kept) {
    const auto unpack_from = [&](auto& dataset) {
      const detail::ScopeExit let_go([&] { dataset.clear(); });
      note(dataset);
      return open_message(
          worst_kept,
          [&] { return ValueBuilder(restorer_, writable_).unpack(dataset, dataset.structure()); },
          [&](bool is_kept) {
            if (is_kept) receiving.put_back();
          });
    };
    return receiving.drain() != nullptr ? unpack_from(receiving.device_dataset)
                                        : unpack_from(receiving.dataset);
  }

  template <class AnyDataset>
  void note(const AnyDataset& dataset) {
    last_lane_ = dataset.lane();
    last_sequence_ = dataset.sequence();
    if (last_name_ != dataset.name()) last_name_ = dataset.name();
  }

  Endpoint<Receiving> endpoint_;
  nb::object restorer_;
  std::string handle_;
  nb::object end_of_sequence_ = nb::module_::import_("ringfeed._errors").attr("EndOfSequence");
  bool writable_;
  bool has_ended_ = false;
  std::vector<Dataset> gathered_;
  LaneChoice last_lane_;
  std::optional<std::uint64_t> last_sequence_;
  std::string last_name_;
  nb::dict final_stats_;
};

}  // namespace

void bind_receiver(nb::module_& module) {
  [[maybe_unused]] const nb::class_<Tensor> base_of_arrays(module, "ReceivedMemory", nb::pooled());

  nb::class_<ReceiverOptions>(module, "ReceiverOptions")
      .def(nb::init<>())
      .def_rw("senders", &ReceiverOptions::senders)
      .def_rw("depth", &ReceiverOptions::depth)
      .def_rw("capacity", &ReceiverOptions::capacity)
      .def_rw("ordered", &ReceiverOptions::ordered)
      .def_rw("max_dataset", &ReceiverOptions::max_dataset)
      .def_rw("max_senders", &ReceiverOptions::max_senders)
      .def_rw("mode", &ReceiverOptions::mode)
      .def_rw("receivers", &ReceiverOptions::receivers)
      .def_rw("take_over", &ReceiverOptions::take_over)
      .def_rw("trust_owner", &ReceiverOptions::trust_owner);

  nb::class_<DrainOptions>(module, "DrainOptions")
      .def(nb::init<>())
      .def_rw("pin", &DrainOptions::pin)
      .def_rw("cpu", &DrainOptions::cpu)
      .def_rw("device_memory", &DrainOptions::device_memory);

  nb::class_<PyReceiver>(module, "Receiver", nb::is_weak_referenceable())
      .def(nb::init<std::string_view, const ReceiverOptions&, std::optional<std::string_view>,
                    const DrainOptions&, nb::object>(),
           "name"_a, "options"_a, "device"_a.none(), "drain_options"_a, "restorer"_a)
      .def(
          "receive", &PyReceiver::receive, "timeout"_a = nb::none(), nb::kw_only(),
          "lane"_a = nb::none(),
          "The next dataset, of any lane or of `lane`, in the structure that it was sent in.\n\n"
          "Raises TimeoutError after `timeout` seconds, and EndOfSequence at the end of an epoch.\n"
          "After SenderAborted, SenderDied or FormatError, receiving goes on.")
      .def("receive_many", &PyReceiver::receive_many, "n"_a, "timeout"_a = nb::none(),
           nb::kw_only(), "at_least"_a = 1,
           "Up to `n` datasets stacked along a new first axis, and an array of their lanes.\n\n"
           "It waits for `at_least` of them, or until `timeout` if it has any, and adds those that "
           "are\n"
           "there already. An ending, or a dataset of another shape, is left for the next call.")
      .def("fileno", &PyReceiver::in_turn<&Receiving::fileno>,
           "A descriptor that polls as readable when receive(timeout=0) is worth calling.")
      .def("size", &PyReceiver::in_turn<&Receiving::size>, "The datasets that wait in all lanes.")
      .def("clear", &PyReceiver::in_turn<&Receiving::clear>,
           "Drops the datasets that wait, up to any ending, and returns how many.")
      .def("stop", &PyReceiver::stop,
           "Makes every sender raise Stopped, and receive() too once it has given all that was "
           "sent.")
      .def_prop_ro("handle", &PyReceiver::handle,
                   "What a Sender in any process opens this channel by.")
      .def_prop_ro("device", &PyReceiver::device,
                   "The name of the device that datasets go to, if any.")
      .def_prop_ro("closed", &PyReceiver::closed, "Whether it has been closed.")
      .def_prop_ro("last_lane", &PyReceiver::last_lane, "The lane of the last dataset received.")
      .def_prop_ro("last_sequence", &PyReceiver::last_sequence,
                   "How many went before it in its lane.")
      .def_prop_ro("last_name", &PyReceiver::last_name, "The name that it was sent with, if any.")
      .def("_receive_into", &PyReceiver::receive_into, "inbox"_a, "timeout"_a.none(),
           "lane"_a.none())
      .def("_show_uploader", &PyReceiver::show_uploader, "uploader"_a)
      .def("_stats", &PyReceiver::stats)
      .def_prop_ro("_has_ended", &PyReceiver::has_ended)
      .def("_close", &PyReceiver::close, "failed"_a);
}

}  // namespace ringfeed::python
