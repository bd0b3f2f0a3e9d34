"""The machine that the bundle has come to, and the commands that run on it."""

import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from . import timeline
from .steps import Command, Step

BUNDLE = Path(__file__).resolve().parent.parent
BCCD = BUNDLE / "data/bccd/yolo"
SMI_ORDER = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
# What Ultralytics imports to train, by module and package. peer_train.py does without polars.
PEERS_NEED = {
    "torch": "torch",
    "torchvision": "torchvision",
    "cv2": "opencv-python-headless",
    "matplotlib": "matplotlib",
    "PIL": "pillow",
    "psutil": "psutil",
    "requests": "requests",
    "yaml": "pyyaml",
}


def search_path(variable: str, *first: Path) -> dict[str, str]:
    return {variable: os.pathsep.join(filter(None, [*map(str, first), os.environ.get(variable)]))}


def query_smi(card: str, query: str) -> list[list[str]]:
    command = ["nvidia-smi", f"--id={card}", query, "--format=csv,noheader,nounits"]
    text = subprocess.run(command, check=True, capture_output=True, text=True, timeout=30).stdout
    return [line.split(", ") for line in text.splitlines()]


@dataclass(eq=False)
class Host:
    # A new folder, which takes the unpacked programs and all that the steps write.
    scratch: Path
    # The results file. What else is kept goes beside it.
    out: Path
    # On the CPU and at tiny sizes.
    rehearsal: bool

    def __post_init__(self) -> None:
        shutil.unpack_archive(BUNDLE / "programs.tar.xz", self.scratch)
        shutil.copytree(BUNDLE / "peers", self.scratch / "peers")  # Python writes beside what it imports.
        (wheel,) = BUNDLE.glob("peers/*.whl")
        shutil.unpack_archive(wheel, self.scratch / "site", "zip")
        shutil.copytree(BUNDLE / "python/berth", self.scratch / "site/berth")
        (self.scratch / "site/berth/lib").symlink_to(self.scratch / "lib")
        (self.scratch / "Ultralytics").mkdir()
        shutil.copy(BUNDLE / "peers/Arial.ttf", self.scratch / "Ultralytics")

        self.bin = self.scratch / "bin"
        self.missing = [package for module, package in PEERS_NEED.items() if not importlib.util.find_spec(module)]
        self.peers = f"Ultralytics {wheel.name.split('-')[1]}"
        if "torch" not in self.missing:
            self.peers = f"PyTorch {importlib.metadata.version('torch')} and {self.peers}"
        # Berth gets the very cuDNN and cuBLAS that PyTorch uses here.
        nvidia = importlib.util.find_spec("nvidia")
        roots = (nvidia.submodule_search_locations or []) if nvidia else []
        folders = [folder for root in roots for folder in sorted(Path(root).glob("*/lib"))]
        self.libraries = search_path("LD_LIBRARY_PATH", self.scratch / "lib/system", *folders)

        self.device = "cpu" if self.rehearsal else "0"
        # The card comes from nvidia-smi, so that a fault in Berth's own listing costs no other figure.
        self.smi_id = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        self.no_card = ""
        self.card = "the CPU"
        self.total_mib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
        if not self.rehearsal:
            try:
                ((model, mib, driver),) = query_smi(self.smi_id, "--query-gpu=name,memory.total,driver_version")
                self.card, self.total_mib = f"{model} with driver {driver}", int(mib)
            except (OSError, ValueError, subprocess.SubprocessError):
                self.card, self.no_card = "no GPU", "nvidia-smi shows no GPU"

    def ask(self, program: str, *words: str) -> str:
        """The standard output of one of Berth's programs."""
        command: list[str | Path] = [self.bin / program, *words]
        environment = os.environ | self.libraries
        return subprocess.run(command, env=environment, check=True, capture_output=True, text=True, timeout=60).stdout

    def program(self, *words: str | Path, needs_card: bool = True, cache: str = "timed") -> Command:
        """One of Berth's. Kernels that were tuned on a busy card must go to another `cache` than the timed steps'."""
        environment = self.libraries | SMI_ORDER | {"XDG_CACHE_HOME": str(self.scratch / "caches" / cache)}
        return Command(words, environment, self.no_card if needs_card else "")

    def berth(self, verb: str, *options: str, cache: str = "timed") -> Command:
        return self.program(self.bin / "berth", verb, *options, f"device={self.device}", "--json", cache=cache)

    def traced(self, name: str, key: str, command: Command) -> Step:
        """Leaves the kernels of the command's last replayed step in two files beside the results."""
        records, library = self.scratch / f"{key}.tsv", self.scratch / "lib/libberth_timeline.so"

        def read(_: str) -> str:
            step = timeline.last_step(records)
            folder = self.out.with_name(f"{self.out.stem}-timelines")
            folder.mkdir(exist_ok=True)
            (folder / f"{key}.tsv").write_text(timeline.listing(step))
            (folder / f"{key}.txt").write_text(timeline.summary(step))
            return timeline.summary(step).partition("\n")[0]

        command = with_variables(command, TIMELINE=str(records), CUDA_INJECTION64_PATH=str(library))
        if self.rehearsal or not library.exists():
            command = replace(command, obstacle="it needs a card, and a build with CUPTI")
        return Step(name, command, seconds=3, read=read)

    def peer(self, script: str, *words: str | Path, cache: str = "timed") -> Command:
        """A script of bench/peers, which must not see the libraries that Berth brings."""
        environment = search_path("PYTHONPATH", self.scratch / "site") | {
            **SMI_ORDER,
            "YOLO_OFFLINE": "true",
            "YOLO_AUTOINSTALL": "false",
            "YOLO_CONFIG_DIR": str(self.scratch),
            "TORCHINDUCTOR_CACHE_DIR": str(self.scratch / "caches" / cache),
        }
        if self.rehearsal:
            environment["TORCHDYNAMO_DISABLE"] = "1"
        lack = f"{sys.executable} lacks {', '.join(self.missing)}" if self.missing else ""
        return Command((sys.executable, self.scratch / "peers" / script, *words), environment, self.no_card or lack)


def with_data(command: Command) -> Command:
    return command if BCCD.exists() else replace(command, obstacle="the bundle was packed without --data")


def with_variables(command: Command, **variables: str) -> Command:
    return replace(command, environment={**command.environment, **variables})
