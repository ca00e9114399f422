/* The result codes and dtypes of the acltdt channel interface, and nothing else of ACL.
 *
 *     const aclError result = acltdtStopChannel(NULL);
 *     if (result == ACL_ERROR_INVALID_PARAM) puts(ringfeed_acltdt_last_error());
 */
#ifndef RINGFEED_ACL_BASE_H
#define RINGFEED_ACL_BASE_H

#include <stddef.h>
#include <stdint.h>

#include "error_codes/rt_error_codes.h"

#ifdef __cplusplus
/* As in C, any int may be passed. */
#define RINGFEED_ACL_ENUM(name) enum name : int
#else
#define RINGFEED_ACL_ENUM(name) enum name
#endif

typedef int aclError;

enum {
  ACL_SUCCESS = 0,
  ACL_ERROR_NONE = 0,
  ACL_ERROR_INVALID_PARAM = 100000,
  ACL_ERROR_BAD_ALLOC = 200000,
  ACL_ERROR_FEATURE_UNSUPPORTED = 200006,
  ACL_ERROR_FAILURE = 500001
};

/* clang-format off */
typedef RINGFEED_ACL_ENUM(aclDataType) {
  ACL_DT_UNDEFINED = -1,
  ACL_FLOAT = 0,
  ACL_FLOAT16 = 1,
  ACL_INT8 = 2,
  ACL_INT32 = 3,
  ACL_UINT8 = 4,
  ACL_INT16 = 6,
  ACL_UINT16 = 7,
  ACL_UINT32 = 8,
  ACL_INT64 = 9,
  ACL_UINT64 = 10,
  ACL_DOUBLE = 11,
  ACL_BOOL = 12,
  ACL_STRING = 13,
  ACL_COMPLEX64 = 16,
  ACL_COMPLEX128 = 17,
  ACL_BF16 = 27,
  ACL_INT4 = 29,
  ACL_UINT1 = 30,
  ACL_COMPLEX32 = 33,
  ACL_HIFLOAT8 = 34,
  ACL_FLOAT8_E5M2 = 35,
  ACL_FLOAT8_E4M3FN = 36,
  ACL_FLOAT8_E8M0 = 37,
  ACL_FLOAT6_E3M2 = 38,
  ACL_FLOAT6_E2M3 = 39,
  ACL_FLOAT4_E2M1 = 40,
  ACL_FLOAT4_E1M2 = 41
} aclDataType;
/* clang-format on */

#endif
