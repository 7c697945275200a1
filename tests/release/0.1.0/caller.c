/* Uses every name of an exported library and of its header. */
#include <assert.h>
#include <string.h>

#include "libkernels.h"

static DLTensor tensor(void *data, DLDataTypeCode code, int bits, int ndim, int64_t *shape) {
    return (DLTensor){.data = data,
                      .device = {.device_type = kDLCPU, .device_id = 0},
                      .ndim = ndim,
                      .dtype = {.code = code, .bits = bits, .lanes = 1},
                      .shape = shape};
}

static void succeeds(KLStatus status) { assert(status.code == KL_OK && !status.message[0]); }

int main(void) {
    _Static_assert(sizeof(KLStatus) == 512, "the status has one layout");
    _Static_assert(KL_OK == 0 && KL_ARGUMENT_ERROR == 1, "the codes have their numbers");
    _Static_assert(KL_KERNEL_ERROR == 2 && KL_DEVICE_ERROR == 3, "the codes have their numbers");
    int64_t two[] = {2}, square[] = {2, 2};
    succeeds(kernels_set_num_threads(2));

    /* One function for each type of a generic; strides and an offset. */
    float floats[] = {-1, 9, 2}, weighted[2];
    DLTensor x = tensor(floats, kDLFloat, 32, 1, two), y = tensor(weighted, kDLFloat, 32, 1, two);
    x.strides = (int64_t[]){-2};
    x.byte_offset = 2 * sizeof(float);
    succeeds(kernels_weighted_f32(&x, &y));
    assert(weighted[0] == 6 && weighted[1] == 0);
    assert(kernels_weighted_bf16(&x, &y).code == KL_ARGUMENT_ERROR);

    uint16_t halves[] = {0x3F80, 0xBF80}, weighted_halves[2];
    x = tensor(halves, kDLBfloat, 16, 1, two);
    y = tensor(weighted_halves, kDLBfloat, 16, 1, two);
    succeeds(kernels_weighted_bf16(&x, &y));
    assert(weighted_halves[0] == 0x4040 && weighted_halves[1] == 0);

    /* Results follow the parameters, and a scalar result has no axes. */
    int32_t table[] = {1, 5, -2, 0}, low, high[2];
    DLTensor lowest = tensor(&low, kDLInt, 32, 0, NULL), highest = tensor(high, kDLInt, 32, 1, two);
    x = tensor(table, kDLInt, 32, 2, square);
    succeeds(kernels_extremes(&x, &lowest, &highest));
    assert(low == -2 && high[0] == 5 && high[1] == 0);
    x.shape = (int64_t[]){2, 0};
    assert(kernels_extremes(&x, &lowest, &highest).code == KL_ARGUMENT_ERROR && low == -2);

    double doubles[] = {1, 2};
    x = tensor(doubles, kDLFloat, 64, 1, two);
    succeeds(kernels_scale(&x, 0.5));
    assert(doubles[0] == 0.5 && doubles[1] == 1);

    uint8_t bytes[] = {7, 9}, picked;
    x = tensor(bytes, kDLUInt, 8, 1, two);
    y = tensor(&picked, kDLUInt, 8, 0, NULL);
    succeeds(kernels_pick(&x, 1, true, &y));
    assert(picked == 246);
    KLStatus status = kernels_pick(&x, 2, false, &y);
    assert(status.code == KL_KERNEL_ERROR && strstr(status.message, "kernels.kl:21"));
    return 0;
}
