#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <ringfeed/launch_parameters.hpp>
#include <ringfeed/pump.hpp>
#include <ringfeed/stacks.hpp>

#include "packer.hpp"
#include "waiting.hpp"

namespace ringfeed::python {
namespace {

using DeviceIds = std::vector<std::uint32_t>;
using ObjectStacks = Stacks<nb::object>;

// Returns whether the iterator ran out.
bool run_pump(Pump& pump, nb::handle iterator, nb::handle reducer, std::int64_t count) {
  Packer packer;
  std::optional<nb::python_error> raised;
  PumpSource source([&](const PumpSource::Send& send) {
    {
      const WithoutGil::Interlude with_gil;
      try {
        packer.clear();
        const nb::object element = nb::steal(PyIter_Next(iterator.ptr()));
        if (!element.is_valid() && PyErr_Occurred() == nullptr) return false;
        if (!element.is_valid()) throw nb::python_error();
        packer.pack(element, reducer);
      } catch (nb::python_error& error) {
        // The receivers get its text, and the caller the exception itself.
        const nb::object text =
            nb::module_::import_("ringfeed._errors").attr("describe")(error.value());
        raised.emplace(std::move(error));
        throw std::runtime_error(nb::cast<std::string>(text));
      }
    }
    send(packer.view(""));
    return true;
  });
  try {
    const WithoutGil waiting;
    return pump.run(source, count) == Status::end;
  } catch (const std::runtime_error&) {
    if (raised) throw nb::python_error(std::move(*raised));
    throw;
  }
}

// Checks them, and returns the name of their dataset.
std::string launch_name(std::int32_t condition, std::int64_t stream_id) {
  return LaunchParameters({}, 0, 0, condition, stream_id).name();
}

nb::tuple read_launch(nb::handle arrays, nb::handle reducer, std::string_view name) {
  Packer packer;
  packer.pack(arrays, reducer);
  const LaunchParameters launch(packer.view(name));
  return nb::make_tuple(launch.tiling_key(), launch.block_dim(), launch.condition(),
                        launch.stream_id());
}

}  // namespace

void bind_dataflow(nb::module_& module) {
  nb::class_<Pump>(module, "Pump")
      .def(
          "__init__",
          [](Pump* self, std::string_view name, const DeviceIds& devices, Seconds timeout) {
            new (self) Pump(name, devices, {.timeout = timeout_of(timeout)});
          },
          "name"_a, "devices"_a, "timeout"_a.none())
      .def("run", &run_pump, "iterator"_a, "reducer"_a, "count"_a)
      .def("cancel", &Pump::cancel, nb::call_guard<WithoutGil>());
  module.def(
      "register_channel",
      [](std::string_view name, const DeviceIds& devices, Seconds timeout) {
        const SenderOptions options{.timeout = timeout_of(timeout)};
        const WithoutGil waiting;
        register_channel(name, devices, options);
      },
      "name"_a, "devices"_a = DeviceIds(), "timeout"_a.none() = 30.0,
      "Opens `name` on every one of `devices`. This process's pumps of that name then borrow "
      "those\n"
      "channels, which outlast them.");
  module.def("unregister_channel", &unregister_channel, "name"_a, nb::call_guard<WithoutGil>(),
             "Closes a registered name's channels, and says whether there were any.");

  nb::class_<ObjectStacks>(
      module, "Stacks",
      "Last-in first-out stacks of tensors, each known by a handle. No bytes move.")
      .def(nb::init<>())
      .def("declare", &ObjectStacks::declare, "handle"_a, "limit"_a = nb::none(),
           "Makes an open stack, unless there is one. A limit that is given here is fixed.")
      .def("open", &ObjectStacks::open, "handle"_a, "limit"_a = nb::none(),
           "Opens it again, without emptying it, and returns the handle.")
      .def("push", &ObjectStacks::push, "handle"_a, "tensor"_a, "Keeps `tensor`, and returns it.")
      .def("pop", &ObjectStacks::pop, "handle"_a, "Removes the newest, and returns it.")
      .def("close", &ObjectStacks::close, "handle"_a, "Empties and closes it.")
      .def("clear", &ObjectStacks::clear, "Empties every stack.")
      .def("size", &ObjectStacks::size, "handle"_a, "How many tensors it holds.");

  module.def("launch_name", &launch_name, "condition"_a, "stream_id"_a);
  module.def("read_launch", &read_launch, "arrays"_a.none(), "reducer"_a, "name"_a);
  module.def("names_launch", &LaunchParameters::named_by, "name"_a);
}

}  // namespace ringfeed::python
