"""Sum up one replayed step from the file that libberth_timeline.so wrote, or with --list print its kernels in order."""

import argparse
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

LIBRARY_FAMILIES = ("sdpa", "wgrad", "dgrad", "fprop", "nvjet", "gemm", "splitk", "padding", "memset", "memcpy")


class Kernel(NamedTuple):
    # In nanoseconds.
    start: int
    end: int
    stream: int
    blocks: int
    threads: int
    name: str

    @property
    def short_name(self) -> str:
        name = re.sub(r"berth::|kernels::|cuda::|\(anonymous namespace\)::|^void ", "", self.name)
        return re.sub(r", Stored<\(DType\)\d>|\((?!DType).*", "", name)[:90]

    @property
    def family(self) -> str:
        if "berth::" in self.name:
            return self.short_name
        return "library " + next((word for word in LIBRARY_FAMILIES if word in self.name.lower()), self.short_name[:50])


def last_step(file: Path) -> list[Kernel]:
    """All kernels of a graph share the id of its launch, and a step is the largest graph."""
    launches = defaultdict(list)
    for line in file.read_text().splitlines():
        *numbers, name = line.split("\t")
        start, end, stream, launch, blocks, threads = map(int, numbers)
        launches[launch].append(Kernel(start, end, stream, blocks, threads, name))
    if not launches:
        raise ValueError(f"{file} has no kernel")
    return sorted(launches[max(launches, key=lambda launch: (len(launches[launch]), launch))])


def listing(step: list[Kernel]) -> str:
    lines = ["start_us\tus\tstream\tblocks\tthreads\tkernel"]
    for kernel in step:
        times = f"{(kernel.start - step[0].start) / 1e3:.1f}\t{(kernel.end - kernel.start) / 1e3:.1f}"
        lines.append(f"{times}\t{kernel.stream}\t{kernel.blocks}\t{kernel.threads}\t{kernel.short_name}")
    return "\n".join(lines) + "\n"


def summary(step: list[Kernel]) -> str:
    families = defaultdict(list)
    idle, reached = 0, step[0].start
    for kernel in step:
        idle += max(0, kernel.start - reached)
        reached = max(reached, kernel.end)
        families[kernel.family].append(kernel.end - kernel.start)
    span, work = reached - step[0].start, sum(map(sum, families.values()))
    lines = [
        f"{len(step)} kernels in {span / 1e6:.2f} ms: {work / 1e6:.2f} ms of kernel time, {idle / 1e6:.2f} ms idle"
    ]
    for family, times in sorted(families.items(), key=lambda item: -sum(item[1])):
        lines.append(f"{sum(times) / 1e6:7.3f} ms {len(times):5} x {sum(times) / len(times) / 1e3:7.1f} us  {family}")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--list", action="store_true")
    args = parser.parse_args()
    print((listing if args.list else summary)(last_step(args.file)), end="")


if __name__ == "__main__":
    main()
