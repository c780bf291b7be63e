"""One module for each `op` of a workload file, named after it.

Each defines `build(case) -> Trial`, which runs with the GPU as torch's default device.
"""
