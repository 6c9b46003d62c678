/* The one symbol that cuda.bindings takes from libcuda. Every function it finds is in Python. */

#include <stdint.h>

typedef void *(*Resolver)(const char *name, int version);

static Resolver resolver;

void set_resolver(Resolver callback) { resolver = callback; }

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags,
                        int *status) {
    *function = resolver(name, version);
    if (status)
        *status = *function == 0; /* 1 is CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND. */
    return 0;
}
