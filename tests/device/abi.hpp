#pragma once

#include <type_traits>

namespace test {

// The same in the ABI: equal types, enums of one size, or pointers to such or to opaque structs.
template <class Ours, class Theirs>
constexpr bool alike() {
  if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>) {
    return alike<std::remove_pointer_t<Ours>, std::remove_pointer_t<Theirs>>();
  } else if constexpr (std::is_enum_v<Ours> && std::is_enum_v<Theirs>) {
    return sizeof(Ours) == sizeof(Theirs);
  } else {
    return std::is_same_v<Ours, Theirs> || (std::is_class_v<Ours> && std::is_class_v<Theirs>);
  }
}

template <class Ours, class Theirs>
inline constexpr bool same_signature = false;

template <class OurResult, class... Ours, class TheirResult, class... Theirs>
inline constexpr bool same_signature<OurResult (*)(Ours...), TheirResult (*)(Theirs...)> =
    alike<OurResult, TheirResult>() && (alike<Ours, Theirs>() && ...);

}  // namespace test
