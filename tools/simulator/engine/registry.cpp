// The functions that a Form can point to, by name.
#include <cstdio>
#include <cstring>

#include "machine.h"

namespace {

struct Entry {
    char name[32];
    void* function;
};

std::vector<Entry> entries;

}  // namespace

void publish(const char* name, const char* suffix, void* function) {
    Entry entry{{}, function};
    snprintf(entry.name, sizeof entry.name, "%s%s", name, suffix);
    entries.push_back(entry);
}

extern "C" __attribute__((visibility("default"))) void* find_function(const char* name) {
    [[maybe_unused]] static bool published = (
        publish_arithmetic(), publish_conversions(), publish_accesses(), publish_collectives(), true
    );
    for (const Entry& entry : entries)
        if (!strcmp(entry.name, name)) return entry.function;
    return nullptr;
}
