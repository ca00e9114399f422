// A dataset in a queue's file: the number of items; for each its kind, dtype, bytes, rank and dims;
// and then each payload, on a multiple of 64. All but the payloads are 64-bit words. The codec is
// not used, as this interface passes on what that refuses: any dtype, any bytes for a shape, and
// markers among tensors.
#pragma once

#include "datasets.hpp"
#include "queue.hpp"

namespace ringfeed::detail::acltdt {

/// These return false if the time ran out.
bool send_dataset(Queue& queue, const acltdtDataset& dataset, Timeout timeout);
bool receive_dataset(Queue& queue, acltdtDataset& dataset, Timeout timeout);

}  // namespace ringfeed::detail::acltdt
