/* The acltdt channel interface, as ringfeed implements it between the processes of one machine.
 * Link with -lringfeed_acltdt. docs/acltdt.md has the rules.
 *
 *     acltdtChannelHandle* channel = acltdtCreateChannelWithCapacity(0, "train", 8);
 *     acltdtDataset* received = acltdtCreateDataset();
 *     if (acltdtReceiveTensor(channel, received, -1) != 0) puts(ringfeed_acltdt_last_error());
 *
 * A null item, dataset, handle, name or output gives ACL_ERROR_INVALID_PARAM, NULL, 0 or -1, as the
 * return type allows. A timeout is in milliseconds: -1 waits for ever, and 0 does not wait. */
#ifndef RINGFEED_ACL_TDT_H
#define RINGFEED_ACL_TDT_H

#include "acl_base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* clang-format off */
typedef RINGFEED_ACL_ENUM(acltdtTensorType) {
  ACL_TENSOR_DATA_UNDEFINED = -1,
  ACL_TENSOR_DATA_TENSOR = 0,
  ACL_TENSOR_DATA_END_OF_SEQUENCE = 1,
  ACL_TENSOR_DATA_ABNORMAL = 2,
  ACL_TENSOR_DATA_SLICE_TENSOR = 3,
  ACL_TENSOR_DATA_END_TENSOR = 4
} acltdtTensorType;
/* clang-format on */

typedef struct acltdtDataItem acltdtDataItem;
typedef struct acltdtDataset acltdtDataset;
typedef struct acltdtChannelHandle acltdtChannelHandle;

/* ---- Items ---- */

/* Copies `dims`, which is null exactly when `rank` is 0, and borrows `data`. The rank is at most
 * 128. Any kind but a tensor has rank 0, and gets no dtype and no data. */
acltdtDataItem* acltdtCreateDataItem(acltdtTensorType kind, const int64_t* dims, size_t rank,
                                     aclDataType dtype, void* data, size_t bytes);
/* Leaves the data alone. Not for received items, which are their dataset's. */
aclError acltdtDestroyDataItem(acltdtDataItem* item);

acltdtTensorType acltdtGetTensorTypeFromItem(const acltdtDataItem* item);
aclDataType acltdtGetDataTypeFromItem(const acltdtDataItem* item);
/* The raw bytes, for strings too. */
void* acltdtGetDataAddrFromItem(const acltdtDataItem* item);
size_t acltdtGetDataSizeFromItem(const acltdtDataItem* item);
size_t acltdtGetDimNumFromItem(const acltdtDataItem* item);
/* `dims` has room for `room`, at least the rank, and is null exactly when that is 0. */
aclError acltdtGetDimsFromItem(const acltdtDataItem* item, int64_t* dims, size_t room);
/* Both are 0: no item is ever sliced. */
aclError acltdtGetSliceInfoFromItem(const acltdtDataItem* item, size_t* count, size_t* id);

/* ---- Datasets ---- */

acltdtDataset* acltdtCreateDataset(void);
/* Frees the items that it received, and never those that were added. */
aclError acltdtDestroyDataset(acltdtDataset* dataset);
/* Borrows `item`. ACL_ERROR_FEATURE_UNSUPPORTED once the dataset has received. */
aclError acltdtAddDataItem(acltdtDataset* dataset, acltdtDataItem* item);
/* NULL past the end. */
acltdtDataItem* acltdtGetDataItem(const acltdtDataset* dataset, size_t index);
size_t acltdtGetDatasetSize(const acltdtDataset* dataset);
/* Empty, as only a device names a dataset. */
const char* acltdtGetDatasetName(const acltdtDataset* dataset);

/* ---- Channels. One device and name is one channel in all of a user's processes. ---- */

/* A plain handle: its timeouts must be -1. "TF_RECEIVE_x" opens channel "x", and only such a handle
 * receives, into an empty dataset. */
acltdtChannelHandle* acltdtCreateChannel(uint32_t device, const char* name);
/* `capacity` is 2 to 8192 datasets, and `name` at most 127 bytes. */
acltdtChannelHandle* acltdtCreateChannelWithCapacity(uint32_t device, const char* name,
                                                     size_t capacity);
/* Copies the dataset in, whole or not at all. ACL_ERROR_RT_QUEUE_FULL if the time runs out. */
aclError acltdtSendTensor(const acltdtChannelHandle* handle, const acltdtDataset* dataset,
                          int32_t timeout);
/* ACL_ERROR_RT_QUEUE_EMPTY if the time runs out. The dataset's items and their bytes last until its
 * next successful receive. */
aclError acltdtReceiveTensor(const acltdtChannelHandle* handle, acltdtDataset* dataset,
                             int32_t timeout);
/* These count and drop the datasets that wait. Not for plain handles. */
aclError acltdtQueryChannelSize(const acltdtChannelHandle* handle, size_t* size);
aclError acltdtCleanChannel(acltdtChannelHandle* handle);
/* Calls on `handle` that wait, now or later, return ACL_ERROR_FAILURE. */
aclError acltdtStopChannel(acltdtChannelHandle* handle);
/* Stops it too, so other threads may be waiting on it. The last handle takes the channel along. */
aclError acltdtDestroyChannel(acltdtChannelHandle* handle);

/* ringfeed's own: why this thread's last failed call failed, and what to do about it. */
const char* ringfeed_acltdt_last_error(void);

#ifdef __cplusplus
}
#endif

#endif
