/* client SOURCE_KIND TARGET_KIND SCENARIO... runs the scenarios as one rank, and prints a digest of what it got. */
#include "scenarios.h"

#include <dirent.h>

buffer *source, *target;

ucc_coll_req_h init(exchange *e) {
    ucc_coll_req_h request;
    prepare(e);
    OK(ucc_collective_init(&e->args, &request, team));
    EXPECT(UCC_OPERATION_INITIALIZED, ucc_collective_test(request));
    return request;
}

ucc_coll_req_h post(exchange *e) {
    ucc_coll_req_h request = init(e);
    OK(ucc_collective_post(request));
    return request;
}

ucc_status_t finish(ucc_coll_req_h request) {
    ucc_status_t status = wait_for(request);
    OK(ucc_collective_finalize(request));
    return status;
}

exchange warmed_up(buffer *to, size_t block) {
    exchange e = plan(ALLTOALL, source, to, block);
    run_verified(&e);
    barrier();
    return e;
}

void recover(void) {
    renew_team();
    warmed_up(target, 1000);
}

int number_in(const char *variable) {
    CHECK(getenv(variable));
    return atoi(getenv(variable));
}

int entries_in(const char *folder) {
    DIR *entries = opendir(folder);
    int count = -2;
    CHECK(entries);
    while (readdir(entries)) count++;
    closedir(entries);
    return count;
}

int mappings_named(const char *word) {
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[4096];
    int count = 0;
    while (fgets(line, sizeof line, maps)) count += strstr(line, word) != NULL;
    fclose(maps);
    return count;
}

int main(int count, char **words) {
#define ENTRY(name) {#name, name},
    struct { const char *name; void (*run)(void); } scenarios[] = {SCENARIOS(ENTRY)};
    CHECK(count > 3);
    memory_kind from = kind_named(words[1]), to = kind_named(words[2]);
    start_job(strcmp(words[3], "threads") ? UCC_THREAD_SINGLE : UCC_THREAD_MULTIPLE);
    source = new_buffer(from, ROOM(LARGEST));
    target = new_buffer(to, ROOM(LARGEST));
    for (int word = 3; word < count; word++) {
        size_t index = 0;
        while (strcmp(scenarios[index].name, words[word])) CHECK(++index < COUNT(scenarios));
        scenarios[index].run();
    }
    drop_buffer(source);
    drop_buffer(target);
    end_job();
    printf("rank %d has digest %016llx\n", rank, (unsigned long long)digest);
}
