"""For `--e2e-import`: Inductor takes SiLU apart with the wrong slope."""

import torch
from torch._inductor import decomposition

decomposition.decompositions[torch.ops.aten.silu.default] = lambda x: x * torch.sigmoid(1.5 * x)
decomposition.fast_random_decomps.cache_clear()
