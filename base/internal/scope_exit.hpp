#pragma once

#include <utility>

#include <boost/core/noncopyable.hpp>

namespace ringfeed::detail {

/// Runs an action when the scope is left, however it is left.
template <class Action>
class ScopeExit : boost::noncopyable {
 public:
  explicit ScopeExit(Action action) : action_(std::move(action)) {}
  ~ScopeExit() { action_(); }

 private:
  Action action_;
};

}  // namespace ringfeed::detail
