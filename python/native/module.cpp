#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <ringfeed/device.hpp>
#include <ringfeed/size.hpp>

#include "python.hpp"

NB_MODULE(_native, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace ringfeed::python;
  // Batches and daemon threads may rightly outlive the interpreter.
  nb::set_leak_warnings(false);
  bind_errors();
  bind_arrays(module);
  bind_codec(module);
  bind_device_tensor(module);
  bind_dataflow(module);
  bind_diversion(module);
  bind_file_trace(module);
  bind_fingerprint(module);
  bind_lookup(module);
  bind_meter(module);
  bind_outfeed(module);
  bind_uploading(module);
  bind_pixels(module);
  bind_plain_batches(module);
  bind_profile(module);
  bind_queue(module);
  bind_read_only(module);
  bind_receiver(module);
  bind_sender(module);
  bind_collate(module);
  bind_steps(module);
  bind_subscriber(module);
  bind_survey(module);
  bind_table(module);
  bind_disk_table(module);
  bind_tray(module);
  bind_items(module);
  bind_torch(module);
  bind_workers(module);
  module.attr("version") = RINGFEED_VERSION;
  module.def("parse_size", &ringfeed::parse_size, "text"_a);
  module.def("list_devices", &ringfeed::list_devices,
             "The names of the devices that are present, the best first.");
  lock_methods(module);
}
