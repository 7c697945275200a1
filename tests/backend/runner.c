/* Runs an entry on the memory that standard input holds, and writes that memory back out. */
#include <stdint.h>
#include <stdio.h>

typedef void Task(void *context, int64_t *captures, int64_t number, int64_t worker);
int kl_entry(void *context, int64_t *slots);

static _Alignas(64) char memory[1 << 28];
static int64_t failure[40];

static int launch(void *context, int64_t index, Task *task, int64_t count, int64_t *captures) {
    for (int64_t number = 0; number < count; number++) task(context, captures, number, 0);
    return failure[0] != 0;
}

int main(void) {
    size_t size = fread(memory, 1, sizeof memory, stdin);
    int64_t context[] = {(int64_t)failure, 1, (int64_t)launch}, slots[] = {(int64_t)memory};
    int status = kl_entry(context, slots);
    fwrite(memory, 1, size, stdout);
    return status;
}
