// A tray carries one batch between jobs. It is an unnamed table that is emptied and filled
// again, since fresh pages and fresh mappings would cost several times as much as the copy.
//
// Whoever can see the contents has a lease: a shared flock() on a descriptor of its own. The kernel
// passes that to forked children, and drops it with the last of them. Emptying takes the exclusive
// lock, so no batch ever changes under a reader, and no one has to wait for anyone.
#include <fcntl.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <sys/file.h>
#include <sys/mman.h>

#include "mapping.hpp"
#include "name_lifetime.hpp"
#include "system.hpp"
#include "table_access.hpp"
#include "table_file.hpp"
#include "table_values.hpp"
#include "value_builder.hpp"
#include "waiting.hpp"

namespace ringfeed::python {
namespace {

using detail::Descriptor;
using detail::Mapping;
using detail::TableAccess;

// A smaller tensor is copied out, so that a kept label holds no tray.
constexpr std::size_t least_lent = 128 * detail::kib;

/// The owner of the arrays that lie in a tray.
struct TrayLoan : boost::noncopyable {
  TrayLoan(std::shared_ptr<Mapping> shown, std::shared_ptr<Descriptor> held)
      : lease(std::move(held)), view(std::move(shown)) {
    ++count;
  }
  ~TrayLoan() { --count; }

  std::shared_ptr<Descriptor> lease;
  std::shared_ptr<Mapping> view;

  // Each takes a descriptor, so a program that keeps more batches than this gets copies.
  static constexpr int most = 64;
  static inline std::atomic<int> count{0};
};

class Tray {
 public:
  /// A new tray if `handle` is empty.
  explicit Tray(const std::string& handle)
      : table_(std::in_place, handle,
               TableOptions{.capacity = SIZE_MAX, .entries = 1, .kind = detail::tray_kind}) {
    flock(file().get(), LOCK_UN);  // A tray that is merely open may be emptied.
  }

  /// False while someone is emptying the tray.
  bool lease() {
    Descriptor own = detail::reopen(file());
    if (!detail::become_user(own)) return false;
    lease_ = std::make_shared<Descriptor>(std::move(own));
    return true;
  }

  void end_lease() { lease_.reset(); }

  /// False if anyone has a lease.
  bool try_to_empty(bool frees_pages) {
    const Descriptor own = detail::reopen(file());
    if (flock(own.get(), LOCK_EX | LOCK_NB) != 0) return false;
    const detail::ScopeExit unlock([&] { flock(own.get(), LOCK_UN); });
    TableAccess::clear(table(), frees_pages);
    return true;
  }

  /// False if the key was there already.
  bool put(const nb::bytes& key, nb::handle value, nb::handle reducer) {
    Table own = leased_table();  // A signal's handler may close the tray meanwhile.
    const std::shared_ptr<Descriptor> lease = lease_;
    Packer packer;
    packer.pack_exactly(value, reducer, {});
    const Table::Key place = key_from(key);
    std::optional<WithoutGil> others_run;
    if (packer.tensor_bytes() >= detail::mib) others_run.emplace();
    return TableAccess::put(own, place, packer.view(""), TableAccess::Writing::by_system_calls) ==
           Table::Put::stored;
  }

  nb::object get(const nb::bytes& key, nb::handle restorer, nb::handle missing) {
    const Table own = leased_table();
    const std::shared_ptr<Descriptor> lease = lease_;
    const std::optional<Table::Value> found = TableAccess::peek(own, key_from(key));
    if (!found) return nb::borrow(missing);

    std::shared_ptr<Mapping> view;
    nb::object loan;
    std::vector<HeldTensor> tensors;
    for (const TensorView& tensor : found->tensors) {
      const std::size_t size = tensor.bytes().size();
      if (tensor.dtype() == DType::string) {
        tensors.push_back({tensor, nb::none()});
      } else if (size < least_lent || (!view && TrayLoan::count >= TrayLoan::most)) {
        tensors.push_back(heap_copy(tensor));
      } else {
        if (!view) {
          view = clean_view();
          loan = nb::capsule(new TrayLoan(view, lease),
                             [](void* each) noexcept { delete static_cast<TrayLoan*>(each); });
        }
        const std::byte* data = view->data() + TableAccess::offset_of(own, tensor.bytes().data());
        tensors.push_back(
            {{detail::Checked{}, tensor.dtype(), tensor.shape(), {data, size}}, loan});
      }
    }
    return ValueBuilder(restorer, true).unpack(tensors, found->structure);
  }

  std::size_t size() { return static_cast<std::size_t>(file().status().st_size); }
  std::uint64_t inode() { return file().status().st_ino; }
  int fileno() { return file().get(); }

  void close() {
    view_.reset();
    lease_.reset();
    table_.reset();
  }

 private:
  Table& table() {
    if (!table_) fail(Errc::stopped, "the tray is closed");
    return *table_;
  }

  Table& leased_table() {
    if (!lease_) fail(Errc::stopped, "the tray has no lease");
    return table();
  }

  const Descriptor& file() { return TableAccess::file(table()); }

  /// The whole file, copy-on-write. The last batch's view serves again once that batch is gone.
  std::shared_ptr<Mapping> clean_view() {
    const std::size_t length = size();
    if (view_.use_count() != 1 || view_->bytes().size() != length || !view_->discard_writes()) {
      view_ = std::make_shared<Mapping>(file(), 0, length, detail::Access::copy_on_write);
      madvise(view_->data(), length, detail::populate_read);
    }
    return view_;
  }

  std::optional<Table> table_;
  std::shared_ptr<Descriptor> lease_;
  std::shared_ptr<Mapping> view_;
};

}  // namespace

void bind_tray(nb::module_& module) {
  nb::class_<Tray>(module, "Tray", nb::is_weak_referenceable())
      .def(nb::init<const std::string&>(), "handle"_a)
      .def("lease", &Tray::lease)
      .def("end_lease", &Tray::end_lease)
      .def("try_to_empty", &Tray::try_to_empty, "frees_pages"_a)
      .def("put", &Tray::put, "key"_a, "value"_a.none(), "reducer"_a)
      .def("get", &Tray::get, "key"_a, "restorer"_a, "missing"_a.none())
      .def("size", &Tray::size)
      .def("inode", &Tray::inode)
      .def("fileno", &Tray::fileno)
      .def("close", &Tray::close);
}

}  // namespace ringfeed::python
