#include <map>

#include <ringfeed/pump.hpp>

#include "fail.hpp"
#include "fork.hpp"
#include "pump_channels.hpp"
#include "text.hpp"

namespace ringfeed {
namespace {

using Entry = std::shared_ptr<detail::PumpChannels>;

// Guarded by lock_process_tables(), under which no entry may be destroyed: senders take it too.
std::map<std::string, Entry, std::less<>>& registry() {
  static std::map<std::string, Entry, std::less<>> entries;
  return entries;
}

// What a forked child inherits is its parent's.
bool is_ours(const Entry& entry) { return entry && !entry->inherited(); }

[[noreturn]] void refuse_second(std::string_view name) {
  detail::fail(Errc::invalid_argument, "{} is registered already; unregister it first",
               detail::quote(name));
}

}  // namespace

Entry detail::find_registered(std::string_view name) {
  const auto lock = lock_process_tables();
  const auto found = registry().find(name);
  return found != registry().end() && is_ours(found->second) ? found->second : nullptr;
}

void register_channel(std::string_view name, const std::vector<std::uint32_t>& devices,
                      const SenderOptions& options) {
  if (detail::find_registered(name)) refuse_second(name);
  Entry entry = std::make_shared<detail::PumpChannels>(name, devices, options);
  try {
    entry->open([] {});
  } catch (const std::exception& error) {
    entry->abort(error.what());
    throw;
  }
  const auto lock = detail::lock_process_tables();
  Entry& place = registry()[std::string(name)];
  if (is_ours(place)) refuse_second(name);
  std::swap(place, entry);
}

bool unregister_channel(std::string_view name) {
  Entry entry;
  {
    const auto lock = detail::lock_process_tables();
    if (auto node = registry().extract(std::string(name))) entry = std::move(node.mapped());
  }
  if (!is_ours(entry)) return false;
  entry->close("it was unregistered");
  return true;
}

}  // namespace ringfeed
