#!/usr/bin/env python3
"""Train transformers' Llama on one GPU or, under 1F1B, on several, and report its throughput.

It uses SDPA, bf16 autocast over f32 weights, fused AdamW and microbatches of one row. With --compile, each block is
compiled, and so is the head with its loss. Across ranks a tied head is left untied. The first two steps are not timed.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.distributed import pipelining
from transformers.models.llama import modeling_llama as llama

UNTIMED_STEPS = 2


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
        with torch.autocast(x.device.type, torch.bfloat16):
            x = x if self.embedding is None else self.embedding(x)
            angles = self.rotary(x, torch.arange(x.shape[1], device=x.device)[None])
            for block in self.blocks:
                x = block(x, position_embeddings=angles)
            return x

    def loss(self, x: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16):
            return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1).float(), labels.flatten())


def run_rank(rank: int, args: argparse.Namespace, store: str) -> None:
    device = torch.device("cuda", rank) if args.device == "cuda" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    config = transformers.AutoConfig.from_pretrained(args.model, use_cache=False, attn_implementation="sdpa")
    with device:
        stage = Stage(config, rank, args.ranks)
    loss: Callable[[Tensor, Tensor], Tensor] = stage.loss
    if args.compile:
        loss = torch.compile(stage.loss)
        for block in stage.blocks:
            block.compile()
    optimizer = torch.optim.AdamW(stage.parameters(), lr=1e-4, fused=True)
    schedule = None
    if args.ranks > 1:
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, f"file://{store}/store", rank=rank, world_size=args.ranks)
        schedule = pipelining.Schedule1F1B(
            pipelining.PipelineStage(stage, rank, args.ranks, device), args.batch_size, loss
        )

    seconds = []
    for _ in range(args.steps):
        start = time.perf_counter()
        rows = torch.randint(config.vocab_size, (args.batch_size, args.seq_len), device=device)
        if schedule is None:
            for row in rows.split(1):
                (loss(stage(row), row) / args.batch_size).backward()
        else:
            schedule.step(*[rows] * (rank == 0), target=rows if rank == args.ranks - 1 else None)
        optimizer.step()
        optimizer.zero_grad()
        if device.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    if rank == 0:
        rate = args.batch_size * args.seq_len / statistics.median(seconds[UNTIMED_STEPS:])
        print(json.dumps({"tokens_per_second": rate}), flush=True)
    if schedule is not None:
        dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder with config.json")
    for name, default in (("ranks", 1), ("batch-size", 4), ("seq-len", 4096), ("steps", 7)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as store:
        if args.ranks == 1:
            run_rank(0, args, store)
        else:
            mp.spawn(run_rank, (args, store), args.ranks)


if __name__ == "__main__":
    main()
