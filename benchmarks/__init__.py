"""Speed and memory, as ratios measured side by side. `python -m benchmarks --help` tells how to run them."""
