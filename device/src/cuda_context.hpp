#pragma once

#include <string>

#include "cuda_api.hpp"
#include "fork.hpp"

namespace ringfeed::detail {

/// One GPU's primary context, which is the one that frameworks use too.
class CudaContext : boost::noncopyable {
 public:
  /// Makes the context current on this thread for a while, and then restores the caller's own. It
  /// also exempts the thread from another's graph capture, which would ban our calls and be broken
  /// by them.
  class Scope : boost::noncopyable {
   public:
    explicit Scope(const CudaContext& context) noexcept;
    ~Scope();

    /// If not, calls would fail or go to another context.
    bool entered() const noexcept { return result_ == cuda::success; }

   protected:
    cuda::Result result() const noexcept { return result_; }

   private:
    const CudaContext& context_;
    cuda::Result result_ = cuda::not_initialized;
    cuda::CaptureMode mode_ = cuda::relaxed_capture;
    bool exchanged_ = false;
  };

  /// A Scope that throws unless it was entered.
  class CheckedScope : Scope {
   public:
    explicit CheckedScope(const CudaContext& context);
  };

  explicit CudaContext(int ordinal);
  ~CudaContext();

  const cuda::Api& api() const noexcept { return api_; }
  cuda::Context handle() const noexcept { return context_; }
  bool inherited() const noexcept { return origin_.inherited(); }
  int device() const noexcept { return device_; }
  const std::string& name() const noexcept { return name_; }

  /// Throws Errc::device_failed unless `result` is success. `action` is like "start a copy".
  void check(cuda::Result result, const char* action) const {
    if (result != cuda::success) refuse(result, action);
  }

 private:
  [[noreturn]] void refuse(cuda::Result result, const char* action) const;

  Origin origin_;  // A forked child must never call the driver.
  cuda::Api api_;
  std::string name_;
  int device_ = 0;
  cuda::Context context_ = nullptr;
};

}  // namespace ringfeed::detail
