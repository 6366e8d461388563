"""What folding gains on an accelerator, by `bnfold bench`."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import bnfold
from benchmarks import zoo
from benchmarks.usage import print_table

MODELS = "slimmed_resnet50 masked_mobilenetv2_100 expanded mobileone_s0 repvgg_a0 resnet50 densenet121".split()


def rows(folder: Path, provider: str, plugin: str | None) -> Iterator[list[str]]:
    for name in MODELS:
        source = zoo.build(name, folder)
        timing = bnfold.bench(source, bnfold.fold(source).model, provider=provider, plugin=plugin).optimiser_on
        times = (f"{each.median_ms:.2f}" for each in (timing.before, timing.after))
        yield [name, *times, "{:.2f} ({:.2f} to {:.2f})".format(timing.speedup, *timing.interval)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("provider")
    parser.add_argument("--plugin")
    parser.add_argument("--zoo", type=Path, default=Path("build/zoo"), help="where the exported models are kept")
    arguments = parser.parse_args()
    print_table(
        ["model", "original, ms", "folded, ms", "speed-up"], rows(arguments.zoo, arguments.provider, arguments.plugin)
    )
