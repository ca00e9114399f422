#include <array>

#include "codec/messages.hpp"

namespace {

bool is_bad_structure(std::span<const std::byte> encoded, std::string_view words) {
  return fails(Errc::malformed_message, words, [&] { return Structure::parse(encoded, 1); });
}

}  // namespace

TEST_CASE("a structure has the bytes that the docs give") {
  StructureBuilder builder;
  builder.dict(2).text("x").tensor(0).text("id").integer(7);
  CHECK(same(builder.encoded(), from_hex("0902000000"
                                         "040100000078"
                                         "0600000000"
                                         "04020000006964"
                                         "020700000000000000")));
}

TEST_CASE("every kind of value comes back") {
  const Buffer blob = pattern(3, 1);
  StructureBuilder builder;
  builder.dict(4);
  builder.integer(5).list(2).none().dict(0);
  builder.text("plain").tuple(4).boolean(true).integer(-3).real(0.5).bytes(blob);
  builder.text("image").tagged("torch").tensor(0);
  builder.text("path").text("a.jpg");
  const std::array<float, 1> one{1};
  const std::array tensors{TensorView(one)};
  const Buffer encoded = encode({.tensors = tensors, .structure = builder.encoded()});

  const Structure root = decode(encoded).structure.value();
  CHECK(same(root.encoded(), builder.encoded()));
  CHECK(root.size() == 4);
  CHECK(root.children().size() == 8);
  CHECK(root.children()[0].integer() == 5);
  CHECK(root.children()[1][0].kind() == Structure::Kind::none);
  CHECK(root["plain"].kind() == Structure::Kind::tuple);
  CHECK(root["plain"][0].boolean());
  CHECK(root["plain"][1].integer() == -3);
  CHECK(root["plain"][2].real() == 0.5);
  CHECK(same(root["plain"][3].bytes(), blob));
  CHECK(root["image"].tag() == "torch");
  CHECK(root["image"].tensor() == 0);
  CHECK(root["path"].text() == "a.jpg");
  CHECK_FALSE(root.find("label"));
  CHECK_FAILS(invalid_argument, "no key \"label\"", root["label"]);
  CHECK_FAILS(invalid_argument, "no value 4 of 4", root["plain"][4]);
  CHECK_FAILS(invalid_argument, "is text, not an integer", root["path"].integer());

  for (std::size_t size = 0; size < builder.encoded().size(); ++size) {
    REQUIRE(is_bad_structure(builder.encoded().first(size), "cut short"));
  }
}

TEST_CASE("a bad structure is refused") {
  CHECK(is_bad_structure(StructureBuilder().tensor(1).encoded(), "missing tensor"));
  CHECK(is_bad_structure(StructureBuilder().none().none().encoded(), "left over, at byte 1"));
  CHECK(is_bad_structure(StructureBuilder().text("\xff").encoded(), "not UTF-8"));
  CHECK(is_bad_structure(StructureBuilder().dict(0xffff'ffff).none().encoded(), "cut short"));
  CHECK(is_bad_structure(from_hex("0b"), "unknown kind"));
  CHECK(is_bad_structure(from_hex("0102"), "not 0 or 1"));
  CHECK_FAILS(invalid_argument, "missing tensor",
              encode({.structure = StructureBuilder().tensor(0).encoded()}));
}

TEST_CASE("nesting stops at 64") {
  const auto nested = [](std::size_t depth) {
    StructureBuilder builder;
    while (--depth > 0) builder.list(1);
    return builder.none();
  };
  CHECK(Structure::parse(nested(64).encoded(), 0).size() == 1);
  CHECK(is_bad_structure(nested(65).encoded(), "more than 64 deep"));
  CHECK(is_bad_structure(nested(100'000).encoded(), "more than 64 deep"));
}
