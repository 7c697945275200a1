#include <stdbool.h>
#include <stdint.h>

/* To use a dlpack.h that is not found here, include it before this file. */
#if !defined(DLPACK_DLPACK_H_) && !defined(KL_DLPACK) && defined(__has_include)
#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#endif
#endif

#if !defined(DLPACK_DLPACK_H_) && !defined(KL_DLPACK)
#define KL_DLPACK
typedef enum { kDLCPU = 1, kDLCUDA = 2, kDLCUDAHost = 3, kDLCUDAManaged = 13 } DLDeviceType;
typedef enum {
    kDLInt = 0,
    kDLUInt = 1,
    kDLFloat = 2,
    kDLBfloat = 4,
    kDLComplex = 5,
    kDLBool = 6,
    kDLFloat8_e4m3fn = 10,
    kDLFloat8_e5m2 = 12
} DLDataTypeCode;
typedef struct {
    DLDeviceType device_type;
    int32_t device_id;
} DLDevice;
typedef struct {
    uint8_t code;
    uint8_t bits;
    uint16_t lanes;
} DLDataType;
typedef struct {
    void *data;
    DLDevice device;
    int32_t ndim;
    DLDataType dtype;
    int64_t *shape;
    int64_t *strides; /* In elements. Null means row-major and contiguous. */
    uint64_t byte_offset;
} DLTensor;
#endif

#ifndef KL_STATUS
#define KL_STATUS
enum {
    KL_OK = 0,
    KL_ARGUMENT_ERROR = 1, /* Nothing was written. */
    KL_KERNEL_ERROR = 2,   /* A check or an assertion failed. The outputs are unspecified. */
    KL_DEVICE_ERROR = 3    /* The device is missing, unsupported or out of memory. */
};
typedef struct {
    int32_t code;
    char message[508]; /* Null-terminated, and empty on success. */
} KLStatus;
#endif
