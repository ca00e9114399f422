#include <algorithm>
#include <set>

#include <zip.h>

#include "numpy_files.hpp"

namespace ringfeed::tools {
namespace {

// Well within a zip's limit, and it keeps deep nests of long keys from multiplying.
constexpr std::size_t max_name_bytes = 1024;

class NpzWriter : boost::noncopyable {
 public:
  using Kind = Structure::Kind;

  NpzWriter(const std::string& path, std::span<const TensorView> tensors)
      : label_(quote(path)),
        tensors_(tensors),
        written_(tensors.size()),
        output_(path),
        zip_(zipOpen64(output_.file().self_path().c_str(), APPEND_STATUS_CREATE),
             [](zipFile zip) { return zipClose(zip, nullptr); }) {
    if (!zip_) fail_on_file("create", label_);
  }

  // The names at the top are those that numpy.savez would give.
  void add_dataset(const Structure& dataset) {
    is_container(dataset) ? add_children(dataset, "") : add_value(dataset, "arr_0");
  }

  void finish() {
    for (std::size_t index = 0; index < tensors_.size(); ++index) {
      if (!written_[index]) add_array(format("arr_{}", index), tensors_[index]);
    }
    check(zipClose(zip_.release(), nullptr));
    output_.finish();
  }

 private:
  static Kind kind_of(const Structure& value) { return value.untagged().kind(); }

  static bool is_container(const Structure& value) {
    const Kind kind = kind_of(value);
    return kind == Kind::list || kind == Kind::tuple || kind == Kind::dict;
  }

  static bool is_plain(const Structure& value) {
    const Kind kind = kind_of(value);
    return kind == Kind::boolean || kind == Kind::integer || kind == Kind::real ||
           kind == Kind::text;
  }

  static std::string key_name(const Structure& key, std::size_t place) {
    if (kind_of(key) == Kind::text) return std::string(key.text());
    return kind_of(key) == Kind::integer ? format("{}", key.integer()) : format("key_{}", place);
  }

  void add_children(const Structure& container, const std::string& prefix) {
    const std::vector<Structure> children = container.children();
    const bool is_dict = kind_of(container) == Kind::dict;
    for (std::size_t place = 0; place < container.size(); ++place) {
      const std::string name = is_dict ? key_name(children[2 * place], place)
                                       : format("{}{}", prefix.empty() ? "arr_" : "", place);
      add_value(children[is_dict ? 2 * place + 1 : place],
                std::string(truncate_utf8(prefix + name, max_name_bytes)));
    }
  }

  void add_value(const Structure& value, const std::string& name) {
    const Kind kind = kind_of(value);
    if (kind == Kind::tensor) {
      written_[value.tensor()] = true;
      add_array(name, tensors_[value.tensor()], value.tag());
    } else if (kind == Kind::bytes) {
      add_array(name, {DType::uint8, {std::ssize(value.bytes())}, value.bytes()});
    } else if (is_plain(value)) {
      add_plain(name, {value}, {});
    } else if (is_container(value)) {
      const std::vector<Structure> children = value.children();
      const bool is_row = kind != Kind::dict && !children.empty() && is_plain(children[0]) &&
                          std::ranges::all_of(children, [&](const Structure& each) {
                            return kind_of(each) == kind_of(children[0]);
                          });
      is_row ? add_plain(name, children, {std::ssize(children)}) : add_children(value, name + '/');
    }
  }

  // The values are all of one kind.
  void add_plain(const std::string& name, const std::vector<Structure>& values,
                 const Shape& shape) {
    const auto gather = [&]<class Element>(auto read, std::vector<Element> elements) {
      for (const Structure& value : values) elements.push_back((value.*read)());
      return elements;
    };
    const auto add = [&](DType dtype, const auto& elements) {
      add_array(name, {dtype, shape, std::as_bytes(std::span(elements))});
    };
    switch (kind_of(values[0])) {
      case Kind::boolean:
        return add(DType::boolean, gather(&Structure::boolean, std::vector<std::uint8_t>()));
      case Kind::integer:
        return add(DType::int64, gather(&Structure::integer, std::vector<std::int64_t>()));
      case Kind::real: return add(DType::float64, gather(&Structure::real, std::vector<double>()));
      default:
        if (shape.empty()) return add(DType::string, values[0].text());
        add(DType::string, pack_strings(gather(&Structure::text, std::vector<std::string_view>())));
    }
  }

  void add_array(std::string name, const TensorView& tensor, std::string_view tag = {}) {
    std::ranges::replace(name, '\0', '_');
    // Two places may spell the same name, as the keys 1 and "1" do.
    while (!names_.insert(name).second) name += format("~{}", names_.size());

    constexpr uLong name_is_utf8 = 1U << 11U;
    constexpr int may_pass_4_gib = 1;
    zip_fileinfo info{};
    info.tmz_date.tm_mday = 1;  // Of 1980, as NumPy dates its members.
    check(zipOpenNewFileInZip4_64(zip_.get(), (name + ".npy").c_str(), &info, nullptr, 0, nullptr,
                                  0, nullptr, /*method=*/0, 0, 0, 0, 0, 0, nullptr, 0, 0,
                                  name_is_utf8, may_pass_4_gib));
    const auto write = [&](Bytes bytes) {
      for (std::size_t done = 0; done < bytes.size(); done += mib) {
        const auto size = static_cast<unsigned>(std::min(mib, bytes.size() - done));
        check(zipWriteInFileInZip(zip_.get(), &bytes[done], size));
      }
    };
    write_npy({format("{} in {}", quote(name), label_), write}, tensor, tag);
    check(zipCloseFileInZip(zip_.get()));
  }

  void check(int status) const {
    if (status != ZIP_OK) fail_on_file("write", label_);
  }

  std::string label_;
  std::span<const TensorView> tensors_;
  std::vector<bool> written_;
  std::set<std::string> names_;
  WholeFile output_;
  std::unique_ptr<void, int (*)(zipFile)> zip_;
};

}  // namespace

void write_npz(const std::string& path, const DatasetView& dataset) {
  NpzWriter writer(path, dataset.tensors);
  if (!dataset.structure.empty()) {
    writer.add_dataset(Structure::parse(dataset.structure, dataset.tensors.size()));
  }
  writer.finish();
}

}  // namespace ringfeed::tools
