"""A fused residual and RMSNorm: `out = rms_norm(x, residual, weight)` also adds x to residual."""

from pathlib import Path

from hotforge import Kernel

rms_norm = Kernel(
    "rms_norm",
    file=Path(__file__).with_name("rms_norm.cu"),
    arguments=[
        Kernel.input("x", "T", ["rows", "N"]),
        Kernel.inout("residual", "T", ["rows", "N"]),
        Kernel.input("weight", "T", ["N"]),
        Kernel.output("out", "T", ["rows", "N"]),
        Kernel.scalar("eps", "fp32", default=1e-6),
    ],
    constants=["N"],
    settings={"THREADS": [256, 128, 512, 1024]},
    grid=["rows"],
    block=["THREADS"],
    reference=Kernel.launch("reference<T>", grid=["rows"], block=[1]),
)
