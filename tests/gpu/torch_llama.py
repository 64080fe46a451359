"""Train transformers' Llama on one GPU or, under 1F1B, on several, at its best, and record its throughput.

It uses SDPA, bf16 weights with f32 masters, and fused AdamW, and tries several sizes of microbatch. With --compile, each
block is compiled, and so is the head with its loss. Across ranks a tied head is left untied. Its gradients are summed in
bf16, where ours are in f32. The first two steps of each size are not timed.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
import transformers
from host import record
from torch import Tensor, nn
from torch.distributed import pipelining
from transformers.models.llama import modeling_llama as llama

UNTIMED_STEPS = 2
MAPS = [f"{name}_proj" for name in ["q", "k", "v", "o", "gate", "up", "down"]]


class Stage(nn.Module):
    """A rank's share of the blocks. The first has the embedding too, and the last the head."""

    def __init__(self, config: transformers.LlamaConfig, rank: int, ranks: int) -> None:
        super().__init__()
        blocks, width = config.num_hidden_layers, config.hidden_size
        own = range(rank * blocks // ranks, (rank + 1) * blocks // ranks)
        self.embedding = nn.Embedding(config.vocab_size, width) if rank == 0 else None
        self.rotary = llama.LlamaRotaryEmbedding(config)
        self.blocks = nn.ModuleList(llama.LlamaDecoderLayer(config, index) for index in own)
        if rank == ranks - 1:
            self.norm, self.head = llama.LlamaRMSNorm(width), nn.Linear(width, config.vocab_size, bias=False)
            if self.embedding is not None and config.tie_word_embeddings:
                self.embedding.weight = self.head.weight

    def forward(self, x: Tensor) -> Tensor:
        # So that the first block is compiled as the others are, also under a frozen embedding.
        x = x if self.embedding is None else self.embedding(x).requires_grad_()
        angles = self.rotary(x, torch.arange(x.shape[1], device=x.device)[None])
        for block in self.blocks:
            x = block(x, position_embeddings=angles)
        return x

    def loss(self, x: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1).float(), labels.flatten())


class Masters:
    """AdamW on f32 copies of the bf16 weights that are trained."""

    def __init__(self, stage: Stage) -> None:
        self.weights: list[Tensor] = [weight for weight in stage.parameters() if weight.requires_grad]
        self.masters = [weight.detach().float() for weight in self.weights]
        self.optimizer = torch.optim.AdamW(self.masters, lr=1e-4, fused=True)

    @torch.no_grad()
    def step(self) -> None:
        for weight, master in zip(self.weights, self.masters, strict=True):
            assert weight.grad is not None
            master.grad, weight.grad = weight.grad.float(), None
        self.optimizer.step()
        self.optimizer.zero_grad()
        torch._foreach_copy_(self.weights, self.masters)


def build(args: argparse.Namespace, rank: int, device: torch.device) -> tuple[Stage, transformers.LlamaConfig]:
    config = transformers.AutoConfig.from_pretrained(args.model, use_cache=False, attn_implementation="sdpa")
    torch.set_default_dtype(torch.bfloat16)
    with device:
        stage = Stage(config, rank, args.ranks)
        if args.lora_rank:
            import peft

            peft.inject_adapter_in_model(peft.LoraConfig(r=args.lora_rank, target_modules=MAPS), stage)
    torch.set_default_dtype(torch.float32)
    return stage, config


def sdpa_backend(config: transformers.LlamaConfig, length: int, device: torch.device) -> str:
    counts = [config.num_attention_heads, *[config.num_key_value_heads] * 2]
    width = config.hidden_size // config.num_attention_heads
    queries, keys, values = (
        torch.zeros(1, count or 1, length, width, dtype=torch.bfloat16, device=device, requires_grad=True)
        for count in counts
    )
    return type(F.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True).grad_fn).__name__


def median_seconds(step: Callable[[], None], count: int, device: torch.device) -> float:
    seconds = []
    for _ in range(count):
        start = time.perf_counter()
        step()
        if device.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[UNTIMED_STEPS:])


def peak_mib(device: torch.device, ranks: int) -> list[int]:
    """Of the fullest rank's tensors, and of its allocator."""
    is_gpu = device.type == "cuda"
    own = [torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()] if is_gpu else [0, 0]
    peaks = torch.tensor(own, device=device)
    if ranks > 1:
        dist.all_reduce(peaks, dist.ReduceOp.MAX)
    return [peak >> 20 for peak in peaks.tolist()]


def run_rank(rank: int, args: argparse.Namespace, store: str) -> None:
    device = torch.device("cuda", rank) if args.device == "cuda" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    stage, config = build(args, rank, device)
    masters, schedule = Masters(stage), None
    loss: Callable[[Tensor, Tensor], Tensor] = stage.loss
    if args.compile:
        loss = torch.compile(stage.loss, dynamic=False, backend=args.backend)
        for block in stage.blocks:
            block.compile(dynamic=False, backend=args.backend)
    if args.ranks > 1:
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, f"file://{store}/store", rank=rank, world_size=args.ranks)
        own_stage = pipelining.PipelineStage(stage, rank, args.ranks, device)
        schedule = pipelining.Schedule1F1B(own_stage, args.batch_size, loss)

    def step(microbatch_rows: int) -> None:
        rows = torch.randint(config.vocab_size, (args.batch_size, args.seq_len), device=device)
        if schedule is None:
            for some in rows.split(microbatch_rows):
                (loss(stage(some), some) * len(some) / len(rows)).backward()
        else:
            schedule.step(*[rows] * (rank == 0), target=rows if rank == args.ranks - 1 else None)
        masters.step()

    # They ascend, so each one's peak is its own. A pipeline wants the most microbatches.
    for size in args.microbatch_rows if schedule is None else [1]:
        try:
            seconds = median_seconds(partial(step, size), args.steps, device)
        except torch.OutOfMemoryError:
            if size == 1:
                raise
            break
        mib, pooled_mib = peak_mib(device, args.ranks)
        if rank == 0:
            record(
                work=args.work,
                side="compiled" if args.compile else "eager",
                microbatch_rows=size,
                tokens_per_second=args.batch_size * args.seq_len / seconds,
                mib=mib,
                pooled_mib=pooled_mib,
                sdpa=sdpa_backend(config, args.seq_len, device),
            )
    if schedule is not None:
        dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder with config.json")
    for name, default in (("ranks", 1), ("batch-size", 4), ("seq-len", 4096), ("steps", 6), ("lora-rank", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--microbatch-rows", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--backend", default="inductor", help="of torch.compile")
    parser.add_argument("--work", required=True, help="its name in the figures")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as store:
        if args.ranks == 1:
            run_rank(0, args, store)
        else:
            mp.spawn(run_rank, (args, store), args.ranks)


if __name__ == "__main__":
    main()
