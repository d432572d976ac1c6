// Makes the process's first calls from many threads at once, each large enough to start helpers.
#include <libcyloss.h>

#include <atomic>
#include <cmath>
#include <cstdio>
#include <thread>
#include <vector>

static const int CALLERS = 16, ROWS = 100;
static std::atomic<int> waiting(CALLERS), right(0);

static void call(int classes, int threads) {
    std::vector<float> logits(ROWS * classes, 3);
    std::vector<int64_t> labels(ROWS, 1);
    cyloss_options options = cyloss_default_options();
    options.threads = threads;
    double loss = 0;
    for (waiting--; waiting > 0;) std::this_thread::yield();
    const int status =
        cyloss_softmax_cross_entropy_f32(logits.data(), labels.data(), nullptr, ROWS, classes, 1,
                                         &options, &loss, nullptr, nullptr, nullptr);
    right += status == CYLOSS_STATUS_OK && std::abs(loss / std::log(classes) - 1) < 1e-6;
}

int main() {
    std::vector<std::thread> callers;
    for (int i = 0; i < CALLERS; i++) callers.emplace_back(call, 1000 + i, i % 4);
    for (std::thread &caller : callers) caller.join();
    std::printf("%d right\n", right.load());
}
