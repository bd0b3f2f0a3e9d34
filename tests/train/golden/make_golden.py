"""Writes python.safetensors, and checks that Python reads berth.safetensors, which is Berth's copy of it."""

from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

HERE = Path(__file__).parent
METADATA = {"names": '["猫", "dog"]'}


def main() -> None:
    dtypes = ["float32", "bfloat16", "float16", "uint8", "int32"]
    tensors = {name: torch.arange(6).reshape(2, 3).to(getattr(torch, name)) for name in dtypes}
    tensors |= {"scalar": torch.tensor(-1.5), "empty": torch.zeros(0, 4)}
    beyond_berth = {"bn.num_batches_tracked": torch.tensor(7), "rank7": torch.ones([1] * 7)}
    save_file(tensors | beyond_berth, HERE / "python.safetensors", METADATA)

    with safe_open(HERE / "berth.safetensors", "pt") as copy:
        assert copy.metadata() == METADATA
        assert set(copy.keys()) == set(tensors)
        for name, tensor in tensors.items():
            torch.testing.assert_close(copy.get_tensor(name), tensor, rtol=0, atol=0)


if __name__ == "__main__":
    main()
