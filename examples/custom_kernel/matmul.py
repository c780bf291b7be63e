"""A tensor-core matrix product with 864 configs: `c = matmul(a, b)` is a @ b.T."""

from pathlib import Path

from hotforge import Kernel

matmul = Kernel(
    "matmul",
    file=Path(__file__).with_name("matmul.cu"),
    arguments=[
        Kernel.input("a", "T", ["M", "K"]),
        Kernel.input("b", "T", ["N", "K"]),
        Kernel.output("c", "T", ["M", "N"]),
        Kernel.scalar("M"),
    ],
    constants=["N", "K"],
    settings={
        "BM": [128, 64, 256],
        "BN": [128, 64, 256],
        "BK": [64, 32],
        "STAGES": [3, 2, 4, 5],
        "WARPS_M": [2, 1, 4],
        "WARPS_N": [2, 4],
        "GROUP": [8, 1],
    },
    grid=[("M", "BM"), ("N", "BN")],
    block=["kThreads"],
    shared_bytes="kSharedBytes",
    reference=Kernel.launch("reference<T>", grid=[("M", 8), ("N", 16)], block=[8, 16]),
)
