"""The suites. Each module holds its cases, its targets and how its table reads."""

from benchmarks.suites import (
    cliffs,
    extensions,
    language,
    layers,
    losses,
    output_layer,
    threads,
    training,
)

SUITES = {
    "losses": losses.SUITE,
    "cliffs": cliffs.SUITE,
    "extensions": extensions.SUITE,
    "language": language.SUITE,
    "output-layer": output_layer.SUITE,
    "threads": threads.SUITE,
    "training": training.SUITE,
    "special": layers.SPECIAL,
    "autograd": layers.AUTOGRAD,
    "torch-step": layers.TORCH_STEP,
}
