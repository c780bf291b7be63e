"""Methods that vLLM adds to its workers, through which the benchmark sees inside them."""

import os
import re
from collections import Counter
from typing import Any

import torch

from bench.engine import shadow
from bench.engine.speed import own_times

# By kernel name. The first match counts.
_GROUPS = {
    "indexer": re.compile("mqa_logits|fp8_index"),
    "top-k": re.compile("^top_k_|topKPerRow|(cooperative|persistent)_topk|FilteredTopK"),
    "attention": re.compile(
        "FlashAttnFwd|prepare_varlen|unified_attention|reduce_segments|^attention_|^latent_|merge_att|flash_mla|_mla_kernel"
    ),
    "nvfp4": re.compile("Marlin|^fp4_"),
}

if os.environ.get(shadow.VARIABLE):
    shadow.install()


class Probe:
    get_model: Any

    def give_weights_real_scale(self) -> None:
        """vLLM's dummy weights are so small that attention would be uniform, and any kernel would pass."""
        generator = torch.Generator("cuda").manual_seed(0)
        for name, weight in sorted(self.get_model().named_parameters()):
            if name.endswith("sink"):
                weight.data.normal_(2, 2, generator=generator)
            elif name.endswith("weight") and weight.ndim == 1:
                weight.data.fill_(1.5 if re.search("[qk]_norm", name) else 1)
            elif name.endswith("weight") and weight.dtype == torch.bfloat16:
                weight.data.normal_(0, 1 if "embed" in name else weight.shape[1] ** -0.5, generator=generator)
            elif name.endswith("weight") and weight.dtype in (torch.uint8, torch.int32):
                # Zeros would draw less power, and so run at a higher clock.
                weight.data.view(torch.uint8).random_(generator=generator)

    def nvfp4_layers_taken(self) -> int:
        return sum(getattr(each, "runs_on_hotforge", False) for each in self.get_model().modules())

    def kernels_compiled(self) -> int:
        import hotforge

        return int(hotforge.counters().compiles)

    def take_comparisons(self) -> dict[str, list[float]]:
        return shadow.take()

    def start_profile(self) -> None:
        self._profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self._profile.start()

    def stop_profile(self) -> dict[str, float]:
        """Milliseconds of GPU time, in all and by the kind of kernel."""
        torch.cuda.synchronize()
        self._profile.stop()
        events = self._profile.profiler.kineto_results.events()
        on_gpu = (each for each in events if each.device_type() == torch.autograd.DeviceType.CUDA)
        times: Counter[str] = Counter()
        for kernel, nanoseconds in own_times((e.name(), e.start_ns(), e.end_ns()) for e in on_gpu).items():
            group = next((name for name, pattern in _GROUPS.items() if pattern.search(kernel)), "other")
            times.update({"all": nanoseconds, group: nanoseconds})
        return {name: round(nanoseconds / 1e6, 1) for name, nanoseconds in times.items()}
