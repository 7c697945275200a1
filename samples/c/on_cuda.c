/* Calls a KL kernel on an NVIDIA GPU from C. It needs the driver, and no toolkit.
 *
 *     klc compile rows.kl --target cuda --arch sm_80 --emit object -o rows.o
 *     cc on_cuda.c rows.o -pthread -ldl -l:libcuda.so.1 -o on_cuda
 */
#include <stdio.h>
#include <stdlib.h>

#include "rows.h"

/* What this file needs of cuda.h. Memory from cudaMalloc would do as well. */
int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuMemAlloc_v2(void **memory, size_t bytes);
int cuMemcpyHtoD_v2(void *device, const void *host, size_t bytes);
int cuMemcpyDtoH_v2(void *host, const void *device, size_t bytes);

static void check_driver(int error) {
    if (error) {
        fprintf(stderr, "CUDA error %d\n", error);
        exit(1);
    }
}

static void check(KLStatus status) {
    if (status.code != KL_OK) {
        fprintf(stderr, "%s\n", status.message);
        exit(1);
    }
}

static DLTensor new_matrix(int64_t *shape) {
    DLTensor matrix = {.device = {kDLCUDA, 0}, .ndim = 2, .dtype = {kDLFloat, 32, 1}, .shape = shape};
    check_driver(cuMemAlloc_v2(&matrix.data, shape[0] * shape[1] * sizeof(float)));
    return matrix;
}

int main(void) {
    void *context, *stream = NULL;
    check_driver(cuInit(0));
    check_driver(cuDevicePrimaryCtxRetain(&context, 0));
    check_driver(cuCtxSetCurrent(context));

    float scores[2][3] = {{1, 2, 3}, {5, 5, 5}}, chances[2][3];
    int64_t shape[] = {2, 3};
    DLTensor x = new_matrix(shape), y = new_matrix(shape);
    check_driver(cuMemcpyHtoD_v2(x.data, scores, sizeof scores));

    check(rows_softmax(&x, 1.0f, &y, stream));
    check(rows_synchronize(0, stream));

    check_driver(cuMemcpyDtoH_v2(chances, y.data, sizeof chances));
    for (int i = 0; i < 2; i++) printf("%.4f %.4f %.4f\n", chances[i][0], chances[i][1], chances[i][2]);
    return 0;
}
