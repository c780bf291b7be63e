"""Prints workload.json, which holds both kernels whole: python3 make_workload.py > workload.json"""

import json

from matmul import matmul
from rms_norm import rms_norm

workloads = [
    rms_norm.workload({"T": "bf16", "rows": 4096, "N": 4096}, limits={"rows": 8192}),
    matmul.workload({"T": "bf16", "M": 4096, "N": 4096, "K": 4096}, limits={"M": 8192}),
]
cases = [case for each in workloads for case in json.loads(each.text())["cases"]]
print('{"version": 1, "cases": [\n  ' + ",\n  ".join(map(json.dumps, cases)) + "\n]}")
