/* The codes of the acltdt channel interface that belong to the runtime.
 *
 *     const int result = acltdtReceiveTensor(NULL, NULL, 0);
 *     if (result == ACL_ERROR_RT_QUEUE_EMPTY) puts("nothing yet");
 */
#ifndef RINGFEED_ACL_RT_ERROR_CODES_H
#define RINGFEED_ACL_RT_ERROR_CODES_H

/* Macros, so that C++ may mix them with the enumerators of acl_base.h. */
#define ACL_RT_SUCCESS 0
#define ACL_ERROR_RT_QUEUE_EMPTY 207013
#define ACL_ERROR_RT_QUEUE_FULL 207014

#endif
