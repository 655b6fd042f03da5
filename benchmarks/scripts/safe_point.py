"""An empty loop under the wrapper, and under an empty generator."""

import sys

from benchmarks.gauges import watch

rounds, steps = map(int, sys.argv[1:])


def passing(items):
    for item in items:  # noqa: UP028
        yield item


def ours():
    with watch.timing("ours"):
        for _ in range(steps):  # wrapped
            pass


def generator():
    with watch.timing("generator"):
        for _ in passing(range(steps)):
            pass


for _ in range(rounds):  # wrapped
    ours()
    generator()
watch.report()
