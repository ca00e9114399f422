#pragma once

namespace fuzz {

/// Calls `action` just before the library's `loads`th load from now. Zero cancels it.
void before_load(unsigned loads, void (*action)());

}  // namespace fuzz
