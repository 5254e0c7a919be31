// Launches a kernel on a file that holds its block of arguments and then all its tensors.
// Arguments: the file, its size, its address in the parent, the words in the block, and two of those words' numbers.

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

int64_t launch(uint64_t *block);

struct share {
    pthread_t thread;
    void (*run)(int64_t, int64_t, void *);
    int64_t number;
    void *context;
};

static void *run_share(void *pointer) {
    struct share *share = pointer;
    share->run(share->number, share->number + 1, share->context);
    return NULL;
}

// Stands for torch_parallel_for.
static int32_t parallel_for(int64_t begin, int64_t end, int64_t grain, void (*run)(int64_t, int64_t, void *), void *context) {
    struct share shares[end];
    for (int64_t number = begin; number < end; number++) {
        shares[number] = (struct share){.run = run, .number = number, .context = context};
        if (pthread_create(&shares[number].thread, NULL, run_share, &shares[number])) exit(2);
    }
    for (int64_t number = begin; number < end; number++) pthread_join(shares[number].thread, NULL);
    return 0;
}

int main(int count, char **arguments) {
    uint64_t size = atoll(arguments[2]), old_address = atoll(arguments[3]), words = atoll(arguments[4]);
    uint64_t *block = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, open(arguments[1], O_RDWR), 0);
    if (block == MAP_FAILED) return 1;
    for (uint64_t word = 0; word < words; word++)
        if (block[word] - old_address < size) block[word] += (uint64_t)block - old_address;
    block[atoi(arguments[5])] = (uint64_t)parallel_for;
    block[atoi(arguments[6])] = (uint64_t)sched_yield;
    printf("%ld\n", launch(block));
    return 0;
}
