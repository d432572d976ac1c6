/* A host that loads libcyloss with dlopen, and takes the steps that its arguments name. */
#define _GNU_SOURCE
#include <assert.h>
#include <dirent.h>
#include <dlfcn.h>
#include <fenv.h>
#include <libcyloss.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { ROWS = 2000, CLASSES = 1000 };

static const char *library_path;
static void *library;
static int threads; /* for the options */
static float values[ROWS * CLASSES];

static int count_threads(void) {
    DIR *tasks = opendir("/proc/self/task");
    int count = -2;
    while (readdir(tasks)) count++;
    closedir(tasks);
    return count;
}

/* 1 / 1000 lies just under a float, so any other rounding mode would give another. */
static void call(void) {
    __typeof__(&cyloss_softmax_f32) softmax = dlsym(library, "cyloss_softmax_f32");
    cyloss_options options = cyloss_default_options();
    options.threads = threads;
    memset(values, 0, sizeof values);
    assert(softmax(values, ROWS, CLASSES, 1, &options, values) == CYLOSS_STATUS_OK);
    for (int i = 0; i < ROWS * CLASSES; i++) assert(values[i] == 0x1.0624dep-10f);
}

/* The thread ends after the library has been closed, and only then frees what it kept for it. */
static void *call_and_close(void *unused) {
    call();
    assert(dlclose(library) == 0);
    return NULL;
}

static void call_and_close_on_a_thread(void) {
    pthread_t thread;
    assert(pthread_create(&thread, NULL, call_and_close, NULL) == 0);
    pthread_join(thread, NULL);
}

static void call_rounding_down(void) {
    fesetround(FE_DOWNWARD);
    call();
    assert(fegetround() == FE_DOWNWARD);
}

/* The child takes the remaining steps. */
static void go_on_in_a_child(void) {
    int status;
    fflush(stdout);
    if (fork() == 0) {
        alarm(60);
        return;
    }
    wait(&status);
    exit(status != 0);
}

static void keep_to_one_processor(void) {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    sched_setaffinity(0, sizeof one, &one);
}

/* Another library's use of GNU OpenMP. */
static void run_neighbour(void) {
    int (*team_size)(void) = dlsym(dlopen("./neighbour.so", RTLD_NOW), "team_size");
    assert(team_size() == 3);
}

static void take(const char *step) {
    if (!strcmp(step, "open")) assert((library = dlopen(library_path, RTLD_NOW)));
    else if (!strcmp(step, "close")) assert(dlclose(library) == 0);
    else if (!strcmp(step, "call")) call();
    else if (!strcmp(step, "call-and-close-on-a-thread")) call_and_close_on_a_thread();
    else if (!strcmp(step, "call-rounding-down")) call_rounding_down();
    else if (!strcmp(step, "fork")) go_on_in_a_child();
    else if (!strcmp(step, "one-processor")) keep_to_one_processor();
    else if (!strcmp(step, "neighbour")) run_neighbour();
    else if (!strcmp(step, "count")) printf("%d ", count_threads());
    else if (!strcmp(step, "environment")) for (char **each = environ; *each; each++) puts(*each);
    else assert(sscanf(step, "threads=%d", &threads) == 1);
}

int main(int count, char **arguments) {
    library_path = arguments[1];
    assert(chdir(arguments[2]) == 0);
    for (int i = 3; i < count; i++) take(arguments[i]);
}
