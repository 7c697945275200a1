/* Calls a KL kernel from C, with no Python at run time.
 *
 *     klc compile rows.kl --emit object -o rows.o
 *     cc on_cpu.c rows.o -pthread -o on_cpu
 */
#include <stdio.h>

#include "rows.h"

static DLTensor matrix(float *data, int64_t *shape) {
    return (DLTensor){
        .data = data, .device = {kDLCPU, 0}, .ndim = 2, .dtype = {kDLFloat, 32, 1}, .shape = shape};
}

int main(void) {
    float scores[2][3] = {{1, 2, 3}, {5, 5, 5}}, chances[2][3];
    int64_t shape[] = {2, 3};
    DLTensor x = matrix(*scores, shape), y = matrix(*chances, shape);

    KLStatus status = rows_softmax(&x, 1.0f, &y);
    if (status.code != KL_OK) {
        fprintf(stderr, "%s\n", status.message);
        return 1;
    }
    for (int i = 0; i < 2; i++) printf("%.4f %.4f %.4f\n", chances[i][0], chances[i][1], chances[i][2]);

    /* Bad arguments are refused before anything is written. */
    status = rows_softmax(&x, -1.0f, &y);
    printf("refused: %s\n", status.message);
    return 0;
}
