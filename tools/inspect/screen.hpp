#pragma once

#include <functional>
#include <string>

#include "descriptor.hpp"
#include "terminal.hpp"

namespace ringfeed::tools {

/// The whole terminal, for as long as this lasts. It is put back as it was, on a signal too.
class Screen : boost::noncopyable {
 public:
  using Draw = std::function<std::string(const Terminal&)>;

  explicit Screen(Draw draw);
  ~Screen();

  void refresh() const;
  /// Lets time go by, and redraws if the terminal is resized. Returns false once the user has quit.
  bool pause(Nanoseconds duration);
  bool quit() const { return quit_; }

 private:
  void read_key();
  void read_signal();

  Draw draw_;
  Descriptor signals_;
  int keyboard_;  // -1 if there is none.
  bool quit_ = false;
};

}  // namespace ringfeed::tools
